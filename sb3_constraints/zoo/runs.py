"""What a run's folder holds beside the zoo's own files: ``run.json``, and the training log ``progress.jsonl``."""

from collections.abc import Iterator
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from sb3_constraints.core.errors import InputError
from sb3_constraints.zoo.migration import upgrade_run
from sb3_constraints.zoo.records import RESULT, RUN, checked, parse_json, read_record
from sb3_constraints.zoo.verdicts import standing_verdict

RUN_FILE, SWEEP_FILE, PROGRESS_FILE, BEST_MODEL = "run.json", "sweep.json", "progress.jsonl", "best_model.zip"
STEPS = "time/total_timesteps"
_CURVES = ("rollout/ep_rew_mean", "eval/mean_reward", "eval/feasible", "constraint/", "shield/")
_CURVE_POINTS = 200


def read_run(folder: Path) -> dict[str, Any]:
    """The record of the run in this folder."""
    if not (folder / RUN_FILE).is_file():
        inside = sorted(folder.glob(f"*/{RUN_FILE}")) or sorted(folder.glob(f"*/*/{RUN_FILE}"))
        remedy = f"Name one run, such as {inside[-1].parent}." if inside else "Name a folder that `train` wrote."
        raise InputError(f"{folder} is not a run: it has no {RUN_FILE}. {remedy}")
    return _whole(upgrade_run(read_record(folder / RUN_FILE, RUN), folder), folder / RUN_FILE)


def read_result(sweep: Path, name: str) -> dict[str, Any] | None:
    """What a sweep has kept of one run, as from :func:`read_run_with_curves`. None if the run has not finished."""
    if not (path := sweep / "results" / f"{name}.json").exists():
        return None
    result = read_record(path, RESULT)
    folder = sweep / result["folder"]
    result = _with_standing_verdict(_whole(upgrade_run(result, folder), path), folder)
    return result | {"curves": {_present_key(key, result): curve for key, curve in result["curves"].items()}}


def _with_standing_verdict(run: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A later evaluation may have overruled the run's own. A sweep's results outlast the folders of its runs."""
    model = kept_model(folder, run)
    return run | {"evaluation": standing_verdict(model, run)} if model.exists() else run


def _whole(run: dict[str, Any], path: Path) -> dict[str, Any]:
    keys = run["cost_limit"]
    shape = dict.fromkeys(("cost_mode", "multipliers", "diagnosis"), dict.fromkeys(keys, object))
    return checked(run, shape | {"limits": dict.fromkeys(keys, dict), "error": (str, type(None))}, path)


def read_zoo_record(path: Path, shape: Any) -> dict[str, Any]:
    """The zoo's ``config.yml`` or ``args.yml``, into which it writes Python objects."""
    try:
        record = yaml.unsafe_load(path.read_bytes())
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged, or names code that cannot be imported here: {error}") from error
    return dict(checked(record, shape, path))


def read_progress(folder: Path, run: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The rows of the run's log that have a step count."""
    log = folder / PROGRESS_FILE
    # Whatever follows the last line break is a row that is still being written.
    for line in log.read_bytes().split(b"\n")[:-1] if log.exists() else []:
        if isinstance((row := parse_json(line, dict, log)).get(STEPS), Real):
            yield {_present_key(key, run): value for key, value in row.items()}


def _present_key(key: str, run: dict[str, Any]) -> str:
    return "/".join(run["renamed"].get(part, part) for part in key.split("/")) if run.get("renamed") else key


def read_run_with_curves(folder: Path) -> dict[str, Any]:
    """The run's record with its standing verdict, plus ``curves``: the steps and values of each plotted key."""
    points: dict[str, list[tuple[int, Real]]] = {}
    run = _with_standing_verdict(read_run(folder), folder)
    for row in read_progress(folder, run):
        for key, value in row.items():
            if key.startswith(_CURVES) and isinstance(value, Real):
                points.setdefault(key, []).append((row[STEPS], value))
    return run | {"curves": {key: _thin(np.array(curve, dtype=float)) for key, curve in points.items()}}


def _thin(points: np.ndarray) -> list[list[float]]:
    if len(points) > _CURVE_POINTS:
        points = np.array([part.mean(axis=0) for part in np.array_split(points, _CURVE_POINTS)])
    return points.T.tolist()


def kept_model(folder: Path, run: dict[str, Any]) -> Path:
    """The model that a run's folder stands for: its best or, if it has none, its latest."""
    return folder / (BEST_MODEL if (folder / BEST_MODEL).exists() else f"{run['name']}.zip")
