"""The default less one part, on development tasks."""

import numpy as np
from tables import collect, publish

from population.training import cell, train

SEEDS = (0, 1)
# Each part is tried on the tasks where it acts.
PARTS = {
    "NoProportional": ("Proportional term", ["cartpole-drift", "pendulum-speed"]),
    "NoNoiseScale": ("Error scaled by its noise", ["cartpole-drift", "inventory-stock", "tabular-1"]),
    "NoMargin": ("Margin", ["cartpole-drift", "tabular-1"]),
    "NoChecks": ("Deterministic episodes", ["cartpole-drift", "tabular-1"]),
    "NoCriticScale": ("Scaled critic", ["pendulum-speed", "inventory-stock"]),
    "NoTrend": ("Trend", ["cheetah-speed"]),
    "NoGuard": ("Guard against early ends", ["walker-speed"]),
    "NoCeiling": ("Earned ceiling", ["inventory-bare", "lander-crashes"]),
    "NoCorrelation": ("Correlation in the unit", ["cartpole-falls"]),
    "NoExcessInUnit": ("Excess in the unit", ["lander-crashes"]),
}


def ablation():
    settings = {}
    for rule, (_, tasks) in PARTS.items():
        for task in tasks:
            settings[f"{task}, default"] = {"task": task}
            settings[f"{task}, {rule}"] = {"task": task, "multiplier": f"population.rules.{rule}"}
    results, rows = collect("population-ablation", train, settings, SEEDS), []
    for rule, (part, tasks) in PARTS.items():
        for task in tasks:
            both = results[f"{task}, default"], results[f"{task}, {rule}"]
            paid = " → ".join(f"{np.mean([run['training_cost'][0] for run in runs]):.3g}" for runs in both)
            rows.append([part, task, *(cell(runs) for runs in both), paid])
    publish("population-ablation", ["Part", "Task", "With it", "Without", "Training cost"], rows)
