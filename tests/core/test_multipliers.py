import math

import numpy as np
import pytest

from sb3_constraints import MultiplierRule
from sb3_constraints.core.constraint_set import ConstraintSet
from sb3_constraints.core.costs import CostLedger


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
    assert rewards.std() < multiplier_after(1000) < 10 * rewards.std()


def test_a_few_good_batches_do_not_drop_the_multiplier_to_zero():
    adaptive = constraint(10)
    built = [feed(adaptive, 15, seed) for seed in range(10)][-1]
    assert built / 10 < [feed(adaptive, 0, seed) for seed in range(4)][-1] < built


def test_the_multiplier_holds_when_no_episode_ends():
    ascent = constraint(0, "ascent", initial=1)
    update(ascent, [1.0] * 4, np.ones((4, 1)), np.zeros((4, 1), bool))
    assert (ascent.rule.value, ascent.total_cost) == (1, 4)


class Runaway(MultiplierRule):
    value = 0.0

    def update(self, evidence):
        self.value -= evidence.cost


def test_a_rule_that_is_none_or_that_goes_negative_is_an_error():
    with pytest.raises(ValueError, match="subclass MultiplierRule"):
        constraint(1, object)
    with pytest.raises(ValueError, match="at least 0"):
        feed(constraint(1, Runaway), 2)
