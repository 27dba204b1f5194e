import math

import numpy as np
import pytest

from sb3_constraints import Limit, MultiplierRule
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


@pytest.mark.parametrize("last_reward", [1, -500])
def test_adaptive_does_not_let_shorter_episodes_spend_the_whole_budget(last_reward):
    def multiplier_after(length):
        adaptive = constraint(10)
        for steps in [100] * 10 + [length] * 15:
            ends = (np.arange(100) % steps == steps - 1)[:, None]
            update(
                adaptive, (7.0 * ends).ravel(), np.where(ends, last_reward, np.sin(np.arange(100))[:, None] + 1), ends
            )
        return adaptive.rule.value

    assert multiplier_after(100) == 0 < multiplier_after(25)


def test_adaptive_does_not_wind_up_on_a_cost_that_does_not_respond():
    stuck, falling = constraint(1), constraint(1)
    values = [feed(stuck, 20, seed) for seed in range(300)]
    assert values[-1] == pytest.approx(values[50], rel=0.25)
    assert stuck.diagnosis == "saturated"
    earned = [feed(falling, 20 * 0.99**seed, seed) / falling.rule.unit for seed in range(200)]
    assert earned[-1] > 4 * values[-1] / stuck.rule.unit


def test_adaptive_has_no_step_change_at_a_limit_of_zero():
    zero, tiny = constraint(0), constraint(1e-7)
    for seed, cost in enumerate(np.random.default_rng(0).exponential(1, 40) * (np.arange(40) % 3 == 0)):
        assert feed(zero, cost, seed) == pytest.approx(feed(tiny, cost, seed), rel=1e-3)
    assert zero.rule.value > 0


def test_adaptive_adds_next_to_nothing_to_a_reward_that_is_the_cost():
    def multiplier(sign):
        adaptive, ends = constraint(1), (np.arange(100) % 10 == 9)[:, None]
        costs = np.random.default_rng(0).exponential(1, 100)
        update(adaptive, costs, sign * costs[:, None], ends)
        return adaptive.rule.value

    assert multiplier(-1) < 1e-3 * multiplier(1)


@pytest.mark.parametrize(("seed", "noise"), [(0, 0.1), (1, 0.3), (2, 1)])
def test_adaptive_holds_a_lagging_learner_a_little_inside_its_limit(seed, noise):
    """The learner's cost drifts towards 30 / (1 + λ), so a limit of 10 needs λ = 2."""
    adaptive, random, cost, costs = constraint(10), np.random.default_rng(seed), 1.0, []
    for _ in range(300):
        drawn = random.normal(cost, noise * cost, 16)
        update(adaptive, drawn.tolist(), random.normal(0, 10 * noise, (16, 1)), np.ones((16, 1), bool))
        cost += 0.2 * (30 / (1 + adaptive.rule.value) - cost)
        costs.append(cost)
    assert np.quantile(costs[100:], 0.9) <= 10
    assert np.mean(costs[100:]) >= 10 / (1.2 + noise / 2)


def test_adaptive_moves_at_every_rollout_of_a_long_episode():
    constraints, random, values = ConstraintSet(), np.random.default_rng(0), []
    constraints.start(1, shielded=False)
    constraints.configure(5, "sum", "adaptive", {})
    for step in range(1, 1001):
        constraints.record([{"cost": random.random()}], random.random(1), np.array([step % 400 == 0]))
        if step % 20 == 0:
            constraints.update(0.99)
            values.append(constraints["cost"].rule.value)
    assert np.diff(values).all()
    assert constraints["cost"].history[-1].cost == pytest.approx(200, rel=0.1)


@pytest.mark.parametrize(("later_reward", "diagnosis"), [(0, "gave up"), (1, "balanced")])
def test_a_limit_that_is_met_by_doing_nothing_is_named(later_reward, diagnosis):
    fixed, ends = constraint(10, "fixed"), (np.arange(20) % 10 == 9)[:, None]
    for reward, cost in [(0, 0)] + [(2, 3)] * 10 + [(later_reward, 0)] * 30:
        update(fixed, [cost] * 20, np.full(ends.shape, reward), ends)
    assert fixed.diagnosis == diagnosis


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


def play(constraints, rollouts, n_steps, length, cost, reward=np.sin, gamma=0.99):
    """Episodes that time out. Returns the estimates of their cost."""
    constraint, estimates = next(iter(constraints.values())), []
    for step in range(1, rollouts * n_steps + 1):
        info = {"cost": float(cost(step)), "TimeLimit.truncated": True}
        constraints.record([info], np.array([reward(step)]), np.array([step % length == 0]))
        if step % n_steps == 0:
            constraints.update(gamma)
            estimates += [update.cost for update in constraint.history[-1:]]
    return estimates


def started(limit, **options):
    constraints = ConstraintSet()
    constraints.start(1, shielded=False)
    constraints.configure(limit, "sum", "adaptive", options | {"check_share": 0})
    return constraints


@pytest.mark.parametrize("gamma", [0.9, 0.98, 0.99, 0.999])
def test_a_constant_reward_does_not_switch_the_multiplier_off(gamma):
    play(constraints := started(20), 5, 200, 200, lambda step: step % 3, lambda step: -1.0, gamma)
    assert 1e-3 < constraints["cost"].rule.value < 1e3


@pytest.mark.parametrize("mode", ["max", "terminal"])
def test_a_cost_that_comes_once_an_episode_is_not_taken_for_a_rate(mode):
    constraints = started(Limit(25, mode=mode))
    assert set(play(constraints, 40, 128, 200, lambda step: 20 * (step % 200 == 0))[1:]) == {20}
    assert constraints["cost"].rule.value == 0


def test_the_start_of_a_first_episode_does_not_pass_for_a_met_limit():
    def weight(n_steps):
        play(constraints := started(20), 8000 // n_steps, n_steps, 200, lambda step: step % 2)
        return constraints["cost"].rule.value / constraints["cost"].rule.unit

    assert weight(8) <= 4 * weight(200)


def test_a_shorter_time_limit_is_not_ending_early():
    play(constraints := started(20), 10, 400, 400, lambda step: 0.04, lambda step: 1 + np.sin(step))
    play(constraints, 30, 400, 100, lambda step: 0.24 * (step % 2), lambda step: 1 + np.sin(step))
    assert constraints["cost"].rule.value == 0


def test_moving_a_risks_bound_keeps_the_episodes_under_way():
    constraints = started(Limit(150, risk=0.05))
    play(constraints, 1, 128, 200, lambda step: 1)
    constraints.configure(Limit(149, risk=0.05), "sum", "adaptive", {})
    play(constraints, 1, 72, 72, lambda step: 1)
    assert constraints["cost"].history[-1].cost == 1


@pytest.mark.parametrize(("bound", "acts"), [(100, True), (1000, False)])
def test_a_risk_acts_before_like_episodes_all_pass_it_at_once(bound, acts):
    constraints = started(Limit(bound, risk=0.05))
    for cost in range(70, 100, 3):
        play(constraints, 1, 800, 100, lambda step, cost=cost: cost / 50 * (step % 2))
    assert all(update.cost == 0 for update in constraints["cost"].history)
    assert (constraints["cost"].rule.value > 0) == acts


def test_a_count_may_stay_exactly_on_a_risks_bound():
    constraints = started(Limit(2, risk=0.05))
    for twos in (2, 3) * 4:  # of five episodes, where the others cost 1
        play(constraints, 1, 1000, 2, lambda step, twos=twos: step % 2 or step // 2 % 5 < twos)
    assert constraints["cost"].rule.value == 0


def test_each_end_of_a_range_has_its_own_options_and_keeps_its_multiplier():
    constraints = started(Limit(lower=5), initial=3)
    constraints.configure(Limit(9, lower=5), "sum", "adaptive", {"maximum": {"cost.lower": 2}})
    assert {name: each.rule.value for name, each in constraints.items()} == {"cost": 0, "cost.lower": 2}
