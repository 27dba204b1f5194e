"""Cost limits and a learned safety shield for Stable-Baselines3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sb3_constraints import envs as envs  # registers the example tasks

if TYPE_CHECKING:
    from sb3_constraints.algorithms.contrib import LagrangianMaskablePPO as LagrangianMaskablePPO
    from sb3_constraints.algorithms.contrib import LagrangianRecurrentPPO as LagrangianRecurrentPPO
    from sb3_constraints.algorithms.contrib import LagrangianTRPO as LagrangianTRPO
    from sb3_constraints.algorithms.grpo import LagrangianGRPO as LagrangianGRPO
    from sb3_constraints.algorithms.off_policy import OffPolicyLagrangianMixin as OffPolicyLagrangianMixin
    from sb3_constraints.algorithms.on_policy import OnPolicyLagrangianMixin as OnPolicyLagrangianMixin
    from sb3_constraints.algorithms.ppo import LagrangianPPO as LagrangianPPO
    from sb3_constraints.algorithms.sac import LagrangianSAC as LagrangianSAC
    from sb3_constraints.algorithms.sac import LagrangianTQC as LagrangianTQC
    from sb3_constraints.core.limits import Limit as Limit
    from sb3_constraints.core.multipliers import MultiplierRule as MultiplierRule
    from sb3_constraints.evaluation.evaluate import evaluate_constrained_policy as evaluate_constrained_policy
    from sb3_constraints.shield.action_set.constraints import ActionRate as ActionRate
    from sb3_constraints.shield.action_set.constraints import ActionSum as ActionSum
    from sb3_constraints.shield.engine import Shield as Shield
    from sb3_constraints.shield.safe_set.constraints import Bounds as Bounds
    from sb3_constraints.wrappers.action_repeat import ActionRepeat as ActionRepeat
    from sb3_constraints.wrappers.cost import CostWrapper as CostWrapper
    from sb3_constraints.wrappers.shield import ResidualShieldWrapper as ResidualShieldWrapper
    from sb3_constraints.wrappers.vec_cost import VecCostWrapper as VecCostWrapper
    from sb3_constraints.wrappers.vec_shield import VecResidualShield as VecResidualShield

# Loaded on first use, so that `--help` and a deployed shield do not wait for torch.
_MODULES = {
    "ActionRate": "shield.action_set.constraints",
    "ActionRepeat": "wrappers.action_repeat",
    "ActionSum": "shield.action_set.constraints",
    "Bounds": "shield.safe_set.constraints",
    "Controller": "deployment.controller",
    "CostWrapper": "wrappers.cost",
    "LagrangianGRPO": "algorithms.grpo",
    "LagrangianMaskablePPO": "algorithms.contrib",
    "LagrangianPPO": "algorithms.ppo",
    "LagrangianRecurrentPPO": "algorithms.contrib",
    "LagrangianSAC": "algorithms.sac",
    "LagrangianTQC": "algorithms.sac",
    "LagrangianTRPO": "algorithms.contrib",
    "Limit": "core.limits",
    "MultiplierRule": "core.multipliers",
    "OffPolicyLagrangianMixin": "algorithms.off_policy",
    "OnPolicyLagrangianMixin": "algorithms.on_policy",
    "ResidualShieldWrapper": "wrappers.shield",
    "Shield": "shield.engine",
    "VecCostWrapper": "wrappers.vec_cost",
    "VecResidualShield": "wrappers.vec_shield",
    "evaluate_constrained_policy": "evaluation.evaluate",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
