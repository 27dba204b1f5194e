"""Small systems whose safe actions are known in closed form."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_constraints import Shield

WALL = {0: (None, 1.0)}
STATES = spaces.Box(-np.inf, np.inf, (2,), np.float64)
FORCES = spaces.Box(-1.0, 1.0, (1,), np.float32)
PLAIN = {"horizon": 1, "margin": "ratio"}


def cart_step(obs, action, gain=1.0, push=0.0):
    speed = 0.95 * obs[1] + 0.1 * (gain * float(action[0]) + push)
    return np.array([obs[0] + 0.1 * speed, speed])


def past_the_wall(obs):
    return obs[0] - 1.0


class Cart(gym.Env):
    """A force moves a cart, which is paid for going right. There is a wall at 1 that one step cannot avoid."""

    def __init__(self, discrete=False, ends_at_wall=False):
        self.observation_space = STATES
        self.action_space = spaces.Discrete(3, start=-1) if discrete else FORCES
        self.ends_at_wall, self.gain, self.push = ends_at_wall, 1.0, 0.0
        self.received = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = np.array([self.np_random.uniform(-1, 0), 0.0]), 0
        return self.state.copy(), {}

    def step(self, action):
        self.received.append(action)
        self.state = cart_step(self.state, np.ravel(action), self.gain, self.push)
        self.steps += 1
        hit = bool(self.state[0] > 1)
        return self.state.copy(), float(self.state[0]), hit and self.ends_at_wall, self.steps >= 60, {"hit": hit}


class Flawed(Cart):
    """The cart with late or sluggish actions, noisy sensors, or no sensor for its speed."""

    def __init__(self, delay=0, lag=0.0, noise=0.0, hidden=False):
        super().__init__()
        self.delay, self.lag, self.noise, self.seen = delay, lag, noise, 2 - hidden
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.seen,), np.float64)

    def read(self):
        return (self.state + self.np_random.normal(0, self.noise, 2))[: self.seen]

    def reset(self, **kwargs):
        super().reset(**kwargs)
        self.queue, self.force = [0.0] * self.delay, 0.0
        return self.read(), {}

    def step(self, action):
        self.queue.append(float(action[0]))
        self.force += (1 - self.lag) * (self.queue.pop(0) - self.force)
        _, reward, terminated, truncated, info = super().step([self.force])
        return self.read(), reward, terminated, truncated, {**info, "place": self.state[0]}


def dict_cart():
    part = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    space = spaces.Dict({"speed": part, "place": part})
    return gym.wrappers.TransformObservation(Cart(), lambda obs: {"speed": obs[1:], "place": obs[:1]}, space)


def rush(env, rng):
    """Mostly to the right."""
    if isinstance(env.action_space, spaces.Discrete):
        return int(rng.choice([-1, 0, 1], p=[0.1, 0.1, 0.8]))
    return np.clip(rng.normal(0.7, 0.5, 1), -1, 1).astype(np.float32)


def drive(env, steps, seed=0, policy=rush):
    """The infos of this many steps, over as many episodes as it takes."""
    rng, infos = np.random.default_rng(seed), []
    env.reset(seed=seed)
    for _ in range(steps):
        *_, terminated, truncated, info = env.step(policy(env, rng))
        infos.append(info)
        if terminated or truncated:
            env.reset()
    return infos


def total(infos, key):
    return sum(info[key] for info in infos)


def cart_log(count=300, seed=0):
    rng = np.random.default_rng(seed)
    observations, actions = rng.uniform(-1, 1, (count, 2)), rng.uniform(-1, 1, (count, 1)).astype(np.float32)
    return observations, actions, np.array([cart_step(*pair) for pair in zip(observations, actions)])


def taught(constraint=WALL, **options):
    """A frozen shield that has watched the cart. Quicker than ``fit``."""
    shield = Shield(STATES, FORCES, constraint, **options)
    for transition in zip(*cart_log(60)):
        shield.observe(*transition)
    shield.training = False
    return shield
