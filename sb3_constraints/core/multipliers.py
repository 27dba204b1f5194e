"""The rules that move a multiplier λ, which is in reward per unit of cost."""

import inspect
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np


@dataclass
class Evidence:
    """What one rollout shows about one constraint. The arrays are ``(steps, envs)`` and in the user's units.

    The cost must be at most the limit. So under a lower limit both have their signs turned, and under a risk the cost
    is the share of episodes that pass the limit.
    """

    cost: float  # of an episode with sampled actions
    trend: float  # what the policy is about to add to that, or has added since the rollouts that it is a mean over
    limit: float
    standard_error: float  # of that cost, or 0 if it is not known
    deterministic_excess: float  # the share of their cost that deterministic episodes clearly add; see ``check_share``
    length: float | None  # of an episode, if its cost grows with that
    room: float  # how far below the limit the middle of a range lies; otherwise infinite
    aim: float  # the share of the limit to aim at, before any margin
    share_of_episode: float  # the rollout's steps over an episode's, and at most 1
    gamma: float
    rewards: np.ndarray
    step_costs: np.ndarray
    ends: np.ndarray
    terminations: np.ndarray  # the ends that are no timeouts
    is_partial: bool  # no episode has ended yet, so the cost and the length are those so far
    is_replayed: bool = False  # whether λ reaches the policy late, through a critic that learns from a replay buffer


@runtime_checkable
class MultiplierRule(Protocol):
    """What moves one constraint's λ. Subclass it, set ``value`` and write :meth:`update`; the rest has defaults.

    The constructor's arguments are the ``multiplier_kwargs``.
    """

    value: float  # λ, at least 0
    saturated: bool = False  # whether λ can rise no further
    check_share: float = 0.0  # of training's episodes, to be played with deterministic actions near the limit
    is_continuous: bool = False  # whether to be updated after every rollout, even if no episode has ended in it
    scales_returns: bool = False  # whether an on-policy learner's critic works in a running unit of the returns

    @abstractmethod
    def update(self, evidence: Evidence) -> None:
        """Move ``value`` once."""

    def state(self) -> dict[str, Any]:
        """What to save: ``value``, and every other attribute but the constructor's arguments."""
        options = inspect.signature(type(self)).parameters
        return {name: part for name, part in vars(self).items() if name not in options} | {"value": self.value}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Carry on from :meth:`state`, or from just the ``value`` that another rule had reached."""
        options = inspect.signature(type(self)).parameters
        vars(self).update({name: part for name, part in state.items() if name == "value" or name not in options})

    def advice(self, trouble: str) -> str:
        """What to tell the user about lasting ``trouble``."""
        return _ADVICE[trouble]


_ADVICE = {
    "gave up": "The limit is met, but the return is hardly above an untrained policy's, so the policy may have "
    "given up the task. Loosen cost_limit, or raise ent_coef and train for longer.",
    "saturated": "The multiplier is saturated: it stays at its cap and the limit is still not met. Early in a run that "
    "can pass as the policy learns. If model.diagnosis still says so at the end, the limit looks out of reach. Loosen "
    "cost_limit, check that the actions can move the cost, or raise the `maximum` in multiplier_kwargs if you use one.",
    "oscillating": "The multiplier is oscillating, and the cost with it. Lower the `learning_rate` in "
    "multiplier_kwargs, or collect more episodes per update with a larger n_steps.",
    "deterministic": "With deterministic actions, the last check did not meet the limit. Confirm with "
    "evaluate_constrained_policy, then train for longer or deploy with deterministic=False.",
    "unfinished": "Training ended outside the limit. Train for longer, then check with evaluate_constrained_policy.",
}


@dataclass
class Fixed(MultiplierRule):
    """λ stays at ``initial``."""

    initial: float = 1.0
    saturated = True

    def __post_init__(self) -> None:
        self.value = self.initial

    def update(self, evidence: Evidence) -> None:
        pass

    def restore(self, state: Mapping[str, Any]) -> None:
        pass

    def advice(self, trouble: str) -> str:
        change = "too large. Lower" if trouble == "gave up" else "too small. Raise"
        return f"The fixed multiplier is {change} `initial` in multiplier_kwargs, or use multiplier='adaptive'."


@dataclass
class Ascent(MultiplierRule):
    """The plain rule: ``λ ← clip(λ + learning_rate * (cost − limit), 0, maximum)``."""

    initial: float = 0.0
    learning_rate: float = 0.01
    maximum: float = 100.0

    def __post_init__(self) -> None:
        self.value = min(self.initial, self.maximum)

    def update(self, evidence: Evidence) -> None:
        value = max(self.value + self.learning_rate * (evidence.cost - evidence.limit), 0.0)
        # Rounding in the running sum must not cost an extra update on the way to the cap.
        self.saturated = value >= self.maximum * (1 - 1e-12)
        self.value = self.maximum if self.saturated else value

    def restore(self, state: Mapping[str, Any]) -> None:
        self.value = min(state["value"], self.maximum)
