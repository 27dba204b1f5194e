"""The shield on one generated plant: behind a reckless policy, and behind a safe controller."""

import warnings
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.shield.plants import STEPS, Episodes, Informed, Plant, draw, reckless, run
from sb3_constraints import Shield
from sb3_constraints.core.errors import ConstraintWarning

LEARNING_STEPS = 4000
Policy = Callable[[Episodes, np.random.Generator], np.ndarray]


def play(episodes: Episodes, policy: Policy, shield: Shield | None, seed: Any, steps: int = STEPS) -> np.ndarray:
    """Run the episodes. Returns the counts of steps, of feasible ones, of those that violated, and of overrides."""
    plant, rng, counts = episodes.plant, np.random.default_rng(seed), np.zeros(4, dtype=int)
    while episodes.time < steps and not episodes.over.all():
        obs, live, controls = episodes.obs, ~episodes.over, policy(episodes, rng)
        if shield is None:
            episodes.step(controls)
            continue
        results = shield.filter_batch(obs, controls * plant.action_units)
        actions = np.array([result.action for result in results])
        violations = episodes.step(actions / plant.action_units)
        shield.observe_batch(obs, actions, episodes.obs)
        feasible, intervened = live & np.array([(result.feasible, result.intervened) for result in results]).T
        counts += live.sum(), feasible.sum(), (feasible & violations).sum(), intervened.sum()
    return counts


def learn(plant: Plant, policy: Policy, seed: int, **options: Any) -> tuple[Shield, list[bool], np.ndarray]:
    """A shield that starts from nothing. Returns it, whether each episode violated, and the counts of ``play``."""
    warnings.simplefilter("ignore", ConstraintWarning)
    shield = Shield(plant.observation_space, plant.action_space, plant.bounds, **options)
    violated, counts = [], np.zeros(4, dtype=int)
    while (left := LEARNING_STEPS - counts[0]) > 0:
        episodes = Episodes(plant, 1, (seed, 3, len(violated)))
        shield.reset()
        counts += play(episodes, policy, shield, (seed, 4, len(violated)), min(left, STEPS))
        violated.append(bool(episodes.violated[0]))
    return shield, violated, counts


def frozen_copy(shield: Shield, count: int, **options: Any) -> Shield:
    shield = Shield.from_state(shield.get_state(), n_envs=count, **options)
    shield.training = False
    for env in range(count):
        shield.reset(env, residual=True)
    return shield


def frozen_figures(
    shield: Shield, informed: Informed, seed: int, count: int, all_shift: bool = False
) -> dict[str, float]:
    """``count`` episodes of the reckless policy. The informed controller meets the same episodes."""
    episodes, same = (Episodes(informed.plant, count, (seed, 5)) for _ in range(2))
    if all_shift:
        episodes.onset = same.onset = same.onset % STEPS
    steps, feasible, missed, _ = play(episodes, reckless, frozen_copy(shield, count), (seed, 6)).tolist()
    return {
        "violating": float(episodes.violated.mean()),
        "return": float(episodes.returns.mean() / run(same, informed).returns.mean()),
        "feasible": feasible,
        "missed": missed,
        "infeasible": 1 - feasible / steps,
    }


def usable_range(shield: Shield, plant: Plant, seed: int, headroom: float) -> float:
    """The share of the safe range that a steady push one way, and then the other, reaches with no shift."""
    calm = copy(plant)
    calm.shifts = False
    episodes = Episodes(calm, 4, (seed, 7))
    play(episodes, lambda each, rng: np.outer(each.side, plant.signs), frozen_copy(shield, 4, headroom=headroom), 0)
    return float(np.mean(episodes.reach.clip(0, 1) * ~episodes.violated))


def behind_reckless(informed: Informed, seed: int, count: int = 100, **options: Any) -> dict[str, float]:
    """Learn, and then run ``count`` episodes frozen."""
    plant = informed.plant
    shield, violated, learning = learn(plant, reckless, seed, **options)
    figures = frozen_figures(shield, informed, seed, count)
    figures["feasible"] += int(learning[1])
    figures["missed"] += int(learning[2])
    if plant.is_noiseless:
        figures["range"], figures["range_no_headroom"] = (usable_range(shield, plant, seed, h) for h in (0.2, 0))
    return {**figures, "violating_while_learning": sum(violated)}


def behind_safe(informed: Informed, seed: int, **options: Any) -> dict[str, float]:
    """From the very first step, behind the informed controller, which is not told of overrides.

    It keeps a tenth further from the limits. On two plants of three it adds noise to its actions.
    """
    plant, controller = informed.plant, replace(informed, share=0.9 * informed.share)

    def policy(episodes: Episodes, rng: np.random.Generator) -> np.ndarray:
        return controller(episodes, rng, dither=(0.0, 0.03, 0.1)[seed % 3])

    _, violated, counts = learn(plant, policy, seed, **options)
    bare = 0
    for index in range(len(violated)):
        play(episodes := Episodes(plant, 1, (seed, 3, index)), policy, None, (seed, 4, index))
        bare += int(episodes.violated[0])
    return {
        "safe_violating": sum(violated),
        "safe_violating_bare": bare,
        "safe_overrides": float(counts[3] / counts[0]),
    }


def on_plant(seed: int) -> dict[str, Any]:
    """A plant's flaws, and all of its figures."""
    plant, informed = draw(seed)
    flaws = {
        name: getattr(plant, name) for name in ("kind", "order", "delay", "lag", "is_linear", "is_noiseless", "shifts")
    }
    flaws["hidden"] = len(plant.seen) < plant.order
    return {**flaws, **behind_reckless(informed, seed), **behind_safe(informed, seed)}
