"""SAC with cost limits."""

from stable_baselines3 import SAC

from sb3_constraints.algorithms.off_policy import OffPolicyLagrangianMixin


class LagrangianSAC(OffPolicyLagrangianMixin, SAC):
    """SAC that keeps the mean episode cost within ``cost_limit``. The added arguments are LagrangianPPO's."""
