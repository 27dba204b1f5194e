"""What both shield wrappers read from, and write to, a step's ``info``."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_constraints.core.costs import STAND_IN, as_cost
from sb3_constraints.core.errors import CostError

if TYPE_CHECKING:
    from sb3_constraints.shield.engine import FilterResult, Shield

ALREADY_SHIELDED = (
    "This env already has a shield. Give one shield a list of constraints, or restore a saved one with `set_env`."
)
_PATIENCE = 2000  # steps with no cost key before it counts as missing


class ShieldInfo:
    """Labels steps for a learned boundary, and reports what the shield did.

    :param shield: the wrapper's shield
    """

    def __init__(self, shield: "Shield") -> None:
        self._shield = shield
        self._env_reports_cost = self._env_names_a_cost = False
        self._steps_without_cost = 0

    def is_unsafe(self, info: dict[str, Any], terminated: bool) -> bool:
        """The label of the state that this step led to, if the boundary is learned."""
        source = self._shield.source
        if source != "cost":
            return source == "termination" and bool(terminated)
        if "cost" in info:
            return as_cost(info["cost"], "cost") > 0
        self._steps_without_cost += 1
        boundary = self._shield.learner.boundary
        # A shield that has seen costs before may simply be avoiding them all.
        has_seen_cost = self._env_reports_cost or (boundary is not None and boundary.unsafe.count > 0)
        if self._steps_without_cost >= _PATIENCE and not has_seen_cost:
            raise CostError(
                f"The shield has no constraint, so it learns one from info['cost'], but {_PATIENCE} steps had no such "
                f"key. The last had: {sorted(map(str, info))}. Put a CostWrapper inside the shield, or pass a "
                "constraint, or constraint='termination'."
            )
        return False

    def write(self, info: dict[str, Any], result: "FilterResult", violation: bool) -> dict[str, Any]:
        """A copy of ``info`` with the shield's keys."""
        # Filling in `cost` beside a `costs` or `Cost` would hide the misspelling from the learner's own check.
        self._env_names_a_cost = self._env_names_a_cost or any("cost" in str(key).lower() for key in info)
        info = {
            **info,
            "shield_action": np.array(result.action)
            if not self._shield.actions.is_discrete
            else _to_int(result.action),
            "shield_intervened": float(result.intervened),
            "shield_correction": result.correction,
            "shield_feasible": float(result.feasible),
            "shield_margin": result.margin,
            "shield_residual": result.residual,
            "shield_violation": float(violation),
        }
        if "cost" in info:
            self._env_reports_cost = True
        elif not self._env_names_a_cost and self._shield.source != "cost":
            info["cost"], info[STAND_IN] = float(violation), 1.0
        return info


def _to_int(action: Any) -> int:
    return int(np.asarray(action).item())
