"""Reads a log of transitions that may be far larger than the shield's memory, without copying it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sb3_constraints.core.errors import InputError
from sb3_constraints.shield.tuning import CAPACITY

_RUN = 200  # consecutive steps in each piece of a sample
_MOST_SYSTEMS = 4096  # that may take turns in a log


def take(column: Any, rows: np.ndarray, count: int) -> Any:
    """These rows of observations or actions, which are stacked as a VecEnv stacks them."""
    if isinstance(column, Mapping):
        return {key: take(part, rows, count) for key, part in column.items()}
    if len(column) != count:
        if isinstance(column, tuple):
            return tuple(take(part, rows, count) for part in column)
        raise InputError(f"Expected {count} observations, one for each action, but got {len(column)}.")
    return column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]


def sample_episodes(read: Callable[[np.ndarray], list[np.ndarray]], count: int) -> np.ndarray:
    """As many rows as the memory holds, in runs of one system's consecutive steps from all over the log.

    :param read: gives the observations, controls and next observations of some rows
    """
    observations, _, following = read(np.arange(min(count, _MOST_SYSTEMS + 16)))
    # Where several systems take turns, a step is continued that many rows later.
    gaps = [
        np.flatnonzero((observations[row + 1 :] == end).all(axis=1))[:1] + 1 for row, end in enumerate(following[:16])
    ]
    turns = int(np.bincount(np.concatenate([[1], *gaps])).argmax())
    order = np.argsort(np.arange(count) % turns, kind="stable") if turns > 1 else np.arange(count)
    if count <= CAPACITY:
        return order
    starts = np.random.default_rng(0).choice(count // _RUN, CAPACITY // _RUN, replace=False) * _RUN
    return order[(starts[:, None] + np.arange(_RUN)).ravel()]


def thin(rows: np.ndarray) -> np.ndarray:
    """Evenly spaced ones of these rows, for at most half of the memory."""
    return rows[:: 1 + 2 * len(rows) // CAPACITY]


def finite_rows(*columns: np.ndarray) -> np.ndarray:
    """A mask of the rows whose squares are finite throughout."""
    return np.all([np.abs(column).max(axis=1) < 1e150 for column in columns], axis=0)
