"""An env of your own for the command line: a cart that is paid to go fast, but has a speed limit and a hot motor.

From this folder:

    sb3-constraints train --env Cart-v0 --gym-packages cart -conf cart.yml
"""

import gymnasium as gym
import numpy as np


class Cart(gym.Env):
    """The observation is the speed and the slope, and the action is the throttle."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Box(-1.0, 1.0, (1,), np.float32)

    def __init__(self, drag=0.2):
        self.drag = drag

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.speed, self.slope = self.np_random.uniform(-0.05, 0.05, 2)
        return np.array([self.speed, self.slope], np.float32), {}

    def step(self, action):
        self.speed += 0.2 * (float(action[0]) - self.drag * self.speed - self.slope)
        return np.array([self.speed, self.slope], np.float32), self.speed, False, False, {}


def motor_heat(obs, action, info):
    return {"heat": float(action[0]) ** 2}


gym.register("Cart-v0", Cart, max_episode_steps=50)
