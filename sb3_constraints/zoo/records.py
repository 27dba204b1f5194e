"""Reading and writing the JSON files of runs and sweeps. A damaged one is named, and never half understood."""

import json
from numbers import Real
from pathlib import Path
from typing import Any

from sb3_constraints.core.errors import InputError
from sb3_constraints.core.files import atomic_write, check_format

FORMAT_VERSION = 2

# A shape is a type, a tuple of alternatives, or a dict of the keys that must be there. `...` stands for every key.
_OPTIONAL = (Real, type(None))
_COST = {"mean": Real, "limit": _OPTIONAL, "upper_bound": _OPTIONAL}
_KIND = {"verdict": str, "mean_reward": Real, "std_reward": Real, "costs": {...: _COST}}
EVALUATION = {"verdict": str, "feasible": bool, "episodes": int, "model": str, "deterministic": _KIND, "sampled": _KIND}
RUN = {
    **dict.fromkeys(("algo", "env", "name", "status"), str),
    **dict.fromkeys(("seed", "steps"), int),
    "cost_limit": {...: _OPTIONAL},
    "multipliers": {...: Real},
    **dict.fromkeys(("cost_mode", "diagnosis"), {...: str}),  # noqa: RUF024
    "resumed_from": (str, type(None)),
    "evaluation": (EVALUATION, type(None)),
}
RESULT = RUN | {"folder": str, "curves": {...: list}}
SWEEP = {"algo": str, "env": str, "config": dict, "runs": {...: {"setting": dict, "seed": int}}}


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Write a JSON file that carries the format's version."""
    with atomic_write(path) as file:
        file.write(json.dumps({"format": FORMAT_VERSION, **record}, indent=2).encode())


def read_record(path: Path, shape: Any) -> dict[str, Any]:
    """The inverse of :func:`write_record`."""
    record = parse_json(path.read_bytes(), dict, path)
    check_format(record.setdefault("format", 1 if shape is RESULT else None), FORMAT_VERSION, path)
    return checked(record, shape, path)


def parse_json(text: bytes, shape: Any, path: Path) -> Any:
    """Some JSON from this file."""
    try:
        return checked(json.loads(text), shape, path)
    except ValueError as error:
        raise damaged(path) from error


def checked(value: Any, shape: Any, path: Path) -> Any:
    """``value``, which was read from this file, if it has the shape."""
    if not _has_shape(value, shape):
        raise damaged(path)
    return value


def damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged. Restore it from a copy.")


def _has_shape(value: Any, shape: Any) -> bool:
    if isinstance(shape, tuple):
        return any(_has_shape(value, alternative) for alternative in shape)
    if not isinstance(shape, dict):
        return isinstance(value, shape)
    if not isinstance(value, dict):
        return False
    wanted = dict.fromkeys(value, shape[...]) if ... in shape else shape
    return all(key in value and _has_shape(value[key], part) for key, part in wanted.items())
