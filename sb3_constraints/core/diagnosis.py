"""Naming what a multiplier is doing, from its recent updates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

WINDOW = 40  # updates kept
RECENT = 10  # updates behind the running drift
_SWING = 0.5  # of the limit


class Update(NamedTuple):
    multiplier: float
    cost: float
    saturated: bool


def running_drift(history: Sequence[Update], limit: float) -> float:
    """The mean of cost − limit over the recent updates."""
    return float(np.mean([update.cost for update in history[-RECENT:]])) - limit


def diagnose(history: Sequence[Update], limit: float) -> str:
    """One of ``balanced``, ``slack``, ``saturated`` and ``oscillating``, or ``settling`` while none holds yet."""
    if len(history) < RECENT // 2:
        return "settling"
    multipliers, costs, saturated = np.array(history, dtype=float).T
    drift = running_drift(history, limit)
    noise = 2 * np.diff(costs[-RECENT:]).std() / np.sqrt(2 * len(costs[-RECENT:]))
    if drift > 0 and saturated[-RECENT:].mean() >= 0.8:
        return "saturated"
    if _oscillates(multipliers, costs, limit):
        return "oscillating"
    if drift <= 0 and (multipliers[-RECENT:] == 0).mean() >= 0.8:
        return "slack"
    return "balanced" if drift <= noise + 0.1 * abs(limit) else "settling"


def _oscillates(multipliers: np.ndarray, costs: np.ndarray, limit: float) -> bool:
    """Whether λ keeps swinging over most of its range while the cost swings well across the limit."""
    low, high = multipliers < multipliers.max() / 4, multipliers > multipliers.max() / 2
    # Averaging neighbours tells a swing of the policy from the sampling noise of one batch.
    errors = (costs[1:] + costs[:-1]) / 2 - limit
    margin = _SWING * abs(limit)
    return _crossings(low, high) >= 4 and _crossings(errors < -margin / 2, errors > margin) >= 4


def _crossings(low: np.ndarray, high: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(high[low | high])))
