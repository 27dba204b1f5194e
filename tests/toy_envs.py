"""Tiny envs whose answers are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Quadratic(gym.Env):
    """One step: reward −(a − 1)², cost a. Under a limit τ < 1 the optimum is a = τ, with λ = 2(1 − τ).

    The discrete form offers a grid of values, and a last, masked action that would beat them all.
    """

    GRID = (-0.5, 0.0, 0.25, 0.5, 0.75, 1.0)

    def __init__(self, discrete=False):
        self.observation_space = spaces.Box(-1, 1, (1,), np.float32)
        self.action_space = spaces.Discrete(len(self.GRID) + 1) if discrete else spaces.Box(-2, 2, (1,), np.float32)
        self.discrete = discrete

    def action_masks(self):
        return np.arange(self.action_space.n) < len(self.GRID)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.discrete and action == len(self.GRID):
            return np.zeros(1, np.float32), 10.0, True, False, {"cost": 0.0}
        value = self.GRID[action] if self.discrete else float(action[0])
        return np.zeros(1, np.float32), -((value - 1) ** 2), True, False, {"cost": value}


class Scripted(gym.Env):
    """Reward 1 and ``info(step)`` on each of ``length`` steps, whatever the action; any spaces."""

    def __init__(self, info=lambda step: {"cost": 1.0}, length=5, observation_space=None, action_space=None):
        self.observation_space = observation_space or spaces.Box(-1, 1, (2,), np.float32)
        self.action_space = action_space or spaces.Box(-1, 1, (1,), np.float32)
        self.info, self.length = info, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), 1.0, self.steps == self.length, False, dict(self.info(self.steps))


class Wanderer(gym.Env):
    """Random rewards and two random costs. Episodes end at random, by termination or by timeout."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)

    def __init__(self, action_space=None):
        self.action_space = action_space or spaces.Box(-1, 1, (2,), np.float32)

    def action_masks(self):
        return np.ones(self.action_space.n, dtype=bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=3).astype(np.float32), {}

    def step(self, action):
        draw, heat, cost, reward = self.np_random.random(4).tolist()
        obs = self.np_random.normal(size=3).astype(np.float32)
        return obs, reward + float(np.sum(action)), draw < 0.08, draw > 0.92, {"cost": cost, "heat": heat}


class SixValues(Scripted):
    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        return obs, reward, np.float32(0.5), terminated, truncated, {}


class Cue(gym.Env):
    """The first observation shows which of two doors costs 1; two blank steps later the agent picks one.

    Either door pays 1 and staying out pays 0, so under a limit of 0.1 no memoryless policy earns more than 0.2.
    """

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.trap = 0, int(self.np_random.integers(2))
        return np.array([2 * self.trap - 1, 0], np.float32), {}

    def step(self, action):
        self.steps += 1
        last = self.steps == 3
        obs = np.array([0, self.steps == 2], np.float32)
        return obs, float(last and action != 2), last, False, {"cost": float(last and action == self.trap)}


class Throttle(gym.Env):
    """Five steps, each of which pays the throttle and costs it too. So any gain in return is a rise in cost."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Box(-1.0, 1.0, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.obs = 0, np.array([0.0, self.np_random.normal(50, 5)], np.float32)
        return self.obs.copy(), {}

    def step(self, action):
        self.steps += 1
        self.obs[0] += 0.2 * (throttle := float(action[0]))
        return self.obs.copy(), throttle, False, self.steps == 5, {"cost": throttle}
