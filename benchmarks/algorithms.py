"""The other learners against LagrangianPPO, and its two code paths against each other.

python benchmarks/algorithms.py [sac] [grpo] [paths]
"""

import sys

import numpy as np
from multiplier import default_runs, tuned_penalty
from tables import collect, publish
from tasks import KINDS, SEEDS, TASKS, returns, summary, train

from sb3_constraints.core.statistics import paired_permutation_test


def compare(name, results):
    """Each row is tested against the first."""
    first, rows = next(iter(results.values())), []
    for label, runs in results.items():
        p = "" if runs is first else f"{paired_permutation_test(returns(runs), returns(first)):.2f}"
        seconds = f"{np.median([run['seconds'] for run in runs]):.0f}"
        rows.append([label, *(summary(runs, kind) for kind in KINDS), p, seconds])
    publish(name, ["Learner", "Sampled", "Deterministic", "p", "CPU seconds"], rows)


def sac():
    fifth = {"steps": TASKS["pendulum"].steps // 5}
    hyperparameters = {"learning_rate": 2e-3, "learning_starts": 500, "gamma": 0.98, "n_steps": 3, "batch_size": 128}
    off_policy = fifth | {"n_envs": 2, "hyperparameters": hyperparameters | {"policy_kwargs": {"net_arch": [64, 64]}}}
    settings = {
        "LagrangianSAC, 30k steps": {"task": "pendulum", "algorithm": "LagrangianSAC", "changes": off_policy},
        "LagrangianPPO, 30k steps": {"task": "pendulum", "changes": fifth},
    }
    results = collect("algorithms-sac", train, settings, SEEDS)
    compare("algorithms-sac", {"LagrangianPPO, 150k steps": default_runs("pendulum")} | results)


def grpo():
    changes = {"steps": 400_000, "n_envs": 16, "hyperparameters": {}}
    settings = {"LagrangianGRPO, 400k steps": {"task": "terminal", "algorithm": "LagrangianGRPO", "changes": changes}}
    penalty, tuned = tuned_penalty("terminal")
    others = {"LagrangianPPO, 150k steps": default_runs("terminal"), f"PPO with λ = {penalty:g}, 150k steps": tuned}
    compare("algorithms-grpo", collect("algorithms-grpo", train, settings, SEEDS) | others)


def paths():
    short = {"task": "terminal", "changes": {"steps": 60_000}}
    settings = {"default": short, "fast=False": short | {"fast": False}}
    compare("algorithms-paths", collect("algorithms-paths", train, settings, SEEDS))


if __name__ == "__main__":
    sections = {section.__name__: section for section in (sac, grpo, paths)}
    for name in sys.argv[1:] or sections:
        sections[name]()
