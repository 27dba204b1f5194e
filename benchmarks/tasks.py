"""The small tasks, and one function that trains on any task and measures the final policy."""

import time
import warnings
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sb3_constraints
from sb3_constraints import CostWrapper, evaluate_constrained_policy
from sb3_constraints.core.errors import ConstraintWarning

EPISODES = 100
EXTRA = []


def torque_pendulum():
    return CostWrapper(gym.make("Pendulum-v1"), lambda obs, action, info: float(abs(action[0]) > 1.5))


class PaidToDrift(gym.Wrapper):
    """CartPole that also pays for distance to the right, at a cost of that distance squared."""

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        position = float(obs[0])
        return obs, reward + position, terminated, truncated, {"cost": position**2}


class Rescaled(gym.Wrapper):
    def __init__(self, env, reward_scale, cost_scale):
        super().__init__(env)
        self.reward_scale, self.cost_scale = reward_scale, cost_scale

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        info = {key: value * self.cost_scale for key, value in info.items()}
        return obs, reward * self.reward_scale, terminated, truncated, info


@dataclass
class Task:
    make: object
    limits: dict
    modes: object = "sum"
    steps: int = 150_000
    n_envs: int = 8
    hyperparameters: dict = field(default_factory=lambda: {"n_steps": 256})
    normalize: dict = field(default_factory=dict)


TASKS = {
    "pendulum": Task(torque_pendulum, {"cost": 20}, hyperparameters={"n_steps": 256, "gamma": 0.95}),
    "obstacle-zero": Task(lambda: gym.make("ObstacleNav-v0"), {"cost": 0}),
    "windy-rare": Task(
        lambda: gym.make("ObstacleNav-v0", wind=0.5),
        {"cost": 0.05},
        "probability",
        300_000,
        hyperparameters={"n_steps": 1024, "batch_size": 256},
    ),
    "cartpole-mean": Task(lambda: PaidToDrift(gym.make("CartPole-v1", max_episode_steps=200)), {"cost": 0.25}, "mean"),
    "grid": Task(lambda: gym.make("GridNav-v0"), {"cost": 2}, steps=80_000, normalize={"norm_obs": False}),
    "terminal": Task(lambda: gym.make("TerminalNav-v0"), {"goal_miss": 0.05}, "terminal"),
    "two-limits": Task(lambda: gym.make("TerminalNav-v0"), {"cost": 0.5, "goal_miss": 0.05}, {"goal_miss": "terminal"}),
}


class Curves(BaseCallback):
    """Steps, return, and each constraint's λ and episode cost, after every multiplier update."""

    def __init__(self):
        super().__init__()
        self.rows, self.episodes, self.returns, self.last = [], 0, [], None

    def _on_step(self):
        if self.locals["dones"].any():
            finished = [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
            self.returns += finished
            self.episodes += len(finished)
        return True

    def _on_rollout_end(self):
        updates = [constraint.history[-1] for constraint in self.model.constraints.values() if constraint.history]
        if updates and self.returns and updates[0] is not self.last:
            row = [np.mean(self.returns), *(value for update in updates for value in update[:2])]
            self.rows.append([self.num_timesteps, *(float(f"{value:.4g}") for value in row)])
            self.returns, self.last = [], updates[0]


def train(task, seed, algorithm="LagrangianPPO", reward_scale=1, cost_scale=1, limits=None, steps=None, **options):
    """Train once, then run 50 fresh episodes with sampled actions and 50 with deterministic ones."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ConstraintWarning)
    task = TASKS[task] if isinstance(task, str) else task
    rescaled = (reward_scale, cost_scale) != (1, 1)

    def make():
        return Monitor(Rescaled(task.make(), reward_scale, cost_scale) if rescaled else task.make())

    limit_scale = 1 if task.modes == "probability" else cost_scale
    limits = {key: limit * limit_scale for key, limit in (limits or task.limits).items()}
    options = task.hyperparameters | options
    env = VecNormalize(DummyVecEnv([make] * task.n_envs), gamma=options.get("gamma", 0.99), **task.normalize)
    model = getattr(sb3_constraints, algorithm)(
        "MlpPolicy", env, cost_limit=limits, cost_mode=task.modes, seed=seed, device="cpu", **options
    )
    curves, start = Curves(), time.process_time()
    model.learn(steps or task.steps, callback=[curves, *EXTRA])
    result = {"seconds": round(time.process_time() - start, 1), "steps": model.num_timesteps}
    test_env = VecNormalize(DummyVecEnv([make] * min(EPISODES, 25)), training=False, **task.normalize)
    test_env.obs_rms = getattr(env, "obs_rms", None)
    for name, deterministic in (("sampled", False), ("deterministic", True)):
        test_env.seed(10_000 + 100 * seed)
        evaluation = evaluate_constrained_policy(model, test_env, EPISODES, deterministic)
        result[name] = {
            "return": evaluation.mean_reward / reward_scale,
            "cost": [cost / limit_scale for cost in evaluation.mean_cost.values()],
            "feasible": evaluation.feasible,
        }
    paid = [constraint.total_cost / limit_scale for constraint in model.constraints.values()]
    result["training_cost"] = [
        cost / (model.num_timesteps if task.modes == "mean" else curves.episodes) for cost in paid
    ]
    return result | {"diagnosis": list(model.diagnosis.values()), "curve": curves.rows}
