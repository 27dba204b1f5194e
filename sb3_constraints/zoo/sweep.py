"""Training every seed with every setting.

The folder holds ``sweep.json``, a result for each finished run under ``results/``, and the runs under ``runs/``.
"""

import hashlib
import itertools
import json
import math
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import yaml

from sb3_constraints.core.errors import InputError, check_choice
from sb3_constraints.core.limits import inherit, stated_limits
from sb3_constraints.zoo.algorithms import algorithm_class
from sb3_constraints.zoo.config import read_entry, shipped_config
from sb3_constraints.zoo.hyperparameters import check_size, clean_env_kwargs, clean_hyperparameters, import_env
from sb3_constraints.zoo.interruption import on_signal
from sb3_constraints.zoo.migration import upgrade_config
from sb3_constraints.zoo.options import TrainOptions
from sb3_constraints.zoo.records import SWEEP, read_record, write_record
from sb3_constraints.zoo.runner import run_jobs
from sb3_constraints.zoo.runs import SWEEP_FILE, read_result, read_zoo_record
from sb3_constraints.zoo.sweep_run import train_one

# These differ from run to run, are recorded in another way, or cannot change a result.
_UNCOMPARED = ("algo", "env", "conf_file", "hyperparams", "n_timesteps", "seed", "log_folder", "verbose", "progress")


def sweep(
    folder: str | Path,
    seeds: int = 8,
    grid: Mapping[str, Sequence[Any]] | None = None,
    n_jobs: int = -1,
    scheduler: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train the runs that have not finished yet. Returns each run's result by name, or None where it failed.

    On Ctrl-C or SIGTERM, it waits for the runs to save, and raises ``KeyboardInterrupt``.

    :param seeds: run the seeds from 0 to one less than this
    :param grid: the values of each config key. Every combination is a setting. A key such as
        ``"cost_limit.heat"`` changes one entry of a mapping, and keeps the others
    :param n_jobs: local runs at a time; -1 for one on each core
    :param scheduler: the address of a Dask scheduler, whose workers then do the runs
    :param options: the fields of :class:`TrainOptions`
    """
    folder, grid, args = Path(folder).absolute(), grid or {}, TrainOptions(**options)
    check_size("runs", seeds * math.prod(map(len, grid.values())))
    settings = [dict(zip(grid, values)) for values in itertools.product(*grid.values())]
    written = _checked_config(args, settings)
    config = _as_json(written)
    runs: dict[str, Any] = {
        _name(setting, seed): {"setting": setting, "seed": seed} for setting in settings for seed in range(seeds)
    }
    _record(folder, {"algo": args.algo, "env": args.env, "options": _compared(vars(args)), "config": config}, runs)

    lease, jobs = folder / f".running-{uuid.uuid4().hex[:8]}", {}
    for name, run in runs.items():
        own = options | {
            "seed": run["seed"],
            "hyperparams": (args.hyperparams or {}) | _overrides(written, run["setting"]),
        }
        job = yaml.dump({"options": own, "config": config})
        jobs[name] = {"job": job, "folder": folder / "runs" / name, "working_folder": os.getcwd(), "lease": lease}
    lease.touch()
    try:
        with on_signal(lambda: lease.unlink(missing_ok=True)):
            run_jobs(train_one, jobs, folder / "results", n_jobs, scheduler, threads=True)
        is_stopped = not lease.exists()
    finally:
        lease.unlink(missing_ok=True)
    results = {name: read_result(folder, name) for name in runs}
    finished = [result for result in results.values() if result]
    feasible = sum(bool(run["evaluation"] and run["evaluation"]["feasible"]) for run in finished)
    print(f"{len(finished)} of {len(runs)} runs finished, {feasible} of them feasible.")
    if len(finished) < len(runs):
        print("Repeat the command to carry on with the others.")
    if is_stopped:
        raise KeyboardInterrupt
    return results


def _checked_config(args: TrainOptions, settings: list[dict[str, Any]]) -> dict[str, Any]:
    """What the runs share. Raises now what would otherwise fail every one of them."""
    if args.seed >= 0 or args.optimize_hyperparameters or args.resume:
        raise InputError(
            "A sweep takes no --seed, -optimize or --resume. Use --seeds for seeds and `train -optimize` to tune, and "
            "repeat the command to carry on."
        )
    import_env(args.env, args.gym_packages)
    for kwargs in (args.env_kwargs, args.eval_env_kwargs):
        clean_env_kwargs(args.env, kwargs or {})
    written = read_entry(args.conf_file or shipped_config(args.algo), args.env) | (args.hyperparams or {})
    if args.n_timesteps > 0:
        if "n_timesteps" in settings[0]:
            raise InputError("-n would override every value of --set n_timesteps. Leave one of them out.")
        written["n_timesteps"] = args.n_timesteps
    for setting in settings:
        clean_hyperparameters(written | _overrides(written, setting), algorithm_class(args.algo), args.env)
    return written


def _overrides(config: Mapping[str, Any], setting: Mapping[str, Any]) -> dict[str, Any]:
    """The config's keys that a setting changes, each with its whole new value."""
    changed: dict[str, Any] = {}
    for path, value in setting.items():
        key, *inner = path.split(".")
        before = changed.get(key, config.get(key))
        if inner and key == "cost_limit":
            before = stated_limits(before)
            check_choice("limit in --set", inner[0], before)
            if len(inner) == 1:  # as when it is assigned to a model: a number keeps the limit's other fields
                value = stated_limits(inherit({inner[0]: value}, before))[inner[0]]
        changed[key] = _replaced(before, inner, value, path)
    return changed


def _replaced(tree: Any, keys: list[str], value: Any, path: str) -> Any:
    if not keys:
        return value
    if not isinstance(tree, Mapping | None):
        raise InputError(f"{path} reaches into {tree!r}, which is not a mapping. Set it whole.")
    return {**(tree or {}), keys[0]: _replaced((tree or {}).get(keys[0]), keys[1:], value, path)}


def _compared(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those options that are not at their defaults, and that make results comparable only if they agree."""
    defaults = {name: value for name, value in vars(TrainOptions()).items() if name not in _UNCOMPARED}
    given = {name: options.get(name, default) for name, default in defaults.items()}
    return _as_json({name: value for name, value in given.items() if (value or None) != (defaults[name] or None)})


def _as_json(value: Any) -> Any:
    """A Python config may hold functions and objects, which are known by name."""

    def plain(item: Any) -> Any:
        return getattr(item, "__qualname__", repr(item) if is_dataclass(item) else type(item).__qualname__)

    return json.loads(json.dumps(value, default=plain))


def _record(folder: Path, shared: dict[str, Any], runs: dict[str, Any]) -> None:
    """Write ``sweep.json``, unless the results that are there came from other runs than these would be."""
    earlier: dict[str, Any] = {}
    if (folder / SWEEP_FILE).exists():
        record = read_record(folder / SWEEP_FILE, SWEEP)
        results = {name: result for name in record["runs"] if (result := read_result(folder, name))}
        if results and record["format"] == 1:  # it has the flags as they were typed, and a run has them parsed
            result = next(iter(results.values()))
            run = folder / result["folder"]
            record["options"] = _compared(read_zoo_record(run / result["name"] / "args.yml", dict))
            upgraded = upgrade_config(record["config"], run)
            record["config"] = {key: upgraded[key] for key in record["config"]}
        if changed := [key for key in shared if results and record.get(key) != shared[key]]:
            raise InputError(
                f"The results in {folder} differ in their {' and '.join(changed)}, as {SWEEP_FILE} shows. "
                "Only seeds and --set values can be added. Use another folder."
            )
        earlier = {name: record["runs"][name] for name in results}
    write_record(folder / SWEEP_FILE, {**shared, "runs": _as_json(runs) | earlier})


def _name(setting: dict[str, Any], seed: int) -> str:
    if not setting:
        return f"seed{seed}"
    text = ",".join(f"{key}={setting[key]}" for key in sorted(setting))
    readable = re.sub(r"[^\w=,.-]+", "", text)[:60]
    if readable != text:
        readable += f"-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    return f"{readable},seed{seed}"
