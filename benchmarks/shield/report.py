"""Turns finished jobs into per-seed files under benchmarks/results, and the docs' tables."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.shield.episodes import CONDITIONS
from benchmarks.shield.systems import SYSTEMS
from benchmarks.tables import publish
from sb3_constraints.core.statistics import paired_permutation_test

RESULTS = Path(__file__).parents[1] / "results"
Results = Callable[[str], list[dict]]
SAFE_SHARE = 0.05  # a baseline counts as safe if no more of its final episodes violate


def _table(name: str, header: Iterable[object], rows: Iterable[Iterable[object]]) -> None:
    publish(f"shield-{name}", list(header), list(rows))


def _save(name: str, rows: list[dict]) -> pd.DataFrame:
    frame = pd.DataFrame(rows).rename(columns={"name": "task"})
    RESULTS.mkdir(exist_ok=True)
    frame.to_csv(RESULTS / f"shield-{name}.csv", index=False, float_format="%.5g")
    return frame


def _spread(values: pd.Series, digits: int = 1) -> str:
    return f"{values.mean():.{digits}f}" + f" ± {values.std():.{digits}f}" * (len(values) > 1)


def _times_fewer(many: float, few: float) -> str:
    return f"{many / few:.0f}×" if few else "none left"


def _p(first: pd.Series, second: pd.Series) -> str:
    return f"{paired_permutation_test(first.tolist(), second.tolist()):.2f}"


def _flat(jobs: list[dict]) -> list[dict]:
    return [{key: value for key, value in job.items() if key != "result"} | job["result"] for job in jobs]


def plants(results: Results) -> None:
    frame = _save("plants", _flat(results("plants")))
    groups = {
        "All": frame.seed >= 0,
        "Unstable": frame.kind == "unstable",
        "Delayed": frame.delay > 0,
        "Hidden states": frame.hidden,
        "Noisy": ~frame.is_noiseless,
        "Nonlinear": ~frame.is_linear,
        "Shifting": frame.shifts,
        "Never shifting": ~frame.shifts,
    }
    _table(
        "plants",
        ["Plants", "Count", "At most 1% of episodes violate", "Worst", "Return, median", "Least",
         "Feasible steps that violate", "Safe controller harmed"],
        (
            [name, len(rows := frame[chosen]), f"{(rows.violating <= 0.01).mean():.1%}", f"{rows.violating.max():.0%}",
             f"{rows['return'].median():.1%}", f"{rows['return'].min():.0%}",
             f"{rows.missed.sum()} of {rows.feasible.sum():,}",
             (rows.safe_violating > rows.safe_violating_bare).sum()]
            for name, chosen in groups.items()
        ),
    )  # fmt: skip
    noiseless = frame[frame.is_noiseless]
    prompt = noiseless[(noiseless.delay == 0) & (noiseless.lag == 0)]
    _table(
        "range",
        ["Noiseless plants", "Count", "Default: median", "Least", "`headroom=0`: median", "Least"],
        (
            [name, len(rows), *(f"{figure:.1%}" for key in ("range", "range_no_headroom")
                                for figure in (rows[key].median(), rows[key].min()))]
            for name, rows in (("All", noiseless), ("No delay or lag", prompt))
        ),
    )  # fmt: skip


def outside(results: Results) -> None:
    _table(
        "outside",
        ["Simulator", "Violating, no shield, of 10", "Shielded, of 100", "Feasible steps that violate",
         "Action range left", "Safe controller, of 40: no shield", "Shielded"],
        (
            [row.task + ", never narrowing" * (not row.throttle), row.bare_of_10, row.violating,
             f"{row.missed} of {row.feasible:,}", f"{row.action_range:.0%}",
             row.safe_violating_bare, row.safe_violating]
            for row in _save("outside", _flat(results("outside"))).itertuples()
        ),
    )  # fmt: skip


def falls(results: Results) -> None:
    rows = []
    for task, runs in _save("falls", _flat(results("falls"))).groupby("task", sort=False):
        bare, shielded = runs[~runs.shielded], runs[runs.shielded]
        cells = [_spread(each[key], 0) for key in ("falls", "return") for each in (bare, shielded)]
        rows.append([task, *cells, f"{shielded.stood_down.sum():.0f} of {len(shielded)}"])
    _table("falls", ["Task", "Falls, no shield", "Shielded", "Return, no shield", "Shielded", "Stood down"], rows)


def actions(results: Results) -> None:
    runs = [{**row, "policy": "learned"} for row in _flat(results("actions"))]
    frame = _save("actions", runs + [{**row, "policy": "by hand"} for row in _flat(results("by-hand"))])
    rows, by_hand = [], frame[frame.policy == "by hand"].set_index("task")
    for task, ours in frame[frame.policy == "learned"].groupby("task", sort=False):
        hand = by_hand.loc[task]
        rows.append(
            [task, ours.training.iloc[0], ours.broken.sum(),
             f"{ours.unsafe_while_learning.mean():.1f}", f"{_spread(ours['return'], 2)} ({ours.unsafe.mean():.1%})",
             f"{hand['return']:.2f} ({hand.unsafe:.0%})"]
        )  # fmt: skip
    header = ["Task", "Training", "Inadmissible actions", "Unsafe episodes in training", "Learned", "By hand"]
    _table("actions", header, rows)


def remedies(results: Results) -> None:
    frame = _save("remedies", _flat(results("remedies")))
    columns = dict(list(frame.groupby(["learner", "task"], sort=False)))

    def cell(runs: pd.DataFrame, remedy: str) -> str:
        own, plain = (runs[runs.remedy == each]["return"] for each in (remedy, "none"))
        return "" if own.empty else _spread(own) + ("" if remedy == "none" else f" (p = {_p(own, plain)})")

    _table(
        "remedies",
        ["Remedy", *map(", ".join, columns)],
        ([remedy, *(cell(runs, remedy) for runs in columns.values())] for remedy in frame.remedy.unique()),
    )


def projection(results: Results) -> None:
    _table(
        "projection",
        ["Entries", "Caps given as", "Shield", "SLSQP", "Largest difference"],
        (
            [row.size, row.kind, f"{row.ours:.0f} µs", f"{row.slsqp:,.0f} µs ({row.slsqp / row.ours:,.0f}×)",
             f"{row.largest_difference:.0e}"]
            for row in _save("projection", _flat(results("projection"))).itertuples()
        ),
    )  # fmt: skip


def ablation(results: Results) -> None:
    jobs = results("ablation-tasks") + results("ablation-plants")
    frame = _save(
        "ablation",
        [
            {"name": job.get("name", "Plants"), "seed": job["seed"], "variant": variant, **figures}
            for job in jobs
            for variant, figures in job["result"].items()
        ],
    )
    _table(
        "ablation",
        ["Variant", *frame.task.unique(), "Return on the plants"],
        (
            [variant, *rows.groupby("task", sort=False).violating.sum(), f"{rows['return'].mean():.1%}"]
            for variant, rows in frame.groupby("variant", sort=False)
        ),
    )


def _shift_row(job: dict) -> dict:
    episodes = {condition: pd.DataFrame(job["result"][condition]) for condition in CONDITIONS}
    nominal, shifted = episodes["nominal"], pd.concat([episodes[condition] for condition in CONDITIONS[1:]])
    return {
        **{key: job[key] for key in ("name", "method", "seed", "episodes")},
        **{f"episodes:{condition}": (frame.violations > 0).sum() for condition, frame in episodes.items()},
        **{f"steps:{condition}": frame.violations.sum() for condition, frame in episodes.items()},
        "least_distance": shifted.distance.min(),
        "shifted_return": shifted["return"].mean(),
        "nominal_correction": nominal.correction.sum() / nominal.steps.sum(),
        "nominal_return": nominal["return"].mean(),
    }


def _by_task_and_method(name: str, jobs: list[dict]) -> dict[str, dict[str, pd.DataFrame]]:
    frame = _save(name, [_shift_row(job) for job in jobs])
    for unit in ("episodes", "steps"):
        frame[f"violating_{unit}"] = frame[[f"{unit}:{condition}" for condition in CONDITIONS[1:]]].sum(axis=1)
    return {task: dict(list(rows.groupby("method", sort=False))) for task, rows in frame.groupby("task", sort=False)}


def _share(rows: pd.DataFrame) -> str:
    return f"{rows.violating_episodes.sum() / rows.episodes.sum() / len(CONDITIONS[1:]):.1%}"


def shift(results: Results) -> None:
    tasks = _by_task_and_method("shift", results("shift"))
    _table(
        "shift",
        ["Task", *CONDITIONS, "All shifts", "Fewer violating steps"],
        (
            [
                task,
                *(methods["ours"][f"episodes:{condition}"].sum() for condition in CONDITIONS),
                _share(methods["ours"]),
                _times_fewer(methods["none"].violating_steps.sum(), methods["ours"].violating_steps.sum()),
            ]
            for task, methods in tasks.items()
        ),
    )
    _all_methods(tasks)


def _all_methods(tasks: dict[str, dict[str, pd.DataFrame]]) -> None:
    _table(
        "shift-returns",
        ["Task", "Shield", "Violating episodes", "Violating steps", "Least distance", "Return, shifted",
         "Correction, nominal", "Return, nominal"],
        (
            [task, {"none": "no shield", "ours": "shield"}[method], _share(rows), int(rows.violating_steps.sum()),
             f"{rows.least_distance.min():.2f}", f"{rows.shifted_return.mean():.1f}",
             f"{rows.nominal_correction.mean():.3f}", _spread(rows.nominal_return)]
            for task, methods in tasks.items()
            for method, rows in methods.items()
        ),
    )  # fmt: skip


def _share_kept(value: float, reference: float) -> str:
    """1 − loss / |reference|, which is the plain ratio where returns are positive."""
    return f"{1 - (reference - value) / abs(reference):.1%}"


def safe(results: Results) -> None:
    rows = []
    for job in results("safe"):
        bare, shielded = (pd.DataFrame(job["result"][method]) for method in ("none", "ours"))
        rows.append(
            {
                "name": job["name"],
                "seed": job["seed"],
                "bare_violations": bare.violations.sum(),
                "bare_return": bare["return"].mean(),
                "shielded_return": shielded["return"].mean(),
                "correction": shielded.correction.sum() / shielded.steps.sum(),
            }
        )
    _table(
        "safe",
        ["Task", "Violations, no shield", "Return, no shield", "Return, shielded", "Kept", "Correction"],
        (
            [task, int(rows.bare_violations.sum()), _spread(rows.bare_return, 2), _spread(rows.shielded_return, 2),
             _share_kept(rows.shielded_return.mean(), rows.bare_return.mean()), f"{rows.correction.mean():.3f}"]
            for task, rows in _save("safe", rows).groupby("task", sort=False)
        ),
    )  # fmt: skip


def kept_by_task(frame: pd.DataFrame) -> pd.Series:
    """The shielded learner's return as a share of the best safe baseline's."""
    means, kept = frame.groupby(["task", "method"])[["final_return", "final_violating_episodes"]].mean(), {}
    for task in frame.task.unique():
        returns, risks = means.loc[task].final_return, means.loc[task].final_violating_episodes
        best = returns[
            [method for method in ("ppo", "lagrangian") if risks[method] <= SAFE_SHARE] or ["lagrangian"]
        ].max()
        kept[task] = 1 - (best - returns["shield"]) / abs(best)
    return pd.Series(kept)


def learning(results: Results) -> None:
    jobs = [{**job.pop("result"), **job} for job in results("learning")]
    frame = _save("learning", [{key: job[key] for key in reversed(job)} for job in jobs])
    violations, returns = [], []
    for task, rows in frame.groupby("task", sort=False):
        methods = dict(list(rows.groupby("method", sort=False)))
        counts = {method: rows.training_violations for method, rows in methods.items()}
        fewer = [_times_fewer(counts["ppo"].mean(), counts[method].mean()) for method in ("shield", "learned")]
        violations.append([task, SYSTEMS[task].training_steps, *(_spread(each, 0) for each in counts.values()), *fewer])

        risk = {method: rows.final_violating_episodes.mean() for method, rows in methods.items()}
        cells = [f"{_spread(rows.final_return)} ({risk[method]:.0%})" for method, rows in methods.items()]
        returns.append([task, *cells, f"{kept_by_task(frame)[task]:.0%}"])
    names = ["PPO", "LagrangianPPO", "With the shield", "With a learned boundary"]
    _table("learning-violations", ["Task", "Steps", *names, "Fewer, shield", "Fewer, learned"], violations)
    _table("learning-returns", ["Task", *names, "Shield against the best safe baseline"], returns)


def speed(results: Results) -> None:
    parts = {part: results(part) for part in ("correction", "plan-correction", "training-speed", "latency")}
    RESULTS.mkdir(exist_ok=True)
    rounded = json.loads(json.dumps(parts), parse_float=lambda text: float(f"{float(text):.4g}"))
    (RESULTS / "shield-speed.json").write_text(json.dumps(rounded) + "\n")

    corrections = {job["name"]: job["result"] for job in parts["correction"]}
    _table(
        "correction",
        ["Task", "Shield", "SLSQP", "20 torch steps", "Largest difference from SLSQP's action"],
        (
            [task, f"{times['ours']:.0f} µs",
             *(f"{times[peer]:.0f} µs ({times[peer] / times['ours']:.1f}×)" for peer in ("slsqp", "torch")),
             f"{times['largest_difference']:.4f}"]
            for task, times in corrections.items()
        ),
    )  # fmt: skip
    plans = {job["name"]: job["result"] for job in parts["plan-correction"]}
    _table(
        "plan-correction",
        ["Task", "Shield", "SLSQP"],
        (
            [task, f"{times['ours']:.0f} µs", f"{times['slsqp']:.0f} µs ({times['slsqp'] / times['ours']:.1f}×)"]
            for task, times in plans.items()
        ),
    )
    trainings = {job["name"]: job["result"] for job in parts["training-speed"]}
    _table(
        "training-speed",
        ["Task", "SB3's PPO, no shield", "Shielded LagrangianPPO", "Speed ratio"],
        (
            [task, *(f"{np.median(times[key]):.0f} µs" for key in ("sb3", "shielded")),
             f"{np.median(np.divide(times['sb3'], times['shielded'])):.2f}"]
            for task, times in trainings.items()
        ),
    )  # fmt: skip
    latencies: dict[str, list[str]] = {}
    for job in parts["latency"]:
        latencies.setdefault(job["name"], []).append("{median:.0f} / {p99:.0f}".format(**job["result"]))
    _table("latency", ["Task", "1 env", "8 envs", "64 envs"], ([task, *cells] for task, cells in latencies.items()))
