"""Limits, and reading the ``cost_limit`` and ``cost_mode`` arguments."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass, fields, replace
from typing import Any, TypeVar

import numpy as np

from sb3_constraints.core.errors import InputError, check_choice
from sb3_constraints.core.infos import array_key
from sb3_constraints.core.modes import MODES
from sb3_constraints.core.parsing import as_number


class _Unstated(str):
    """A default mode, which gives way to ``cost_mode``."""


_SUM = _Unstated("sum")
T = TypeVar("T")


@dataclass(frozen=True)
class Limit:
    """A limit on the cost of an episode. It stands wherever a number does in ``cost_limit``.

    :param upper: the most that the mean over episodes may be
    :param lower: the least that it may be. With ``upper``, it gives a range
    :param mode: an episode's cost: ``"sum"``, ``"mean"``, ``"max"``, ``"terminal"`` or ``"probability"``.
        If it is left out, ``cost_mode`` says
    :param risk: limit each episode in place of the mean, and let at most this share of them pass the limit
    :param worst: the most that one episode can cost in that mode, the least under a lower limit, and both for a
        range. It lets a verdict on the mean be confirmed
    """

    upper: float | None = None
    _: KW_ONLY
    lower: float | None = None
    mode: str = _SUM
    risk: float | None = None
    worst: float | tuple[float, float] | None = None

    def __post_init__(self) -> None:
        for name in ("upper", "lower", "risk"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, as_number(value, f"A limit's {name}"))
        check_choice("cost_mode", self.mode, MODES)
        if not (bounds := [bound for bound in self.range if math.isfinite(bound)]):
            raise InputError("A limit needs `upper`, `lower` or both.")
        if self.range[0] >= self.range[1]:
            raise InputError(f"A limit's lower, {self.lower:g}, must be less than its upper, {self.upper:g}.")
        if self.worst is not None:
            object.__setattr__(self, "worst", self._checked_worst(self.worst, len(bounds)))
        if self.risk is not None and not 0 < self.risk < 1:
            raise InputError(f"A limit's risk is a share of episodes, above 0 and below 1, not {self.risk:g}.")
        if MODES[self.mode].is_probability:
            if self.risk is not None:
                raise InputError("A limit on a probability already bounds a share of episodes. Leave `risk` out.")
            if wrong := [bound for bound in bounds if not 0 <= bound <= 1]:
                raise InputError(f"This cost_limit is a probability, so it must be from 0 to 1, not {wrong[0]:g}.")

    def _checked_worst(self, worst: Any, ends: int) -> float | tuple[float, float]:
        values = [
            as_number(each, "A limit's worst") for each in (worst if isinstance(worst, list | tuple) else [worst])
        ]
        if len(values) != ends or (self.lower is not None and min(values) > self.lower):
            raise InputError(
                "A limit's worst is the most that one episode can cost, the least under a lower limit, and the pair "
                f"(least, most) for a range. Here it is {worst!r}."
            )
        return values[0] if ends == 1 else (min(values), max(values))

    @property
    def range(self) -> tuple[float, float]:
        """``lower`` and ``upper``, each infinite if it is not given."""
        return -math.inf if self.lower is None else self.lower, math.inf if self.upper is None else self.upper

    @property
    def needs_episode_ends(self) -> bool:
        return MODES[self.mode].needs_episode_ends or self.risk is not None

    def excess(self, costs: np.ndarray) -> np.ndarray:
        """How far each cost lies outside the limit, or 0."""
        return np.abs(costs - np.clip(costs, *self.range))

    def to_dict(self) -> dict[str, Any]:
        """The fields that were given, as YAML and JSON hold them."""
        given = [(name, list(value) if isinstance(value, tuple) else value) for name, value in asdict(self).items()]
        return {name: value for name, value in given if value is not None and not isinstance(value, _Unstated)}


CostLimit = float | Limit | Mapping[str, Any] | None
CostModes = str | Mapping[str, str]
_FIELDS = [field.name for field in fields(Limit)]


def parse_limits(cost_limit: CostLimit, cost_mode: CostModes = "sum") -> dict[str, Limit]:
    """The limit on each ``info`` key, with its mode. No ``cost_limit`` means a limit of 0 on ``"cost"``."""
    stated = stated_limits(cost_limit)
    modes = cost_mode if isinstance(cost_mode, Mapping) else dict.fromkeys(stated, cost_mode)
    for key, mode in modes.items():
        check_choice("cost_mode key", key, stated)
        check_choice("cost_mode", mode, MODES)
        if isinstance(cost_mode, Mapping) and stated[key].get("mode", mode) != mode:
            raise InputError(f"The Limit on {key!r} and cost_mode give different modes. Leave one out.")
    return {
        key: replace(Limit(**limit), mode=limit.get("mode", modes.get(key, modes.get(array_key(key), "sum"))))
        for key, limit in stated.items()
    }


def inherit(cost_limit: CostLimit, earlier: CostLimit, modes: bool = True) -> CostLimit:
    """``cost_limit``, with the earlier limits' mode and worst episode, unless it states another mode.

    A bare number moves the earlier limit's bound, and leaves all of its other fields.

    :param modes: False to leave the earlier modes and worst episodes behind
    """
    if cost_limit is None:
        return None
    before, merged = stated_limits(earlier), {}
    for key, limit in (stated := stated_limits(cost_limit)).items():
        old = before.get(key) or before.get(array_key(key)) or before.get(f"{key}[0]", {})
        old = {name: value for name, value in old.items() if modes or name not in ("mode", "worst")}
        # An entry beside its array has already taken that one's fields.
        given = limit if key != array_key(key) and array_key(key) in stated else _by_key(cost_limit)[key]
        merged[key] = _merged(given, limit, old)
    return cost_limit if merged == stated else {key: Limit(**limit) for key, limit in merged.items()}


def _merged(given: Any, limit: dict[str, Any], old: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(given, Limit | Mapping):
        return {**old, "lower" if "lower" in old and "upper" not in old else "upper": as_number(given, "A limit")}
    if limit.get("mode") not in (None, old.get("mode")):
        return limit
    same_ends = all((end in limit) == (end in old) for end in ("upper", "lower"))
    return {name: old[name] for name in ["mode", *["worst"] * same_ends] if name in old} | limit


def plain_limits(cost_limit: Any) -> Any:
    """``cost_limit`` as it was given, with a mapping in the place of each :class:`Limit`."""
    if isinstance(cost_limit, Mapping):
        return {key: plain_limits(limit) for key, limit in cost_limit.items()}
    if isinstance(cost_limit, Limit):
        return cost_limit.to_dict()
    return cost_limit.item() if isinstance(cost_limit, np.generic) else cost_limit


def stated_limits(cost_limit: CostLimit) -> dict[str, dict[str, Any]]:
    """``cost_limit`` in its plainest form: for each ``info`` key, the fields of its :class:`Limit` that were given."""
    stated = {}
    for key, limit in _by_key(cost_limit).items():
        if not isinstance(key, str):
            raise InputError(f"The keys of cost_limit name info entries, so they must be strings, not {key!r}.")
        if not isinstance(limit, Limit):
            given = limit if isinstance(limit, Mapping) else {"upper": limit}
            for name in given:
                check_choice(f"field in the limit on {key!r}:", name, _FIELDS)
            if isinstance(limit, list | tuple):
                raise InputError(
                    f"The cost_limit of {key!r} is {limit}. For a range, write {{'lower': ..., 'upper': ...}}. One "
                    f"limit serves all entries of an array, and the key '{key}[0]' gives one its own."
                )
            if given.get("lower") is None:
                as_number(given.get("upper"), f"The cost_limit of {key!r}")
            limit = Limit(**given)
        stated[key] = limit.to_dict()
    for key, given in _by_key(cost_limit).items():
        if key != array_key(key) and array_key(key) in stated:
            stated[key] = _merged(given, stated[key], stated[array_key(key)])
    return stated


def _by_key(cost_limit: CostLimit) -> Mapping[Any, Any]:
    if isinstance(cost_limit, Mapping):
        are_fields = bool({"upper", "lower"} & {*cost_limit}) and {*cost_limit} <= {*_FIELDS}
        if not are_fields or any(isinstance(value, Limit | Mapping) for value in cost_limit.values()):
            return cost_limit
    return {"cost": 0.0 if cost_limit is None else cost_limit}


def by_entry(by_key: Mapping[str, T], sizes: Mapping[str, int]) -> dict[str, T]:
    """With ``key[0]``, ``key[1]`` and so on in the place of each array's key. What is given for one entry stands."""
    entries = {}
    for key, value in by_key.items():
        for name in [f"{key}[{index}]" for index in range(sizes[key])] if key in sizes else [key]:
            entries[name] = by_key.get(name, value)
    return entries
