"""Reading costs from a step's infos: a dict for each env, or arrays from a batched simulator."""

import math
import re
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sb3_constraints.core.errors import CostError
from sb3_constraints.core.modes import CostMode

FRAMES = "frames"  # from ActionRepeat: for each number or array in the info, its value at every frame of the step
RESET_STEP = "reset_step"  # true on a step that a simulator spent on resetting, and that belongs to no episode
Infos = Sequence[Mapping[str, Any]]
MOST_ENTRIES = 256  # of an array cost, since each gets a multiplier
ENTRY = re.compile(r"(.+)\[(\d+)\]")  # of an array cost


class ArrayCostError(CostError):
    """A cost has several entries where one number was expected."""

    key: str
    size: int


def as_cost(value: Any, key: str) -> float:
    """A Python, NumPy, boolean or one-element cost as a finite float."""
    if type(value) is float and math.isfinite(value):
        return value
    return float(as_costs(value, key, 1)[0])


def as_costs(values: Any, key: str, n_envs: int) -> np.ndarray:
    """One finite float for each env."""
    if (table := as_cost_table(values, key, n_envs)).shape[1] > 1:
        error = ArrayCostError(
            f"The cost {key!r} has {table.shape[1]} entries here, where it must be one number. "
            "Report it with the same shape at every step."
        )
        error.key, error.size = key, table.shape[1]
        raise error
    return table[:, 0]


def as_cost_table(values: Any, key: str, n_envs: int) -> np.ndarray:
    """``(envs, entries)`` finite floats."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or not array.size or (n_envs not in (1, array.size, *array.shape[:1])):
        raise CostError(
            f"The cost {key!r} must be one number or an array{' for each env' * (n_envs > 1)}, "
            f"but the env gave {values!r}."
        )
    if array.size > MOST_ENTRIES * n_envs:
        raise CostError(f"The cost {key!r} has more than {MOST_ENTRIES} entries. Limit their sum or their largest.")
    if not (finite := np.isfinite(array)).all():
        raise CostError(
            f"The cost {key!r} is {array[~finite][0]}. Make the env or the cost function return a finite number."
        )
    return array.astype(float).reshape(n_envs, -1)


def as_reported(value: Any, key: str) -> float | np.ndarray:
    """What a cost function has returned, as a finite float or a flat array of them."""
    if type(value) is float and math.isfinite(value):
        return value
    entries = as_cost_table(value, key, 1)[0]
    return entries if entries.size > 1 else float(entries[0])


def array_key(name: str) -> str:
    """``"torque"`` for ``"torque[2]"``. Any other name stays."""
    return entry[1] if (entry := ENTRY.fullmatch(name)) else name


def _entries(values: Any, entry: re.Match[str], n_envs: int) -> np.ndarray:
    """Each env's value of the entry ``key[i]``."""
    if (table := as_cost_table(values, entry[1], n_envs)).shape[1] <= int(entry[2]):
        raise CostError(
            f"There is a limit on {entry[0]!r}, but the cost {entry[1]!r} has a size of {table.shape[1]} here. "
            "Report it with the same shape at every step."
        )
    return table[:, int(entry[2])]


class BatchedInfos(Sequence[dict[str, Any]]):
    """The infos of all envs. ``infos[3]`` is one env's dict, built on demand, and ``infos["speed"]`` an array.

    :param columns: as in a Gymnasium vector env: an array by key and, under ``_key``, which envs have that key
    :param rows: dicts that the columns are laid over
    """

    def __init__(self, n_envs: int, columns: Mapping[str, Any], rows: Infos = ()) -> None:
        self.columns, self._n_envs, self.rows = dict(columns), n_envs, rows
        self._built: dict[int, dict[str, Any]] = {}  # kept, since wrappers write to them
        self.cast: dict[str, set[bool]] = {}  # for each column that took its first env's type: was that ever a float?

    def __len__(self) -> int:
        return self._n_envs

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self._column(index) if index in self.columns else np.array([info[index] for info in self.rows])
        if isinstance(index, slice):
            return [self[env] for env in range(self._n_envs)[index]]
        if (env := range(self._n_envs)[index]) not in self._built:
            self._built[env] = {**(self.rows[env] if self.rows else {}), **_row(self.columns, env, self._n_envs)}
        return self._built[env]

    def __setitem__(self, env: int, info: dict[str, Any]) -> None:
        self._built[range(self._n_envs)[env]] = info

    def add(self, columns: Mapping[str, np.ndarray]) -> None:
        """Give every env these entries."""
        for key, column in columns.items():
            self.columns[key] = column
            self.columns.pop(f"_{key}", None)
            self.cast.pop(key, None)
            for env, info in self._built.items():
                info[key] = column[env]

    def _column(self, key: str) -> Any:
        if len(self.cast.get(key, ())) > 1:
            raise self._rounding_error(key)
        return self.columns[key]

    @staticmethod
    def _rounding_error(key: str) -> CostError:
        return CostError(
            f"info[{key!r}] is not always a float, and Gymnasium's vector envs cast every env's value to the type of "
            "the first's, so that 0.7 may have become 0. Always report a float: 0.0, and not 0."
        )

    def costs(self, key: str, mode: CostMode) -> np.ndarray:
        """See :func:`read_costs`."""
        entry = ENTRY.fullmatch(key) if key not in self.columns else None
        name = entry[1] if entry else key
        costs, column = np.full(self._n_envs, math.nan), self.columns.get(name)
        if name in self.cast and column is not None and column.dtype.kind in "iu":
            raise self._rounding_error(name)
        if FRAMES in self.columns:
            return np.array(read_costs(list(self), key, mode))
        if column is not None:
            given = self.columns.get(f"_{name}", slice(None))
            if len(values := np.asarray(self._column(name))[given]):
                values = values.tolist() if values.dtype == object else values
                costs[given] = _entries(values, entry, len(values)) if entry else as_costs(values, key, len(values))
        elif self.rows:
            costs[:] = read_costs(self.rows, key, mode)
        if self._built:
            costs[list(self._built)] = read_costs(list(self._built.values()), key, mode)
        return costs


def _row(columns: Mapping[str, Any], env: int, n_envs: int) -> dict[str, Any]:
    row = {}
    for key, column in columns.items():
        if str(key).startswith("_") or (f"_{key}" in columns and not columns[f"_{key}"][env]):
            continue
        if isinstance(column, Mapping):
            row[key] = _row(column, env, n_envs)
        else:
            is_batched = isinstance(column, np.ndarray) and column.shape[:1] == (n_envs,)
            row[key] = column[env] if is_batched else column
    return row


def read_costs(infos: Infos, key: str, mode: CostMode) -> Any:
    """Each env's cost under this key, or NaN where it has none."""
    if type(infos) is BatchedInfos:
        return infos.costs(key, mode)
    entry = ENTRY.fullmatch(key) if key.endswith("]") else None
    return [
        _read(info, key, mode, as_cost)
        if key in info
        else _read(info, entry[1], mode, lambda value, _: float(_entries(value, entry, 1)[0]))
        if entry and entry[1] in info
        else math.nan
        for info in infos
    ]


def _read(info: Mapping[str, Any], key: str, mode: CostMode, number: Callable[[Any, str], float]) -> float:
    cost, frames = number(info[key], key), info.get(FRAMES)
    if type(frames) is not Frames or key not in frames:
        return cost
    values = [number(value, key) if np.any(value) else 0.0 for value in frames[key]]
    # Any other value has been written by a wrapper further out, and stands.
    return mode.combine(values) if cost in (values[-1], sum(values)) else cost


class Frames(UserDict[str, tuple[Any, ...]]):
    """What stands under ``FRAMES``. It is no dict, so that Gymnasium's vector envs pass it on whole."""


def read_flags(infos: Infos, key: str, where: np.ndarray) -> np.ndarray:
    """Whether this entry is true, for each env that the mask ``where`` selects."""
    if type(infos) is BatchedInfos and key in infos.columns:
        return infos.columns[key][where]
    return np.array([infos[env].get(key, False) for env in np.flatnonzero(where).tolist()], bool)
