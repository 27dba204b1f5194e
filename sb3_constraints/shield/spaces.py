"""Translation between Gymnasium's spaces and the flat float64 vectors that the shield computes with."""

import math
import operator
import re
from collections.abc import Mapping
from copy import deepcopy
from itertools import cycle
from operator import le
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_constraints.core.errors import InputError, check_choice
from sb3_constraints.core.parsing import as_number

MAX_OBSERVATION_SIZE = 512  # the time of a step grows with its square


class ObservationCodec:
    """Flattens a Box, or a Dict or Tuple of Boxes, to a vector.

    :param space: the observation space
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.has_parts = isinstance(space, spaces.Dict | spaces.Tuple)
        self._is_tuple = isinstance(space, spaces.Tuple)
        parts = dict(sorted(space.spaces.items())) if isinstance(space, spaces.Dict) else {"": space}
        if isinstance(space, spaces.Tuple):
            parts = {str(index): part for index, part in enumerate(space.spaces)}
        self.boxes = {key: _vector_box(key, part) for key, part in parts.items()}
        self.slices: dict[str, slice] = {}
        self.size = 0
        for key, box in self.boxes.items():
            self.slices[key] = slice(self.size, self.size + box.low.size)
            self.size += box.low.size
        if not 0 < self.size <= MAX_OBSERVATION_SIZE:
            raise InputError(
                f"The shield takes 1 to {MAX_OBSERVATION_SIZE} observation entries, and this space has {self.size}. "
                "Put the shield on a smaller state vector, inside the wrapper that enlarges it."
            )
        self.low = np.concatenate([box.low.ravel() for box in self.boxes.values()]).astype(float)
        self.high = np.concatenate([box.high.ravel() for box in self.boxes.values()]).astype(float)

    def entries(self, name: str, index: int | None, owner: str) -> list[int]:
        """The places in a state of what a key of ``owner`` names."""
        if self.has_parts and not name and str(index) in self.slices:  # a whole part of a Tuple
            name, index = str(index), None
        if self.has_parts:
            check_choice(f"observation key in {owner}", name or index, self.slices)
        elif name:
            raise InputError(f"{owner} has the key {name!r}, but the observation is a Box: use an entry's index.")
        entries = range(self.size)[self.slices[name]]
        if index is not None and not -len(entries) <= index < len(entries):
            raise InputError(
                f"{owner} index {format_key(name, index)} is outside the observation, "
                f"whose entries are numbered 0 to {len(entries) - 1}."
            )
        return list(entries) if index is None else [entries[index]]

    def encode(self, obs: Any, count: int) -> np.ndarray:
        """Copy ``count`` stacked observations, or a single one, to an array of shape ``(count, size)``."""
        try:
            if self.has_parts:
                parts = obs if self._is_tuple else [obs[key] for key in self.boxes]
                obs = np.concatenate([np.reshape(part, (count, -1)) for part in parts], axis=1)
            states = np.array(obs, dtype=float, order="C")
            if count > 1 and not self.has_parts and len(states) != count:
                raise ValueError(f"got {len(states)}")
            return states.reshape(count, self.size)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise InputError(f"Expected {count} observation(s) from {self.space}: {error}") from None

    def decode(self, states: np.ndarray) -> Any:
        """A sequence with one float64 observation for each row of ``states``."""
        if not self.has_parts:
            return states.reshape(len(states), *self.boxes[""].shape)
        parts = self.stack(states)
        return list(zip(*parts)) if self._is_tuple else [dict(zip(parts, row)) for row in zip(*parts.values())]

    def stack(self, states: np.ndarray) -> Any:
        """The inverse of :meth:`encode`: observations stacked along their first axis, as a VecEnv has them."""
        parts = {key: states[:, self.slices[key]].reshape(len(states), *box.shape) for key, box in self.boxes.items()}
        return tuple(parts.values()) if self._is_tuple else parts if self.has_parts else parts[""]


def format_key(name: str, index: int | None) -> Any:
    """The inverse of :func:`parse_key`."""
    return name if index is None else f"{name}[{index}]" if name else index


def parse_key(key: Any) -> tuple[str, int | None]:
    """The part and the index that a key such as ``2``, ``"place"`` or ``"place[2]"`` names."""
    if isinstance(key, str):
        if re.fullmatch(r"-?\d+", key):
            return "", int(key)
        indexed = re.fullmatch(r"(.+)\[(-?\d+)\]", key)
        return (indexed[1], int(indexed[2])) if indexed else (key, None)
    try:
        name, index = key if isinstance(key, tuple) else ("", key)
        return str(name), operator.index(index)
    except (TypeError, ValueError):
        raise InputError(
            f"The key of an observation entry is an index, a name or (name, index), not {key!r}."
        ) from None


def as_limit(value: Any, what: str, open_side: float) -> float:
    """A number, or ``open_side`` for None."""
    return open_side if value in (None, "None") else as_number(value, what, finite=False)


def one_of(stacked: Any, env: int) -> Any:
    """One system's observation, of any space, from those that are stacked as a VecEnv stacks them."""
    if isinstance(stacked, Mapping):
        return {key: one_of(part, env) for key, part in stacked.items()}
    return tuple(one_of(part, env) for part in stacked) if isinstance(stacked, tuple) else stacked[env]


def is_finite(obs: Any) -> bool:
    """Whether an observation of any space holds no NaN or infinity."""
    if isinstance(obs, Mapping | tuple):
        return all(map(is_finite, obs.values() if isinstance(obs, Mapping) else obs))
    return np.asarray(obs).dtype.kind != "f" or bool(np.isfinite(obs).all())


def example_of(space: spaces.Space) -> Any:
    """An observation of this space, the same every time: for a Box, the one nearest to zero."""
    if isinstance(space, spaces.Dict):
        return {key: example_of(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(example_of, space.spaces))
    if isinstance(space, spaces.Box):
        return np.zeros_like(space.low).clip(space.low, space.high)
    space = deepcopy(space)
    space.seed(0)
    return space.sample()


def _vector_box(key: str, space: spaces.Space) -> spaces.Box:
    where = f"Observation {key!r}" if key else "The observation"
    if not isinstance(space, spaces.Box):
        raise InputError(
            f"{where} is {space}, but the shield models Box observations and flat Dicts and Tuples of them. "
            "Convert it first, for example with gymnasium.wrappers.FlattenObservation."
        )
    if len(space.shape) > 2 or (len(space.shape) == 2 and space.dtype == np.uint8):
        raise InputError(
            f"{where} has shape {space.shape} and looks like an image, which the shield cannot model. "
            "Put the shield on the state vector, inside the wrapper that renders or stacks it."
        )
    return space


class ActionCodec:
    """Maps actions to *controls*: a Box to [-1, 1] in each entry, a Discrete action to a one-hot vector.

    :param space: the action space
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.is_discrete = isinstance(space, spaces.Discrete)
        if isinstance(space, spaces.Discrete):
            self.size, self.start = int(space.n), int(space.start)
            self.smallest, self.largest = np.array([[self.start], [self.start + self.size - 1]], dtype=float)
            self.half_range = np.ones(self.size)
            self.low, self.high = np.zeros(self.size), np.ones(self.size)
            self.neutral = np.full(self.size, 1 / self.size)
        elif isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            if not space.is_bounded():
                raise InputError(f"The shield needs finite action bounds to plan within, and {space} has none.")
            self.size = space.low.size
            self.shape, self.dtype = space.shape, space.dtype
            smallest, largest = space.low.ravel().astype(float), space.high.ravel().astype(float)
            self.smallest, self.largest = smallest, largest
            self._smallest, self._largest = smallest.tolist(), largest.tolist()
            self.centre = (smallest + largest) / 2
            self.half_range = np.where(largest > smallest, largest - self.centre, 1.0)
            self.low, self.high = self._scale(smallest), self._scale(largest)
            self._centres, self._half_ranges = self.centre.tolist(), self.half_range.tolist()
            self._limits = self.low.tolist(), self.high.tolist()
            # Rows spare NumPy its broadcasting set-up when the batch is one action.
            self._centre_row, self._half_range_row = self.centre[None], self.half_range[None]
            self.neutral = self._scale(np.zeros(self.size)).clip(self.low, self.high)
        else:
            raise InputError(
                f"The shield corrects floating-point Box and Discrete actions, not {space}. "
                "Convert the action space with a gymnasium.ActionWrapper."
            )

    def _scale(self, actions: np.ndarray) -> np.ndarray:
        return (actions - self.centre) / self.half_range

    def encode(self, actions: Any, count: int) -> np.ndarray:
        """Controls of shape ``(count, size)``. A Discrete action that is not finite becomes all zeros."""
        try:
            values = np.asarray(actions, dtype=float).reshape(count, 1 if self.is_discrete else self.size)
        except (ValueError, TypeError) as error:
            raise InputError(f"Expected {count} action(s) from {self.space}: {error}") from None
        if not self.is_discrete:
            return (values - self._centre_row) / self._half_range_row
        controls = np.zeros((count, self.size))
        for row, (value,) in enumerate(values.tolist()):
            if math.isfinite(value):
                if not (value.is_integer() and 0 <= value - self.start < self.size):
                    raise InputError(f"Action {value:g} is not in {self.space}.")
                controls[row, int(value) - self.start] = 1.0
        return controls

    def to_point(self, action: Any) -> np.ndarray:
        """A flat float64 copy of one action, in its own units."""
        try:
            return np.array(action, dtype=float).reshape(len(self.smallest))
        except (ValueError, TypeError) as error:
            raise InputError(f"Expected 1 action from {self.space}: {error}") from None

    def decode(self, control: np.ndarray) -> Any:
        """The action, in the space's own type, for one control."""
        if self.is_discrete:
            return np.dtype(self.space.dtype).type(self.start + control.argmax())
        # On a few numbers, plain Python is faster than NumPy.
        entries = zip(control.tolist(), self._centres, self._half_ranges, self._smallest, self._largest)
        action = np.array([min(max(c + half * x, low), high) for x, c, half, low, high in entries], self.dtype)
        return action if len(self.shape) == 1 else action.reshape(self.shape)

    def encode_masks(self, masks: Any, count: int) -> np.ndarray:
        """Boolean masks of shape ``(count, size)``, True where a choice is allowed."""
        if not self.is_discrete or np.size(masks) != count * self.size:
            raise InputError(
                f"An action mask has one entry for each Discrete action; {masks} does not fit {self.space}."
            )
        allowed = np.asarray(masks, dtype=bool).reshape(count, self.size)
        if not allowed.any(axis=1).all():
            raise InputError("An action mask forbids every action. At least one must be allowed.")
        return allowed

    def admissible(self, controls: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """``controls`` itself if all are finite, in range and allowed; otherwise a repaired copy."""
        if self.is_discrete:
            valid = np.count_nonzero(controls if masks is None else controls * masks) == len(controls)
        else:
            values, (low, high) = controls.ravel().tolist(), self._limits
            valid = all(map(le, values, cycle(high))) and all(map(le, cycle(low), values))
        if valid:
            return controls
        return np.array([self.nearest(row, None if masks is None else masks[i]) for i, row in enumerate(controls)])

    def nearest(self, control: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """The nearest control that can be executed. An entry that is not finite becomes the neutral one."""
        if self.is_discrete:
            return np.eye(self.size)[(control if mask is None else np.where(mask, control, -1.0)).argmax()]
        return np.where(np.isfinite(control), control, self.neutral).clip(self.low, self.high)

    def distance(self, action: Any, asked: Any) -> float:
        """The size of a correction in the action's units; the whole range if what was asked is not finite."""
        change = self.to_point(action) - self.to_point(asked)
        size = math.sqrt(change.dot(change))
        if self.is_discrete:
            return float(size != 0)
        return size if math.isfinite(size) else 2 * math.hypot(*self.half_range)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """``count`` uniformly random controls."""
        if self.is_discrete:
            return np.eye(self.size)[rng.integers(self.size, size=count)]
        return rng.uniform(self.low, self.high, (count, self.size))


def describe_space(space: spaces.Space) -> dict[str, Any]:
    """A supported space as plain data, for JSON."""
    if isinstance(space, spaces.Dict):
        return {"parts": {key: describe_space(part) for key, part in space.spaces.items()}}
    if isinstance(space, spaces.Tuple):
        return {"items": [describe_space(part) for part in space.spaces]}
    if isinstance(space, spaces.Box):
        return {"low": space.low.tolist(), "high": space.high.tolist(), "dtype": str(space.dtype)}
    if isinstance(space, spaces.Discrete):
        return {"n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
    raise InputError(f"The shield does not support {space}.")


def build_space(description: Mapping[str, Any]) -> spaces.Space:
    """The inverse of :func:`describe_space`."""
    if "parts" in description:
        return spaces.Dict({key: build_space(part) for key, part in description["parts"].items()})
    if "items" in description:
        return spaces.Tuple(map(build_space, description["items"]))
    if "n" in description:
        dtype = {} if description.get("dtype", "int64") == "int64" else {"dtype": description["dtype"]}
        return spaces.Discrete(description["n"], start=description["start"], **dtype)  # Gymnasium 1.1 has no dtype
    dtype = np.dtype(description["dtype"]).type
    return spaces.Box(np.array(description["low"], dtype), np.array(description["high"], dtype), dtype=dtype)
