import math

import numpy as np
import pytest

from sb3_constraints.core.diagnosis import Update, diagnose


@pytest.mark.parametrize(
    ("expected", "regime"),
    [
        ("slack", lambda step, noise: Update(0, 5 + noise, 1, False)),
        ("balanced", lambda step, noise: Update(2 + 0.1 * noise, 10 + noise, 1, False)),
        ("saturated", lambda step, noise: Update(100, 20 + noise, 1, True)),
        ("settling", lambda step, noise: Update(step, 60 - step + noise, 1, False)),
        ("oscillating", lambda step, noise: Update(1 + math.sin(step / 2), 10 + 8 * math.cos(step / 2), 1, False)),
    ],
)
def test_diagnosis_names_each_regime(expected, regime):
    noises = np.random.default_rng(0).normal(size=40)
    assert diagnose([regime(step, noise) for step, noise in enumerate(noises)], 10) == expected


def test_a_noisy_cost_far_above_its_limit_is_not_balanced():
    noises = np.random.default_rng(0).normal(size=40)
    assert diagnose([Update(2 + 0.1 * noise, 27 + noise, 40, False) for noise in noises], 10) == "settling"


def test_a_limit_that_has_just_been_met_is_not_out_of_reach():
    assert diagnose([Update(100, 20, 1, True)] * 37 + [Update(100, 0, 0, True)] * 3, 10) != "saturated"


@pytest.mark.parametrize(("fall", "gain"), [(0.2, 0), (0, 0.2)])
def test_a_policy_that_is_still_improving_is_not_out_of_reach(fall, gain):
    noises = np.random.default_rng(0).normal(0, 0.3, size=40)
    history = [Update(100, 25 - fall * step + noise, 1, True, gain * step - noise) for step, noise in enumerate(noises)]
    assert diagnose(history, 10) == "settling"


def test_a_cost_that_stays_just_above_its_limit_is_not_balanced():
    noises = np.random.default_rng(0).normal(size=40)
    assert diagnose([Update(2 + 0.1 * noise, 10.4 + 0.1 * noise, 0.1, False) for noise in noises], 10) == "settling"
