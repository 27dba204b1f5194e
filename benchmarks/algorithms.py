"""The on-policy learners' two code paths against each other: python benchmarks/algorithms.py"""

from functools import partial

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformAction, TransformObservation
from tables import collect, publish
from tasks import SEEDS, TASKS, returns, summary, train

from sb3_constraints.core.statistics import paired_permutation_test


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
    paths()
