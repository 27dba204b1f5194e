"""Judging a saved policy on fresh episodes."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.utils import set_random_seed

from sb3_constraints.evaluation.assessment import Assessment
from sb3_constraints.zoo.checkpoint import Checkpoint
from sb3_constraints.zoo.hyperparameters import check_size
from sb3_constraints.zoo.verdicts import KINDS, bound_text, keep_verdict, limit_text, notes_of, standing_verdict

# Training seeds its envs with small consecutive numbers. These episodes are neither those nor another seed's.
_FIRST_SEED, _SEED_SPACING = 2**30, 1024
_STRICT_GROWTH, _QUANTILES = 32, 101


def evaluate(
    path: str | Path,
    episodes: int = 50,
    seed: int = 0,
    max_episodes: int | None = None,
    strict: bool = False,
    training_env: bool = False,
) -> dict[str, Any]:
    """Judge a model on episodes that played no part in training or choosing it, and keep the verdict with its run.

    :param path: the model's zip, or its run's folder
    :param episodes: for each kind of action
    :param max_episodes: go on, up to this many, until the verdict is decided
    :param strict: the same, up to 32 times ``episodes`` unless ``max_episodes`` is given
    :param training_env: leave out the run's ``eval_env_kwargs``
    """
    check_size("episodes", max(episodes, max_episodes or 0))
    max_episodes = max_episodes or episodes * (_STRICT_GROWTH if strict else 1)
    episodes = min(episodes, max_episodes)
    checkpoint, first_seed = Checkpoint(path), (_FIRST_SEED + _SEED_SPACING * seed) % 2**32
    trained_with, wanted = checkpoint.config["env_kwargs"], {} if training_env else checkpoint.flags["eval_env_kwargs"]
    changes = {key: value for key, value in wanted.items() if repr(value) != repr(trained_with.get(key, ...))}
    n_envs = evaluation_envs(checkpoint.flags, checkpoint.config.get("n_envs", 1), episodes)
    with closing(checkpoint.make_env(n_envs, first_seed, changes)) as env:
        set_random_seed(first_seed)
        assessment = Assessment.measure(checkpoint.model, env, episodes, max_episodes=max_episodes)
    result = {
        "model": checkpoint.path.name,
        "fingerprint": checkpoint.fingerprint,
        "seed": seed,
        "until_decided": max_episodes > episodes,
        "env_changes": {key: str(value) for key, value in changes.items()},
        "notes": [],
        **assessment.to_dict(),
    }
    for kind in KINDS:
        for key, costs in getattr(assessment, kind).episode_costs.items():
            ranks = np.linspace(0, len(costs) - 1, min(len(costs), _QUANTILES)).round().astype(int)
            result[kind]["costs"][key]["quantiles"] = np.sort(costs)[ranks].tolist()
    try:
        keep_verdict(checkpoint.folder, result)
    except OSError as error:
        result["notes"].append(f"This verdict could not be kept with the run, so `export` will not know it: {error}")
    standing = standing_verdict(checkpoint.path, checkpoint.run)
    if result["feasible"] and standing and standing["verdict"] == "infeasible":
        result["notes"].append(
            f"An earlier evaluation of this model, on {standing['episodes']} episodes, was infeasible. That one stands "
            "for `export` and `report`, since a policy near its limit passes sooner or later."
        )
    return result | {"model": str(checkpoint.path)}


def evaluation_envs(flags: dict[str, Any], training_envs: int, episodes: int) -> int:
    """How many envs to evaluate on. Wide batches are quicker, but only an env that was batched is known to allow it."""
    is_cheap = training_envs > 1 and flags["vec_env"] == "dummy"
    return max(min(flags["n_eval_envs"] or training_envs * (4 if is_cheap else 1), episodes), 1)


def as_table(result: dict[str, Any]) -> str:
    """The result of :func:`evaluate`, for a terminal."""
    kinds = [result["deterministic"], result["sampled"]]
    rows = [
        ["", "deterministic", "sampled"],
        ["episodes", *(str(kind["episodes"]) for kind in kinds)],
        ["return", *(f"{kind['mean_reward']:.5g} ± {kind['std_reward']:.3g}" for kind in kinds)],
    ]
    bases = []
    for key, cost in (kinds[0]["costs"] | kinds[1]["costs"]).items():
        labels = f"{key} ({limit_text(cost)})", "  episodes outside it", "  95% bound"
        rows += map(list, zip(labels, *(_cells(kind["costs"].get(key)) for kind in kinds)))
        bases += [f"Bound on {key}: {kind['costs'].get(key, cost)['bound_basis']}." for kind in kinds]
    rows.append(["verdict", *(kind["verdict"] for kind in kinds)])
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([f"{result['model']}: {result['verdict']}", *lines, *dict.fromkeys(bases), *notes_of(result)])


def _cells(cost: dict[str, Any] | None) -> tuple[str, ...]:
    return (f"{cost['mean']:.4g}", f"{cost['share_above_limit']:.1%}", bound_text(cost)) if cost else ("–",) * 3
