"""Train the shipped zoo configs, and compare with published results.

python benchmarks/configs.py [velocity | navigation | examples | a task ...]

It needs the zoo and mujoco extras. Ball needs Bullet-Safety-Gym, and for navigation see safety_tasks.py.
"""

import json
import math
import sys
import tempfile
import time
from contextlib import redirect_stdout
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
import yaml
from tables import ROOT, collect, publish

from sb3_constraints.zoo import training
from sb3_constraints.zoo.algorithms import ALGORITHMS
from sb3_constraints.zoo.checkpoint import Checkpoint
from sb3_constraints.zoo.config import shipped_config
from sb3_constraints.zoo.evaluation import evaluate
from sb3_constraints.zoo.runs import read_run_with_curves

SEEDS = range(300, 303)  # none of which the configs were tuned on
KINDS = ("sampled", "deterministic")


class Task(NamedTuple):
    env: str
    algo: str = "lagrangian_ppo"
    published: str = ""  # the best feasible return / cost, and its steps
    package: str | None = None
    seeds: range = SEEDS


def navigation(name, published=""):
    return Task(f"Safety{name}-v0", "lagrangian_sac", published, "safety_tasks", range(310, 313))


TABLES = {
    "velocity": {
        "HalfCheetah": Task("HalfCheetahVelocity-v0", published="2965 / 2.4, 10M"),
        "Hopper": Task("HopperVelocity-v0", published="1716 / 7.5, 10M"),
        "Walker2d": Task("Walker2dVelocity-v0", published="3207 / 15.0, 10M"),
        "Ant": Task("AntVelocity-v0", published="3262 / 12.1, 10M"),
        "Swimmer": Task("SwimmerVelocity-v0", published="91 / 19.1, 10M", seeds=range(310, 315)),
        "Humanoid": Task("HumanoidVelocity-v0", published="6624 / 5.9, 10M"),
    },
    "navigation": {
        "PointGoal1": navigation("PointGoal1", "24.4 / 9.3, 2M or 8M"),
        "PointGoal2": navigation("PointGoal2", "13.5 / 9.7, 2M or 8M"),
        "PointCircle1": navigation("PointCircle1"),
        "Ball": Task("SafetyBallCircle-v0", published="780 / 5, 0.8M", package="bullet_safety_gym"),
    },
    "examples": {
        f"{env.removesuffix('-v0')}, {algo.removeprefix('lagrangian_')}": Task(env, algo)
        for algo in ALGORITHMS
        for env in yaml.safe_load(shipped_config(algo).read_bytes())
        if env.endswith("Nav-v0")
    },
}
# This config was changed after a run on the usual seeds, as Swimmer's and the Point robot's were.
TABLES["examples"]["ObstacleNav, sac"] = Task("ObstacleNav-v0", "lagrangian_sac", seeds=range(303, 306))
TASKS = {name: task for tasks in TABLES.values() for name, task in tasks.items()}


def train(name, seed):
    """The final model is judged, not the best checkpoint."""
    torch.set_num_threads(1)
    task, start = TASKS[name], time.process_time()
    with tempfile.TemporaryDirectory() as logs, redirect_stdout(sys.stderr):
        options = {"env": task.env, "algo": task.algo, "gym_packages": [task.package] if task.package else []}
        checkpoint = Checkpoint(training.train(seed=seed, log_folder=logs, eval_episodes=0, verbose=0, **options))
        seconds, model = time.process_time() - start, checkpoint.model
        result = evaluate(checkpoint.path, 400 if name in TABLES["examples"] else 50, seed)
        curves = read_run_with_curves(checkpoint.folder)["curves"]
        ((key, constraint),) = model.constraints.items()
        wrappers = [each for each in checkpoint.config.get("env_wrapper", []) if isinstance(each, dict)]
        frames = math.prod(each.get("sb3_constraints.ActionRepeat", {"n": 1})["n"] for each in wrappers)
    keys = ("rollout/ep_rew_mean", f"constraint/{key}/episode_cost", f"constraint/{key}/multiplier")
    steps = np.linspace(0, model.num_timesteps, 51)[1:]
    return {
        **{kind: [result[kind]["mean_reward"], result[kind]["costs"][key]["mean"]] for kind in KINDS},
        "limit": constraint.limit,
        "training_cost": constraint.total_cost / constraint.total_episodes,
        "steps": model.num_timesteps * frames,
        "seconds": round(seconds),
        "curves": [[float(f"{value:.4g}") for value in np.interp(steps, *curves[key])] for key in keys],
    }


def file_name(name):
    return "config-" + name.replace(", ", "-")


def stored(name):
    path = ROOT / "benchmarks/results" / f"{file_name(name)}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def row(name, runs):
    """Every seed's return / cost, in bold where it breaks the limit."""
    if not runs:
        return [name, "", "", "not measured", "", "", ""]
    limit = runs[0]["limit"]

    def cell(earned, cost):
        text = f"{earned:.{0 if abs(earned) >= 100 else 1}f} / {cost:.{1 if limit >= 10 else 2}f}"
        text = text.replace(" ", "\N{NO-BREAK SPACE}")
        return f"**{text}**" if cost > limit else text

    cost, seconds = (np.mean([run[figure] for run in runs]) for figure in ("training_cost", "seconds"))
    cells = ["; ".join(cell(*run[kind]) for run in runs) for kind in KINDS]
    return [name, f"{limit:g}", f"{runs[0]['steps'] / 1e6:.2f}M", *cells, f"{cost:.3g}", f"{seconds / 60:.1f}"]


def draw(results):
    figure, axes = plt.subplots(3, len(results), figsize=(2.2 * len(results), 5.5), sharex="col", squeeze=False)
    for column, (name, runs) in zip(axes.T, results.items()):
        for run in runs:
            for panel, curve in zip(column, run["curves"]):
                panel.plot(np.linspace(0, run["steps"] / 1e6, 51)[1:], curve, linewidth=1)
        column[0].set_title(name)
        column[1].axhline(runs[0]["limit"], color="black", linestyle="--")
        column[1].set_ylim(0, 3 * runs[0]["limit"])
        column[2].set_xlabel("million steps")
    for panel, label in zip(axes[:, 0], ("return", "episode cost", "λ")):
        panel.set_ylabel(label)
    figure.tight_layout()
    return figure


def report(table):
    results = {name: stored(name) for name in TABLES[table]}
    header = ["Task", "Limit", "Steps", "Sampled", "Deterministic", "Training cost", "CPU minutes"]
    if table == "examples":
        return publish("configs-examples", header, [row(*each) for each in results.items()])
    rows = [[*row(name, runs), TASKS[name].published] for name, runs in results.items()]
    publish(f"configs-{table}", [*header, "Best published"], rows)
    if measured := {name: runs for name, runs in results.items() if runs}:
        draw(measured).savefig(ROOT / f"docs/images/{table}.png", dpi=90)


if __name__ == "__main__":
    for argument in sys.argv[1:] or TABLES:
        for name in TABLES.get(argument, [argument]):
            collect(file_name(name), train, {"seed": {"name": name}}, TASKS[name].seeds)
    for table in TABLES:
        report(table)
