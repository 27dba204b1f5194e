"""Judging a saved policy on fresh episodes."""

from contextlib import closing
from pathlib import Path
from typing import Any

from stable_baselines3.common.utils import set_random_seed

from sb3_constraints.callbacks.constrained_eval import Assessment
from sb3_constraints.zoo.checkpoint import Checkpoint
from sb3_constraints.zoo.runs import describe

# Training seeds its envs with small consecutive numbers. These episodes are neither those nor another seed's.
_FIRST_SEED, _SEED_SPACING = 2**30, 1024


def evaluate(path: str | Path, episodes: int = 50, seed: int = 0) -> dict[str, Any]:
    """Evaluate a run's model on episodes that played no part in training it or in choosing it."""
    checkpoint = Checkpoint(path)
    seed = (_FIRST_SEED + _SEED_SPACING * seed) % 2**32
    n_envs = evaluation_envs(checkpoint.flags, checkpoint.config.get("n_envs", 1), episodes)
    with closing(checkpoint.make_env(n_envs, seed, checkpoint.flags["eval_env_kwargs"])) as env:
        set_random_seed(seed)
        return {"model": str(checkpoint.path), **describe(Assessment.measure(checkpoint.model, env, episodes))}


def evaluation_envs(flags: dict[str, Any], training_envs: int, episodes: int) -> int:
    """How many envs to evaluate on. Wide batches are quicker, but only an env that was batched is known to allow it."""
    is_cheap = training_envs > 1 and flags["vec_env"] == "dummy"
    return max(min(flags["n_eval_envs"] or training_envs * (4 if is_cheap else 1), episodes), 1)


def as_table(result: dict[str, Any]) -> str:
    """The result of :func:`evaluate`, for a terminal."""
    kinds = [result["deterministic"], result["sampled"]]
    rows = [
        ["", "deterministic", "sampled"],
        ["return", *(f"{kind['mean_reward']:.5g} ± {kind['std_reward']:.3g}" for kind in kinds)],
    ]
    for key, cost in kinds[0]["costs"].items():
        bounds = [kind["costs"][key]["upper_bound"] for kind in kinds]
        rows.append([f"{key} (limit {cost['limit']:g})", *(f"{kind['costs'][key]['mean']:.4g}" for kind in kinds)])
        rows.append(["  95% upper bound", *("unknown" if bound is None else f"{bound:.4g}" for bound in bounds)])
    rows.append(["verdict", *(kind["verdict"] for kind in kinds)])
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([f"{result['model']}, {result['episodes']} episodes each: {result['verdict']}", *lines])
