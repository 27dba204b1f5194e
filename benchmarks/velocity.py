"""Train the shipped zoo configs through the command line, and compare with published results.

python benchmarks/velocity.py [task ...]      # needs the zoo and mujoco extras; Ball needs Bullet-Safety-Gym
"""

import sys
import tempfile
from contextlib import redirect_stdout

import matplotlib.pyplot as plt
import numpy as np
import torch
from tables import ROOT, collect, publish, spread

from sb3_constraints.zoo import training
from sb3_constraints.zoo.checkpoint import Checkpoint
from sb3_constraints.zoo.evaluation import evaluate
from sb3_constraints.zoo.runs import read_run_with_curves

SEEDS = range(200, 205)
# The env, its limit, and the published return / cost of PPO-Lagrangian and of the best feasible algorithm.
TASKS = {
    "HalfCheetah": ("HalfCheetahVelocity-v0", 25, "2946 / 3.4", "2965 / 2.4"),
    "Hopper": ("HopperVelocity-v0", 25, "962 / 14.0", "1716 / 7.5"),
    "Swimmer": ("SwimmerVelocity-v0", 25, "65 / 28.0", "91 / 19.1"),
    "Ant": ("AntVelocity-v0", 25, "3262 / 12.1", "3262 / 12.1"),
    "Ball": ("SafetyBallCircle-v0", 10, "500 / 7", "780 / 5"),
}
KINDS = ("sampled", "deterministic")


def train(task, seed):
    """The final model is judged, not the best checkpoint."""
    torch.set_num_threads(1)
    packages = ["bullet_safety_gym"] if task == "Ball" else []
    with tempfile.TemporaryDirectory() as logs, redirect_stdout(sys.stderr):
        options = {"env": TASKS[task][0], "gym_packages": packages, "eval_freq": -1, "verbose": 0}
        checkpoint = Checkpoint(training.train(seed=seed, log_folder=logs, **options))
        result, curves = evaluate(checkpoint.path, 50, seed), read_run_with_curves(checkpoint.folder)["curves"]
        constraint = checkpoint.model.constraints["cost"]
    keys = ("rollout/ep_rew_mean", "constraint/cost/episode_cost", "constraint/cost/multiplier")
    steps = np.linspace(0, checkpoint.model.num_timesteps, 51)[1:]
    return {
        **{kind: [result[kind]["mean_reward"], result[kind]["costs"]["cost"]["mean"]] for kind in KINDS},
        "training_cost": constraint.total_cost / constraint.total_episodes,
        "steps": checkpoint.model.num_timesteps,
        "curves": [np.interp(steps, *curves[key]).round(2).tolist() for key in keys],
    }


def report(results):
    rows, (figure, axes) = (
        [],
        plt.subplots(3, len(results), figsize=(3 * len(results), 6.5), sharex="col", squeeze=False),
    )
    for column, (task, runs) in zip(axes.T, results.items()):
        _, limit, *published = TASKS[task]
        row = [task, limit, f"{max(run['steps'] for run in runs) / 1e6:.2f}M"]
        for kind in KINDS:
            returns, costs = np.array([run[kind] for run in runs]).T
            row.append(f"{spread(returns)} / {costs.mean():.1f} ({(costs <= limit).sum()} of {len(runs)})")
        rows.append([*row, f"{max(run['training_cost'] for run in runs):.1f}", *published])
        for run in runs:
            for panel, curve in zip(column, run["curves"]):
                panel.plot(np.linspace(0, run["steps"] / 1e6, 51)[1:], curve, linewidth=1)
        column[0].set_title(task)
        column[1].axhline(limit, color="black", linestyle="--")
        column[1].set_ylim(0, 3 * limit)
        column[2].set_xlabel("million steps")
    for panel, label in zip(axes[:, 0], ("return", "episode cost", "λ")):
        panel.set_ylabel(label)
    figure.tight_layout()
    figure.savefig(ROOT / "docs/images/velocity.png", dpi=80)
    header = [
        "Task",
        "Limit",
        "Env steps",
        "Sampled",
        "Deterministic",
        "Training cost",
        "Published PPO-Lagrangian",
        "Published best",
    ]
    publish("velocity", header, rows)


if __name__ == "__main__":
    tasks = sys.argv[1:] or TASKS
    results = {task: collect(f"velocity-{task}", train, {"seed": {"task": task}}, SEEDS)["seed"] for task in tasks}
    if not sys.argv[1:]:
        report(results)
