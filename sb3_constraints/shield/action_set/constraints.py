"""The constraints on the action that a user can give."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_constraints.core.errors import InputError, check_choice
from sb3_constraints.core.parsing import as_number
from sb3_constraints.shield.functions import NotFinite, as_values, name_of
from sb3_constraints.shield.spaces import ActionCodec, as_limit

_STEP = 1e-4  # of half an entry's range, for forward differences


@dataclass
class ActionRate:
    """A cap on how much the action may change from one step to the next, such as ``ActionRate(0.2)``.

    :param max_change: in the action's units: one number, or one for each entry, where ``None`` leaves that entry
        free. Discrete choices count as levels
    :param initial: the action that stands before an episode's first. By default, the one nearest to zero that the
        other constraints allow
    """

    max_change: Any
    initial: Any = None

    def __post_init__(self) -> None:
        self.max_change = [as_limit(each, "ActionRate's max_change", math.inf) for each in _flat(self.max_change)]
        if not 0 < min(self.max_change, default=0) < math.inf:
            raise InputError(f"ActionRate needs a max_change above 0, for at least one entry, not {self.max_change}.")
        if self.initial is not None:
            self.initial = [as_number(each, "ActionRate's initial") for each in _flat(self.initial)]


@dataclass
class ActionSum:
    """Limits on a sum of the action's entries. ``ActionSum(1, 1)`` makes them add up to 1.

    :param low: the least sum, or None
    :param high: the largest sum, or None
    :param weights: a factor for each entry, 1 by default. ``ActionSum(high=-2, weights=[1, -1])`` keeps the first
        entry at least 2 below the second
    """

    low: Any = None
    high: Any = None
    weights: Any = None

    def __post_init__(self) -> None:
        self.low, self.high = (
            as_limit(self.low, "ActionSum's low", -math.inf),
            as_limit(self.high, "ActionSum's high", math.inf),
        )
        if self.low > self.high or (math.isinf(self.low) and math.isinf(self.high)):
            raise InputError(f"ActionSum needs low ≤ high and at least one finite side, not ({self.low}, {self.high}).")
        self.weights = [as_number(each, "A weight") for each in _flat(1 if self.weights is None else self.weights)]
        if not any(self.weights):
            raise InputError("ActionSum needs at least one weight that is not 0.")


KINDS: dict[str, type[ActionRate | ActionSum]] = {"ActionRate": ActionRate, "ActionSum": ActionSum}


def from_config(item: Any) -> Any:
    """``{"ActionRate": 0.2}``, ``{"ActionSum": [1, 1]}`` or a mapping of arguments there, as the object it spells."""
    if not isinstance(item, Mapping) or not KINDS.keys() & item.keys():
        return item
    if len(item) > 1:
        raise InputError(f"Write each of {list(item)} as its own item in the list of constraints.")
    ((name, value),) = item.items()
    if isinstance(value, Mapping):
        for argument in value:
            check_choice(f"argument of {name}", argument, list(KINDS[name].__dataclass_fields__))
        return ActionRate(**{"max_change": None, **value}) if name == "ActionRate" else ActionSum(**value)
    if name == "ActionRate":
        return ActionRate(value)
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise InputError(f"ActionSum takes [low, high], or a mapping of low, high and weights, not {value!r}.")
    return ActionSum(*value)


def _flat(values: Any) -> list[Any]:
    return np.ravel(np.array(values, dtype=object)).tolist()


class ActionFunction:
    """A user's ``h(obs, action)``, differentiated numerically along the action."""

    def __init__(self, function: Callable[[Any, Any], Any], actions: ActionCodec) -> None:
        self.function, self._actions, self._name = function, actions, name_of(function)
        self._jacobian: np.ndarray | None = None
        # Unequal weights, so that changes of the Jacobian do not cancel along this direction.
        self._probe = _STEP * actions.half_range * np.random.default_rng(0).uniform(0.5, 1.0, actions.size)

    def values(self, observations: Sequence[Any], points: np.ndarray) -> np.ndarray:
        """h for each observation and row of ``points``, ``(count, p)``."""
        actions = self._actions
        given = points[:, 0].astype(int).tolist() if actions.is_discrete else points.reshape(-1, *actions.shape).copy()
        try:
            values = as_values(list(map(self.function, observations, given)), self._name)
        except (IndexError, KeyError) as error:
            raise InputError(
                f"The constraint {self._name} reads outside the observation, or the action {actions.space}: {error!r}"
            ) from error
        if not math.isfinite(values.sum()):
            row = np.isfinite(values).all(axis=1).argmin()
            raise NotFinite(
                f"The constraint {self._name} returned {values[row]} for {observations[row]} and {given[row]}. "
                "It must be finite, never NaN, for every action in the space."
            )
        return values

    def linearize(self, observations: Sequence[Any], points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """h and its Jacobians. One more call shows whether the last Jacobian still holds, as when h is linear."""
        probes, count = np.where(points > self._actions.centre, -self._probe, self._probe), len(points)
        both = self.values([*observations, *observations], np.concatenate((points, points + probes)))
        values, last = both[:count], self._jacobian
        if last is None:
            last = np.full((values.shape[1], points.shape[1]), np.nan)
        holds = (np.abs(both[count:] - values - probes @ last.T) <= 1e-7 * (np.abs(last) @ self._probe)).all(axis=1)
        jacobians = last[None].repeat(count, axis=0)
        for row in () if holds.all() else np.flatnonzero(~holds).tolist():
            moved = self.values([observations[row]] * len(self._probe), points[row] + np.diag(probes[row]))
            self._jacobian = jacobians[row] = (moved - values[row]).T / probes[row]
        return values, jacobians
