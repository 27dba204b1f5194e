import math

import numpy as np
import pytest
import torch
from scipy import stats

from sb3_constraints.core.constraint_set import ConstraintSet
from sb3_constraints.core.costs import CostLedger
from sb3_constraints.core.diagnosis import Update, diagnose
from sb3_constraints.core.errors import CostError
from sb3_constraints.core.groups import group_advantages
from sb3_constraints.core.infos import as_cost
from sb3_constraints.core.shaping import discounted_sums


def constraint(limit, rule="adaptive", **options):
    constraints = ConstraintSet()
    constraints.configure(limit, "sum", rule, options)
    return constraints["cost"]


def update(constraint, costs, rewards, ends):
    ledger = CostLedger({"cost": "sum"}, 1)
    for cost, reward, end in zip(costs, rewards, ends):
        ledger.record([{"cost": cost}], reward, end)
    constraint.update(ledger.take(), 0.99)


def feed(constraint, cost, seed=0, reward_scale=1.0):
    """One batch of two 10-step episodes with this mean cost. Returns the new λ."""
    random = np.random.default_rng(seed)
    charges = random.dirichlet(np.ones(20)) * 2 * cost
    ends = (np.arange(20) % 10 == 9)[:, None]
    update(constraint, charges, reward_scale * random.normal(size=(20, 1)), ends)
    return constraint.rule.value


@pytest.mark.parametrize("seed", range(5))
def test_discounted_sums_equal_the_backward_recursion(seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=(random.integers(1, 200), 3))
    ends, discount = random.random(values.shape) < 0.1, random.random()
    expected, following = np.zeros_like(values), 0.0
    for step in reversed(range(len(values))):
        following = expected[step] = values[step] + discount * ~ends[step] * following
    np.testing.assert_allclose(discounted_sums(values, ends, discount), expected, atol=1e-12)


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


@pytest.mark.parametrize(("rate", "error", "cap"), [(0.1, 1, 1), (0.03, 7, 5), (0.5, 0.25, 2), (0.01, 10, 0.8)])
def test_ascent_reaches_its_cap_in_the_predicted_number_of_updates(rate, error, cap):
    ascent = constraint(2, "ascent", learning_rate=rate, maximum=cap)
    values = [feed(ascent, 2 + error) for _ in range(40)]
    assert values.index(cap) + 1 == math.ceil(round(cap / (rate * error), 9))


def test_ascent_moves_by_the_drift_and_stops_at_zero():
    ascent = constraint(5, "ascent", learning_rate=0.1, initial=1)
    assert [feed(ascent, cost) for cost in (7, 1, 0, 0)] == pytest.approx([1.2, 0.8, 0.3, 0])


@pytest.mark.parametrize("limit", [0, 3])
@pytest.mark.parametrize(("reward_scale", "cost_scale"), [(1e3, 1), (1, 1e3), (1e-3, 1e3), (1e3, 1e-3)])
def test_adaptive_is_free_of_units(limit, reward_scale, cost_scale):
    plain, scaled = constraint(limit), constraint(limit * cost_scale)
    for seed, cost in enumerate([0, 0, *np.random.default_rng(0).exponential(4, 50)]):
        expected = feed(plain, cost, seed) * reward_scale / cost_scale
        assert feed(scaled, cost * cost_scale, seed, reward_scale) == pytest.approx(expected)
    assert expected > 0


@pytest.mark.parametrize("seed", range(5))
def test_adaptive_stays_finite_and_within_its_clip(seed):
    random = np.random.default_rng(seed)
    adaptive = constraint(random.choice([-1, 0, 1]), maximum=3)
    costs = random.choice([0, -1, 1e-9, 1, 1e9], 100)
    assert all(0 <= feed(adaptive, cost, reward_scale=random.integers(2)) <= 3 for cost in costs)


def test_adaptive_stays_at_zero_with_slack_and_starts_from_initial():
    slack = constraint(10)
    assert [feed(slack, 1, seed) for seed in range(20)] == [0] * 20
    assert feed(constraint(10, initial=5), 9.5) == pytest.approx(5, rel=0.2)


def test_adaptive_does_not_let_shorter_episodes_spend_the_whole_budget():
    def multiplier_after(length):
        adaptive = constraint(10)
        for steps in [100] * 10 + [length] * 10:
            ends = (np.arange(100) % steps == steps - 1)[:, None]
            update(adaptive, (7.0 * ends).ravel(), np.ones((100, 1)), ends)
        return adaptive.rule.value

    assert multiplier_after(100) == 0 < multiplier_after(25)


def test_a_rare_cost_does_not_inflate_the_natural_unit():
    def first_multiplier(costly_episodes):
        adaptive, ends = constraint(0), (np.arange(10_000) % 10 == 9)[:, None]
        costs = np.arange(1000) < costly_episodes
        charges = np.repeat(costs, 10) * ends.ravel()
        update(adaptive, charges, np.ones(ends.shape), ends)
        return adaptive.rule.value

    assert first_multiplier(1) == pytest.approx(first_multiplier(100), rel=0.15)


def test_under_a_limit_of_zero_frequent_violations_do_not_swamp_the_rewards():
    adaptive, ends = constraint(0), np.ones((1000, 1), bool)
    rewards = np.resize([[-2.0], [2.0]], ends.shape)

    def multiplier_after(violations):
        costs = (np.arange(1000) < violations).astype(float).tolist()
        update(adaptive, costs, rewards, ends)
        return adaptive.rule.value

    assert [multiplier_after(1) for _ in range(50)][-1] > 100
    assert multiplier_after(1000) == pytest.approx(3 * rewards.std())


def test_a_few_good_batches_do_not_drop_the_multiplier_to_zero():
    adaptive = constraint(10)
    built = [feed(adaptive, 15, seed) for seed in range(10)][-1]
    assert built / 10 < [feed(adaptive, 0, seed) for seed in range(4)][-1] < built


def test_the_multiplier_holds_when_no_episode_ends():
    ascent = constraint(0, "ascent", initial=1)
    update(ascent, [1.0] * 4, np.ones((4, 1)), np.zeros((4, 1), bool))
    assert (ascent.rule.value, ascent.total_cost) == (1, 4)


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


@pytest.mark.parametrize("seed", range(5))
def test_group_advantages_keep_the_order_and_ignore_shift_and_scale(seed):
    scores = np.random.default_rng(seed).normal(size=(4, 6))
    scores[0] = 0.1
    advantages = group_advantages(scores)
    assert not advantages[0].any()
    np.testing.assert_array_equal(advantages[1:].argsort(), scores[1:].argsort())
    np.testing.assert_allclose(group_advantages(1e3 * scores + np.arange(4)[:, None]), advantages, atol=1e-9)
    expected = (stats.zscore(scores[1]) + stats.zscore(stats.rankdata(scores[1]))) / 2
    np.testing.assert_allclose(advantages[1], expected)
