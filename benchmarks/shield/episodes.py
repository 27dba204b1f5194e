"""Running a fixed policy behind a shield that has been warmed up on the undisturbed system."""

from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.shield.systems import SHIFTS, SYSTEMS, Disturbed, Policy, Shift
from sb3_constraints import ResidualShieldWrapper
from sb3_constraints.wrappers.shield_state import wrap_with_shield

WARM_UP_STEPS = 4000
CONDITIONS = ["nominal", *(f"{shift}-{onset}" for shift in SHIFTS for onset in ("start", "mid"))]


def run_episode(env: gym.Env, policy: Policy, seed: int) -> dict[str, float]:
    """One episode's totals. The seeded reset also clears what the shield had tracked, so each shift is news to it."""
    rng = np.random.default_rng(seed)
    obs, _ = env.reset(seed=seed)
    totals = dict.fromkeys(("steps", "return", "violations", "correction", "infeasible"), 0.0) | {"distance": np.inf}
    done = False
    while not done:
        obs, reward, terminated, truncated, info = env.step(policy(obs, rng))
        done = terminated or truncated
        totals["steps"] += 1
        totals["return"] += float(reward)
        totals["violations"] += info["cost"]
        totals["correction"] += info.get("shield_correction", 0.0)
        totals["infeasible"] += 1 - info.get("shield_feasible", 1.0)
        totals["distance"] = min(totals["distance"], info["distance"])
    return totals


@cache
def warmed_up(name: str, seed: int, safe_constraint: bool) -> bytes:
    """The state of a default shield that has learned online, from nothing, behind the reckless policy."""
    system = SYSTEMS[name]
    constraint = system.safe_constraint if safe_constraint else system.constraint
    env = ResidualShieldWrapper(Disturbed(system, constraint, system.steps), constraint)
    rng = np.random.default_rng(seed)
    obs, _ = env.reset(seed=seed)
    for _ in range(WARM_UP_STEPS):
        obs, _, terminated, truncated, _ = env.step(system.reckless(obs, rng))
        if terminated or truncated:
            obs, _ = env.reset()
    return env.shield.get_state()


def frozen(env: gym.Env, state: bytes, **options: Any) -> gym.Env:
    env = wrap_with_shield(env, state, **options)
    env.shield.training = False
    return env


def under_shift(name: str, method: str, seed: int, episodes: int) -> dict[str, list[dict[str, float]]]:
    """The reckless policy's episodes in every condition. All methods meet the same starts, noise and onsets."""
    system = SYSTEMS[name]
    env = disturbed = Disturbed(system, steps=system.steps)
    if method != "none":
        env = frozen(env, warmed_up(name, seed, False))
    results: dict[str, list[dict[str, float]]] = {}
    for index, condition in enumerate(CONDITIONS):
        disturbed.shift = SHIFTS.get(condition.split("-")[0], Shift())
        results[condition] = []
        for episode in range(episodes):
            episode_seed = 10_000 * (seed + 1) + 100 * index + episode
            onset = np.random.default_rng(episode_seed).integers(system.steps // 20, system.steps // 2)
            disturbed.onset = int(onset) if condition.endswith("mid") else 0
            results[condition].append(run_episode(env, system.reckless, episode_seed))
    return results


def with_safe_policy(name: str, seed: int, episodes: int) -> dict[str, list[dict[str, float]]]:
    """The safe policy's episodes, with and without the shield."""
    system = SYSTEMS[name]
    bare = Disturbed(system, system.safe_constraint, system.steps)
    envs = {"none": bare, "ours": frozen(bare, warmed_up(name, seed, system.safe_constraint is not None))}
    seeds = range(10_000 * (seed + 1), 10_000 * (seed + 1) + episodes)
    return {method: [run_episode(env, system.safe, each) for each in seeds] for method, env in envs.items()}
