"""What both shield wrappers share: their interface, and what they read from and write to a step's ``info``."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np

from sb3_constraints.core.errors import CostError, UserError
from sb3_constraints.core.infos import as_cost

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

    from sb3_constraints.shield.engine import FilterResult, Shield

ALREADY_SHIELDED = (
    "This env already has a shield. Give one shield a list of constraints, or restore a saved one with `set_env`."
)
NORMALIZED_INSIDE = (
    "The shield must see raw observations, but these are normalised by running statistics. Put the normaliser outside "
    "the shield, as in VecNormalize(VecResidualShield(venv, ...)) or NormalizeObservation(ResidualShieldWrapper(...))."
)
_BONUS = 10  # times the mean size of the other rewards
_PATIENCE = 2000  # steps with no cost key before it counts as missing


def venv_has(venv: "VecEnv", name: str) -> bool:
    """Whether the envs inside have this attribute. Adapters of batched simulators may have no ``has_attr``."""
    try:
        return venv.has_attr(name) and not venv.has_attr(f"not_{name}")  # a stub may claim to have everything
    except (AttributeError, NotImplementedError):
        return False


def needs_masks(model: Any, venv: "VecEnv") -> bool:
    """Whether this model's ``predict`` takes action masks, and these envs have them."""
    return "action_masks" in inspect.signature(model.predict).parameters and venv_has(venv, "action_masks")


class Terminations:
    """Tells a failure from reaching a goal, which ends an episode too."""

    _steps, _total = 0, 0.0

    def is_failure(self, info: Mapping[str, Any], reward: Any, terminated: bool) -> bool:
        """Call it for every step. A success has ``info["is_success"]`` or, with no such key, a large final bonus."""
        if not terminated:
            self._steps, self._total = self._steps + 1, self._total + abs(float(reward))
            return False
        return not info.get("is_success", float(reward) * self._steps > _BONUS * self._total)


class Shielded:
    """A wrapper that holds a ``shield``. Its public methods are what a VecEnv can reach through ``env_method``."""

    shield: "Shield"
    _terminations: Terminations
    _has_seen_cost = False
    _steps_without_cost = 0

    def get_shield_state(self) -> bytes:
        """See :meth:`Shield.get_state`."""
        return self.shield.get_state()

    def try_shield_state(self, state: bytes) -> Exception | None:
        """:meth:`Shield.set_state`, but it returns the error, since raising would end a SubprocVecEnv's worker."""
        try:
            self.shield.set_state(state)
        except UserError as error:
            return error
        return None

    def swap_shield_training(self, training: bool) -> bool:
        """Set ``shield.training``, and return what it was."""
        previous, self.shield.training = self.shield.training, training
        return previous

    def read_shield(self, name: str) -> Any:
        """One attribute of the shield."""
        return getattr(self.shield, name)

    def pickle_shield_arguments(self) -> bytes:
        """The constraint and the options, in a form that takes a lambda to another process."""
        return cloudpickle.dumps({"constraint": self.shield.constraint, **vars(self.shield.options)})

    def _is_unsafe(self, info: Mapping[str, Any], reward: Any, terminated: bool) -> bool:
        """The label of the state that this step led to, if the boundary is learned."""
        source = self.shield.boundary_source
        if source != "cost":
            return source == "termination" and self._terminations.is_failure(info, reward, terminated)
        if "cost" in info:
            self._has_seen_cost = True
            return as_cost(info["cost"], "cost") > 0
        self._steps_without_cost += 1
        boundary = self.shield.predictive and self.shield.predictive.learner.boundary
        # A shield that has seen costs before may simply be avoiding them all.
        if self._steps_without_cost >= _PATIENCE and not (self._has_seen_cost or (boundary and boundary.unsafe.count)):
            raise CostError(
                f"The shield has no constraint, so it learns one from info['cost'], but {_PATIENCE} steps had no such "
                f"key. The last had: {sorted(map(str, info))}. Put a CostWrapper inside the shield, or pass a "
                "constraint, or constraint='termination'."
            )
        return False

    def _report(self, info: Mapping[str, Any], result: "FilterResult", violation: bool) -> dict[str, Any]:
        """A copy of ``info`` with the shield's keys."""
        action = np.array(result.action)
        return {
            **info,
            "shield_action": int(action.item()) if self.shield.actions.is_discrete else action,
            "shield_intervened": float(result.intervened),
            "shield_correction": result.correction,
            "shield_feasible": float(result.feasible),
            "shield_margin": result.margin,
            "shield_residual": result.residual,
            "shield_violation": float(violation),
        }
