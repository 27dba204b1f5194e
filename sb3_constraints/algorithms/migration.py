"""Bringing what an earlier release, or the parent algorithm, has saved up to the present format."""

from collections.abc import Mapping
from typing import Any

from sb3_constraints.core.constraint_set import VIOLATION
from sb3_constraints.wrappers.training_setup import RECORD, TrainingSetup

_ADDED_IN_2: dict[str, Any] = {
    "source": None,
    "cost_range": [0.0, 0.0],
    "longest_episode": 0,
    "timeouts": [],
    "returns": [],
    "has_bound": False,
    "estimate": {},
    "kind": "upper",
    "sizes": {},
}


def upgrade(saved: Mapping[str, Any], unknown: TrainingSetup) -> dict[str, Any]:
    """The attributes to set on a model whose zip holds these.

    :param unknown: what can be told of a set-up that the zip has no record of
    """
    record = saved.get(RECORD, {"format": 1, "constraints": {}, "shield": None})
    if record["format"] == 1:
        return _from_format_1(saved, record, unknown.to_record() | {"shield": record["shield"]})
    if record["updates"] != saved.get("_n_updates", record["updates"]):  # the parent algorithm has trained it since
        record = record | {"setup": unknown.to_record() | {"shield": record["setup"]["shield"]}}
    return {RECORD: record, "cost_limit": record["cost_limit"]}


def _from_format_1(saved: Mapping[str, Any], record: Mapping[str, Any], setup: dict[str, Any]) -> dict[str, Any]:
    # Each rule goes on from its λ. The rest of the default rule's state was another controller's.
    states = {
        key: _ADDED_IN_2 | state | {"rule_state": {"value": state["rule_state"]["value"]}}
        for key, state in record["constraints"].items()
    }
    settings: dict[str, Any] = {}
    if isinstance(limit := saved.get("cost_limit"), Mapping) and {"upper", "lower"} & limit.keys():
        settings["cost_limit"] = {key: {"upper": upper} for key, upper in limit.items()}  # these were info keys
    cost = states.get("cost")
    # Where the env had no cost of its own, the shield's violations stood under that key.
    if record["shield"] and cost and not cost["from_env"] and (cost["history"] or cost["total_episodes"]):
        states = _renamed(states)
        if (limit := saved["cost_limit"]) is not None:
            settings = {
                "cost_limit": _renamed(limit) if isinstance(limit, Mapping) else {VIOLATION: limit},
                "cost_mode": _renamed(saved["cost_mode"]),
                "multiplier_kwargs": {name: _renamed(by) for name, by in (saved["multiplier_kwargs"] or {}).items()},
            }
    return {RECORD: {"constraints": states, "setup": setup}, **settings}


def _renamed(by_key: Any) -> Any:
    if not isinstance(by_key, Mapping) or "cost" not in by_key:
        return by_key
    return {key: value for key, value in by_key.items() if key != "cost"} | {VIOLATION: by_key["cost"]}
