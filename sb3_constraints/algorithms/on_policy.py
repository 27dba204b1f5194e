"""Cost limits for any SB3 algorithm that learns from a rollout buffer."""

import math
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_constraints.algorithms.mixin import LagrangianMixin
from sb3_constraints.core.costs import Rollout
from sb3_constraints.core.shaping import discounted_sums
from sb3_constraints.wrappers.normalization import reward_scale

_SCALE_RATE = 0.1  # the latest rollout's weight in the critic's unit


class OnPolicyLagrangianMixin(LagrangianMixin):
    """List it before an on-policy parent: ``class LagrangianA2C(OnPolicyLagrangianMixin, A2C)``."""

    rollout_buffer: Any
    return_scale = 1.0  # the critic's unit, in the rewards that the learner gets

    def _reshape(self, rollout: Rollout) -> None:
        scale = reward_scale(self.get_vec_normalize_env())
        follows_returns = any(each.rule.scales_returns and each.history for each in self.constraints.values())
        is_gae = type(self.rollout_buffer).compute_returns_and_advantage is RolloutBuffer.compute_returns_and_advantage
        if is_gae and (follows_returns or self.return_scale != 1):
            self._rescale_critic(rollout, scale, follows_returns)
        self.constraints.penalise_advantages(self.rollout_buffer, rollout, scale * self.return_scale)

    def _rescale_critic(self, rollout: Rollout, scale: float, follows_returns: bool) -> None:
        """Move the critic's unit towards the spread of the penalised returns, and keep what it predicts, as in PopArt.

        Otherwise large rewards or a large λ would swamp it, and its gradient would crowd out the policy's.
        """
        buffer, own, earlier = self.rollout_buffer, slice(-self.rollout_buffer.buffer_size, None), self.return_scale
        # On a timeout, SB3 has added the last state's value to the stored reward.
        ends, rewards = rollout.ends[own], np.where(rollout.timeouts[own], rollout.rewards[own] / scale, buffer.rewards)
        self.return_scale, is_untrained = 1.0, not self._n_updates
        if follows_returns:
            penalised = rewards - self.constraints.penalty(rollout.step_costs)[own] / scale
            variance = float(discounted_sums(penalised, ends, buffer.gamma).var()) or earlier**2
            self.return_scale = math.sqrt(
                variance if is_untrained else (1 - _SCALE_RATE) * earlier**2 + _SCALE_RATE * variance
            )
        ratio = 1.0 if is_untrained else earlier / self.return_scale
        next_values = buffer.rewards - rewards
        next_values[:-1] += buffer.gamma * buffer.values[1:] * ~ends[:-1]
        next_values[-1] = buffer.returns[-1] - rewards[-1]
        buffer.values *= ratio
        errors = rewards / self.return_scale + ratio * next_values - buffer.values
        buffer.advantages[:] = discounted_sums(errors, ends, buffer.gamma * buffer.gae_lambda)
        buffer.returns = buffer.advantages + buffer.values
        with th.no_grad():
            for parameter in self.policy.value_net.parameters():  # type: ignore[union-attr]
                parameter *= ratio
