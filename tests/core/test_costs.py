import math

import numpy as np
import pytest
import torch

from sb3_constraints.core.costs import CostLedger
from sb3_constraints.core.errors import CostError
from sb3_constraints.core.infos import as_cost
from sb3_constraints.core.modes import MODES


@pytest.mark.parametrize(("mode", "expected"), [("sum", 6), ("mean", 1.5), ("terminal", 1), ("probability", 1)])
def test_each_mode_measures_an_episode_that_spans_batches(mode, expected):
    ledger, episodes = CostLedger({"cost": mode}, n_envs=2), []
    for info, done in [({}, False), ({"cost": 2}, False), ({"cost": 3}, False), ({"cost": 1}, True)]:
        assert episodes == []
        ledger.record([{"cost": 0}, info], np.zeros(2), np.array([done, done]))
        episodes = ledger.take().episode_costs["cost"].tolist()
    assert episodes == [0, expected]


@pytest.mark.parametrize(
    "value", [1, 1.0, True, np.True_, np.float32(1), np.int8(1), [1], np.ones((1, 1)), torch.ones(1)]
)
def test_any_single_number_is_a_cost(value):
    assert type(as_cost(value, "cost")) is float
    assert as_cost(value, "cost") == 1


@pytest.mark.parametrize("value", [math.nan, np.float32("inf"), None, "1", [1, 2], [], {"a": 1}, 1j, [1, [2]]])
def test_anything_else_is_refused_by_name(value):
    with pytest.raises(CostError, match="'heat'"):
        as_cost(value, "heat")


# Each mode's cost of a whole episode, written plainly.
EPISODE_COSTS = {
    "sum": sum,
    "mean": np.mean,
    "max": max,
    "terminal": lambda costs: costs[-1],
    "probability": lambda costs: max(costs) > 0,
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mode", MODES)
def test_a_mode_measures_episodes_however_the_steps_are_batched(mode, seed):
    random, ledger = np.random.default_rng(seed), CostLedger({"cost": mode}, n_envs=3)
    under_way, expected, measured = [[], [], []], [], []
    for step in range(200):
        # Whole numbers, on the first seed, bring ties and zeros.
        costs, dones = random.normal(-0.8, 1, 3).round(seed), random.random(3) < 0.2
        ledger.record([{"cost": cost} for cost in costs], np.zeros(3), dones)
        for episode, cost, done in zip(under_way, costs, dones):
            episode.append(cost)
            if done:
                expected.append((EPISODE_COSTS[mode](episode), len(episode)))
                assert MODES[mode].combine(episode) == pytest.approx(float(expected[-1][0]))
                episode.clear()
        if (draw := random.random()) < 0.1 or step == 199:
            rollout = ledger.take()
            measured += zip(rollout.episode_costs["cost"], rollout.episode_lengths)
        elif draw < 0.15:
            ledger.drop_unfinished()
            under_way = [[], [], []]
        elif draw < 0.3:
            ledger.latest_step_costs()
    np.testing.assert_allclose(measured, expected, atol=1e-12)
