"""Training every seed with every setting.

The folder holds ``sweep.json``, a result for each finished run under ``results/``, and the runs under ``runs/``.
"""

import hashlib
import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from sb3_constraints.core.errors import InputError
from sb3_constraints.zoo.algorithms import DEFAULT_ALGORITHM, algorithm_class
from sb3_constraints.zoo.config import read_entry, shipped_config
from sb3_constraints.zoo.hyperparameters import clean_hyperparameters, import_env
from sb3_constraints.zoo.runner import run_jobs
from sb3_constraints.zoo.runs import RUN_FILE, SWEEP_FILE, read_record, read_run_with_curves, write_record


def sweep(
    folder: Path,
    env: str,
    flags: list[str],
    options: dict[str, Any],
    grid: dict[str, list[Any]],
    algo: str = DEFAULT_ALGORITHM,
    conf_file: str | None = None,
    seeds: int = 8,
    n_jobs: int = -1,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Train the runs that have not finished yet. Returns each run's result by name, or None where it failed."""
    settings = [dict(zip(grid, values)) for values in itertools.product(*grid.values())]
    config = conf_file or str(shipped_config(algo))
    hyperparameters = _checked_hyperparameters(algo, env, config, options, settings)
    shared = {"algo": algo, "env": env, "flags": flags, "config": _as_json(hyperparameters)}
    runs: dict[str, Any] = {
        _name(setting, seed): {"setting": setting, "seed": seed} for setting in settings for seed in range(seeds)
    }
    _record(folder, shared, runs)

    flags = ["--algo", algo, "--env", env, *(["-conf", conf_file] if conf_file else []), *flags]
    jobs = {
        name: {
            "flags": [*_with_setting(flags, run["setting"]), "--seed", str(run["seed"])],
            "folder": str(folder.absolute() / "runs" / name),
            "working_folder": os.getcwd(),
        }
        for name, run in runs.items()
    }
    results = run_jobs(train_one, jobs, folder / "results", n_jobs, scheduler)
    feasible = sum(bool(run["evaluation"] and run["evaluation"]["feasible"]) for run in results.values())
    print(f"{len(results)} of {len(jobs)} runs finished, {feasible} of them feasible.")
    if len(results) < len(jobs):
        print("Repeat the command to retry the others.")
    return dict.fromkeys(jobs) | results


def train_one(flags: list[str], folder: str, working_folder: str) -> dict[str, Any]:
    """Train in a process of its own, so that runs share no random state and a crash takes only this one."""
    log = Path(folder, "train.log")
    log.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "sb3_constraints", "train", *flags, "--log-folder", folder]
    environment = {"OMP_NUM_THREADS": "1", **os.environ}
    with log.open("wb") as output:
        process = subprocess.run(command, cwd=working_folder, env=environment, stdout=output, stderr=output)
    if process.returncode:
        last_line = log.read_text(errors="replace").rstrip().rpartition("\n")[2]
        raise RuntimeError(f"train exited with status {process.returncode}. {log} ends with: {last_line}")
    latest = max(Path(folder).glob(f"*/*/{RUN_FILE}"), key=lambda path: path.stat().st_mtime).parent
    return {"folder": latest.relative_to(Path(folder).parents[1]).as_posix(), **read_run_with_curves(latest)}


def _checked_hyperparameters(
    algo: str, env: str, config: str, options: dict[str, Any], settings: list[dict[str, Any]]
) -> dict[str, Any]:
    """What the runs share. Raises now what would otherwise fail every one of them."""
    if options.keys() & {"seed", "optimize_hyperparameters"}:
        raise InputError("A sweep takes no --seed or -optimize. Use --seeds for seeds, and `train -optimize` to tune.")
    import_env(env, options.get("gym_packages"))
    written = read_entry(config, env) | options.get("hyperparams", {})
    if options.get("n_timesteps", -1) > 0:
        if "n_timesteps" in settings[0]:
            raise InputError("-n would override every value of --set n_timesteps. Leave one of them out.")
        written["n_timesteps"] = options["n_timesteps"]
    for setting in settings:
        clean_hyperparameters(written | setting, algorithm_class(algo), env)
    return written


def _as_json(value: Any) -> Any:
    """A Python config may hold functions and objects, which are known by name."""
    return json.loads(json.dumps(value, default=lambda item: getattr(item, "__qualname__", type(item).__qualname__)))


def _record(folder: Path, shared: dict[str, Any], runs: dict[str, Any]) -> None:
    """Write ``sweep.json``, unless the results that are there came from other runs than these would be."""
    earlier: dict[str, Any] = {}
    if (folder / SWEEP_FILE).exists() and any(folder.glob("results/*.json")):
        record = read_record(folder / SWEEP_FILE)
        if changed := [key for key in shared if record[key] != shared[key]]:
            raise InputError(
                f"The results in {folder} differ in their {' and '.join(changed)}, as {SWEEP_FILE} shows. "
                "Only seeds and --set values can be added. Use another folder."
            )
        earlier = {name: run for name, run in record["runs"].items() if (folder / f"results/{name}.json").exists()}
    write_record(folder / SWEEP_FILE, {**shared, "runs": runs | earlier})


def _name(setting: dict[str, Any], seed: int) -> str:
    if not setting:
        return f"seed{seed}"
    text = ",".join(f"{key}={setting[key]}" for key in sorted(setting))
    readable = re.sub(r"[^\w=,.-]+", "", text)[:60]
    if readable != text:
        readable += f"-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    return f"{readable},seed{seed}"


def _with_setting(flags: list[str], setting: dict[str, Any]) -> list[str]:
    """The zoo heeds only the last ``-params``, and the last value in it, so the setting goes at that one's end."""
    pairs = [f"{key}:{value!r}" for key, value in setting.items()]
    given = [index for index, flag in enumerate(flags) if flag in ("-params", "--hyperparams")]
    if not given:
        return [*flags, "-params", *pairs] if pairs else flags
    end = next((index for index in range(given[-1] + 1, len(flags)) if flags[index].startswith("-")), len(flags))
    return [*flags[:end], *pairs, *flags[end:]]
