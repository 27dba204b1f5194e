"""Numbers and functions as a config spells them."""

import math
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from sb3_constraints.core.errors import InputError


def as_number(value: Any, what: str, finite: bool = True) -> float:
    """``value`` as a float, never NaN. Text is accepted because YAML reads ``1e-3`` as text."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if math.isnan(number) or (finite and math.isinf(number)):
        raise InputError(f"{what} must be a {'finite ' * finite}number, not {value!r}.")
    return number


def as_callable(value: Any, what: str) -> Callable[..., Any]:
    """``value`` itself, or the function or class that it names as ``"package.module.name"``."""
    try:
        found = resolve_name(value) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import the {what} {value!r} ({error}). Write it as package.module.name.") from error
    if not callable(found):
        raise InputError(f"The {what} must be a function, a class or the dotted path of one, not {value!r}.")
    return found
