"""Limits, and reading the ``cost_limit`` and ``cost_mode`` arguments."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass, fields, replace
from typing import Any

import numpy as np

from sb3_constraints.core.errors import InputError, check_choice
from sb3_constraints.core.modes import MODES
from sb3_constraints.core.parsing import as_number


class _Unstated(str):
    """A default mode, which gives way to ``cost_mode``."""


_SUM = _Unstated("sum")


@dataclass(frozen=True)
class Limit:
    """A limit on the mean cost of an episode. It stands wherever a number does in ``cost_limit``.

    :param upper: the limit
    :param mode: an episode's cost: ``"sum"``, ``"mean"``, ``"max"``, ``"terminal"`` or ``"probability"``.
        If it is left out, ``cost_mode`` says
    :param worst: the most that one episode can cost, in that mode. It lets a verdict be confirmed
    """

    upper: float
    _: KW_ONLY
    mode: str = _SUM
    worst: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "upper", as_number(self.upper, "A cost_limit"))
        if self.worst is not None:
            object.__setattr__(self, "worst", as_number(self.worst, "A limit's worst"))
        check_choice("cost_mode", self.mode, MODES)
        if MODES[self.mode].is_probability and not 0 <= self.upper <= 1:
            raise InputError(f"This cost_limit is a probability, so it must be from 0 to 1, not {self.upper:g}.")

    def to_dict(self) -> dict[str, Any]:
        """The fields that were given, as YAML and JSON hold them."""
        given = asdict(self).items()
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
        key: replace(Limit(**limit), mode=limit.get("mode", modes.get(key, "sum"))) for key, limit in stated.items()
    }


def inherit(cost_limit: CostLimit, earlier: CostLimit) -> CostLimit:
    """``cost_limit``, with the mode and the worst episode of the earlier limits, unless it states another mode."""
    if cost_limit is None:
        return None
    stated, before = stated_limits(cost_limit), stated_limits(earlier)
    merged = {
        key: before[key] | limit if key in before and limit.get("mode") in (None, before[key].get("mode")) else limit
        for key, limit in stated.items()
    }
    return cost_limit if merged == stated else {key: Limit(**limit) for key, limit in merged.items()}


def plain_limits(cost_limit: Any) -> Any:
    """``cost_limit`` as it was given, with a mapping in the place of each :class:`Limit`."""
    if isinstance(cost_limit, Mapping):
        return {key: plain_limits(limit) for key, limit in cost_limit.items()}
    if isinstance(cost_limit, Limit):
        return cost_limit.to_dict()
    return cost_limit.item() if isinstance(cost_limit, np.generic) else cost_limit


def stated_limits(cost_limit: CostLimit) -> dict[str, dict[str, Any]]:
    """``cost_limit`` in its plainest form: for each ``info`` key, the fields of its :class:`Limit` that were given."""
    by_key: Any = cost_limit
    if not isinstance(cost_limit, Mapping) or ("upper" in cost_limit and set(cost_limit) <= set(_FIELDS)):
        by_key = {"cost": 0.0 if cost_limit is None else cost_limit}
    stated = {}
    for key, limit in by_key.items():
        if not isinstance(key, str):
            raise InputError(f"The keys of cost_limit name info entries, so they must be strings, not {key!r}.")
        if not isinstance(limit, Limit):
            given = limit if isinstance(limit, Mapping) else {"upper": limit}
            for name in given:
                check_choice(f"field in the limit on {key!r}:", name, _FIELDS)
            limit = Limit(**{**given, "upper": as_number(given.get("upper"), f"The cost_limit of {key!r}")})
        stated[key] = limit.to_dict()
    return stated
