"""Cost limits for any SB3 algorithm that learns from a rollout buffer."""

from typing import Any

import numpy as np

from sb3_constraints.algorithms.mixin import LagrangianMixin
from sb3_constraints.callbacks.lagrangian import Charges
from sb3_constraints.core.shaping import discounted_sums


class OnPolicyLagrangianMixin(LagrangianMixin):
    """List it before an on-policy parent: ``class LagrangianA2C(OnPolicyLagrangianMixin, A2C)``."""

    rollout_buffer: Any

    def _reshape(self, charges: Charges, ends: np.ndarray) -> None:
        buffer = self.rollout_buffer
        penalty = self._penalty(charges, ends.shape)
        # SB3 has already computed GAE. It is linear in the rewards, so the penalty's share can be taken off after.
        # Steps before the buffer's own are left from a rollout that a callback cut short.
        shift = discounted_sums(penalty, ends, buffer.gamma * buffer.gae_lambda)[-buffer.buffer_size :]
        shift /= self._reward_scale()
        buffer.advantages -= shift
        buffer.returns -= shift
