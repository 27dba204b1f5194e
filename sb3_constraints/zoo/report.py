"""One self-contained page about a run or a sweep."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from sb3_constraints.core.files import atomic_write
from sb3_constraints.core.statistics import paired_permutation_test
from sb3_constraints.zoo.charts import chart, palette, spread_chart, trade_off_chart
from sb3_constraints.zoo.migration import OUTDATED
from sb3_constraints.zoo.records import SWEEP, read_record
from sb3_constraints.zoo.runs import SWEEP_FILE, read_result, read_run_with_curves
from sb3_constraints.zoo.verdicts import KINDS, bound_text, ends_of, limit_text, notes_of

_SHIELD_CHARTS = {
    "intervention_rate": "Share of steps corrected",
    "violation_rate": "Share of steps in violation",
    "infeasible_rate": "Share of steps with nothing predicted safe",
    "correction": "Mean correction",
    "margin": "Mean margin",
    "residual": "Mean residual",
}


@dataclass
class Setting:
    """The runs that differ only in their seed."""

    label: str
    apart_from_limits: str = ""  # the same for settings that differ only in their limits
    color: str = ""
    runs: list[dict[str, Any]] = field(default_factory=list)
    unfinished: int = 0

    @property
    def evaluations(self) -> dict[int, dict[str, Any]]:
        return {run["seed"]: run["evaluation"] for run in self.runs if run["evaluation"]}

    @property
    def feasible(self) -> int:
        return sum(evaluation["feasible"] for evaluation in self.evaluations.values())

    @property
    def outdated(self) -> int:
        return sum(evaluation["verdict"] == OUTDATED for evaluation in self.evaluations.values())

    @property
    def limits(self) -> dict[str, dict[str, Any]]:
        """Those that the runs were judged by, which include any on the shield's violations."""
        judged = [evaluation["sampled"]["costs"] for evaluation in self.evaluations.values()]
        trained = self.runs[0]["limits"] if self.runs else {}
        return trained | {key: cost for costs in judged for key, cost in costs.items()}

    def by_seed(self, kind: str, key: str | None = None) -> dict[int, float]:
        """Each seed's return or, with ``key``, that cost."""
        results = {seed: evaluation[kind] for seed, evaluation in self.evaluations.items()}
        if key is None:
            return {seed: result["mean_reward"] for seed, result in results.items()}
        return {seed: result["costs"][key]["mean"] for seed, result in results.items() if key in result["costs"]}

    def episode_costs(self, kind: str, key: str) -> list[float]:
        """Evenly spaced quantiles of each run's episodes. The records of format 1 have none."""
        costs = [evaluation[kind]["costs"].get(key, {}) for evaluation in self.evaluations.values()]
        quantiles = [cost["quantiles"] for cost in costs if "quantiles" in cost]
        most = max(map(len, quantiles), default=0)  # so that each run weighs the same
        return [each[index * len(each) // most] for each in quantiles for index in range(most)]

    def summary(self, kind: str, key: str | None = None) -> str:
        values = list(self.by_seed(kind, key).values())
        spread = f" ± {np.std(values, ddof=1):.2g}" if len(values) > 1 else ""
        return f"{np.mean(values):.4g}{spread}" if values else "–"

    def diagnosis(self, key: str) -> str:
        counts = Counter(run["diagnosis"][key] for run in self.runs if key in run["diagnosis"])
        return ", ".join(f"{name} × {n}" if len(self.runs) > 1 else name for name, n in counts.most_common()) or "–"


def report(path: str | Path, output: str | Path | None = None) -> Path:
    """Write the page about this folder, and return its path."""
    path, output = Path(path), Path(output or Path(path, "report.html"))
    is_sweep = (path / SWEEP_FILE).exists()
    about, settings = _read_sweep(path) if is_sweep else _read_single_run(path)
    for setting, color in zip(settings, palette(len(settings))):
        setting.color = color
    keys = list({key: None for setting in settings for key in setting.limits})
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8")).render(
        about=about,
        name=path.resolve().name,
        is_sweep=is_sweep,
        settings=settings,
        keys=keys,
        notes_of=notes_of,
        limit_text=limit_text,
        bound_text=bound_text,
        altered=any(each.get("env_changes") for setting in settings for each in setting.evaluations.values()),
        comparisons=list(_comparisons(settings, keys)),
        outcomes=[*_trade_offs(settings, keys), *_spreads(settings, keys)],
        sections=_chart_sections(settings, keys),
    )
    with atomic_write(output) as file:
        file.write(page.encode())
    return output


def _read_single_run(folder: Path) -> tuple[dict[str, Any], list[Setting]]:
    run = read_run_with_curves(folder)
    return run, [Setting(run["algo"], runs=[run | {"folder": "."}])]


def _read_sweep(folder: Path) -> tuple[dict[str, Any], list[Setting]]:
    sweep = read_record(folder / SWEEP_FILE, SWEEP)
    settings: dict[str, Setting] = {}
    for name, run in sweep["runs"].items():
        label = ", ".join(f"{key}={value}" for key, value in sorted(run["setting"].items())) or "as configured"
        others = sorted((key, str(value)) for key, value in run["setting"].items() if not key.startswith("cost_limit"))
        setting = settings.setdefault(label, Setting(label, str(others)))
        if result := read_result(folder, name):
            setting.runs.append(result)
        else:
            setting.unfinished += 1
    return sweep, list(settings.values())


def _comparisons(settings: list[Setting], keys: list[str]) -> Iterator[dict[str, Any]]:
    """Each setting against the first, on the seeds that both have."""
    baseline = settings[0]
    for setting in settings[1:]:
        cells: list[Any] = []
        for key in (None, *keys):
            ours, theirs = setting.by_seed("deterministic", key), baseline.by_seed("deterministic", key)
            seeds = sorted(ours.keys() & theirs.keys())
            first, second = [ours[seed] for seed in seeds], [theirs[seed] for seed in seeds]
            cells.append((np.mean(first) - np.mean(second), paired_permutation_test(first, second)) if seeds else None)
        pairs = len(setting.evaluations.keys() & baseline.evaluations.keys())
        yield {"setting": setting, "pairs": pairs, "cells": cells}


def _levels(settings: list[Setting], key: str, as_logged: bool = False) -> dict[float, str]:
    """The colour of each limit on this cost. Under a risk, training logs the share of episodes outside the limit."""
    limits = {s.color: s.limits[key] for s in settings if key in s.limits}
    ends = {color: (x["risk"],) if as_logged and x.get("risk") else ends_of(x) for color, x in limits.items()}
    levels = {end: color for color, both in ends.items() for end in both if end is not None}
    return levels if len(set(ends.values())) > 1 else dict.fromkeys(levels, "black")


def _spreads(settings: list[Setting], keys: list[str]) -> Iterator[tuple[str, str]]:
    for key in keys:
        costs = {s.color: [s.episode_costs(kind, key) for kind in KINDS] for s in settings}
        costs = {color: kinds for color, kinds in costs.items() if all(kinds)}
        if any(any(values) for kinds in costs.values() for values in kinds):  # all zeros, the table says as well
            yield f"Spread of {key} over episodes", spread_chart(costs, _levels(settings, key))


def _trade_offs(settings: list[Setting], keys: list[str]) -> Iterator[tuple[str, str]]:
    """For each cost whose limit the sweep varies. A line joins the settings that differ in that limit alone."""
    for key in keys:
        points, lines = {}, defaultdict(list)
        judged = [s for s in settings if s.by_seed("deterministic", key)]
        for s in sorted(judged, key=lambda s: [x or 0 for x in (*ends_of(s.limits[key]), s.limits[key].get("risk"))]):
            returns, costs = s.by_seed("deterministic"), s.by_seed("deterministic", key)
            points[s.color] = np.array([(cost, returns[seed]) for seed, cost in costs.items()])
            others = {(other, limit_text(limit)) for other, limit in s.limits.items() if other != key}
            lines[s.apart_from_limits, frozenset(others)].append(s.color)
        if len({limit_text(s.limits[key]) for s in judged}) > 1:
            yield f"Return against {key}", trade_off_chart(points, list(lines.values()), _levels(judged, key))


def _chart_sections(settings: list[Setting], keys: list[str]) -> dict[str, list[tuple[str, str]]]:
    def drawn(wanted: list[tuple[str, str, dict[float, str]]]) -> list[tuple[str, str]]:
        pictures = []
        for title, logged, levels in wanted:
            curves = {s.color: [run["curves"][logged] for run in s.runs if logged in run["curves"]] for s in settings}
            if curves := {color: runs for color, runs in curves.items() if runs}:
                pictures.append((title, chart(curves, levels, is_share=logged.endswith(("_rate", "/feasible")))))
        return pictures

    training: list[tuple[str, str, dict[float, str]]] = [
        ("Return", "rollout/ep_rew_mean", {}),
        ("Return of evaluations, deterministic", "eval/mean_reward", {}),
        ("Share of evaluations that are feasible", "eval/feasible", {}),
    ]
    for key in keys:
        has_risk = any(s.limits.get(key, {}).get("risk") for s in settings)
        title = f"Share of episodes outside the limit on {key}" if has_risk else f"{key} per episode, and its limit"
        training += [
            (title, f"constraint/{key}/episode_cost", _levels(settings, key, as_logged=True)),
            (f"Multiplier λ of {key}", f"constraint/{key}/multiplier", {}),
            (f"Multiplier λ of the lower limit on {key}", f"constraint/{key}.lower/multiplier", {}),
            (f"Drift of {key}: recent cost − limit", f"constraint/{key}/drift", {0.0: "black"}),
        ]
    shield = drawn([(title, f"shield/{name}", {}) for name, title in _SHIELD_CHARTS.items()])
    return {"Training": drawn(training), "Shield activity": shield}
