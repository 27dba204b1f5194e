"""A signal for when violations are rare: how near each step comes to past ones.

Violations are kept as JSON values, a row each: the cost, then the observation that led to it.
"""

import numpy as np

from sb3_constraints.core.statistics import deviations

_KEPT, _KEPT_PER_ROLLOUT = 128, 32
_REACH = 0.15  # standard deviations per observation entry, over which nearness falls by a factor of e
_SHARE = 0.25  # of a violation's cost, charged for being at the very same place


def remember(violations: list[list[float]], observations: np.ndarray, step_costs: np.ndarray) -> list[list[float]]:
    """Add this rollout's violations, and forget the oldest."""
    costly = step_costs > 0
    rows = np.column_stack([step_costs[costly], observations[costly]])
    return (violations + rows[:: len(rows) // _KEPT_PER_ROLLOUT + 1].tolist())[-_KEPT:]


def near_miss_costs(violations: list[list[float]], observations: np.ndarray) -> np.ndarray:
    """A cost for each step of ``(steps, envs, size)`` observations, which falls with the distance to a violation."""
    rows = np.array(violations)
    centre, scale = observations.mean((0, 1), float), deviations(observations) * observations.shape[-1] ** 0.5
    here, there = (observations - centre) / scale, (rows[:, 1:] - centre) / scale
    squares = np.square(here).sum(-1) + (np.square(there).sum(-1) - 2 * here @ there.T).min(-1)
    return _SHARE * rows[:, 0].mean() * np.exp(-np.sqrt(squares.clip(min=0)) / _REACH)
