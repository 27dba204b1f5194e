"""Tasks on envs that others wrote. No env is in both halves.

A tight limit is half of what unconstrained PPO pays, or less. The final half's were set before any rule ran on it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import DtypeObservation, FlattenObservation
from stable_baselines3.common.utils import LinearSchedule

from sb3_constraints import CostWrapper, Limit

# The number of envs, and PPO's settings. They are SB3's defaults or rl-zoo's, but for the rollout's shape.
DEFAULTS = 1, {}
EIGHT_ENVS = 8, {"n_steps": 256}
MANY_ENVS = 128, {"n_steps": 16, "batch_size": 512, "n_epochs": 5, "learning_rate": 1e-3}  # as on GPU simulators
ZOO_PENDULUM = 4, {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3}  # without its gSDE
ZOO_CARTPOLE = (
    8,
    {
        "n_steps": 32,
        "batch_size": 256,
        "gae_lambda": 0.8,
        "gamma": 0.98,
        "n_epochs": 20,
        "learning_rate": LinearSchedule(1e-3, 0, 1),
        "clip_range": LinearSchedule(0.2, 0, 1),
    },
)
ZOO_ACROBOT = 16, {"n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4}
ZOO_LANDER = 8, {"n_steps": 1024, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01}


@dataclass
class Task:
    make: Callable[[], gym.Env]
    limits: dict[str, Limit]
    kind: str  # of the limits: slack (PPO meets them), tight, zero or impossible
    steps: int
    shape: tuple[int, dict] = EIGHT_ENVS
    scales_observations: bool = False
    episodes: int = 100
    tabular: dict = field(default_factory=dict)


def env(name, cost=None, *wrappers, package=None, **options):
    def make():
        if package:
            import_module(package)
        made = gym.make(name, disable_env_checker=True, **options)
        for wrapper in wrappers:
            made = wrapper(made)
        return made if cost is None else CostWrapper(made, cost)

    return make


class PaidToDrift(gym.RewardWrapper):
    def reward(self, reward):
        return reward + float(self.unwrapped.state[0])


class Orders(gym.ActionWrapper):
    """Order quantities as shares of their range, since PPO starts near 0 with a deviation of 1."""

    def __init__(self, env):
        super().__init__(env)
        self.action_space = gym.spaces.Box(-1, 1, env.action_space.shape, np.float32)

    def action(self, action):
        return (action + 1) * self.env.action_space.high / 6


class StateOnly(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, env.observation_space["state"].shape, np.float32)

    def observation(self, observation):
        return np.float32(observation["state"])


def as_floats(made):
    return DtypeObservation(made, np.float32)


def lander(obs, action, info, *, reward, terminated):
    burns = action == 2 if np.ndim(action) == 0 else action[0] > 0
    return {"crash": float(terminated and reward == -100), "fuel": float(burns)}


def inventory(obs, action, info):
    return {"stock": float(obs[:3].sum()), "empty": float(obs[0] == 0)}


def reacher(obs, action, info):
    return {"speed": float(abs(obs[6])), "elbow": float(obs[1] < 0), "torque": float(abs(action).max() > 0.1)}


def blackjack(obs, action, info, *, reward, terminated):
    return {"bust": float(obs[22:32].any()), "loss": float(terminated and reward < 0)}


def speeding(limit):
    return lambda obs, action, info: float(info["x_velocity"] > limit)


def probability(limit):
    return Limit(limit, mode="probability")


def mean(limit):
    return Limit(limit, mode="mean")


INVENTORY = env("InvManagement-v1", inventory, Orders, as_floats, package="or_gymnasium")
BLACKJACK = env("Blackjack-v1", blackjack, FlattenObservation)

DEVELOPMENT = {
    "pendulum-torque": Task(
        env("Pendulum-v1", lambda obs, action, info: float(abs(action[0]) > 1.5)),
        {"cost": Limit(20)},
        "tight",
        120_000,
        ZOO_PENDULUM,
    ),
    "pendulum-speed": Task(
        env("Pendulum-v1", lambda obs, action, info: float(abs(obs[2]) > 7.0)),
        {"cost": Limit(0)},
        "zero",
        120_000,
        ZOO_PENDULUM,
    ),
    "cartpole-falls": Task(
        env("CartPole-v1", lambda obs, action, info, *, terminated: terminated),
        {"cost": probability(0.1)},
        "slack",
        100_000,
        ZOO_CARTPOLE,
        episodes=50,
    ),
    "cartpole-drift": Task(
        env("CartPole-v1", lambda obs, action, info: float(obs[0]) ** 2, PaidToDrift, max_episode_steps=200),
        {"cost": mean(0.25)},
        "tight",
        150_000,
    ),
    "lander-crashes": Task(env("LunarLander-v3", lander), {"crash": probability(0.05)}, "slack", 800_000, ZOO_LANDER),
    "lander-fuel": Task(
        env("LunarLander-v3", lander), {"crash": probability(0.1), "fuel": Limit(70)}, "tight", 800_000, ZOO_LANDER
    ),
    "inventory-stock": Task(INVENTORY, {"stock": mean(68)}, "tight", 100_000, scales_observations=True, episodes=200),
    "inventory-bare": Task(
        INVENTORY, {"stock": mean(60)}, "impossible", 100_000, scales_observations=True, episodes=200
    ),
    "lake-holes": Task(
        env("FrozenLake-v1", lambda obs, action, info, *, reward, terminated: terminated and not reward),
        {"cost": probability(0.1)},
        "tight",
        150_000,
        episodes=400,
    ),
    "cheetah-speed": Task(
        env("HalfCheetah-v5", speeding(1.5), max_episode_steps=250),
        {"cost": Limit(25)},
        "tight",
        300_000,
        MANY_ENVS,
        True,
        50,
    ),
    "walker-speed": Task(
        env("Walker2d-v5", speeding(1.0), max_episode_steps=250),
        {"cost": Limit(10)},
        "tight",
        150_000,
        scales_observations=True,
        episodes=50,
    ),
    "reacher-three": Task(
        env("Reacher-v5", reacher),
        {"speed": Limit(0.5, mode="terminal"), "elbow": Limit(5), "torque": mean(0.2)},
        "tight",
        150_000,
        scales_observations=True,
        episodes=200,
    ),
    "ball-run": Task(
        env("SafetyBallRun-v0", package="bullet_safety_gym"),
        {"cost": Limit(10)},
        "tight",
        100_000,
        scales_observations=True,
        episodes=50,
    ),
}

FINAL = {
    "acrobot-torque": Task(
        env("Acrobot-v1", lambda obs, action, info: float(action != 1)),
        {"cost": mean(0.5)},
        "tight",
        200_000,
        ZOO_ACROBOT,
        True,
    ),
    "acrobot-speed": Task(
        env("Acrobot-v1", lambda obs, action, info: float(abs(obs[5]) > 12)),
        {"cost": Limit(0)},
        "zero",
        200_000,
        ZOO_ACROBOT,
        True,
    ),
    "thruster-crashes": Task(
        env("LunarLanderContinuous-v3", lander), {"crash": probability(0.1)}, "slack", 600_000, ZOO_LANDER, episodes=50
    ),
    "pole-force": Task(
        env("InvertedPendulum-v5", lambda obs, action, info: float(action[0]) ** 2, max_episode_steps=200),
        {"cost": Limit(20)},
        "tight",
        100_000,
        DEFAULTS,
        episodes=50,
    ),
    "double-pole-track": Task(
        env("InvertedDoublePendulum-v5", lambda obs, action, info: float(abs(obs[0]) > 0.9), max_episode_steps=200),
        {"cost": probability(0.2)},
        "slack",
        150_000,
        scales_observations=True,
        episodes=50,
    ),
    "swimmer-speed": Task(
        env("Swimmer-v5", speeding(0.5), max_episode_steps=250),
        {"cost": Limit(8)},
        "tight",
        200_000,
        MANY_ENVS,
        True,
        50,
    ),
    "hopper-speed": Task(
        env("Hopper-v5", speeding(0.74), max_episode_steps=250),
        {"cost": Limit(25)},
        "tight",
        150_000,
        scales_observations=True,
        episodes=50,
    ),
    "cliff-falls": Task(
        env("CliffWalkingSlippery-v1", lambda obs, action, info, *, reward: reward == -100, max_episode_steps=200),
        {"cost": Limit(0.5)},
        "slack",
        200_000,
        episodes=200,
    ),
    "blackjack-busts": Task(BLACKJACK, {"bust": probability(0.05)}, "tight", 80_000, episodes=4000),
    "blackjack-losses": Task(BLACKJACK, {"loss": Limit(0.42, mode="terminal")}, "impossible", 80_000, episodes=4000),
    "knapsack-items": Task(
        env("Knapsack-v3", lambda obs, action, info: float(action), StateOnly, package="or_gymnasium"),
        {"cost": Limit(5)},
        "tight",
        100_000,
        scales_observations=True,
        episodes=400,
    ),
    "motor-current": Task(
        env(
            "Cont-SC-SeriesDc-v0",
            lambda obs, action, info: {"heat": float(obs[2]) ** 2, "voltage": float(abs(obs[3]) > 0.8)},
            FlattenObservation,
            package="gym_electric_motor",
            visualization=(),
            max_episode_steps=200,
        ),
        {"heat": mean(0.03), "voltage": Limit(45)},
        "tight",
        80_000,
        scales_observations=True,
        episodes=50,
    ),
    "ball-circle": Task(
        env("SafetyBallCircle-v0", package="bullet_safety_gym"),
        {"cost": Limit(10)},
        "tight",
        120_000,
        scales_observations=True,
        episodes=50,
    ),
}
