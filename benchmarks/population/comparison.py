"""The default rule on the final half, beside a textbook rule, the first release's, and the best fixed penalty."""

import json

import matplotlib.pyplot as plt
import numpy as np
from tables import ROOT, collect, publish

from population.penalty import grid
from population.training import HALVES, cell, is_feasible, mean_of, numbers, random_return, train

SEEDS, PID_SEEDS = (105, 106, 107), (100,)
TASKS = HALVES["final"]
# `train` gave these with the package at commit e8c639a, whose rule is the first release's.
FIRST_RULE = ROOT / "benchmarks/results/population-db82a50.jsonl"


def measure():
    """Runs by rule and task."""
    settings = {f"{name}, default": {"task": name} for name in TASKS}
    textbook = {f"{name}, PID": {"task": name, "multiplier": "population.rules.PID"} for name in TASKS}
    first = [json.loads(line) for line in FIRST_RULE.read_text(encoding="utf-8").splitlines()]
    return {
        "Default": dict(zip(TASKS, collect("population-final", train, settings, SEEDS).values())),
        "Textbook PID": dict(zip(TASKS, collect("population-pid", train, textbook, PID_SEEDS).values())),
        "First release": {name: [run for run in first if run["run"].startswith(f"{name},")] for name in TASKS},
    }


def reference(name, penalties):
    """The return that a rule is held against, where zero lies, and how the table shows it."""
    task, floor = TASKS[name], random_return(name, SEEDS[0])
    if task.tabular:
        return task.tabular["optimum"], 0.0, f"optimum {task.tabular['optimum']:.4g}"
    if task.kind in ("slack", "impossible"):
        return mean_of(penalties["PPO"], "return"), floor, f"PPO {cell(penalties['PPO'])}"
    feasible = [runs for runs in penalties.values() if all(map(is_feasible, runs))]
    if not feasible:
        return None, floor, "no penalty is feasible"
    best = max(feasible, key=lambda runs: mean_of(runs, "return"))
    # Where the best penalty gives up the task, a share of its gain would say nothing.
    has_learned = mean_of(best, "return") - floor > 0.1 * (mean_of(penalties["PPO"], "return") - floor)
    return mean_of(best, "return") if has_learned else None, floor, cell(best) + ("" if has_learned else ", gives up")


def comparison():
    rules, grids, rows = measure(), {name: grid(name) for name in TASKS}, []
    lines = [
        {"run": f"{name}, {power}", **run} for name in TASKS for power, runs in grids[name].items() for run in runs
    ]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    (ROOT / "benchmarks/results/population-penalty.jsonl").write_text(text, encoding="utf-8")
    shares = {rule: {} for rule in rules}
    for name, task in TASKS.items():
        best, floor, shown = reference(name, grids[name])
        for rule, runs in rules.items() if best is not None else ():
            shares[rule][name] = (mean_of(runs[name], "return") - floor) / (best - floor)
        paid = numbers(np.mean([run["training_cost"] for run in rules["Default"][name]], axis=0))
        limits = f"{numbers(limit.upper for limit in task.limits.values())}, {task.kind}"
        share = f"{shares['Default'][name]:.0%}" if best is not None else ""
        default, *others = (cell(runs[name]) for runs in rules.values())
        rows.append([name, limits, shown, default, share, paid, *others])
    header = ["Task", "Limit", "Reference", "Default", "Of the reference", "Training cost", *list(rules)[1:]]
    publish("population-final", header, rows)
    summarise(rules, shares)
    plot(rules, shares)


def summarise(rules, shares):
    reachable = [name for name, task in TASKS.items() if task.kind != "impossible"]
    groups = {
        "Return against the best fixed penalty": [
            n for n in reachable if TASKS[n].kind != "slack" and not TASKS[n].tabular
        ],
        "Return against PPO, on a slack limit": [name for name in reachable if TASKS[name].kind == "slack"],
        "Return against a tabular optimum": [name for name in reachable if TASKS[name].tabular],
    }
    columns = []
    for rule, runs in rules.items():
        feasible = [is_feasible(run) for name in reachable for run in runs[name]]
        column = [f"{sum(feasible)} of {len(feasible)} ({np.mean(feasible):.0%})"]
        for names in groups.values():
            known = [shares[rule][name] for name in names if name in shares[rule]]
            column.append(f"{np.median(known):.0%}, {min(known):.0%}")
        limited = [(name, limit.upper) for name in reachable for limit in list(TASKS[name].limits.values())[:1]]
        paid = [np.mean([run["training_cost"][0] for run in runs[name]]) / limit for name, limit in limited if limit]
        columns.append([*column, f"{np.median(paid):.1f}×, {max(paid):.1f}×"])
    labels = [
        "Feasible runs",
        *(f"{group}: median, worst" for group in groups),
        "Training cost over the limit: median, worst",
    ]
    publish("population-summary", ["", *rules], zip(labels, *columns))


def plot(rules, shares):
    names = list(TASKS)
    figure, (returns, costs) = plt.subplots(1, 2, figsize=(10, 6), sharey=True)
    for offset, (rule, runs) in zip((-0.22, 0, 0.22), rules.items()):
        dots = returns.scatter(
            [100 * shares[rule].get(name, np.nan) for name in names], np.arange(len(names)) + offset, label=rule
        )
        for row, name in enumerate(names):
            limits = [limit.upper or 1e-9 for limit in TASKS[name].limits.values()]
            worst = [
                np.max(np.divide([run["sampled"]["cost"], run["deterministic"]["cost"]], limits)) for run in runs[name]
            ]
            costs.scatter(np.minimum(worst, 3), [row + offset] * len(worst), 16, dots.get_facecolor())
    returns.axvline(100, color="black", linewidth=0.8)
    returns.set(yticks=range(len(names)), yticklabels=names, xlabel="return, % of the reference (mean of the seeds)")
    returns.invert_yaxis()
    costs.axvspan(-0.1, 1, color="tab:green", alpha=0.1)
    costs.set(xlim=(-0.1, 3.1), xlabel="cost / limit of each seed, cut at 3 (feasible up to 1)")
    figure.legend(loc="upper center", ncols=3, frameon=False)
    figure.tight_layout(rect=(0, 0, 1, 0.95))
    figure.savefig(ROOT / "docs/images/population.png", dpi=90)
