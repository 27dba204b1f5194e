"""The plain rule at several rates, and the diagnosis of each: python benchmarks/multiplier.py"""

from collections import Counter

import matplotlib.pyplot as plt
import numpy as np
from tables import ROOT, collect, publish
from tasks import SEEDS, TASKS, summary, train

ASCENT_RATES = (0.03, 0.3, 3, 30, 300)
# The start is so far from the goal that the distance, summed over an episode, cannot be under 15.
IMPOSSIBLE = {"limits": {"goal_miss": 10}, "modes": "sum"}


def diagnoses(runs):
    return ", ".join(f"{name} ({count})" for name, count in Counter(run["diagnosis"][0] for run in runs).most_common())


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
    axes[0, 0].set_ylabel("λ")
    axes[1, 0].set_ylabel("episode cost / limit")
    figure.tight_layout()
    figure.savefig(ROOT / "docs/images/multiplier-mechanism.png", dpi=80)
    rows = [[name, summary(runs), diagnoses(runs)] for name, runs in results.items()]
    publish("multiplier-mechanism", ["Setting", "Sampled", "Diagnosis"], rows)


if __name__ == "__main__":
    mechanism()
