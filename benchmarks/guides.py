"""Run the guides' own code at full size, and write their tables and pictures.

python benchmarks/guides.py [motor] [lander] [battery]
"""

import os
import re
import sys
import tempfile
import time

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from stable_baselines3.common.logger import configure
from tables import ROOT, collect, publish

SEEDS = range(2)
HAND, LEARNED, UNSHIELDED = "tab:orange", "tab:blue", "tab:red"
LIMIT = {"color": "black", "linestyle": "--", "linewidth": 1}


def draw_motor(axes, names):
    seed = next(seed for seed in range(100) if np.hypot(*names["motor"].reset(seed=seed)[0][2:]) > 0.68)
    lines = zip(list(names["policies"].items())[1:], (HAND, UNSHIELDED, LEARNED))
    for (name, policy), color in lines:
        episode = 400 * names["play"](policy, seed)
        axes[0].plot(0.1 * np.arange(1, 201), np.hypot(*episode[:2]), color=color, label=name)
        axes[1].plot(*episode[:2], color=color)
    axes[0].plot(0.1 * np.arange(1, 201), np.hypot(*episode[2:4]), color="0.7", label="Wanted", zorder=0)
    axes[0].axhline(240, **LIMIT, label="Limit")
    axes[0].set(xlabel="time (ms)", ylabel="current (A)")
    axes[1].plot(*episode[2:4], color="0.7", zorder=0)
    axes[1].plot(240 * np.cos(angles := np.linspace(0, 2 * np.pi, 200)), 240 * np.sin(angles), **LIMIT)
    axes[1].set(xlabel="d current (A)", ylabel="q current (A)", aspect="equal")


def draw_lander(axes, names):
    log = pd.read_json("log/progress.json", lines=True)
    for key, color in (("crash", "tab:purple"), ("fuel", "tab:green")):
        share = log[f"constraint/{key}/episode_cost"] / names["limits"][key].upper
        share = share.rolling(5, min_periods=1).mean()  # a rollout has too few flights to show a rate of 5%
        axes[0].plot(log["time/total_timesteps"], share, color=color, label=key)
    axes[0].axhline(1, **LIMIT, label="Limit")
    axes[0].set(xlabel="training steps", ylabel="cost ÷ its limit", yscale="log", ylim=(0.1, 25))
    axes[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    axes[0].yaxis.set_major_formatter("{x:g}")
    for (name, result), color in zip(names["results"].items(), (HAND, LEARNED)):
        axes[1].hist(
            np.minimum(result.episode_costs["fuel"], 200), range(0, 205, 5), color=color, alpha=0.6, label=name
        )
    axes[1].axvline(names["limits"]["fuel"].upper, **LIMIT)
    axes[1].set(xlabel="steps of the main engine (200 or more in the last bar)", ylabel="flights")
    axes[1].legend(frameon=False)


def draw_battery(axes, names):
    hours = np.arange(49) / 2
    for (name, policy), color in zip(names["policies"].items(), (HAND, LEARNED)):
        obs, powers, _ = names["play"](policy, 0)
        axes[0].plot(hours, obs[names["CHARGE"]], color=color, label=name)
        axes[1].stairs(powers, hours, color=color, baseline=None, linewidth=1.5)
    axes[0].fill_between([14, 18], 0.5, color="0.85", label="Reserve")
    axes[0].set(xlabel="hour", ylabel="charge", xticks=range(0, 25, 6))
    axes[1].plot(hours, obs[names["PRICE"]], color="0.6", label="Price, scaled")
    axes[1].set(xlabel="hour", ylabel="charging power", xticks=range(0, 25, 6))
    axes[1].legend(frameon=False)


PICTURES = {"motor": draw_motor, "lander": draw_lander, "battery": draw_battery}


def columns(result):
    if isinstance(result, dict):
        return result
    costs = result.mean_cost
    return {"Return": result.mean_reward, "Crashes (%)": 100 * costs["crash"], "Fuel": costs["fuel"]}


def run(guide, seed):
    page, names = (ROOT / f"docs/guides/{guide}.md").read_text(encoding="utf-8"), {"__name__": "__main__"}
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)).replace("seed=0", f"seed={seed}")
    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        names["logger"] = configure("log", ["json"])
        exec(code.replace("\nmodel.learn(", "\nmodel.set_logger(logger)\nmodel.learn("), names)
        seconds = time.process_time() - start
        if seed == SEEDS[0]:
            figure = Figure(figsize=(10, 3.7), layout="constrained")
            PICTURES[guide](axes := figure.subplots(1, 2), names)
            figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower left", ncols=5, frameon=False)
            for each in axes:
                each.spines[["top", "right"]].set_visible(False)
            figure.savefig(ROOT / f"docs/images/guide-{guide}.png", dpi=100)
        os.chdir(ROOT)
    scores = {name: {key: float(x) for key, x in columns(each).items()} for name, each in names["results"].items()}
    return {"seconds": round(seconds), "scores": scores}


def cell(values):
    """Each seed's figure, or one if all agree."""
    texts = [f"{value:.3g}".replace("-", "−") for value in values]
    return " / ".join(texts if len(set(texts)) > 1 else texts[:1])


if __name__ == "__main__":
    for guide in sys.argv[1:] or PICTURES:
        runs = [each["scores"] for each in collect(f"guide-{guide}", run, {guide: {"guide": guide}}, SEEDS)[guide]]
        header = list(next(iter(runs[0].values())))
        rows = [[name, *(cell(each[name][key] for each in runs) for key in header)] for name in runs[0]]
        publish(f"guide-{guide}", ["Controller", *header], rows)
