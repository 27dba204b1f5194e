"""Finding and reading zoo configs."""

import runpy
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml
from rl_zoo3.exp_manager import ExperimentManager

from sb3_constraints.core.errors import InputError, check_choice
from sb3_constraints.zoo.algorithms import ALGORITHMS

_PACKAGE = Path(__file__).parents[1]


def shipped_config(algo: str) -> Path:
    """The YAML file that ships for a zoo algorithm name, such as ``lagrangian_ppo``."""
    check_choice("algorithm", algo, ALGORITHMS)
    in_wheel, in_checkout = _PACKAGE / "zoo_configs", _PACKAGE.parent / "zoo_configs"
    return (in_wheel if in_wheel.is_dir() else in_checkout) / f"{algo}.yml"


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = [key.value for key, _ in node.value]
        for position, (key, _) in enumerate(node.value):
            if key.value in keys[:position]:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
        return node


def read_entry(source: str | Path, env_id: str) -> dict[str, Any]:
    """An env's hyperparameters as they are written, from a YAML file, a Python file or a module, as in the zoo."""
    source, suffix = str(source), Path(source).suffix.lower()
    if suffix in (".yml", ".yaml"):
        try:
            with open(source, "rb") as file:
                entries = yaml.load(file, _Loader)
        except yaml.YAMLError as error:
            raise InputError(f"{source} is not valid YAML: {error}") from error
    elif suffix == ".py":
        entries = runpy.run_path(source).get("hyperparams")
    elif all(name.isidentifier() for name in source.split(".")) and not Path(source).is_file():
        entries = getattr(import_module(source), "hyperparams", None)
    else:
        raise InputError(f"The config {source} must be a .yml, .yaml or .py file, or a module's name.")
    if not isinstance(entries, dict) or not entries:
        raise InputError(f"{source} must map each env id to its hyperparameters.")
    for name, entry in entries.items():
        if not isinstance(entry, dict) or name in ("cost_limit", "cost_mode", "multiplier_kwargs"):
            raise InputError(f"In {source}, {name!r} stands where an env id belongs. Indent it under its env.")
    is_atari = "atari" in entries and ExperimentManager.is_atari(env_id)
    names = [name for name in (env_id, *["atari"] * is_atari, "default") if name in entries]
    if not names:
        known = ", ".join(map(str, entries))
        raise InputError(
            f"{source} has no entry for {env_id}, only for {known}. Add one, or pass your config with -conf."
        )
    return dict(entries[names[0]])
