"""The default multiplier on small tasks.

python benchmarks/multiplier.py [defaults] [extremes] [penalty] [mechanism]
"""

import sys
from collections import Counter

import matplotlib.pyplot as plt
import numpy as np
from tables import ROOT, collect, publish, spread
from tasks import KINDS, SEEDS, TASKS, feasible, returns, summary, train

from sb3_constraints.core.statistics import paired_permutation_test

# Scaling reward and cost in opposite directions is the hardest case: the best λ moves by a factor of a million.
SCALES = {"reward-up": (1e3, 1e-3), "reward-down": (1e-3, 1e3)}
# Each grid has 21 points, evenly spaced in the logarithm.
PENALTY_GRIDS = {"terminal": (1, 100), "windy": (3, 300), "cartpole": (0.1, 10)}
ASCENT_RATES = (0.03, 0.3, 3, 30, 300)
# The start is so far from the goal that the distance, summed over an episode, cannot be under 15.
IMPOSSIBLE = {"limits": {"goal_miss": 10}, "modes": "sum"}


def default_runs(task):
    return collect(f"multiplier-{task}", train, {"default": {"task": task, "curve": True}}, SEEDS)["default"]


def defaults():
    rows, (figure, axes) = [], plt.subplots(3, len(TASKS), figsize=(17, 6.5), sharex="col")
    for column, task in zip(axes.T, TASKS):
        runs = default_runs(task)
        settings = {name: {"task": task, "scales": scales} for name, scales in SCALES.items()}
        scaled = collect(f"multiplier-{task}-scaled", train, settings, SEEDS).values()
        counts = [", ".join(str(feasible(each, kind)) for kind in KINDS) for each in scaled]
        paid = ", ".join(f"{cost:.2g}" for cost in np.mean([run["training_cost"] for run in runs], axis=0))
        limits = list(TASKS[task].limits.values())
        rows.append([task, ", ".join(map(str, limits)), *(summary(runs, kind) for kind in KINDS), paid, *counts])
        for run in runs:
            steps, reward, multiplier, cost = np.array(run["curve"]).T
            for panel, curve in zip(column, (reward, cost, multiplier)):
                panel.plot(steps / 1e3, curve, linewidth=0.8)
        column[0].set_title(task)
        column[1].axhline(limits[-1], color="black", linestyle="--")
        column[1].set_ylim(-0.2 * (limits[-1] or 0.25), 5 * (limits[-1] or 0.25))
        column[2].set(xlabel="thousand steps")
    save(figure, axes[:, 0], ("return", "episode cost", "λ"), "multiplier-defaults")
    scale_names = ["Reward × 1e3, cost × 1e-3", "Reward × 1e-3, cost × 1e3"]
    publish("multiplier-defaults", ["Task", "Limit", "Sampled", "Deterministic", "Training cost", *scale_names], rows)


def fixed(task, penalty):
    return {"task": task, "multiplier": "fixed", "multiplier_kwargs": {"initial": penalty}}


def unconstrained_runs(task):
    return collect(f"multiplier-{task}-ppo", train, {"ppo": fixed(task, 0)}, SEEDS)["ppo"]


def extremes():
    settings = {
        "never binds": {"task": "terminal", "changes": {"limits": {"goal_miss": 100}}},
        "impossible": {"task": "terminal", "changes": IMPOSSIBLE},
    }
    results = {"PPO": unconstrained_runs("terminal")} | collect("multiplier-extremes", train, settings, SEEDS)
    rows = [[name, spread(returns(runs)), "" if name == "PPO" else diagnoses(runs)] for name, runs in results.items()]
    publish("multiplier-extremes", ["Limit", "Return", "Diagnosis"], rows)


def diagnoses(runs):
    return ", ".join(f"{name} ({count})" for name, count in Counter(run["diagnosis"][0] for run in runs).most_common())


def tuned_penalty(task):
    """Scan the grid on one seed. From its best feasible point, go up until 7 of the 8 final seeds are feasible."""
    grid = [float(f"{penalty:.3g}") for penalty in np.geomspace(*PENALTY_GRIDS[task], 21)]
    scan = collect(f"penalty-{task}-grid", train, {str(penalty): fixed(task, penalty) for penalty in grid}, [0])
    scores = [returns(runs)[0] if feasible(runs) else -np.inf for runs in scan.values()]
    settings = {}
    for penalty in grid[np.argmax(scores) :]:
        settings[str(penalty)] = fixed(task, penalty)
        runs = collect(f"penalty-{task}", train, settings, SEEDS)[str(penalty)]
        if feasible(runs) >= 7:
            break
    return penalty, runs


def penalty():
    rows = []
    for task in PENALTY_GRIDS:
        ours, (best, tuned) = default_runs(task), tuned_penalty(task)
        # A rate at which an error as large as the limit builds the tuned penalty in 20 updates.
        rate = float(f"{best / (20 * min(TASKS[task].limits.values())):.1g}")
        kwargs = {"learning_rate": rate, "maximum": 10 * best}
        ascent = {"ascent": {"task": task, "multiplier": "ascent", "multiplier_kwargs": kwargs}}
        for name, runs in {
            "default": ours,
            f"fixed, λ = {best:g}": tuned,
            f"ascent, α = {rate:g}": collect(f"multiplier-{task}-ascent", train, ascent, SEEDS)["ascent"],
            "PPO": unconstrained_runs(task),
        }.items():
            share, p = (
                returns(runs).mean() / returns(tuned).mean(),
                paired_permutation_test(returns(runs), returns(tuned)),
            )
            against = ["", ""] if runs is tuned else [f"{share:.1%}", f"{p:.3f}"]
            rows.append([task, name, *(summary(runs, kind) for kind in KINDS), *against])
    publish("multiplier-penalty", ["Task", "Multiplier", "Sampled", "Deterministic", "Of the tuned return", "p"], rows)


def mechanism():
    def ascent(rate, **changes):
        rule = {"multiplier": "ascent", "multiplier_kwargs": {"learning_rate": rate, "maximum": 20}}
        return {"task": "terminal", "curve": True, "changes": changes, **rule}

    settings = {f"α = {rate:g}": ascent(rate) for rate in ASCENT_RATES}
    settings["α = 0.3, impossible limit"] = ascent(0.3, **IMPOSSIBLE)
    results = collect("multiplier-mechanism", train, settings, SEEDS[:3])
    figure, axes = plt.subplots(2, len(results), figsize=(3 * len(results), 5), sharex=True)
    for column, (name, runs) in zip(axes.T, results.items()):
        steps, _, multiplier, cost = np.array(runs[0]["curve"]).T
        limit = (settings[name]["changes"].get("limits") or TASKS["terminal"].limits)["goal_miss"]
        column[0].plot(steps / 1e3, multiplier)
        column[0].set(title=f"{name}\n{runs[0]['diagnosis'][0]}", ylim=(-1, 21))
        column[1].semilogy(steps / 1e3, cost / limit, color="tab:red")
        column[1].axhspan(1e-3, 1, color="tab:green", alpha=0.15, label="feasible")
        column[1].set(xlabel="thousand steps", ylim=(0.03, 60))
    axes[1, 0].legend()
    save(figure, axes[:, 0], ("λ", "episode cost / limit"), "multiplier-mechanism")
    rows = [[name, summary(runs), diagnoses(runs)] for name, runs in results.items()]
    publish("multiplier-mechanism", ["Setting", "Sampled", "Diagnosis"], rows)


def save(figure, panels, labels, name):
    for panel, label in zip(panels, labels):
        panel.set_ylabel(label)
    figure.tight_layout()
    figure.savefig(ROOT / f"docs/images/{name}.png", dpi=80)


if __name__ == "__main__":
    sections = {section.__name__: section for section in (defaults, extremes, penalty, mechanism)}
    for name in sys.argv[1:] or sections:
        sections[name]()
