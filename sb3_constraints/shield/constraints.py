"""Sorts what a user gives as ``constraint`` into constraints on the state and on the action."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from sb3_constraints.core.errors import InputError
from sb3_constraints.core.parsing import as_callable
from sb3_constraints.shield.action_set.constraints import ActionRate, ActionSum, from_config
from sb3_constraints.shield.functions import accepts, name_of
from sb3_constraints.shield.safe_set.constraints import Bounds

_SOURCES = ("cost", "termination")


class Constraints(NamedTuple):
    """The items of a ``constraint``, with functions imported."""

    on_state: list[Any] | str  # or what the boundary is learned from
    on_action: list[Any]


def sort_constraints(constraint: Any) -> Constraints:
    """A function is on the action if it needs two arguments."""
    items = constraint if isinstance(constraint, list | tuple) else ["cost" if constraint is None else constraint]
    if not items:
        raise InputError("The list of constraints is empty. Omit `constraint` to learn it from info['cost'].")
    on_state: list[Any] = []
    on_action: list[Any] = []
    for item in map(from_config, items):
        if isinstance(item, Bounds | Mapping) or (isinstance(item, str) and item in _SOURCES):
            on_state.append(item)
        elif isinstance(item, ActionRate | ActionSum):
            on_action.append(item)
        elif isinstance(item, str) and not re.search("[.:]", item):
            raise InputError(
                f"Unknown constraint {item!r}. Give 'termination' or 'cost' to learn the boundary from those, "
                "or a function's dotted path."
            )
        elif isinstance(function := as_callable(item, "constraint"), type):
            raise InputError(f"The constraint {name_of(function)} is a class. Call it with its arguments.")
        elif accepts(function, 1):
            on_state.append(function)
        elif accepts(function, 2):
            on_action.append(function)
        else:
            raise InputError(f"The constraint {name_of(function)} must be h(obs) or h(obs, action).")
    if sources := [item for item in on_state if isinstance(item, str)]:
        if len(on_state) > 1:
            raise InputError(f"A boundary learned from {sources[0]!r} can stand only beside constraints on the action.")
        return Constraints(sources[0], on_action)
    return Constraints(on_state, on_action)
