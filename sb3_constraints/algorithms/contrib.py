"""sb3-contrib's algorithms with cost limits. The added arguments are LagrangianPPO's."""

from typing import Any

from sb3_contrib import TQC, TRPO, MaskablePPO, RecurrentPPO

from sb3_constraints.algorithms.off_policy import OffPolicyLagrangianMixin
from sb3_constraints.algorithms.on_policy import OnPolicyLagrangianMixin
from sb3_constraints.wrappers.shield_state import check_shield_sees_masks


class LagrangianTRPO(OnPolicyLagrangianMixin, TRPO):
    """TRPO that keeps the mean episode cost within ``cost_limit``."""


class LagrangianRecurrentPPO(OnPolicyLagrangianMixin, RecurrentPPO):
    """PPO with an LSTM policy that keeps the mean episode cost within ``cost_limit``."""


class LagrangianMaskablePPO(OnPolicyLagrangianMixin, MaskablePPO):
    """PPO with action masks that keeps the mean episode cost within ``cost_limit``."""

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        if self.env is not None:
            check_shield_sees_masks(self.env)
        return super()._setup_learn(*args, **kwargs)


class LagrangianTQC(OffPolicyLagrangianMixin, TQC):
    """TQC that keeps the mean episode cost within ``cost_limit``."""
