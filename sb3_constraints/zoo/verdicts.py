"""The verdicts that a run keeps: a file for each evaluation, named after the very model that was judged."""

import hashlib
import json
import time
from pathlib import Path
from typing import Any

from sb3_constraints.zoo.records import EVALUATION, read_record, write_record

VERDICT_FOLDER = "verdicts"
KINDS = ("deterministic", "sampled")


def fingerprint(model: Path, run: dict[str, Any]) -> str:
    """Changes with the model's file, and with the limits that it is judged by."""
    return hashlib.sha256(model.read_bytes() + json.dumps(run["limits"], sort_keys=True).encode()).hexdigest()[:24]


def keep_verdict(folder: Path, evaluation: dict[str, Any]) -> None:
    """Add a verdict. None replaces another, and their names sort by time."""
    write_record(folder / VERDICT_FOLDER / f"{evaluation['fingerprint']}-{time.time_ns()}.json", evaluation)


def standing_verdict(model: Path, run: dict[str, Any]) -> dict[str, Any] | None:
    """The evaluation of this model that counts, or None if it has not been judged.

    An infeasible one stands, since a policy near its limit passes sooner or later if it is tried again. Otherwise it
    is the longest, and one on the training env goes before any on an altered env.
    """
    name = fingerprint(model, run) if model.exists() else None
    shape = EVALUATION | {"notes": list, "env_changes": dict, "until_decided": bool}
    evaluations = [read_record(path, shape) for path in sorted(model.parent.glob(f"{VERDICT_FOLDER}/{name}-*.json"))]
    # Format 1 knows the model only by its name.
    closing = run["evaluation"]
    if closing and closing["model"] == model.name and closing.get("fingerprint", name) == name:
        evaluations.append(closing)
    appeal = next((each for each in evaluations if each.get("until_decided")), None)
    standing = max(
        (each for each in evaluations if not (appeal and _overrules(appeal, each))), key=_weight, default=None
    )
    return standing and standing | {"model": model.name}


def _overrules(appeal: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether a model's first evaluation that went on until decided shows that a shorter one was merely unlucky.

    There is one such chance, so the 95% level holds. A cost above a limit of 0 is no matter of luck.
    """
    costs = [cost for kind in KINDS for cost in other[kind]["costs"].values()]
    is_comparable = appeal["episodes"] > other["episodes"] and appeal["env_changes"] == other["env_changes"]
    is_certain = any(_is_broken(cost) and cost["limit"] == 0 and not cost.get("risk") for cost in costs)
    return appeal["verdict"] == "feasible" and is_comparable and not is_certain


def limit_text(limit: dict[str, Any]) -> str:
    """The fields of a ``Limit``, or one cost of an evaluation, as ``≤ 12``, ``24 to 30`` or ``≥ 3, risk 5%``."""
    lower, upper = ends_of(limit)
    text = f"≤ {upper:g}" if lower is None else f"≥ {lower:g}" if upper is None else f"{lower:g} to {upper:g}"
    return text if limit.get("risk") is None else f"{text}, risk {100 * limit['risk']:g}%"


def ends_of(limit: dict[str, Any]) -> tuple[float | None, float | None]:
    """The lower and the upper one. An evaluation has the upper under ``limit``."""
    return limit.get("lower"), limit.get("upper", limit.get("limit"))


def bound_text(cost: dict[str, Any]) -> str:
    """The confidence bounds on what the limit is about: the mean or, with a risk, the share of episodes outside."""
    lower, upper = cost.get("lower_bound"), cost["upper_bound"]
    if cost.get("risk") is not None and upper is not None:
        return f"≤ {upper:.1%} outside"
    return ", ".join(f"{sign} {x:.4g}" for sign, x in (("≥", lower), ("≤", upper)) if x is not None) or "–"


def _is_broken(cost: dict[str, Any]) -> bool:
    return not cost["met"] if "met" in cost else cost["mean"] > cost["limit"]  # earlier records had no other kind


def broken_limits(evaluation: dict[str, Any]) -> list[str]:
    """Each limit that is not met, in words."""
    return [
        f"{key} is {cost['mean']:.4g} with {kind} actions, and must be {limit_text(cost)}"
        + (f", but {cost['share_above_limit']:.1%} of episodes are not" if cost.get("risk") is not None else "")
        for kind in KINDS
        for key, cost in evaluation[kind]["costs"].items()
        if _is_broken(cost)
    ]


def _weight(evaluation: dict[str, Any]) -> tuple[Any, ...]:
    verdict, is_present = evaluation["verdict"], "fingerprint" in evaluation
    return (
        verdict == "infeasible",
        is_present,
        not evaluation["env_changes"],
        evaluation["episodes"],
        verdict != "feasible",
    )


def notes_of(evaluation: dict[str, Any]) -> list[str]:
    """All that a reader must know beside the figures. A note on one kind of action alone is marked as such."""
    changes = ", ".join(f"{key}={value}" for key, value in evaluation.get("env_changes", {}).items())
    notes = [f"This verdict is from an altered env, not the training one: {changes}."] if changes else []
    notes += evaluation.get("notes", [])
    by_kind = {kind: evaluation[kind].get("notes", []) for kind in KINDS}
    for kind, own in by_kind.items():
        notes += [note if all(note in each for each in by_kind.values()) else f"{kind.title()}: {note}" for note in own]
    return list(dict.fromkeys(notes))
