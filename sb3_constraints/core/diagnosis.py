"""Naming what a multiplier is doing, from its recent updates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

WINDOW = 40  # updates kept
RECENT = 10  # updates behind the running drift


class Update(NamedTuple):
    multiplier: float
    cost: float
    standard_error: float  # of that cost
    saturated: bool
    earned: float = 0.0  # by an episode


def running_drift(history: Sequence[Update], limit: float) -> float:
    """The mean of cost − limit over the recent updates."""
    return float(np.mean([update.cost for update in history[-RECENT:]])) - limit


def diagnose(history: Sequence[Update], limit: float) -> str:
    """One of ``balanced``, ``slack``, ``saturated`` and ``oscillating``, or ``settling`` while none holds."""
    if len(history) < RECENT // 2:
        return "settling"
    multipliers, costs, errors, saturated, earned = np.array(history, dtype=float).T
    recent, drift = multipliers[-RECENT:], running_drift(history, limit)
    if min(drift, costs[-3:].mean() - limit) > 0 and saturated[-RECENT:].mean() >= 0.8:
        # A policy that is still learning the task, or whose cost is on its way, may yet get there.
        is_improving = _clear_slope(earned) > 0 or -_clear_slope(costs[-2 * RECENT :]) > drift / (3 * WINDOW)
        return "settling" if is_improving else "saturated"
    # λ keeps crossing most of its range, and the cost keeps crossing the limit by more than its sampling noise.
    peak = np.quantile(multipliers, 0.9)
    swings = _crossings(multipliers < peak / 4, multipliers > peak / 2)
    if swings >= 4 and _crossings(costs + 2 * errors < limit, costs - 2 * errors > limit) >= 5:
        return "oscillating"
    if drift <= 0 and (recent == 0).mean() >= 0.8:
        return "slack"
    travel = abs(recent[-1] - recent[0])
    still_moving = travel > 0.05 * recent.mean() and travel > 0.9 * np.abs(np.diff(recent)).sum()
    chance = 2 * costs[-RECENT:].std() / np.sqrt(len(recent))
    is_above = drift > chance or max(drift, costs[-3:].mean() - limit) > 0.1 * abs(limit)
    return "settling" if still_moving or is_above else "balanced"


def _clear_slope(values: np.ndarray) -> float:
    """The change per update, or 0 if chance explains it."""
    (slope, _), covariance = np.polyfit(np.arange(len(values)), values - values[0], 1, cov=True)
    return float(slope) if slope**2 > 9 * covariance[0, 0] else 0.0


def _crossings(low: np.ndarray, high: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(high[low | high])))
