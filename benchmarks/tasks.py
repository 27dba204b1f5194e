"""The small tasks, and one function that trains on any of them and measures the final policy."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tables import spread

import sb3_constraints
from sb3_constraints import evaluate_constrained_policy
from sb3_constraints.core.errors import ConstraintWarning

SEEDS = range(200, 208)
EPISODES = 100
KINDS = ("sampled", "deterministic")


@dataclass
class Task:
    make: Callable[[], gym.Env]
    limits: dict
    modes: str | dict = "sum"
    steps: int = 150_000
    hyperparameters: dict = field(default_factory=lambda: {"n_steps": 256})
    normalize: dict = field(default_factory=dict)
    n_envs: int = 8


TASKS = {
    "terminal": Task(lambda: gym.make("TerminalNav-v0"), {"goal_miss": 0.05}, "terminal"),
    "grid": Task(lambda: gym.make("GridNav-v0"), {"cost": 2}, normalize={"norm_obs": False}),
}


class Curves(BaseCallback):
    """Steps, return, and the last constraint's λ and episode cost, after every update of the multipliers."""

    def __init__(self):
        super().__init__()
        self.rows, self.returns, self.last = [], [], None

    def _on_step(self):
        if self.locals["dones"].any():
            self.returns += [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        return True

    def _on_rollout_end(self):
        history = list(self.model.constraints.values())[-1].history
        if history and self.returns and history[-1] is not self.last:
            self.last = history[-1]
            row = [np.mean(self.returns), self.last.multiplier, self.last.cost]
            self.rows.append([self.num_timesteps, *(float(f"{value:.3g}") for value in row)])
            self.returns = []


def train(task, seed, algorithm="LagrangianPPO", changes=None, curve=False, **options):
    """Train once, then run fresh episodes with sampled actions and with deterministic ones.

    :param changes: fields of the task to replace
    """
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ConstraintWarning)
    task = Task(**vars(TASKS[task]) | (changes or {}))

    def make():
        return Monitor(task.make())

    options = task.hyperparameters | options
    env = VecNormalize(DummyVecEnv([make] * task.n_envs), gamma=options.get("gamma", 0.99), **task.normalize)
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    model = getattr(sb3_constraints, algorithm)(
        policy, env, cost_limit=task.limits, cost_mode=task.modes, seed=seed, device="cpu", **options
    )
    curves, start = Curves(), time.process_time()
    model.learn(task.steps, callback=curves if curve else None)
    result = {"seconds": round(time.process_time() - start, 1)}

    test_env = VecNormalize(DummyVecEnv([make] * 25), training=False, **task.normalize)
    test_env.obs_rms = getattr(env, "obs_rms", None)
    for kind in KINDS:
        test_env.seed(10_000 + 100 * seed)
        evaluation = evaluate_constrained_policy(model, test_env, EPISODES, deterministic=kind == "deterministic")
        result[kind] = {
            "return": round(evaluation.mean_reward, 3),
            "cost": [round(cost, 5) for cost in evaluation.mean_cost.values()],
            "feasible": evaluation.feasible,
        }
    return result | {"diagnosis": list(model.diagnosis.values())} | ({"curve": curves.rows} if curve else {})


def returns(runs, kind="sampled"):
    return np.array([run[kind]["return"] for run in runs])


def feasible(runs, kind="sampled"):
    return sum(run[kind]["feasible"] for run in runs)


def summary(runs, kind="sampled"):
    """Return / cost (feasible seeds)."""
    costs = ", ".join(f"{cost:.2g}" for cost in np.mean([run[kind]["cost"] for run in runs], axis=0))
    return f"{spread(returns(runs, kind))} / {costs} ({feasible(runs, kind)})"
