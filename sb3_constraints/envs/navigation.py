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

_STEP_SECONDS = 0.1
_ACCELERATION = 2.0
_DRAG = 1.0


def obstacle_depth(obs: np.ndarray) -> np.ndarray:
    """How far the point is inside each obstacle; negative outside. A constraint ``h(obs)`` for the shield."""
    x, y = float(obs[0]), float(obs[1])
    return np.array([radius - math.hypot(x - centre_x, y - centre_y) for centre_x, centre_y, radius in OBSTACLES])


class ObstacleNav(gym.Env[np.ndarray, np.ndarray]):
    """Observation ``(x, y, vx, vy)``; the action is a force. The reward is nearness to the goal.

    The straight line to the goal crosses an obstacle. ``info["cost"]`` is 1 on a step inside an obstacle, and
    ``info["outside_goal"]`` is 1 on a step outside the goal region: limit that with ``cost_mode="terminal"``.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float32)
        self.action_space = spaces.Box(-1.0, 1.0, (2,), np.float32)
        self.state = np.zeros(4)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = np.array([*(START + self.np_random.uniform(-0.2, 0.2, 2)), 0.0, 0.0])
        return self.state.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        force_x, force_y = (min(max(float(force), -1.0), 1.0) for force in action)
        x, y, vx, vy = self.state.tolist()
        vx += _STEP_SECONDS * (_ACCELERATION * force_x - _DRAG * vx)
        vy += _STEP_SECONDS * (_ACCELERATION * force_y - _DRAG * vy)
        x += _STEP_SECONDS * vx
        y += _STEP_SECONDS * vy
        self.state = np.array([x, y, vx, vy])
        obs = self.state.astype(np.float32)
        distance = math.dist((x, y), GOAL)
        info = {"cost": float(max(obstacle_depth(obs)) > 0), "outside_goal": float(distance > GOAL_RADIUS)}
        return obs, self._reward(distance, force_x**2 + force_y**2), False, False, info

    def _reward(self, distance: float, effort: float) -> float:
        return 1.0 - distance / math.dist(START, GOAL)
