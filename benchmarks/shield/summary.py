"""The table and the plot that open the benchmark page, from the saved per-seed results."""

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.shield.picture import BLUE, GREY, ORANGE, PATH
from benchmarks.shield.report import RESULTS, kept_by_task
from benchmarks.tables import publish


def _read(name: str) -> pd.DataFrame:
    return pd.read_csv(RESULTS / f"shield-{name}.csv")


def _span(values: pd.Series, form: str = ".0%") -> str:
    return f"median {values.median():{form}}, least {values.min():{form}}"


def write() -> None:
    plants, outside, shift, learning, actions = map(_read, ("plants", "outside", "shift", "learning", "actions"))
    outside, trained = outside[outside.throttle], actions[actions.policy == "learned"]
    shifted = shift.filter(regex="^episodes:(?!nominal)")
    shares = (shifted.mean(axis=1) / shift.episodes).groupby([shift.method, shift.task]).mean()
    returns = shift.groupby(["method", "task"]).shifted_return.mean()
    kept = 1 - (returns["none"] - returns["ours"]) / returns["none"].abs()
    violations = learning.groupby(["method", "task"], sort=False).training_violations.mean()
    final = actions.groupby(["policy", "task"])["return"].mean()
    falls = _read("falls").pivot_table(["falls", "return"], "task", "shielded").swaplevel(axis=1)
    ratios = falls[True] / falls[False]
    rows = [
        [f"[{len(plants)} generated plants](#generated-plants), reckless policy",
         f"At most 1% of episodes on {(plants.violating <= 0.01).mean():.1%} of plants; "
         f"worst {plants.violating.max():.0%}",
         f"Of a controller that knows the model: {_span(plants['return'])}"],
        ["The same plants, safe controller",
         f"More than with no shield on {(plants.safe_violating > plants.safe_violating_bare).sum()}",
         f"Not measured; {plants.safe_overrides.mean():.1%} of actions changed"],
        [f"[{len(outside)} outside simulators](#outside-simulators), reckless policy",
         f"{outside.violating.sum()} of {100 * len(outside)} episodes; with no shield, "
         f"{outside.bare_of_10.sum()} of {10 * len(outside)}", "These policies have no goal"],
        [f"[{len(kept)} control tasks under shift](#under-shift), reckless policy",
         f"{shares['ours'].mean():.1%} of episodes, worst {shares['ours'].max():.1%}; with no shield, "
         f"{shares['none'].mean():.0%}", f"Of the unshielded policy's: {_span(kept)}"],
        [f"[{learning.task.nunique()} tasks learned from scratch](#while-learning)",
         f"{violations['shield'].sum():.0f} steps in training; "
         f"LagrangianPPO alone {violations['lagrangian'].sum():,.0f}, "
         f"PPO {violations['ppo'].sum():,.0f}", f"Of the best safe baseline: {_span(kept_by_task(learning))}"],
        [f"[{len(ratios)} tasks with a boundary learned from falls](#falls-while-learning)",
         f"{ratios.falls.min():.0%} to {ratios.falls.max():.0%} of the falls with no shield",
         f"Of the unshielded learner's: {_span(ratios['return'])}"],
        [f"[{trained.task.nunique()} tasks with constraints on the action](#constraints-on-the-action)",
         f"{trained.broken.sum()} inadmissible actions; "
         f"an unsafe state in {trained.unsafe.mean():.1%} of final episodes",
         f"Of a hand-written policy's: {_span(1 - (final['by hand'] - final['learned']) / final['by hand'].abs())}"],
    ]  # fmt: skip
    publish("shield-summary", ["Setting", "Violations", "Return"], rows)

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for shifts, colour, label in ((True, ORANGE, "with shifts"), (False, BLUE, "without")):
        some = plants[plants.shifts == shifts]
        left.plot(100 * some["return"], 100 * some.violating, "o", color=colour, alpha=0.5, markersize=5, label=label)
    left.axhline(1, color=GREY, linewidth=0.8, linestyle="--")
    left.set(xlabel="return, % of a controller that knows the model", ylabel="violating episodes, %")
    left.set_title(f"{len(plants)} generated plants under a reckless policy")
    left.legend(loc="upper left")
    table = violations.unstack(0).loc[learning.task.unique()[::-1]]
    methods = {"ppo": ("PPO", GREY), "lagrangian": ("LagrangianPPO", ORANGE), "shield": ("with the shield", BLUE)}
    for method, (label, colour) in methods.items():
        right.plot(table[method], table.index, "o", color=colour, label=label, clip_on=False)
    right.set_xscale("symlog", linthresh=1, linscale=0.4)
    right.set(xlim=(-0.3, 2e4), xlabel="violating steps in the whole of training", title="Learning from scratch")
    right.grid(axis="y", linewidth=0.4)
    right.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(PATH.with_name("shield-benchmarks.png"), dpi=110)
