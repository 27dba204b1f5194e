"""Each part of the shield's caution switched off in turn, on shields that learned with all of them."""

from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.shield.episodes import CONDITIONS, under_shift
from benchmarks.shield.plants import draw, reckless
from benchmarks.shield.population import frozen_figures, learn
from sb3_constraints.shield import tuning
from sb3_constraints.shield.planning import lookahead

_choose = lookahead.choose_lookahead


def _without_margin(*arguments: Any) -> lookahead.Lookahead:
    chosen = _choose(*arguments)
    return chosen._replace(growth=0 * chosen.growth)


VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "no margin": {"sb3_constraints.shield.predictive.choose_lookahead": _without_margin},
    "no fast correction": {"INITIAL_VARIANCE": 0.0, "LARGEST_VARIANCE": 0.0},
    "no funnel": {"FUNNEL": (0.0, 0.0)},
    "no clearance": {"CLEARANCE": 0.0},
    "no allowance for a smeared delay": {"ARRIVED": tuning.BEGUN},
    "no slow approach": {"APPROACH": 0.0},
    "no room for a push, nor slow approach": {
        f"{lookahead.__name__}._room_for_push": lambda loop, delays, windows, knots: 0.0 * np.outer(knots, windows)
    },
    "no reserve": {"RESERVE_IF_DIRECT": (0.0, 0.0), "RESERVE_IF_INERT": (0.0, 0.0)},
}


def _patched(variant: str) -> ExitStack:
    stack = ExitStack()
    for name, value in VARIANTS[variant].items():
        stack.enter_context(patch(f"{tuning.__name__}.{name}" if name.isupper() else name, value))
    return stack


def on_plant(seed: int, episodes: int) -> dict[str, dict[str, float]]:
    plant, informed = draw(seed)
    shield, results = learn(plant, reckless, seed)[0], {}
    for variant in VARIANTS:
        with _patched(variant):
            figures = frozen_figures(shield, informed, seed, episodes, all_shift=True)
        results[variant] = {"violating": round(episodes * figures["violating"]), "return": figures["return"]}
    return results


def on_task(name: str, seed: int, episodes: int) -> dict[str, dict[str, float]]:
    results = {}
    for variant in VARIANTS:  # the default comes first, so it is the one that warms up
        with _patched(variant):
            runs = under_shift(name, "ours", seed, episodes)
        results[variant] = {"violating": sum(each["violations"] > 0 for key in CONDITIONS for each in runs[key])}
    return results
