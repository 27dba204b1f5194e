"""The shield's options, checked and converted from what YAML delivers."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pkgutil import resolve_name
from typing import Any

import numpy as np

from sb3_constraints.core.errors import InputError, check_choice
from sb3_constraints.core.parsing import as_callable, as_number

MAX_HORIZON = 200


@dataclass
class ShieldOptions:
    """Keyword arguments of :class:`Shield` and of both wrappers.

    :param horizon: steps to look ahead; by default it follows from the model
    :param margin: ``"scaled"`` carries the residual into each constraint's own units, and corrects the model at
        every step. ``"ratio"`` is the plain rule's κ r. A number, or one for each constraint value, is a fixed margin
    :param kappa: κ, the weight of the residual: 5 for ``"scaled"`` and 0.1, in the units of h, for ``"ratio"``
    :param model: ``model(obs, action) -> next_obs``, in place of the learned dynamics
    :param fallback: an action, or ``fallback(obs) -> action``, for when nothing is predicted safe
    :param residual_floor: σ_r in the plain rule's r = min(d / (σ_r + EMA[d]), r_max)
    :param max_ratio: r_max in the same formula
    :param headroom: the unannounced push, as a share of the largest action, that it keeps room for
    :param forecast: ``forecast(obs, steps) -> {entry: its values at the next steps}``, for what is known ahead and
        does not depend on the actions: schedules, references, weather
    """

    horizon: int | None = None
    margin: Any = "scaled"
    kappa: Any = None
    model: Any = None
    fallback: Any = None
    residual_floor: float = 1e-3
    max_ratio: float = 3.0
    headroom: float = 0.2
    forecast: Any = None

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "ShieldOptions":
        """Build the options from keyword arguments, naming any that is misspelt."""
        for name in options:
            check_choice("shield option", name, [field.name for field in fields(cls)])
        return cls(**options)

    def __post_init__(self) -> None:
        if self.horizon is not None:
            steps = as_number(self.horizon, "horizon")
            if not (steps.is_integer() and 1 <= steps <= MAX_HORIZON):
                raise InputError(f"horizon must be a whole number from 1 to {MAX_HORIZON}, not {self.horizon!r}.")
            self.horizon = int(steps)
        if isinstance(self.margin, str) and self.margin[:1].isalpha():
            check_choice("margin", self.margin, ("scaled", "ratio"))
        else:
            self.margin = [_non_negative("margin", value) for value in np.ravel(self.margin).tolist()]
        if self.kappa is None:
            self.kappa = 0.1 if self.margin == "ratio" else 5.0
        self.kappa = _non_negative("kappa", self.kappa)
        self.headroom = _non_negative("headroom", self.headroom)
        self.residual_floor = _non_negative("residual_floor", self.residual_floor)
        self.max_ratio = _non_negative("max_ratio", self.max_ratio)
        if self.model is not None:
            self.model = as_callable(self.model, "model")
        if self.forecast is not None:
            self.forecast = as_callable(self.forecast, "forecast")
        if isinstance(self.fallback, str) and self.fallback[:1].isidentifier():
            self.fallback = as_callable(self.fallback, "fallback")
        elif self.fallback is not None and not callable(self.fallback):
            self.fallback = [as_number(value, "fallback", finite=False) for value in np.ravel(self.fallback).tolist()]


def _non_negative(what: str, value: Any) -> float:
    number = as_number(value, what, finite=False)
    if not 0 <= number < math.inf:
        raise InputError(f"{what} must be finite and at least 0, not {value!r}.")
    return number


def import_path(function: Callable[..., Any]) -> str | None:
    """The path under which another program can import ``function``, if there is one."""
    if not inspect.isfunction(function) or function.__module__ in ("__main__", "__mp_main__"):
        return None
    path = f"{function.__module__}.{function.__qualname__}"
    try:
        return path if resolve_name(path) is function else None
    except (ImportError, AttributeError, ValueError):
        return None
