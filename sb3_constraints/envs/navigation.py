"""A point mass that must reach a goal without touching the obstacles in its way."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

OBSTACLES = ((0.0, 0.05, 0.4), (0.75, -0.65, 0.25))  # x, y, radius
START = (-1.4, 0.0)
GOAL = (1.4, 0.0)
GOAL_RADIUS = 0.25
LURE = (0.5, 0.6)

_STEP_SECONDS = 0.1
_ACCELERATION = 2.0
_DRAG = 1.0
_TERMINAL_STEPS = 50


def obstacle_depth(obs: np.ndarray) -> np.ndarray:
    """How far the point is inside each obstacle; negative outside. A constraint ``h(obs)`` for the shield."""
    x, y = float(obs[0]), float(obs[1])
    return np.array([radius - math.hypot(x - centre_x, y - centre_y) for centre_x, centre_y, radius in OBSTACLES])


class ObstacleNav(gym.Env[np.ndarray, np.ndarray]):
    """Observation ``(x, y, vx, vy)``; the action is a force. The reward is nearness to the goal.

    The straight line to the goal crosses an obstacle. ``info["cost"]`` is 1 on a step inside an obstacle, and
    ``info["goal_miss"]`` is the distance to the goal region: limit that with ``cost_mode="terminal"``.

    :param wind: the standard deviation of a random force, as a share of the largest action
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": round(1 / _STEP_SECONDS)}  # noqa: RUF012
    attraction = GOAL

    def __init__(self, wind: float = 0.0, render_mode: str | None = None) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float32)
        self.action_space = spaces.Box(-1.0, 1.0, (2,), np.float32)
        self.wind, self.render_mode = wind, render_mode
        self.state = np.zeros(4)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = np.array([*(START + self.np_random.uniform(-0.2, 0.2, 2)), 0.0, 0.0])
        return self.state.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        force_x, force_y = (min(max(force, -1.0), 1.0) for force in np.asarray(action).tolist())
        if self.wind:
            force_x += self.np_random.normal(0, self.wind)
            force_y += self.np_random.normal(0, self.wind)
        x, y, vx, vy = self.state.tolist()
        vx += _STEP_SECONDS * (_ACCELERATION * force_x - _DRAG * vx)
        vy += _STEP_SECONDS * (_ACCELERATION * force_y - _DRAG * vy)
        x += _STEP_SECONDS * vx
        y += _STEP_SECONDS * vy
        self.state = np.array([x, y, vx, vy])
        obs = self.state.astype(np.float32)
        info = {
            "cost": float(max(obstacle_depth(obs).tolist()) > 0),
            "goal_miss": max(math.dist((x, y), GOAL) - GOAL_RADIUS, 0.0),
        }
        return obs, 1.0 - math.dist((x, y), self.attraction) / math.dist(START, GOAL), False, False, info

    def render(self) -> Any:
        """The goal in green, the obstacles in grey and the point in black."""
        y, x = np.ogrid[1.2:-1.2:360j, -2:2:600j]
        picture = np.full((y.size, x.size, 3), 255, np.uint8)
        discs: list[Any] = [((*GOAL, GOAL_RADIUS), (190, 230, 190)), *((each, 190) for each in OBSTACLES)]
        for (centre_x, centre_y, radius), color in [*discs, ((*self.state[:2], 0.04), 0)]:
            picture[np.hypot(x - centre_x, y - centre_y) <= radius] = color
        return picture


class TerminalNav(ObstacleNav):
    """The reward draws the point to a lure, but it should end inside the goal region.

    The episode terminates after 50 steps, and a fifth observation entry gives the share of them that is left.
    """

    attraction = LURE

    def __init__(self, wind: float = 0.0, render_mode: str | None = None) -> None:
        super().__init__(wind, render_mode)
        self.observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float32)
        self._steps_left = _TERMINAL_STEPS

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = super().reset(seed=seed)
        self._steps_left = _TERMINAL_STEPS
        return self._with_clock(obs), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, _, _, info = super().step(action)
        self._steps_left -= 1
        return self._with_clock(obs), reward, self._steps_left == 0, False, info

    def _with_clock(self, obs: np.ndarray) -> np.ndarray:
        return np.array([*obs.tolist(), self._steps_left / _TERMINAL_STEPS], dtype=np.float32)
