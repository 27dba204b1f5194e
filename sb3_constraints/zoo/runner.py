"""Running many independent jobs, resumably. Sweeps and benchmarks share it."""

import json
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed, effective_n_jobs, parallel_config
from tqdm import tqdm

from sb3_constraints.core.files import atomic_write

Jobs = Mapping[str, Mapping[str, Any]]
Outcome = tuple[str, str, str]  # the job's name, its result as JSON, and its error


def run_jobs(
    function: Callable[..., Any], jobs: Jobs, folder: str | Path, n_jobs: int = 1, scheduler: str | None = None
) -> dict[str, Any]:
    """Call ``function(**kwargs)`` for each named job, and return the results of those that have finished.

    Each result is kept as ``<folder>/<name>.json``, and a job that has one is skipped. A job that raises, or that
    kills its worker process, is reported and left out, and the others go on.

    :param n_jobs: local processes; -1 for one on each core, and 1 to work in this process
    :param scheduler: the address of a Dask scheduler, whose workers then run the jobs
    """
    paths = {name: Path(folder) / f"{name}.json" for name in jobs}
    pending = {name: jobs[name] for name in jobs if not paths[name].exists()}
    with _backend(scheduler if pending else None) as crash:
        outcomes = _outcomes(function, pending, -1 if scheduler else n_jobs, crash)
        for name, text, error in tqdm(outcomes, total=len(jobs), initial=len(jobs) - len(pending), disable=None):
            if error:
                tqdm.write(f"{name} failed:\n{error}", file=sys.stderr)
            else:
                with atomic_write(paths[name]) as file:
                    file.write(text.encode())
    return {name: json.loads(path.read_bytes()) for name, path in paths.items() if path.exists()}


@contextmanager
def _backend(scheduler: str | None) -> Iterator[type[Exception]]:
    """Point joblib at the cluster, if there is one. Gives the error that tells of a dead worker."""
    if scheduler is None:
        yield BrokenExecutor
        return
    from distributed import Client, KilledWorker

    with Client(scheduler), parallel_config(backend="dask") as config:
        # With a single worker thread, joblib would run the jobs here and not on the cluster.
        count_threads = config["backend"].effective_n_jobs
        config["backend"].effective_n_jobs = lambda n_jobs: max(count_threads(n_jobs), 2)
        yield KilledWorker


def _outcomes(function: Callable[..., Any], jobs: Jobs, n_jobs: int, crash: type[Exception]) -> Iterator[Outcome]:
    left = dict(jobs)
    while left:
        try:
            for outcome in Parallel(n_jobs, return_as="generator_unordered", batch_size=1, pre_dispatch="all")(
                [delayed(_attempt)(function, name, kwargs) for name, kwargs in left.items()]
            ):
                del left[outcome[0]]
                yield outcome
        except crash as error:
            if len(jobs) == 1:
                yield left.popitem()[0], "", f"Its worker process died: {error}"
            # joblib does not say which job it was, so each of those that were under way is run again on its own.
            for name in list(left)[: effective_n_jobs(n_jobs)]:
                yield from _outcomes(function, {name: left.pop(name)}, n_jobs, crash)


def _attempt(function: Callable[..., Any], name: str, kwargs: Mapping[str, Any]) -> Outcome:
    try:
        return name, json.dumps(function(**kwargs)), ""
    except (Exception, SystemExit):
        return name, "", traceback.format_exc()
