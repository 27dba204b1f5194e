"""Small set-ups for the Controller, and SB3's own pipeline to compare it with."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

SPEED_LIMIT = 1.5
BOUNDS = {0: (-SPEED_LIMIT, SPEED_LIMIT)}
SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0}
ON_POLICY = {"n_steps": 32, "batch_size": 32, **SMALL}
OFF_POLICY = {"learning_starts": 20, "batch_size": 8, "buffer_size": 100, "seed": 0}


class Cart(gym.Env):
    """The observation is the speed and the slope, and the action is the throttle. Episodes have 50 steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Box(-1.0, 1.0, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.state = 0, self.np_random.uniform(-0.05, 0.05, 2).astype(np.float32)
        return self.state.copy(), {}

    def step(self, action):
        self.steps += 1
        self.state[0] += 0.2 * (action[0] - 0.25 * self.state[0] - self.state[1])
        return self.state.copy(), float(self.state[0]), False, self.steps == 50, {"cost": float(action[0] ** 2)}


class Noise(gym.Env):
    """Random observations from any space, in episodes of five steps, with random masks."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def action_masks(self):
        choices = np.atleast_1d(getattr(self.action_space, "nvec", getattr(self.action_space, "n", 0)))
        return np.concatenate([np.arange(n) != (self.steps + self.offset) % n for n in choices])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.offset = 0, self.np_random.integers(7)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.obs = self.observation_space.sample()
        return self.obs, {}

    def step(self, action):
        self.steps += 1
        self.obs = self.observation_space.sample()
        return self.obs, 1.0, False, self.steps == 5, {"cost": float(np.sum(action) > 0)}


def noise(observation_space, action_space):
    return make_vec_env(lambda: Noise(observation_space, action_space), seed=0)


def full_throttle(model):
    """Make a PPO policy reckless, so that only a shield keeps the cart slow."""
    model.policy.action_net.bias.data.fill_(5.0)
    return model


def drive(controller, env=None, episodes=2):
    """The cart's speed after each step."""
    env, speeds = env or Cart(), []
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        controller.reset()
        for _ in range(50):
            obs, *_ = env.step(controller.act(obs))
            speeds.append(obs[0])
    return np.array(speeds)
