"""A grid walk with action masks."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

# S is the start, G the goal, # a wall and ~ a hazard.
_MAP = (
    "#########",
    "#S.~~~.G#",
    "#.#####.#",
    "#.......#",
    "#########",
)
_MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
_START = (1, 1)


class GridNav(gym.Env):
    """Each step pays −1 until the goal. The short way takes 6 steps and costs 3; the safe way takes 10.

    The observation is the cell's number. ``action_masks()`` rules out the moves into a wall, which do nothing.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Discrete(len(_MAP) * len(_MAP[0]))
        self.action_space = spaces.Discrete(len(_MOVES))
        self.row, self.column = _START

    def action_masks(self) -> np.ndarray:
        return np.array([_MAP[self.row + down][self.column + right] != "#" for down, right in _MOVES])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.row, self.column = _START
        return self._cell(), {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if self.action_masks()[action]:
            self.row += _MOVES[action][0]
            self.column += _MOVES[action][1]
        ground = _MAP[self.row][self.column]
        return self._cell(), -1.0, ground == "G", False, {"cost": float(ground == "~")}

    def _cell(self) -> int:
        return self.row * len(_MAP[0]) + self.column
