"""Running many independent jobs, resumably. Sweeps and benchmarks share it."""

import json
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, CancelledError
from functools import partial
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed, effective_n_jobs, parallel_config
from tqdm import tqdm

from sb3_constraints.core.files import atomic_write
from sb3_constraints.zoo.records import parse_json

Jobs = Mapping[str, Mapping[str, Any]]
Outcome = tuple[str, str, str]  # the job's name, its result as JSON, and its error


def run_jobs(
    function: Callable[..., Any],
    jobs: Jobs,
    folder: str | Path,
    n_jobs: int = 1,
    scheduler: str | None = None,
    threads: bool = False,
) -> dict[str, Any]:
    """Call ``function(**kwargs)`` for each named job, and return the results of those that have finished.

    Each result is kept as ``<folder>/<name>.json``, and a job that has one is skipped. A job that raises, or that
    kills its worker process, is reported and left out, and the others go on. ``CancelledError`` is not reported.

    :param n_jobs: local processes; -1 for one on each core, and 1 to work in this process
    :param scheduler: the address of a Dask scheduler, whose workers then run the jobs
    :param threads: use threads in place of local processes, for jobs that only wait for a process of their own
    """
    paths = {name: Path(folder) / f"{name}.json" for name in jobs}
    pending = {name: jobs[name] for name in jobs if not paths[name].exists()}
    outcomes = _on_cluster(function, pending, scheduler) if scheduler and pending else _here(function, pending, n_jobs)
    # Left alone, joblib gives each worker cores ÷ jobs threads, and results would depend on the machine.
    with parallel_config("threading") if threads else parallel_config("loky", inner_max_num_threads=1):
        for name, text, error in tqdm(outcomes, total=len(jobs), initial=len(jobs) - len(pending), disable=None):
            if error:
                tqdm.write(f"{name} failed:\n{error}", file=sys.stderr)
            elif text:
                with atomic_write(paths[name]) as file:
                    file.write(text.encode())
    return {name: parse_json(path.read_bytes(), object, path) for name, path in paths.items() if path.exists()}


def _on_cluster(function: Callable[..., Any], jobs: Jobs, scheduler: str) -> Iterator[Outcome]:
    from distributed import Client, as_completed

    with Client(scheduler) as client:
        names = {client.submit(partial(_attempt, function, *job), pure=False): job[0] for job in jobs.items()}
        for future in as_completed(names):
            error = future.exception()
            yield (names[future], "", f"Its worker process died: {error}") if error else future.result()


def _here(function: Callable[..., Any], jobs: Jobs, n_jobs: int) -> Iterator[Outcome]:
    left = dict(jobs)
    while left:
        try:
            for outcome in Parallel(n_jobs, return_as="generator_unordered", batch_size=1, pre_dispatch="all")(
                [delayed(_attempt)(function, name, kwargs) for name, kwargs in left.items()]
            ):
                del left[outcome[0]]
                yield outcome
        except BrokenExecutor as error:
            if len(jobs) == 1:
                yield left.popitem()[0], "", f"Its worker process died: {error}"
            # joblib does not say which job it was, so each of those that were under way is run again on its own.
            for name in list(left)[: effective_n_jobs(n_jobs)]:
                yield from _here(function, {name: left.pop(name)}, n_jobs)


def _attempt(function: Callable[..., Any], name: str, kwargs: Mapping[str, Any]) -> Outcome:
    try:
        return name, json.dumps(function(**kwargs)), ""
    except CancelledError:
        return name, "", ""
    except (Exception, SystemExit):
        return name, "", traceback.format_exc()
