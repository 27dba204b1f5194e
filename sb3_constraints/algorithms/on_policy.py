"""Cost limits for any SB3 algorithm that learns from a rollout buffer."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs

from sb3_constraints.algorithms.mixin import LagrangianMixin
from sb3_constraints.core.costs import Rollout
from sb3_constraints.wrappers.normalization import moments, reward_scale

_LARGEST_OBSERVATION = 1024  # entries; distances between images say little, and would take much memory


class OnPolicyLagrangianMixin(LagrangianMixin):
    """List it before an on-policy parent: ``class LagrangianA2C(OnPolicyLagrangianMixin, A2C)``."""

    rollout_buffer: Any

    def _reshape(self, rollout: Rollout) -> None:
        scale = reward_scale(self.get_vec_normalize_env())
        self.constraints.penalise_advantages(self.rollout_buffer, rollout, scale, self._flat_observations)

    def _flat_observations(self) -> np.ndarray | None:
        """The buffer's observations as ``(steps, envs, size)``, without any large parts. None if nothing is left."""
        space, stored = self.observation_space, self.rollout_buffer.observations
        parts = space.spaces if isinstance(space, spaces.Dict) else {"": space}
        # Remembered observations must not move with VecNormalize's statistics. Stacked frames no longer match them.
        normalizer: Any = self.get_vec_normalize_env()
        columns = []
        for key, part in parts.items():
            if spaces.flatdim(part) > _LARGEST_OBSERVATION:
                continue
            values = stored[key] if isinstance(stored, dict) else stored
            if (scale := moments(normalizer).get(key)) is not None and scale.mean.shape == part.shape:
                values = values * np.sqrt(scale.var + normalizer.epsilon) + scale.mean
            encoded: Any = preprocess_obs(th.from_numpy(values).flatten(0, 1), part)
            columns.append(encoded.numpy().reshape(*values.shape[:2], -1))
        return np.concatenate(columns, -1) if columns else None
