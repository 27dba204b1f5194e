"""The rules that move a multiplier λ, which is in reward per unit of cost."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from sb3_constraints.core.errors import InputError, check_choice
from sb3_constraints.core.parsing import as_callable, as_number
from sb3_constraints.core.shaping import discounted_sums


@dataclass
class Evidence:
    """What one batch shows about one constraint. The arrays are ``(steps, envs)`` and in the user's units."""

    cost: float  # mean over the batch's episodes
    limit: float
    length: float | None  # their mean length, if the cost adds up along an episode
    rewards: np.ndarray
    step_costs: np.ndarray
    ends: np.ndarray
    gamma: float


@runtime_checkable
class MultiplierRule(Protocol):
    """What moves one constraint's λ. Subclass it, set ``value`` and write :meth:`update`; the rest has defaults.

    The constructor's arguments are the ``multiplier_kwargs``.
    """

    value: float  # λ, at least 0
    saturated: bool = False  # whether λ can rise no further
    check_share: float = 0.0  # deterministic episodes to play per training episode
    corrects_advantages: bool = False  # whether on-policy learners add the linear critic and near misses

    @abstractmethod
    def update(self, evidence: Evidence) -> None:
        """Move ``value`` once."""

    def allow_for_deterministic(self, costs: list[float], limit: float) -> None:
        """Take in the costs of the episodes that ``check_share`` asks for."""
        return None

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
    "saturated": "The multiplier is saturated: it stays at its cap and the cost stays too high, so the limit looks "
    "out of reach. Raise cost_limit, check that the cost can be avoided, or raise the `maximum` in "
    "multiplier_kwargs if you use one.",
    "oscillating": "The multiplier is oscillating, and the cost with it. Lower the `learning_rate` in "
    "multiplier_kwargs, or collect more episodes per update with a larger n_steps.",
    "deterministic": "With deterministic actions, the last check was above the limit. Confirm with "
    "evaluate_constrained_policy, then train for longer or deploy with deterministic=False.",
    "unfinished": "Training ended above the limit. Train for longer, then check with evaluate_constrained_policy.",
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
        return "The fixed multiplier is too small. Raise `initial` in multiplier_kwargs, or use multiplier='adaptive'."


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


_KNEE = 0.35  # of the natural unit; λ is linear in the pressure below it and exponential above
_CAP = 100.0  # natural units
_MOST_PENALTY = 3.0  # spreads of the discounted rewards; see _bearable
_FRESH, _LEVEL, _WANDER = 0.5, 0.2, 0.1  # the newest batch's weight in each running mean
_LEAST_MARGIN, _WANDERS_OF_MARGIN, _MOST_WANDER = 0.03, 1.5, 0.4
_RELEASE = 0.3  # how fast pressure is let off, against how fast it builds
_PATIENCE = 3  # updates; a falling cost that would reach the target within these needs no more pressure
_FORGETTING = 0.005  # per update, of the best feasible policy so far
_LEAST_GAIN, _MOST_GAIN, _BACK_OFF, _SPEED_UP = 0.3, 2.0, 0.75, 1.04


@dataclass
class Adaptive(MultiplierRule):
    """Proportional-integral control of the cost, free of the units of both reward and cost.

    With ``error = (cost − target) / size`` and ``pressure = clip(max(error, 0) + learning_rate * Σ error)``::

        λ = 0.35 * unit * (exp(pressure) − 1) * exp(min(error, 0))

    The natural ``unit`` is the spread of discounted rewards over that of discounted costs. ``size`` is the larger of
    the limit and the recent cost, so the error is defined at a limit of 0. The target lies below the limit by as much
    as the cost tends to jump up, because it is the last policy that must be feasible and not the average one.
    """

    corrects_advantages = True
    initial: float = 0.0
    learning_rate: float = 0.1
    maximum: float = math.inf
    check_share: float = 0.1
    updates: int = field(init=False, default=0)
    reward_variance: float = field(init=False, default=0.0)
    cost_variance: float = field(init=False, default=0.0)
    cost_magnitude: float = field(init=False, default=0.0)
    fresh_cost: float = field(init=False, default=0.0)
    cost_level: float = field(init=False, default=0.0)
    wander: float = field(init=False, default=0.0)  # variance of the cost about its level, relative to size
    allowance: float = field(init=False, default=0.0)  # share of the target given up for deterministic actions
    length_level: float = field(init=False, default=0.0)
    return_level: float = field(init=False, default=0.0)
    best_length: float = field(init=False, default=0.0)
    best_return: float = field(init=False, default=0.0)
    error: float = field(init=False, default=0.0)
    integral: float = field(init=False, default=0.0)
    gain: float = field(init=False, default=1.0)

    def __post_init__(self) -> None:
        self.value = min(self.initial, self.maximum)

    def update(self, evidence: Evidence) -> None:
        cost, limit = evidence.cost, evidence.limit
        self.updates += 1
        knee = _KNEE * self._natural_unit(evidence)
        if self.updates == 1:
            self.fresh_cost = self.cost_level = cost
            self.integral = math.log1p(self.value / knee)

        # Only rises count, doubled to stand for both sides: a cost that is falling is no risk.
        rise = max(cost - self.cost_level, 0) / (max(abs(limit), abs(self.cost_level), abs(cost) / 3) or 1.0)
        self.wander += _WANDER * (2 * rise**2 - self.wander)
        self.wander = min(self.wander, _MOST_WANDER**2)
        trend = _FRESH * (cost - self.fresh_cost)
        self.fresh_cost += trend
        self.cost_level += _LEVEL * (cost - self.cost_level)
        margin = _LEAST_MARGIN + _WANDERS_OF_MARGIN * math.sqrt(self.wander)
        target = limit - abs(limit) * (1 - (1 - margin) * (1 - self.allowance) * self._share_of_budget(evidence))

        # The error cannot be much above 1, so one wild batch cannot throw λ far.
        size = max(abs(limit), abs(self.fresh_cost)) or 1.0
        error = (self.fresh_cost - target) / size
        if error * self.error < 0:
            self.gain = max(self.gain * _BACK_OFF, _LEAST_GAIN)
        elif self.value > 0:
            self.gain = min(self.gain * _SPEED_UP, _MOST_GAIN)
        self.error = error

        push = cost - target
        if cost > limit and trend < 0:
            push = max(push + _PATIENCE * trend, 0)
        push = max(push, _RELEASE * push)
        most = math.log1p(min(self.maximum / knee, _CAP / _KNEE))
        self.integral = min(max(self.integral + self.gain * self.learning_rate * push / size, 0.0), most)
        kick = min(self.gain, 1) * error
        pressure = min(self.integral + max(kick, 0.0), most)
        self.saturated = pressure >= most and kick >= 0
        # A good batch only scales λ down. Were it taken off the pressure, a run of luck would drop λ to 0.
        self.value = min(knee * math.expm1(pressure) * math.exp(min(kick, 0.0)), self.maximum)
        if limit == 0 and evidence.step_costs.any():
            self.value = min(self.value, self._bearable(evidence))

    def allow_for_deterministic(self, costs: list[float], limit: float) -> None:
        """Lower the target if these deterministic episodes cost clearly more than both sampled ones and the limit."""
        surely = float(np.mean(costs) - np.std(costs) / math.sqrt(max(len(costs) - 1, 1)))
        excess = (surely - max(self.fresh_cost, limit - 0.1 * abs(limit))) / abs(limit)
        self.allowance = min(0.98 * self.allowance + min(max(excess, 0.0) / 2, 0.3), 0.9)

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.value = min(self.value, self.maximum)

    def _bearable(self, evidence: Evidence) -> float:
        """The largest λ whose penalties in this batch a critic can follow.

        Under a limit of 0, λ grows large on rare violations. If they turn frequent, it would swamp the critic, whose
        gradient then crowds out the policy's just when the policy must move.
        """
        costs = discounted_sums(evidence.step_costs, evidence.ends, evidence.gamma)
        return _MOST_PENALTY * math.sqrt((self.reward_variance or 1.0) / np.square(costs).mean())

    def _share_of_budget(self, evidence: Evidence) -> float:
        """Less than 1 when episodes have become shorter, and earn less, than under the best feasible policy so far.

        Ending early meets any per-episode limit. Without this, λ would relax while the policy slid that way.
        """
        if evidence.length is None:
            return 1.0
        weight = max(_FRESH, 1 / self.updates)
        self.length_level += weight * (evidence.length - self.length_level)
        self.return_level += weight * (evidence.length * float(evidence.rewards.mean()) - self.return_level)
        feasible = self.fresh_cost <= evidence.limit
        renewal = 1.0 if feasible and self.return_level >= self.best_return else _FORGETTING
        if self.return_level <= 0 or (not feasible and not self.best_length):
            return 1.0
        self.best_length += renewal * (self.length_level - self.best_length)
        self.best_return += renewal * (self.return_level - self.best_return)
        return min(max(self.length_level / self.best_length, self.return_level / self.best_return), 1.0) ** 2

    def _natural_unit(self, evidence: Evidence) -> float:
        rewards, costs = (
            discounted_sums(values, evidence.ends, evidence.gamma) for values in (evidence.rewards, evidence.step_costs)
        )
        self.reward_variance += (float(rewards.var()) - self.reward_variance) / self.updates
        self.cost_variance += (float(costs.var()) - self.cost_variance) / self.updates
        self.cost_magnitude += (float(np.abs(costs).mean()) - self.cost_magnitude) / self.updates
        spread = math.sqrt(self.cost_variance)
        if spread > self.cost_magnitude > 0:
            # The spread of a rare cost vanishes with its rarity. This tends to its size when it does occur.
            spread *= spread / self.cost_magnitude
        return math.sqrt(self.reward_variance or 1.0) / (spread or 1.0)


RULES: dict[str, type[MultiplierRule]] = {"adaptive": Adaptive, "ascent": Ascent, "fixed": Fixed}


def make_rule(multiplier: str | type[MultiplierRule], options: Mapping[str, Any]) -> MultiplierRule:
    """A rule from its name, its class or that class's dotted path."""
    if isinstance(multiplier, str) and "." not in multiplier:
        check_choice("multiplier", multiplier, RULES)
        build: Any = RULES[multiplier]
        options = {name: as_number(value, f"multiplier_kwargs[{name!r}]") for name, value in options.items()}
        if min(options.values(), default=0) < 0:
            raise InputError(f"multiplier_kwargs must not be negative, but they are {options}.")
    else:
        build = as_callable(multiplier, "multiplier")
    for name in options:
        check_choice("multiplier option", name, inspect.signature(build).parameters)
    if not (isinstance(rule := build(**options), MultiplierRule) and hasattr(rule, "value")):
        raise InputError(f"The multiplier {multiplier!r} must subclass MultiplierRule, and set `value` at once.")
    return rule
