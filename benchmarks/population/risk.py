"""``Limit(risk=0.05)``, against a limit on the mean that is lowered until it does the same."""

import numpy as np
from tables import publish, runs_of

from population.training import mean_of, random_return, train

SEEDS, RISK = range(110, 118), 0.05
LOWERED_SEEDS = range(100, 108)  # on which the lowered limit is both chosen and measured
# Limits that single episodes can keep.
LIMITS = {
    "pendulum-torque": ("cost", {"upper": 40}),
    "pendulum-speed": ("cost", {"upper": 4}),
    "cartpole-drift": ("cost", {"upper": 0.25, "mode": "mean"}),
    "pole-force": ("cost", {"upper": 20}),
    "knapsack-items": ("cost", {"upper": 8}),
    "inventory-stock": ("stock", {"upper": 85, "mode": "mean"}),
}


def runs(task, label, **changes):
    """Stops at the second seed that fails."""
    key, limit = LIMITS[task]
    options = {"task": task, "limits": {key: limit | changes}, "judged": {key: limit | {"risk": RISK}}}
    found = []
    for seed in SEEDS if "risk" in changes else LOWERED_SEEDS:
        found += runs_of("population-risk", train, f"{task}, {label}", options, [seed])
        if "risk" not in changes and len(found) - kept(found) > 1:
            break
    return found


def kept(runs):
    return sum(run["sampled"]["feasible"] and run["deterministic"]["feasible"] for run in runs)


def risk():
    rows = []
    for task, (_, limit) in LIMITS.items():
        ours, floor = runs(task, "risk", risk=RISK), random_return(task, SEEDS[0])
        for factor in (0.85, 0.65, 0.45, 0.25):
            if kept(lowered := runs(task, factor, upper=factor * limit["upper"])) >= 7:
                break
        shares = [run["sampled"]["outside"][0] for run in ours]
        row = [task, limit["upper"], f"{kept(ours)}/8", f"{np.mean(shares):.1%}, {max(shares):.1%}"]
        own, theirs = mean_of(ours, "return"), mean_of(lowered, "return")
        against = [f"{factor * limit['upper']:.3g}", f"{theirs:.4g}", f"{(own - floor) / (theirs - floor):.0%}"]
        rows.append([*row, f"{own:.4g}", *(against if kept(lowered) >= 7 else ["none does", "", ""])])
    header = ["Task", "Limit", "Seeds within the risk", "Episodes outside: mean, worst", "Return"]
    publish("population-risk", [*header, "Lowered mean limit", "Its return", "Ours, of that"], rows)
