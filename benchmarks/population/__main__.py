"""In ``benchmarks/``: python -m population [final] [development]"""

import sys

import numpy as np
from tables import collect, publish

from population.training import HALVES, KINDS, random_return, train

SEEDS = (100, 101)
RULES = {"default": {}, "PPO": {"multiplier": "fixed", "multiplier_kwargs": {"initial": 0}}}


def numbers(values):
    return ", ".join(f"{value:.3g}" for value in values)


def cell(runs, kind):
    results = [run[kind] for run in runs]
    reward, cost = (np.mean([result[figure] for result in results], axis=0) for figure in ("return", "cost"))
    return f"{reward:.4g} / {numbers(cost)} ({sum(result['feasible'] for result in results)})"


def measure(half):
    tasks = HALVES[half]
    settings = {f"{name}, {rule}": {"task": name, **RULES[rule]} for name in tasks for rule in RULES}
    results, rows = collect(f"population-{half}", train, settings, SEEDS), []
    for name, task in tasks.items():
        runs = results[f"{name}, default"]
        rows.append(
            [
                name + (f" (optimum {task.tabular['optimum']:.3g})" if task.tabular else ""),
                f"{numbers(limit.upper for limit in task.limits.values())}, {task.kind}",
                f"{random_return(name, SEEDS[0]):.4g}",
                cell(results[f"{name}, PPO"], "sampled"),
                *(cell(runs, kind) for kind in KINDS),
                numbers(np.mean([run["training_cost"] for run in runs], axis=0)),
            ]
        )
    header = ["Task", "Limit", "Random policy", "PPO, sampled", "Sampled", "Deterministic", "Training cost"]
    publish(f"population-{half}", header, rows)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["final"]:
        measure(name)
