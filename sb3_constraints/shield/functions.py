"""What the shield needs to know of a function that a user gives."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_constraints.core.errors import InputError


class NotFinite(InputError):
    """A function has returned a value that is NaN or infinite."""


def name_of(function: Callable[..., Any]) -> str:
    """For messages."""
    return getattr(function, "__name__", repr(function))


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Whether it can be called with this many arguments. True if it does not say."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:
        pass
    return True


def as_values(results: list[Any], name: str) -> np.ndarray:
    """What the constraint of this name returned in some calls, with a row for each."""
    try:
        values = np.array(results).reshape(len(results), -1)
    except ValueError:
        values = np.array(None)
    if values.dtype.kind not in "fiu" or not values.size:
        raise InputError(
            f"The constraint {name} returned {results[0]!r}. It must return a number, or an array of one "
            "fixed length, that is ≤ 0 when safe and grows towards danger, such as `speed - limit`."
        )
    return values.astype(float, copy=False)
