"""A shield's spaces, constraint and options as plain data: writing them down, rebuilding and comparing them."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_constraints.core.parsing import as_callable
from sb3_constraints.shield.options import ShieldOptions, import_path
from sb3_constraints.shield.safe_set.constraints import Bounds, BoundsConstraint, GivenConstraint, SavedBounds
from sb3_constraints.shield.spaces import ActionCodec, ObservationCodec, build_space, describe_space
from sb3_constraints.shield.storage import ShieldStateError, Snapshot


def describe_settings(
    observations: ObservationCodec, actions: ActionCodec, constraint: GivenConstraint | str, options: ShieldOptions
) -> dict[str, Any]:
    """The settings for JSON. A function is held as ``{"function": its import path, or None}``.

    :param constraint: the given constraint, or what the boundary is learned from
    """

    def plain(value: Any) -> Any:
        return {"function": import_path(value)} if callable(value) else value

    described: Any = constraint
    if isinstance(constraint, GivenConstraint):
        described = [
            {"bounds": part.bounds.to_dict()} if isinstance(part, BoundsConstraint) else plain(part.function)
            for part in constraint.parts
        ]
    return {
        "observation_space": describe_space(observations.space),
        "action_space": describe_space(actions.space),
        "constraint": described,
        "options": {name: plain(value) for name, value in vars(options).items()},
    }


def rebuild_arguments(settings: Mapping[str, Any], constraint: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments for :class:`Shield` from saved settings, and from what the user passes in their place."""

    def rebuild(name: str, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        if "bounds" in value:
            return SavedBounds(value["bounds"])
        remedy = f"Pass the same one again as `{name}=`."
        if value["function"] is None:
            raise ShieldStateError(
                f"This shield's {name} has a function that a file cannot hold, such as a lambda or one defined in the "
                f"training script. {remedy}"
            )
        try:
            function = as_callable(value["function"], name)
        except ValueError as error:
            raise ShieldStateError(f"This shield's {name} {value['function']} cannot be imported. {remedy}") from error
        if not inspect.isfunction(function):
            raise ShieldStateError(f"This shield's {name} {value['function']} is not a Python function. {remedy}")
        return function

    saved = settings["constraint"]
    if constraint is None and saved != "cost":
        constraint = saved if isinstance(saved, str) else [rebuild("constraint", part) for part in saved]
    return {
        "observation_space": build_space(settings["observation_space"]),
        "action_space": build_space(settings["action_space"]),
        "constraint": constraint,
        **{name: rebuild(name, value) for name, value in settings["options"].items() if name not in options},
        **options,
    }


def check_spaces(saved: Mapping[str, Any], observation_space: Any, action_space: Any) -> None:
    """Raise unless the saved shield was made for these spaces."""
    for name, space in (("observation_space", observation_space), ("action_space", action_space)):
        if build_space(saved[name]) != space:
            raise ShieldStateError(
                f"The saved shield has the {name} {build_space(saved[name])}, and this env has {space}. "
                "Use the env, and the wrappers inside the shield, that it was trained with."
            )


def check_same_constraint(snapshot: Snapshot, constraint: GivenConstraint | str, own: Mapping[str, Any]) -> None:
    """Raise unless ``constraint``, whose settings are ``own``, is the saved one.

    Names say little about functions, so they are compared by their values at the saved probe states.
    """
    saved = snapshot.settings["constraint"]
    if isinstance(saved, str) or isinstance(constraint, str):
        same = saved == constraint
    else:
        bounds = [
            [Bounds(part["bounds"]) for part in parts if "bounds" in part] for parts in (saved, own["constraint"])
        ]
        same = len(saved) == len(own["constraint"]) and all(part in bounds[1] for part in bounds[0])
        if same and "probes" in snapshot.arrays:
            probes = snapshot.arrays["probes"]
            before, now = np.sort(probes["values"]), np.sort(constraint.values(probes["states"]))
            same = before.shape == now.shape and np.allclose(before, now, rtol=0, atol=1e-6 * np.abs(before).max())
    if not same:
        raise ShieldStateError(
            f"The shield was saved with the constraint {_name(saved)}, which differs from this one, "
            f"{_name(own['constraint'])}. Give the constraint that it was trained with. To change the constraint on "
            "purpose, build a new shield and call `new.fit(*old.transitions())`."
        )


def _name(described: Any) -> str:
    if isinstance(described, str):
        return f"learned from {described}"
    return " and ".join(
        repr(Bounds(part["bounds"])) if "bounds" in part else part["function"] or "a local function"
        for part in described
    )
