"""What a run's folder holds beside the zoo's own files: ``run.json``, and the training log ``progress.jsonl``."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_constraints.core.errors import InputError
from sb3_constraints.core.files import atomic_write, check_format

if TYPE_CHECKING:
    from sb3_constraints.callbacks.constrained_eval import Assessment

FORMAT_VERSION = 1
RUN_FILE, SWEEP_FILE, PROGRESS_FILE, BEST_MODEL = "run.json", "sweep.json", "progress.jsonl", "best_model.zip"
_CURVES = ("rollout/ep_rew_mean", "eval/mean_reward", "eval/feasible", "constraint/", "shield/")
_CURVE_POINTS = 200


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Write a JSON file that carries the format's version."""
    with atomic_write(path) as file:
        file.write(json.dumps({"format": FORMAT_VERSION, **record}, indent=2).encode())


def read_record(path: Path) -> dict[str, Any]:
    """The inverse of :func:`write_record`."""
    try:
        record = json.loads(path.read_bytes())
        version = record.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged. Restore it from a copy.") from error
    check_format(version, FORMAT_VERSION, path)
    return record


def read_run(folder: Path) -> dict[str, Any]:
    """The record of the run in this folder."""
    if not (folder / RUN_FILE).is_file():
        inside = sorted(folder.glob(f"*/{RUN_FILE}")) or sorted(folder.glob(f"*/*/{RUN_FILE}"))
        remedy = f"Name one run, such as {inside[-1].parent}." if inside else "Name a folder that `train` wrote."
        raise InputError(f"{folder} is not a run: it has no {RUN_FILE}. {remedy}")
    return read_record(folder / RUN_FILE)


def read_run_with_curves(folder: Path) -> dict[str, Any]:
    """The run's record, plus ``curves``: for each plotted key of the log, its steps and its values."""
    points: dict[str, list[tuple[int, float]]] = {}
    run = read_run(folder)
    log = folder / PROGRESS_FILE
    # Whatever follows the last line break is a row that is still being written.
    for line in log.read_bytes().split(b"\n")[:-1] if log.exists() else []:
        row = json.loads(line)
        for key, value in row.items():
            if key.startswith(_CURVES) and not isinstance(value, str) and "time/total_timesteps" in row:
                points.setdefault(key, []).append((row["time/total_timesteps"], value))
    return run | {"curves": {key: _thin(np.array(curve, dtype=float)) for key, curve in points.items()}}


def _thin(points: np.ndarray) -> list[list[float]]:
    if len(points) > _CURVE_POINTS:
        points = np.array([part.mean(axis=0) for part in np.array_split(points, _CURVE_POINTS)])
    return points.T.tolist()


def describe(assessment: "Assessment") -> dict[str, Any]:
    """An assessment as JSON values. An upper bound that is infinite becomes None."""
    kinds = {"deterministic": assessment.deterministic, "sampled": assessment.sampled}
    verdicts = [evaluation.verdict for evaluation in kinds.values()]
    return {
        "verdict": max(verdicts, key=("feasible", "feasible, unconfirmed", "infeasible").index),
        "feasible": assessment.feasible,
        "episodes": len(assessment.sampled.episode_rewards),
        **{
            kind: {
                "verdict": evaluation.verdict,
                "mean_reward": evaluation.mean_reward,
                "std_reward": evaluation.std_reward,
                "costs": {
                    key: {
                        "mean": evaluation.mean_cost[key],
                        "upper_bound": bound if math.isfinite(bound) else None,
                        "limit": evaluation.cost_limit[key],
                    }
                    for key, bound in evaluation.cost_upper_bound.items()
                },
            }
            for kind, evaluation in kinds.items()
        },
    }
