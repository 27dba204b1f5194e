"""All constraints on the action together, and the nearest action that meets them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_constraints.core.errors import InputError
from sb3_constraints.shield.action_set import polytope
from sb3_constraints.shield.action_set.constraints import ActionFunction, ActionRate, ActionSum
from sb3_constraints.shield.functions import NotFinite
from sb3_constraints.shield.spaces import ActionCodec, is_finite

_ITERATIONS, _REPAIRS = 30, 10  # linearisations of a curved h: towards the nearest point, and then into the set
_SETTLED = 1e-6  # a move, in halves of each range, that ends them
_RESTARTS = 4


class Admitted(NamedTuple):
    """The admissible action nearest to a proposal."""

    action: Any  # the proposal itself if that is admissible
    is_met: bool  # False if no action meets all the constraints
    choices: np.ndarray | None = None  # for Discrete actions, a mask of those that would do as well


class ActionSet(ABC):
    """The constraints, and each env's previous action. A *point* is an action as a flat float64 vector.

    The space's bounds and the rate always hold. If the rest cannot be met within them, it is violated least.

    :param parts: ``ActionRate``, ``ActionSum`` and functions ``h(obs, action)``
    :param actions: the action space
    :param n_envs: number of systems
    """

    def __init__(self, parts: Sequence[Any], actions: ActionCodec, n_envs: int) -> None:
        self.parts, self._actions = list(parts), actions
        self._smallest, self._largest = actions.smallest, actions.largest
        size = len(self._smallest)
        rates = [part for part in parts if isinstance(part, ActionRate)]
        sums = [part for part in parts if isinstance(part, ActionSum)]
        if len(rates) > 1:
            raise InputError("Give one ActionRate, with a max_change for each entry if they differ.")
        self.rate = self._per_entry(rates[0].max_change if rates else [math.inf], "ActionRate's max_change")
        self.has_rate = bool(rates)
        self.rows = np.array([self._per_entry(part.weights, "ActionSum's weights") for part in sums]).reshape(-1, size)
        self.lower, self.upper = np.array([part.low for part in sums]), np.array([part.high for part in sums])
        self.functions = [ActionFunction(part, actions) for part in parts if callable(part)]
        self._zero = np.zeros(size).clip(self._smallest, self._largest)
        self._initial = None
        if rates and rates[0].initial is not None:
            self._initial = self._per_entry(rates[0].initial, "ActionRate's initial")
            if (self._initial != self._initial.clip(self._smallest - 1e-6, self._largest + 1e-6)).any():
                raise InputError(f"ActionRate's initial action {rates[0].initial} is not in {actions.space}.")
        self.previous: list[np.ndarray | None] = [self._initial] * n_envs
        self.is_met = [True] * n_envs  # by each env's latest action
        self._before: dict[int, np.ndarray | None] = {}  # what preceded an action that is returned but not yet observed

    def _per_entry(self, values: list[float], what: str) -> np.ndarray:
        if len(values) not in (1, size := len(self._smallest)):
            raise InputError(f"{what} has {len(values)} numbers, but an action of {self._actions.space} has {size}.")
        return np.full(size, values, dtype=float)

    def _refuse_if(self, impossible: bool) -> None:
        if impossible:
            start = "" if self._initial is None else " within one max_change of ActionRate's initial action"
            sums = " and ".join(str(part) for part in self.parts if isinstance(part, ActionSum))
            raise InputError(f"No action of {self._actions.space}{start} meets {sums}. Give it in the action's units.")

    def values(self, obs: Any, point: np.ndarray) -> np.ndarray:
        """The values of all functions."""
        return np.concatenate([function.values([obs], point[None])[0] for function in self.functions])

    def reset(self, env: int) -> None:
        """Start an episode."""
        self.previous[env], self.is_met[env] = self._initial, True
        self._before.pop(env, None)

    def admit(self, env: int, obs: Any, action: Any, mask: np.ndarray | None = None) -> Admitted:
        """The admissible action nearest to this one. Nothing is remembered of it."""
        try:
            return self._admit(self._start(env, obs), obs, action, mask, self.functions)
        except NotFinite:
            if is_finite(obs):
                raise
            return self._admit(self.previous[env], obs, action, mask, [])._replace(is_met=False)

    def _start(self, env: int, obs: Any) -> np.ndarray | None:
        if self.previous[env] is None and self.has_rate:
            self.previous[env] = self._zero  # stands if h cannot be evaluated
            self.previous[env] = self.at_rest(obs)
        return self.previous[env]

    def at_rest(self, obs: Any) -> np.ndarray:
        """The point nearest to zero that meets all but the rate."""
        return self._actions.to_point(self._admit(None, obs, self._zero, None, self.functions).action)

    def commit(self, env: int, admitted: Admitted) -> None:
        """Take this for the env's action, until :meth:`observe` says otherwise."""
        self._before[env] = self.previous[env]
        self.previous[env], self.is_met[env] = self._actions.to_point(admitted.action), admitted.is_met

    def observe(self, env: int, obs: Any, action: Any) -> bool:
        """Take in the action that was executed, and return whether it violates."""
        point, previous = self._actions.to_point(action), self.previous[env]
        if env not in self._before or previous is None or not (point == previous).all():
            self.previous[env] = self._before.get(env, previous)
            nearest = self.admit(env, obs, action)
            ranges = np.abs(self._actions.to_point(nearest.action) - point) / np.maximum(
                self._largest - self._smallest, 1e-300
            )
            self.is_met[env] = nearest.is_met and bool(ranges.max() <= _SETTLED)
            self.previous[env] = np.where(np.isfinite(point), point, self._zero).clip(self._smallest, self._largest)
        self._before.pop(env, None)
        return not self.is_met[env]

    @abstractmethod
    def _admit(
        self, previous: np.ndarray | None, obs: Any, action: Any, mask: Any, functions: list[ActionFunction]
    ) -> Admitted:
        """:meth:`admit` under these functions. With no ``previous`` action, the rate does not count."""


class ChoiceSet(ActionSet):
    """Discrete actions. The constraints rule choices out, and the nearest by number takes the place of one."""

    def __init__(self, parts: Sequence[Any], actions: ActionCodec, n_envs: int) -> None:
        super().__init__(parts, actions, n_envs)
        self._points = np.arange(actions.start, actions.start + actions.size, dtype=float)[:, None]
        sums = self._points @ self.rows.T
        self._sums_excess = np.maximum(sums - self.upper, self.lower - sums).max(axis=1, initial=0.0)
        if self.rate[0] < 1:
            raise InputError(f"A Discrete action changes by whole levels, so ActionRate({self.rate[0]:g}) freezes it.")
        self._refuse_if(not self._admit(self._initial, None, self._zero, None, []).is_met)

    def excess(self, obs: Any, functions: list[ActionFunction]) -> np.ndarray:
        """By how much each choice violates, the rate aside."""
        excess = self._sums_excess
        for function in functions:
            excess = np.maximum(excess, function.values([obs] * len(excess), self._points).max(axis=1))
        return excess

    def _admit(
        self, previous: np.ndarray | None, obs: Any, action: Any, mask: Any, functions: list[ActionFunction]
    ) -> Admitted:
        levels, asked = self._points[:, 0], self._actions.encode(action, 1)[0]
        possible = np.ones(len(levels), dtype=bool) if mask is None else mask
        overshoot = 0 * levels if previous is None else (np.abs(levels - previous) - self.rate).clip(0)
        is_met = True
        for excess in (overshoot, self.excess(obs, functions)):  # the env's masks come first, then the rate
            least = excess[possible].min()
            possible, is_met = possible & (excess == least), is_met and bool(least == 0)
        if asked[possible].any():
            return Admitted(action, is_met, possible)
        distances = np.abs(levels - (asked @ levels if asked.any() else self._zero))
        choice = np.arange(len(levels)) == np.where(possible, distances, np.inf).argmin()
        return Admitted(self._actions.decode(choice), is_met, possible)


class BoxSet(ActionSet):
    """Box actions. Distances are in shares of each entry's range."""

    def __init__(self, parts: Sequence[Any], actions: ActionCodec, n_envs: int) -> None:
        super().__init__(parts, actions, n_envs)
        self._rounding = max(float(np.finfo(actions.dtype).eps), 1e-10)
        self._no_rate = np.full(actions.size, math.inf)
        # Rounding to the action's type must not carry it past the rate.
        self._inner_rate = self.rate - self._rounding * np.maximum(-self._smallest, self._largest)
        if self._inner_rate.min() <= 0:
            raise InputError(f"ActionRate's max_change is below the precision of {actions.space}.")
        self._refuse_if(not self._admit(self._initial, None, self._zero, None, []).is_met)
        self._solve(self._zero, self._smallest, self._largest, self.rows, self.lower, self.upper)  # compiles it now

    def _is_inside(self, point: np.ndarray, previous: np.ndarray | None) -> bool:
        start, rate = (self._zero, self._no_rate) if previous is None else (previous, self.rate)
        return polytope.is_inside(
            point, start, rate, self._smallest, self._largest, self.rows, self.lower, self.upper, self._rounding
        )

    def _admit(
        self, previous: np.ndarray | None, obs: Any, action: Any, mask: Any, functions: list[ActionFunction]
    ) -> Admitted:
        point = self._actions.to_point(action)
        if self._is_inside(point, previous) and not (functions and self.values(obs, point).max() > 0):
            return Admitted(action, True)
        low, high = self._smallest, self._largest
        if not math.isfinite(point.dot(point)):
            point = np.where(np.isfinite(point), point, self._zero)
        point = np.minimum(np.maximum(point, low), high)
        if previous is not None and self.has_rate:
            low, high = np.maximum(low, previous - self._inner_rate), np.minimum(high, previous + self._inner_rate)
        if functions:
            point, is_met = self._search(obs, point, low, high)
        else:
            point, is_met = self._solve(point, low, high, self.rows, self.lower, self.upper)[0], True
        action = point.astype(self._actions.dtype)
        is_met = is_met and self._is_inside(action.astype(float), previous)
        return Admitted(action.reshape(self._actions.shape), is_met)

    def _solve(
        self, point: np.ndarray, low: np.ndarray, high: np.ndarray, rows: np.ndarray, lower: Any, upper: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        nearest, multipliers = np.empty(len(point)), np.empty(len(rows))
        scales = self._actions.half_range
        polytope.project(point, low, high, scales, rows, lower, upper, self._rounding, nearest, multipliers)
        return nearest, multipliers

    def linearize(self, observations: Sequence[Any], points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The functions near each point, as ``rows @ action ≤ upper``: ``(count, p, m)`` and ``(count, p)``."""
        values, jacobians = zip(*(each.linearize(observations, points) for each in self.functions))
        rows = np.concatenate(jacobians, axis=1)
        return rows, (rows @ points[:, :, None])[:, :, 0] - np.concatenate(values, axis=1)

    def _tangents(self, obs: Any, point: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sums and then the functions near this point, as ``lower ≤ rows @ action ≤ upper``."""
        (rows,), (upper,) = self.linearize([obs], point[None])
        lower = np.concatenate((self.lower, upper - np.inf))
        return np.concatenate((self.rows, rows)), lower, np.concatenate((self.upper, upper))

    def _search(self, obs: Any, target: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, bool]:
        """A descent may stall where h is flat, as a product is at zero, so it starts again from elsewhere."""
        start, ends = np.minimum(np.maximum(target, low), high), []
        for attempt in range(1 + _RESTARTS):
            point, excess = self._descend(obs, target, start, low, high)
            if excess <= 0:
                return point, True
            ends.append((excess, point))
            start = np.random.default_rng(attempt).uniform(low, high)
        least = min(excess for excess, _ in ends)
        return next(point for excess, point in ends if excess <= 1.001 * least), False

    def _descend(
        self, obs: Any, target: np.ndarray, point: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Sequential quadratic programming, with one number for the curvature, as in Barzilai and Borwein's method.

        Returns the last point, and by how much it violates beyond rounding.
        """
        scales, curvature = self._actions.half_range, 1.0
        rows, lower, upper = self._tangents(obs, point)
        for _ in range(_ITERATIONS):
            nearest, multipliers = self._solve(point + (target - point) / curvature, low, high, rows, lower, upper)
            move, point, old_rows = nearest - point, nearest, rows
            rows, lower, upper = self._tangents(obs, point)
            if (curvature == 1 and (rows == old_rows).all()) or (
                length := np.square(move / scales).sum()
            ) < _SETTLED**2:
                break
            curvature = min(max(1 + curvature * multipliers @ (rows - old_rows) @ move / length, 0.3), 1e4)
        for _ in range(_REPAIRS):  # Newton steps on feasibility alone
            room = (upper - rows @ point - self._rounding * (np.abs(rows) @ np.abs(point)))[len(self.rows) :]
            if room.min() >= 0:
                break
            nearest = self._solve(point, low, high, rows, lower, upper)[0]
            if np.abs((nearest - point) / scales).max() < self._rounding / 4:
                break
            rows, lower, upper = self._tangents(obs, point := nearest)
        values, tolerance = rows @ point, 4 * self._rounding * (np.abs(rows) @ (np.abs(point) + scales))
        return point, float((np.maximum(values - upper, lower - values) - tolerance).max())


def build_action_set(parts: Sequence[Any], actions: ActionCodec, n_envs: int) -> ActionSet:
    """The kind of set that suits the action space."""
    return (ChoiceSet if actions.is_discrete else BoxSet)(parts, actions, n_envs)
