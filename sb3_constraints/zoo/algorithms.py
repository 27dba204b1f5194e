"""The zoo's names for the algorithms."""

from typing import Any, NamedTuple

import sb3_constraints
from sb3_constraints.core.errors import check_choice


class Algorithm(NamedTuple):
    class_name: str
    tuned_like: str  # the zoo algorithm whose search space it shares


DEFAULT_ALGORITHM = "lagrangian_ppo"
ALGORITHMS = {
    "lagrangian_ppo": Algorithm("LagrangianPPO", "ppo"),
    "lagrangian_trpo": Algorithm("LagrangianTRPO", "trpo"),
    "lagrangian_ppo_lstm": Algorithm("LagrangianRecurrentPPO", "ppo_lstm"),
    "lagrangian_ppo_mask": Algorithm("LagrangianMaskablePPO", "ppo"),
    "lagrangian_sac": Algorithm("LagrangianSAC", "sac"),
    "lagrangian_tqc": Algorithm("LagrangianTQC", "tqc"),
    "lagrangian_grpo": Algorithm("LagrangianGRPO", "ppo"),
}


def algorithm_class(algo: str) -> Any:
    """The class behind a zoo name."""
    check_choice("algorithm", algo, ALGORITHMS)
    return getattr(sb3_constraints, ALGORITHMS[algo].class_name)
