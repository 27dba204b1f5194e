"""Reading the ``cost_limit`` and ``cost_mode`` arguments."""

from collections.abc import Mapping
from typing import NamedTuple

from sb3_constraints.core.errors import InputError, check_choice
from sb3_constraints.core.modes import MODES
from sb3_constraints.core.parsing import as_number

CostLimit = float | Mapping[str, float] | None
CostModes = str | Mapping[str, str]


class Limit(NamedTuple):
    upper: float
    mode: str


def parse_limits(cost_limit: CostLimit, cost_mode: CostModes) -> dict[str, Limit]:
    """The limit and mode of each ``info`` key. No ``cost_limit`` means a limit of 0 on ``"cost"``."""
    values = cost_limit if isinstance(cost_limit, Mapping) else {"cost": 0.0 if cost_limit is None else cost_limit}
    modes = cost_mode if isinstance(cost_mode, Mapping) else dict.fromkeys(values, cost_mode)
    for key in modes:
        check_choice("cost_mode key", key, values)
    limits = {}
    for key, value in values.items():
        if not isinstance(key, str):
            raise InputError(f"The keys of cost_limit name info entries, so they must be strings, not {key!r}.")
        limit = limits[key] = Limit(as_number(value, f"The cost_limit of {key!r}"), modes.get(key, "sum"))
        check_choice("cost_mode", limit.mode, MODES)
        if MODES[limit.mode].is_probability and not 0 <= limit.upper <= 1:
            raise InputError(f"The cost_limit of {key!r} is a probability, so it must be from 0 to 1, not {value!r}.")
    return limits
