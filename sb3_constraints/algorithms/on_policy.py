"""Cost limits for any SB3 algorithm that learns from a rollout buffer."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs

from sb3_constraints.algorithms.mixin import LagrangianMixin
from sb3_constraints.callbacks.lagrangian import Rollout
from sb3_constraints.core.linear_critic import FEWEST_STEPS, LinearCritic
from sb3_constraints.core.near_misses import near_miss_costs, remember
from sb3_constraints.core.shaping import discounted_sums

_LARGEST_OBSERVATION = 1024  # entries; distances between images say little, and would take much memory


class OnPolicyLagrangianMixin(LagrangianMixin):
    """List it before an on-policy parent: ``class LagrangianA2C(OnPolicyLagrangianMixin, A2C)``."""

    rollout_buffer: Any

    def _reshape(self, rollout: Rollout) -> None:
        buffer = self.rollout_buffer
        # Steps before the buffer's own are left from a rollout that a callback cut short.
        rollout = rollout.last(buffer.buffer_size)
        shift = self._advantage_of(self._penalty(rollout.charges, rollout.ends.shape), rollout)
        buffer.advantages -= shift
        buffer.returns -= shift
        if self.multiplier == "adaptive" and rollout.ends.size >= FEWEST_STEPS:
            self._make_up_for_the_critics_lag(rollout)
            self._charge_near_misses(rollout)

    def _advantage_of(self, penalty: np.ndarray, rollout: Rollout) -> np.ndarray:
        """SB3 has already computed GAE. It is linear in the rewards, so a penalty's share can be taken off after."""
        buffer = self.rollout_buffer
        return discounted_sums(penalty, rollout.ends, buffer.gamma * buffer.gae_lambda) / self._reward_scale()

    def _make_up_for_the_critics_lag(self, rollout: Rollout) -> None:
        buffer = self.rollout_buffer
        needed = any(self.constraints[key].needs_a_fresh_critic for key in rollout.charges)
        if needed and (observations := self._flat_observations()) is not None:
            buffer.advantages -= LinearCritic(observations).advantage_error(
                buffer.advantages, rollout.ends, rollout.timeouts, buffer.gamma, buffer.gae_lambda
            )

    def _charge_near_misses(self, rollout: Rollout) -> None:
        """A rollout with few violations or none says little about the boundary, and the policy would drift over it."""
        for key, charges in rollout.charges.items():
            constraint = self.constraints[key]
            if not constraint.minds_near_misses or (observations := self._flat_observations()) is None:
                continue
            constraint.violations = remember(constraint.violations, observations, charges)
            if constraint.violations and np.count_nonzero(charges) <= constraint.limit * rollout.ends.sum():
                penalty = constraint.rule.value * near_miss_costs(constraint.violations, observations)
                shift = self._advantage_of(penalty, rollout)
                self.rollout_buffer.advantages -= LinearCritic(observations).surprise(shift)

    def _flat_observations(self) -> np.ndarray | None:
        """The buffer's observations as ``(steps, envs, size)``, without any large parts. None if nothing is left."""
        space, stored = self.observation_space, self.rollout_buffer.observations
        parts = space.spaces if isinstance(space, spaces.Dict) else {"": space}
        # Remembered observations must not move with VecNormalize's statistics. Stacked frames no longer match them.
        normalizer: Any = self.get_vec_normalize_env()
        statistics = normalizer.obs_rms if normalizer and normalizer.norm_obs else {}
        columns = []
        for key, part in parts.items():
            if spaces.flatdim(part) > _LARGEST_OBSERVATION:
                continue
            values = stored[key] if isinstance(stored, dict) else stored
            moments = statistics.get(key) if isinstance(statistics, dict) else statistics
            if moments is not None and moments.mean.shape == part.shape:
                values = values * np.sqrt(moments.var + normalizer.epsilon) + moments.mean
            encoded: Any = preprocess_obs(th.from_numpy(values).flatten(0, 1), part)
            columns.append(encoded.numpy().reshape(*values.shape[:2], -1))
        return np.concatenate(columns, -1) if columns else None
