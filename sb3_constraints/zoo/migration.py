"""Bringing runs and sweeps of format 1 up to the present one, as they are read. Their files stay as they are."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from sb3_constraints.zoo.records import damaged, parse_json

OUTDATED = "outdated"
_OUTDATED_NOTE = (
    "This verdict is from a release that could miss costs behind wrappers, and did not count the shield's violations. "
    "Run `sb3-constraints evaluate` for a new one."
)


def upgrade_run(run: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A run's record, or a sweep's result. ``renamed`` tells of any key of its log that now has another name."""
    if run["format"] > 1:
        return run
    renamed, _ = _upgraded_settings({}, folder)  # where the env had no cost, the shield's violations stood under "cost"

    def rename(by_key: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in by_key.items() if key not in renamed}
        return kept | {new: by_key[old] for old, new in renamed.items() if old in by_key}

    run = run | {name: rename(run[name]) for name in ("cost_limit", "cost_mode", "multipliers", "diagnosis")}
    limits = {key: {"upper": upper, "mode": run["cost_mode"].get(key)} for key, upper in run["cost_limit"].items()}
    if evaluation := run["evaluation"]:
        is_outdated = not _is_unwrapped(folder / run["name"] / "config.yml")
        for part in (evaluation, evaluation["deterministic"], evaluation["sampled"]):
            if is_outdated and part["verdict"] != "infeasible":
                part["verdict"] = OUTDATED
            elif part["verdict"] == "feasible":  # its bound took the worst episode seen for the worst there is
                part["verdict"] = "feasible, unconfirmed"
            if "costs" in part:
                unknown = {"upper_bound": None, "share_above_limit": None, "bound_basis": "unknown: not recorded"}
                part.update(costs={key: cost | unknown for key, cost in rename(part["costs"]).items()}, notes=[])
        evaluation["feasible"] &= not is_outdated
        evaluation["notes"] = [_OUTDATED_NOTE] * is_outdated
        evaluation["env_changes"] = {}
        if changes := _as_text(folder / run["name"] / "args.yml").get("eval_env_kwargs"):
            evaluation["env_changes"] = changes
    return run | {"limits": limits, "renamed": renamed, "error": None}


def upgrade_config(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The config of the run of format 1 in this folder, with its limits changed as those of its models are."""
    normalize = {"normalize": True} if config.get("normalize") == {} else {}
    return config | normalize | _upgraded_settings(config, folder)[1]


def trust_silence(model: Any, layers: list[str]) -> None:
    """Format 1 does not say what reported a sparse cost. On the run's own env, whatever did is still there."""
    from sb3_constraints.wrappers.training_setup import working_layers

    for constraint in model.constraints.values():
        if constraint.is_sparse and constraint.source is None:
            constraint.source = working_layers(layers)


def zip_record(path: Path) -> dict[str, Any]:
    """What a Lagrangian model keeps in SB3's zip. It is empty for a model of the parent algorithm."""
    from sb3_constraints.wrappers.training_setup import RECORD

    try:
        with zipfile.ZipFile(path) as archive:
            return parse_json(archive.read("data"), dict, path).get(RECORD, {})
    except (zipfile.BadZipFile, zlib.error, KeyError) as error:
        raise damaged(path) from error


def _upgraded_settings(config: Mapping[str, Any], folder: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """The keys that the migration of this run's models renames, and the settings that it changes."""
    # These load torch, which the report of a newer run does without.
    from sb3_constraints.algorithms.migration import upgrade
    from sb3_constraints.wrappers.training_setup import RECORD, TrainingSetup

    models = sorted(folder.glob("*.zip"))
    if not models or (record := zip_record(models[0])).get("format") != 1:
        return {}, {}
    defaults = {"cost_limit": None, "cost_mode": "sum", "multiplier_kwargs": None}
    settings = upgrade({**defaults, **config, RECORD: record}, TrainingSetup())
    gone = record["constraints"].keys() - settings.pop(RECORD)["constraints"].keys()
    return dict.fromkeys(gone, "shield_violation"), settings


def _is_unwrapped(path: Path) -> bool:
    """Whether format 1's evaluation of this config was sound. It also left out the statistics of ``normalize: {}``."""
    config = _as_text(path)
    wrappers = [*config.get("env_wrapper", ()), *config.get("vec_env_wrapper", ())]
    names = [next(iter(wrapper)) if isinstance(wrapper, dict) else wrapper for wrapper in wrappers]
    return bool(config) and config.get("normalize") != {} and all(name.endswith(".CostWrapper") for name in names)


def _as_text(path: Path) -> dict[str, Any]:
    """One of the zoo's two YAML records, read without importing what it names. It is empty if the file is gone."""
    try:
        return dict(yaml.load(path.read_bytes(), yaml.BaseLoader)[0]) if path.exists() else {}
    except (yaml.YAMLError, LookupError, TypeError, ValueError) as error:
        raise damaged(path) from error
