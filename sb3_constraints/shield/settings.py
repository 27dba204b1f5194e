"""A shield's spaces, constraint and options as plain data: writing them down, rebuilding and comparing them."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from sb3_constraints.core.parsing import as_callable
from sb3_constraints.shield.action_set.admissible import ActionSet
from sb3_constraints.shield.action_set.constraints import KINDS, ActionRate, ActionSum, from_config
from sb3_constraints.shield.options import ShieldOptions, import_path
from sb3_constraints.shield.predictive import PredictiveFilter
from sb3_constraints.shield.safe_set.constraints import Bounds, BoundsConstraint, GivenConstraint, SavedBounds
from sb3_constraints.shield.spaces import ActionCodec, build_space, describe_space
from sb3_constraints.shield.storage import ShieldStateError, Snapshot

_LOCAL = {"function": None}


def describe_settings(
    predictive: PredictiveFilter | None, action_set: ActionSet | None, actions: ActionCodec, options: ShieldOptions
) -> dict[str, Any]:
    """The settings for JSON. A function is held as ``{"function": its import path, or None}``.

    With no constraint on the state, any observation space will do, and none is held.
    """

    def plain(value: Any) -> Any:
        if isinstance(value, ActionRate | ActionSum):
            return {type(value).__name__: asdict(value)}
        return {"function": import_path(value)} if callable(value) else value

    on_state: Any = predictive.source if predictive else []
    if isinstance(on_state, GivenConstraint):
        on_state = [
            {"bounds": part.bounds.to_dict()} if isinstance(part, BoundsConstraint) else plain(part.function)
            for part in on_state.parts
        ]
    return {
        "observation_space": describe_space(predictive.observations.space) if predictive else None,
        "action_space": describe_space(actions.space),
        "constraint": on_state,
        "action_constraint": [plain(part) for part in action_set.parts] if action_set else [],
        "options": {name: plain(value) for name, value in vars(options).items()},
    }


def rebuild_arguments(settings: Mapping[str, Any], constraint: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments for :class:`Shield` from saved settings, and from what the user passes in their place."""

    def rebuild(name: str, value: Any) -> Any:
        if not isinstance(value, Mapping) or KINDS.keys() & value.keys():
            return value
        if "bounds" in value:
            return SavedBounds(value["bounds"])
        remedy = f"Pass the same one again as `{name}=`."
        if name == "constraint" and len(_parts(settings)) > 1:
            remedy = "Pass the whole list again as `constraint=`."
        if others := [
            key for key, each in settings["options"].items() if each == _LOCAL and key not in (name, *options)
        ]:
            remedy += f" It needs its {' and its '.join(f'`{key}=`' for key in others)} too."
        if value == _LOCAL:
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

    if constraint is None:
        constraint = [rebuild("constraint", part) for part in _parts(settings)]
    return {
        "observation_space": settings["observation_space"] and build_space(settings["observation_space"]),
        "action_space": build_space(settings["action_space"]),
        "constraint": constraint,
        **{name: rebuild(name, value) for name, value in settings["options"].items() if name not in options},
        **options,
    }


def check_spaces(saved: Mapping[str, Any], observation_space: Any, action_space: Any) -> None:
    """Raise unless the saved shield was made for these spaces."""
    for name, space in (("observation_space", observation_space), ("action_space", action_space)):
        if saved[name] is not None and space is not None and build_space(saved[name]) != space:
            raise ShieldStateError(
                f"The saved shield has the {name} {build_space(saved[name])}, and this env has {space}. "
                "Use the env, and the wrappers inside the shield, that it was trained with."
            )


def check_same_settings(snapshot: Snapshot, own: Mapping[str, Any], predictive: PredictiveFilter | None) -> None:
    """Raise unless a shield with the settings ``own`` may take over the saved one's state."""
    saved = snapshot.settings
    check_spaces(saved, predictive.observations.space if predictive else None, build_space(own["action_space"]))
    if not (_same_on_state(snapshot, own["constraint"], predictive) and _same_on_action(saved, own)):
        raise ShieldStateError(
            f"The shield was saved with the constraint {_name(saved)}, which differs from this one, {_name(own)}. "
            "Give the constraint that it was trained with. To change the constraint on purpose, build a new shield "
            "and, if it has a model, call `new.fit(*old.transitions())`."
        )
    for name in ("model", "forecast"):
        if (saved["options"].get(name) is None) != (own["options"][name] is None):
            raise ShieldStateError(f"Only one of the saved shield and this one was given a `{name}`. Build them alike.")


def _same_on_state(snapshot: Snapshot, own: Any, predictive: PredictiveFilter | None) -> bool:
    """Names say little about functions, so they are compared by their values at the saved probe states."""
    saved = snapshot.settings["constraint"]
    if predictive is None or isinstance(saved, str) or isinstance(predictive.source, str):
        return saved == own
    bounds = [[Bounds(part["bounds"]) for part in parts if "bounds" in part] for parts in (saved, own)]
    if len(saved) != len(own) or not all(part in bounds[1] for part in bounds[0]):
        return False
    if (probes := snapshot.arrays.get("probes")) is None:
        return True
    before, now = np.sort(probes["values"]), np.sort(predictive.source.values(probes["states"]))
    return before.shape == now.shape and np.allclose(before, now, rtol=0, atol=1e-6 * np.abs(before).max())


def _same_on_action(saved: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    """Nothing is learned of these functions, so they are only counted."""
    first, second = (
        sorted("" if "function" in part else repr(from_config(part)) for part in each["action_constraint"])
        for each in (saved, own)
    )
    return first == second


def _parts(settings: Mapping[str, Any]) -> list[Any]:
    on_state = settings["constraint"]
    return [*([on_state] if isinstance(on_state, str) else on_state), *settings["action_constraint"]]


def _name(settings: Mapping[str, Any]) -> str:
    def name(part: Any) -> str:
        if isinstance(part, str):
            return f"learned from {part}"
        if "function" in part:
            return part["function"] or "a local function"
        return repr(Bounds(part["bounds"]) if "bounds" in part else from_config(part))

    return " and ".join(map(name, _parts(settings)))
