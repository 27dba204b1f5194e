"""The safe set, as values h(x) that are all ≤ 0 inside it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from sb3_constraints.core.errors import InputError
from sb3_constraints.shield.differences import difference_steps, forward_differences
from sb3_constraints.shield.functions import as_values, name_of
from sb3_constraints.shield.spaces import ObservationCodec, as_limit, format_key, parse_key


class Bounds:
    """Limits on observation entries, such as ``Bounds({2: (-6.0, 6.0)})``.

    :param limits: ``{index: (low, high)}``, where ``None`` leaves a side open. For a Dict observation, a key is
        ``"name"`` for all entries of that part, or ``"name[2]"`` or ``("name", 2)`` for one. The parts of a Tuple
        are named by their places
    """

    def __init__(self, limits: Mapping[Any, Sequence[Any]]) -> None:
        if not isinstance(limits, Mapping) or not limits:
            raise InputError(f"Bounds takes a mapping such as {{2: (-6.0, 6.0)}}, not {limits!r}.")
        self.limits = [(*parse_key(key), *_parse_pair(key, pair)) for key, pair in limits.items()]

    def __repr__(self) -> str:
        return f"Bounds({self.to_dict()})"

    def to_dict(self) -> dict[Any, tuple[float, float]]:
        """A mapping from which these bounds can be rebuilt, after a trip through JSON too."""
        return {format_key(name, index): (low, high) for name, index, low, high in self.limits}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bounds) and set(self.limits) == set(other.limits)

    def rows(self, codec: ObservationCodec) -> Iterator[tuple[int, float, float]]:
        """``(entry, sign, limit)`` for each closed side, where h = sign × (state[entry] − limit)."""
        for name, index, low, high in self.limits:
            chosen = codec.entries(name, index, "Bounds")
            self._check_reachable(format_key(name, index), low, high, codec.low[chosen].min(), codec.high[chosen].max())
            for entry in chosen:
                yield from ((entry, sign, limit) for sign, limit in ((-1.0, low), (1.0, high)) if math.isfinite(limit))

    def _check_reachable(self, key: Any, low: float, high: float, least: float, most: float) -> None:
        """Refuse limits that an entry in [least, most] can never cross, or never meet: they are in other units."""
        sides = [side for side in (low, high) if math.isfinite(side)]
        inside = [side for side in sides if least < side < most and not _is_edge(side, least, most)]
        beyond = [side for side in sides if side not in inside and not _is_edge(side, least, most)]
        # One side inside shows that the units are right, unless it is 0, which is the same in any unit.
        if not inside or (beyond and not any(inside)):
            raise InputError(
                f"Bounds for {key!r} are ({low:g}, {high:g}), but the observation space keeps that entry within "
                f"[{least:g}, {most:g}], so it can never cross {(beyond or sides)[-1]:g}. Give the limits in the "
                "observation's own units, with None for an open side, or put the shield inside the wrapper that "
                "rescales. If the entry does leave that range, correct the env's observation_space."
            )


class SavedBounds(Bounds):
    """Bounds from a file, which opens whatever they are."""

    def _check_reachable(self, key: Any, low: float, high: float, least: float, most: float) -> None:
        pass


def _is_edge(side: float, least: float, most: float) -> bool:
    return any(math.isclose(side, edge, rel_tol=1e-6) for edge in (least, most))  # a space is often float32


def _parse_pair(key: Any, pair: Any) -> tuple[float, float]:
    if not isinstance(pair, list | tuple | np.ndarray) or len(pair) != 2:
        raise InputError(f"Bounds for {key!r} must be a pair (low, high), written [low, high] in YAML, not {pair!r}.")
    low, high = (
        as_limit(side, f"The bound on {key!r}", open_side) for side, open_side in zip(pair, (-math.inf, math.inf))
    )
    if low >= high or (math.isinf(low) and math.isinf(high)):
        raise InputError(f"Bounds for {key!r} need low < high and at least one finite side, not {pair!r}.")
    return low, high


class SafeSet(Protocol):
    """What the planner needs of a safe set. ``states`` has shape ``(count, n)``."""

    def values(self, states: np.ndarray) -> np.ndarray:
        """h, of shape ``(count, p)``."""

    def linearize(self, states: np.ndarray, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """h and its gradient, ``(count, p, n)`` or ``(1, p, n)`` if constant. ``spread`` scales any differences."""


class BoundsConstraint:
    """:class:`Bounds` on a particular observation space."""

    def __init__(self, bounds: Bounds, codec: ObservationCodec) -> None:
        self.bounds = bounds
        entries, signs, limits = zip(*bounds.rows(codec))
        self.entries, self.signs, self.limits = np.array(entries), np.array([signs]), np.array([limits])
        self._gradient = (np.eye(codec.size)[self.entries] * self.signs.T)[None]

    def values(self, states: np.ndarray) -> np.ndarray:
        return (states.take(self.entries, axis=1) - self.limits) * self.signs

    def linearize(self, states: np.ndarray, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.values(states), self._gradient


class FunctionConstraint:
    """A user's ``h(obs)``, differentiated numerically along the entries that it is seen to read."""

    def __init__(self, function: Callable[[Any], Any], codec: ObservationCodec) -> None:
        self.function = function
        self._codec = codec
        self._name = name_of(function)
        self._reads = np.zeros(codec.size, dtype=bool)
        self._spread = self._steps = self._other_step = np.zeros(0)

    def _call(self, states: np.ndarray) -> np.ndarray:
        try:
            results = list(map(self.function, self._codec.decode(states.copy())))
        except (IndexError, KeyError) as error:
            raise InputError(
                f"The constraint {self._name} reads outside the observation {self._codec.space}: {error!r}"
            ) from error
        return as_values(results, self._name)

    def values(self, states: np.ndarray) -> np.ndarray:
        values = self._call(states)
        if not math.isfinite(values.sum()):
            # A prediction may stray outside the observation space, where an arccos, say, is undefined.
            broken = ~np.isfinite(values).all(axis=1)
            values[broken] = self._call(states[broken].clip(self._codec.low, self._codec.high))
            for state, row in zip(self._codec.decode(states[broken]), values[broken]):
                if not np.isfinite(row).all():
                    raise InputError(
                        f"The constraint {self._name} returned {row} for {state}. It must be finite, never NaN, "
                        "all over the observation space: the shield also calls it on predicted observations."
                    )
        return values

    def linearize(self, states: np.ndarray, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if spread is not self._spread:
            self._find_entries(states, spread)
        values, gradients = forward_differences(self.values, states, self._steps)
        # One call at the riskiest point shows whether h has begun to read another entry.
        riskiest = int(values.argmax()) // values.shape[1]
        if (self.values(states[riskiest : riskiest + 1] + self._other_step) != values[riskiest]).any():
            self._find_entries(states[riskiest : riskiest + 1], spread)
            values, gradients = forward_differences(self.values, states, self._steps)
        return values, gradients

    def _find_entries(self, states: np.ndarray, spread: np.ndarray) -> None:
        steps = difference_steps(spread)
        self._reads |= forward_differences(self.values, states, steps)[1].any(axis=(0, 1))
        self._spread, self._steps = spread, steps[np.r_[True, self._reads]]
        # Unequal weights, so that the changes do not cancel in a difference of entries.
        self._other_step = steps.sum(axis=0) * ~self._reads * np.sqrt(np.arange(1, len(spread) + 1))


class GivenConstraint:
    """All of the ``Bounds`` and functions that a user gave, as one constraint.

    :param constraint: ``Bounds`` or a mapping, a function, or a list of these
    :param codec: the observation space
    """

    def __init__(self, constraint: Any, codec: ObservationCodec) -> None:
        items = constraint if isinstance(constraint, list | tuple) else [constraint]
        self.parts = [_build_part(item, codec) for item in items]

    def values(self, states: np.ndarray) -> np.ndarray:
        if len(self.parts) == 1:
            return self.parts[0].values(states)
        return np.hstack([part.values(states) for part in self.parts])

    def linearize(self, states: np.ndarray, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if len(self.parts) == 1:
            return self.parts[0].linearize(states, spread)
        values, gradients = zip(*(part.linearize(states, spread) for part in self.parts))
        per_state = [np.broadcast_to(gradient, (len(states), *gradient.shape[1:])) for gradient in gradients]
        return np.hstack(values), np.ascontiguousarray(np.concatenate(per_state, axis=1))


def _build_part(item: Any, codec: ObservationCodec) -> BoundsConstraint | FunctionConstraint:
    if isinstance(item, Bounds | Mapping):
        return BoundsConstraint(item if isinstance(item, Bounds) else Bounds(item), codec)
    return FunctionConstraint(item, codec)
