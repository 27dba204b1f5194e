"""Holding an action for several frames without losing their costs."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from sb3_constraints.core.errors import CostError, InputError
from sb3_constraints.core.infos import FRAMES, MOST_ENTRIES, Frames
from sb3_constraints.core.parsing import as_number
from sb3_constraints.wrappers.cost import SIX_VALUES, cost_keys

_SHIELD_COSTS = {"shield_violation", "shield_intervened", "shield_correction"}


class ActionRepeat(gym.Wrapper, RecordConstructorArgs):
    """Holds each action for ``n`` frames, or until the episode ends, and adds up their rewards and costs.

    ``info`` is the last frame's, with sums under ``"cost"``, the keys of a ``CostWrapper`` and the shield's costs.
    A limit on any other number counts all frames too, from ``info["frames"]``.
    """

    def __init__(self, env: gym.Env, n: int) -> None:
        RecordConstructorArgs.__init__(self, n=n)
        gym.Wrapper.__init__(self, env)
        if not ((count := as_number(n, "n")).is_integer() and count >= 1):
            raise InputError(f"ActionRepeat holds an action for a whole number of frames, at least 1, not {n!r}.")
        self.n = int(count)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total, numbers = 0.0, []
        for _ in range(self.n):
            # An env may change its action in place.
            if len(result := self.env.step(action.copy() if isinstance(action, np.ndarray) else action)) != 5:
                raise CostError(SIX_VALUES)
            obs, reward, terminated, truncated, info = result
            total += float(reward)
            numbers.append(_numbers(info))
            if terminated or truncated:
                break
        keys = {key: None for frame in numbers for key in frame}
        frames = Frames({key: sum((frame.get(key, (0.0,)) for frame in numbers), ()) for key in keys})
        summed = {"cost", *_SHIELD_COSTS, *cost_keys(self.env)}
        sums = {key: _total(values) for key, values in frames.items() if key in summed or key not in info}
        return obs, total, terminated, truncated, {**info, **sums, FRAMES: frames}


def _total(values: tuple[Any, ...]) -> Any:
    """Arrays whose size changes are no costs, and the latest stands."""
    return sum(values) if len({getattr(value, "size", 1) for value in values} - {1}) <= 1 else values[-1]


def _numbers(info: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
    numbers: dict[str, tuple[Any, ...]] = {}
    for key, value in info.items():
        if isinstance(value, float | int):
            numbers[key] = (float(value),)
        elif isinstance(value, list | tuple) or hasattr(value, "dtype"):
            try:
                array = np.asarray(value)
            except (TypeError, ValueError, RuntimeError):
                continue
            if array.dtype.kind in "biuf" and 0 < array.size <= MOST_ENTRIES:
                numbers[key] = (array.astype(float).ravel() if array.size > 1 else float(array.item()),)
    return {**numbers, **info[FRAMES]} if type(info.get(FRAMES)) is Frames else numbers
