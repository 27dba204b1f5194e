"""The other learners against LagrangianPPO, and the on-policy learners' two code paths against each other.

python benchmarks/algorithms.py [sac] [grpo] [paths]
"""

import sys
from functools import partial

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformAction, TransformObservation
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
        "LagrangianPPO, 150k steps": {"task": "pendulum"},
        "LagrangianSAC, 30k steps": {"task": "pendulum", "algorithm": "LagrangianSAC", "changes": off_policy},
        "LagrangianPPO, 30k steps": {"task": "pendulum", "changes": fifth},
    }
    compare("algorithms-sac", collect("algorithms-sac", train, settings, SEEDS))


def grpo():
    changes = {"steps": 400_000, "n_envs": 16, "hyperparameters": {}}
    settings = {"LagrangianGRPO, 400k steps": {"task": "terminal", "algorithm": "LagrangianGRPO", "changes": changes}}
    settings["LagrangianPPO, 150k steps"] = {"task": "terminal"}
    compare("algorithms-grpo", collect("algorithms-grpo", train, settings, SEEDS))


def in_a_dict():
    box = partial(spaces.Box, -np.inf, np.inf)
    space = spaces.Dict(position=box((2,)), rest=box((3,)))
    return TransformObservation(TASKS["terminal"].make(), lambda obs: {"position": obs[:2], "rest": obs[2:]}, space)


def with_thrusters(space, force):
    return TransformAction(TASKS["terminal"].make(), force, space)


def paths():
    def terminal(**changes):
        return {"task": "terminal", "changes": {"steps": 40_000} | changes}

    cases = {
        "PPO": terminal(),
        "Dict observations": terminal(make=in_a_dict),
        "MultiDiscrete": terminal(make=partial(with_thrusters, spaces.MultiDiscrete([3, 3]), lambda a: a - 1.0)),
        "MultiBinary": terminal(make=partial(with_thrusters, spaces.MultiBinary(4), lambda a: a[:2] - a[2:])),
        "Masked, on grid": {"task": "grid", "algorithm": "LagrangianMaskablePPO", "changes": {"steps": 60_000}},
        "GRPO": terminal(steps=80_000, n_envs=16, hyperparameters={}) | {"algorithm": "LagrangianGRPO"},
    }
    settings = {f"{label}, {fast}": case | {"fast": fast} for label, case in cases.items() for fast in (True, False)}
    results, rows = collect("algorithms-paths", train, settings, SEEDS), []
    for label in cases:
        tuned, torch = results[f"{label}, True"], results[f"{label}, False"]
        p = paired_permutation_test(returns(tuned), returns(torch))
        rows.append([label, summary(tuned), summary(torch), f"{p:.2f}"])
    publish("algorithms-paths", ["Learner", "Tuned path", "`fast=False`", "p"], rows)


if __name__ == "__main__":
    sections = {section.__name__: section for section in (sac, grpo, paths)}
    for name in sys.argv[1:] or sections:
        sections[name]()
