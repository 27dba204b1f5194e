"""Entries of the observation whose future the user knows, and that the model therefore leaves alone."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sb3_constraints.core.errors import InputError
from sb3_constraints.shield.functions import NotFinite, accepts, name_of
from sb3_constraints.shield.spaces import ObservationCodec, parse_key

NO_ENTRIES = np.zeros(0, dtype=np.int64)


class Forecast:
    """A user's ``f(obs, steps) -> {entry: its values at the next steps}``.

    :param function: the function
    :param observations: the observation space
    """

    def __init__(self, function: Callable[[Any, int], Any], observations: ObservationCodec) -> None:
        self._function, self._observations, self._name = function, observations, name_of(function)
        if not accepts(function, 2):
            raise InputError(f"The forecast {self._name} must take two arguments, as in f(obs, steps).")
        self.entries = NO_ENTRIES  # known from the first call
        self._keys: dict[Any, int] = {}  # how many entries each stands for

    def __call__(self, state: np.ndarray, steps: int) -> np.ndarray:
        """The values of the ``entries`` after this observation, ``(steps, entries)``."""
        (obs,) = self._observations.decode(state[None].copy())
        given = self._function(obs, steps)
        if not isinstance(given, Mapping) or not given or (self._keys and given.keys() != self._keys.keys()):
            raise InputError(
                f"The forecast {self._name} returned {given!r}. It must return a mapping with the same keys every "
                "time, such as {2: the values of entry 2 at the next steps}."
            )
        if not self._keys:
            entries = {key: self._observations.entries(*parse_key(key), "forecast") for key in given}
            self.entries = np.concatenate(list(entries.values()))
            self._keys = {key: len(each) for key, each in entries.items()}
        return np.hstack([self._columns(given[key], key, steps) for key in self._keys])

    def _columns(self, values: Any, key: Any, steps: int) -> np.ndarray:
        """A forecast that ends early is continued by its last value."""
        try:
            columns = np.asarray(values, dtype=float).reshape(-1, self._keys[key])
        except (TypeError, ValueError):
            columns = np.zeros((0, 0))
        if not columns.size or not np.isfinite(columns).all():
            raise (NotFinite if columns.size else InputError)(
                f"The forecast {self._name} gave {values!r} for {key!r}. It must give {self._keys[key]} finite "
                f"number(s) for each of the next {steps} steps."
            )
        return columns if len(columns) == steps else columns.take(np.arange(steps), axis=0, mode="clip")
