"""One run on one task of the population."""

import time
import warnings
from dataclasses import replace

import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from population import tabular
from population.tasks import DEVELOPMENT, FINAL
from sb3_constraints import (
    LagrangianGRPO,
    LagrangianPPO,
    LagrangianSAC,
    LagrangianTRPO,
    evaluate_constrained_policy,
)
from sb3_constraints.core.limits import parse_limits
from sb3_constraints.core.modes import MODES

HALVES = {
    "development": DEVELOPMENT | {f"tabular-{seed}": tabular.task(seed) for seed in (0, 1)},
    "final": FINAL | {f"tabular-{seed}": tabular.task(seed) for seed in (10, 11, 12)},
}
TASKS = HALVES["development"] | HALVES["final"]
# Each learner's steps as a multiple of PPO's, and its envs and settings, which are the same on all tasks.
LEARNERS = {
    "PPO": (LagrangianPPO, 1, None),
    "TRPO": (LagrangianTRPO, 1, (8, {"n_steps": 256, "n_critic_updates": 5, "batch_size": 256})),
    "SAC": (LagrangianSAC, 0.25, (2, {"n_steps": 3, "learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}})),
    "GRPO": (LagrangianGRPO, 3, (16, {})),
}
KINDS = ("sampled", "deterministic")


def train(task, seed, learner="PPO", limits=None, judged=None, **options):
    """Train once, then run fresh episodes with sampled actions and with deterministic ones.

    :param limits: in place of the task's own, as mappings
    :param judged: other limits to judge by, on at least 200 episodes
    """
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    task, start = TASKS[task], time.process_time()
    if limits:
        task = replace(task, limits=parse_limits(limits))
    algorithm, steps, shape = LEARNERS[learner]
    n_envs, settings = shape or task.shape
    env = make_vec_env(task.make, n_envs, seed)
    if task.scales_observations:
        env = VecNormalize(env, norm_reward=False)
    model = algorithm("MlpPolicy", env, cost_limit=task.limits, seed=seed, **settings | options)
    model.learn(int(steps * task.steps))
    env.close()
    paid = [
        each.total_cost / (each.total_episodes if MODES[each.mode].needs_episode_ends else model.num_timesteps)
        for each in model.constraints.values()
    ]
    if judged:
        task = replace(task, limits=parse_limits(judged), episodes=max(task.episodes, 200))
    result = {kind: judge(model, task, seed, kind == "deterministic") for kind in KINDS}
    return result | {
        "training_cost": rounded(paid),
        "multipliers": rounded(model.multipliers.values()),
        "diagnosis": list(model.diagnosis.values()),
        "seconds": round(time.process_time() - start, 1),
    }


def judge(policy, task, seed, deterministic):
    if task.tabular:
        reward, cost = tabular.exact_totals(policy, task.make(), deterministic)
        return {"return": rounded([reward])[0], "cost": rounded([cost]), "feasible": cost <= task.limits["cost"].upper}
    env = make_vec_env(task.make, 10, 10_000 + 100 * seed)
    result = evaluate_constrained_policy(policy, env, task.episodes, deterministic, cost_limit=task.limits)
    env.close()
    return {
        "return": rounded([result.mean_reward])[0],
        "cost": rounded(result.mean_cost.values()),
        "outside": rounded(result.share_above_limit.values()),
        "feasible": result.feasible,
    }


def random_return(task, seed):
    """Where returns are measured from."""
    task = TASKS[task]
    env = make_vec_env(task.make, 1, seed)
    env.action_space.seed(seed)
    result = evaluate_constrained_policy(
        lambda _: env.action_space.sample(), env, task.episodes, cost_limit=task.limits
    )
    env.close()
    return result.mean_reward


def rounded(values):
    return [float(f"{value:.4g}") for value in values]


def is_feasible(run):
    return all(run[kind]["feasible"] for kind in KINDS)


def mean_of(runs, figure):
    return np.mean([run["sampled"][figure] for run in runs], axis=0)


def numbers(values):
    return ", ".join(f"{value:.3g}" for value in values)


def cell(runs):
    """Return / cost with sampled actions, and the seeds that are feasible with both kinds."""
    return (
        f"{mean_of(runs, 'return'):.4g} / {numbers(mean_of(runs, 'cost'))} ({sum(map(is_feasible, runs))}/{len(runs)})"
    )
