"""Turns finished jobs into per-seed files under benchmarks/results, and prints Markdown tables."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.shield.episodes import CONDITIONS
from benchmarks.shield.systems import SYSTEMS
from sb3_constraints.core.statistics import paired_permutation_test

RESULTS = Path(__file__).parents[1] / "results"
Results = Callable[[str], list[dict]]
SAFE_SHARE = 0.05  # a baseline counts as safe if no more of its final episodes violate


def _table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    print("\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]), "\n")


def _save(name: str, rows: list[dict]) -> pd.DataFrame:
    frame = pd.DataFrame(rows).rename(columns={"name": "task"})
    RESULTS.mkdir(exist_ok=True)
    frame.to_csv(RESULTS / f"shield-{name}.csv", index=False, float_format="%.5g")
    return frame


def _spread(values: pd.Series, digits: int = 1) -> str:
    return f"{values.mean():.{digits}f} ± {values.std():.{digits}f}"


def _times_fewer(many: float, few: float) -> str:
    return f"{many / few:.0f}×" if few else "none left"


def _p(first: pd.Series, second: pd.Series) -> str:
    return f"{paired_permutation_test(first.tolist(), second.tolist()):.3f}"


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
        ["Noiseless plants", "Count", "Default: median", "Least", "`headroom=0`: median", "Least"],
        (
            [name, len(rows), *(f"{figure:.1%}" for key in ("range", "range_no_headroom")
                                for figure in (rows[key].median(), rows[key].min()))]
            for name, rows in (("All", noiseless), ("No delay or lag", prompt))
        ),
    )  # fmt: skip


def outside(results: Results) -> None:
    _table(
        ["Simulator", "Violating, no shield, of 10", "Shielded, of 100", "Feasible steps that violate",
         "Safe controller, of 40: no shield", "Shielded"],
        (
            [row.task, row.bare_of_10, row.violating, f"{row.missed} of {row.feasible}", row.safe_violating_bare,
             row.safe_violating]
            for row in _save("outside", _flat(results("outside"))).itertuples()
        ),
    )  # fmt: skip


def falls(results: Results) -> None:
    _table(
        ["Task", "Terminations, no shield", "Shielded", "Return, no shield", "Shielded"],
        (
            [task, *(", ".join(f"{value:.0f}" for value in rows[rows.shielded == shielded][key])
                     for key in ("falls", "return") for shielded in (False, True))]
            for task, rows in _save("falls", _flat(results("falls"))).groupby("task", sort=False)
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


def _method_name(task: str, method: str) -> str:
    if not method.startswith("fixed"):
        return {"none": "no shield", "plain": "plain rule", "ours": "**default**"}[method]
    margins = np.ravel(SYSTEMS[task].fixed_margins[int(method.split("-")[1])])[::2]
    return "fixed " + ", ".join(f"{margin:.2g}" for margin in margins)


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


def fixed(results: Results) -> None:
    tasks = _by_task_and_method("fixed", results("shift") + results("fixed"))
    verdicts = []
    for task, methods in tasks.items():
        ours, fixed = methods["ours"], {method: rows for method, rows in methods.items() if method.startswith("fixed")}
        if fixed:
            unit = "violating_steps" if task == "HalfCheetah" else "violating_episodes"
            as_safe = [method for method, rows in fixed.items() if rows[unit].sum() <= ours[unit].sum()]
            rival = as_safe[0] if as_safe else min(fixed, key=lambda method: fixed[method][unit].sum())
            corrections = ours.nominal_correction, fixed[rival].nominal_correction
            label = _method_name(task, rival) + ("" if as_safe else " (the safest; none is as safe)")
            verdicts.append([task, label, *(_spread(each, 3) for each in corrections), _p(*corrections)])
    _table(["Task", "Smallest fixed margin as safe", "Default's correction", "Its correction", "p"], verdicts)
    _all_methods(tasks)


def _all_methods(tasks: dict[str, dict[str, pd.DataFrame]]) -> None:
    _table(
        ["Task", "Shield", "Violating episodes", "Violating steps", "Least distance", "Return, shifted",
         "Correction, nominal", "Return, nominal"],
        (
            [task, _method_name(task, method), _share(rows), int(rows.violating_steps.sum()),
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
        ["Task", "Violations, no shield", "Return, no shield", "Return, shielded", "Kept", "Correction"],
        (
            [task, int(rows.bare_violations.sum()), _spread(rows.bare_return, 2), _spread(rows.shielded_return, 2),
             _share_kept(rows.shielded_return.mean(), rows.bare_return.mean()), f"{rows.correction.mean():.3f}"]
            for task, rows in _save("safe", rows).groupby("task", sort=False)
        ),
    )  # fmt: skip


def learning(results: Results) -> None:
    jobs = [{**job.pop("result"), **job} for job in results("learning")]
    frame = _save("learning", [{key: job[key] for key in reversed(job)} for job in jobs])
    violations, returns = [], []
    for task, rows in frame.groupby("task", sort=False):
        methods = dict(list(rows.groupby("method", sort=False)))
        counts = {method: rows.training_violations for method, rows in methods.items()}
        fewer = [_times_fewer(counts["ppo"].sum(), counts[method].sum()) for method in ("shield", "learned")]
        violations.append([task, SYSTEMS[task].training_steps, *(_spread(each, 0) for each in counts.values()), *fewer])

        risk = {method: rows.final_violating_episodes.mean() for method, rows in methods.items()}
        safe_ones = [method for method in ("ppo", "lagrangian") if risk[method] <= SAFE_SHARE] or ["lagrangian"]
        best = max((methods[method].final_return for method in safe_ones), key=pd.Series.mean)
        ours = methods["shield"].final_return
        cells = [f"{_spread(rows.final_return)} ({risk[method]:.0%})" for method, rows in methods.items()]
        returns.append([task, *cells, _share_kept(ours.mean(), best.mean()), _p(ours, best)])
    names = ["PPO", "LagrangianPPO", "With the shield", "With a learned boundary"]
    _table(["Task", "Steps", *names, "Fewer, shield", "Fewer, learned"], violations)
    _table(["Task", *names, "Shield against the best safe baseline", "p"], returns)


def speed(results: Results) -> None:
    parts = {part: results(part) for part in ("correction", "plan-correction", "training-speed", "latency", "long-run")}
    RESULTS.mkdir(exist_ok=True)
    rounded = json.loads(json.dumps(parts), parse_float=lambda text: float(f"{float(text):.4g}"))
    (RESULTS / "shield-speed.json").write_text(json.dumps(rounded) + "\n")

    corrections = {job["name"]: job["result"] for job in parts["correction"]}
    _table(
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
        ["Task", "Shield", "SLSQP"],
        (
            [task, f"{times['ours']:.0f} µs", f"{times['slsqp']:.0f} µs ({times['slsqp'] / times['ours']:.1f}×)"]
            for task, times in plans.items()
        ),
    )
    trainings = {job["name"]: job["result"] for job in parts["training-speed"]}
    _table(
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
    _table(["Task", "1 env", "8 envs", "64 envs"], ([task, *cells] for task, cells in latencies.items()))
    tenths = parts["long-run"][0]["result"]
    _table(
        ["Tenth of the run", *range(1, 11)],
        ([label, *(f"{tenth[key]:.0f}" for tenth in tenths)]
         for label, key in (("µs a step", "microseconds"), ("Process memory, MB", "megabytes"))),
    )  # fmt: skip
