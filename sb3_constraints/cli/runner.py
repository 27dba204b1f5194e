"""Running many independent jobs, resumably. Sweeps and benchmarks share it."""

import json
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed
from tqdm import tqdm

from sb3_constraints.core.files import atomic_write


def run_jobs(
    function: Callable[..., Any], jobs: Mapping[str, Mapping[str, Any]], folder: str | Path, n_jobs: int = 1
) -> dict[str, Any]:
    """Call ``function(**kwargs)`` for each named job, and return the results of those that have finished.

    Each result is kept as ``<folder>/<name>.json``, and a job that has one is skipped. A job that raises is
    reported and left out, and the others go on.
    """
    paths = {name: Path(folder) / f"{name}.json" for name in jobs}
    pending = [name for name in jobs if not paths[name].exists()]
    outcomes = Parallel(n_jobs, return_as="generator_unordered")(
        delayed(_attempt)(function, name, jobs[name]) for name in pending
    )
    for name, text, error in tqdm(outcomes, total=len(jobs), initial=len(jobs) - len(pending), disable=None):
        if error:
            tqdm.write(f"{name} failed:\n{error}", file=sys.stderr)
        else:
            with atomic_write(paths[name]) as file:
                file.write(text.encode())
    return {name: json.loads(path.read_bytes()) for name, path in paths.items() if path.exists()}


def _attempt(function: Callable[..., Any], name: str, kwargs: Mapping[str, Any]) -> tuple[str, str, str]:
    try:
        return name, json.dumps(function(**kwargs)), ""
    except Exception:
        return name, "", traceback.format_exc()
