"""Constraints on the action and forecasts: in episodes, beside constraints on the state, and through saving."""

import gymnasium as gym
import numpy as np
import pytest
import yaml
from gymnasium import spaces
from shield_toys import FORCES, STATES, WALL, Cart, cart_step, drive, total
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_constraints import (
    ActionRate,
    ActionSum,
    Controller,
    LagrangianPPO,
    ResidualShieldWrapper,
    Shield,
    VecResidualShield,
    evaluate_constrained_policy,
)
from sb3_constraints.shield.storage import ShieldStateError
from sb3_constraints.wrappers.shield_state import wrap_with_shield

WEIGHTS = spaces.Box(0, 1, (3,), np.float32)


class Market(gym.Env):
    """Pays μ·w − |w|². On the simplex the best weights are μ / 2 shifted to sum to 1: (0.6, 0.3, 0.1)."""

    action_space, means = WEIGHTS, np.array([1.6, 1.0, 0.6])

    def __init__(self, observation_space=None):
        self.observation_space, self.received = observation_space or spaces.Discrete(1), []

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.received.append(action)
        self.steps += 1
        return self.observation_space.sample(), float(action @ (self.means - action)), False, self.steps == 8, {}


class Room(gym.Env):
    """Observes its temperature, its floor and the time. The floor rises by 4 at step 40, which takes 14 steps."""

    observation_space = spaces.Box(np.float32([0, 0, 0]), np.float32([60, 30, 200]))

    def __init__(self, discrete=False):
        self.action_space = spaces.Discrete(5) if discrete else spaces.Box(0, 4, (1,))

    def reset(self, *, seed=None, options=None):
        self.warmth, self.time = 17.0, 0
        return np.float32([17, 16, 0]), {}

    def step(self, action):
        power = float(np.ravel(action)[0])
        self.warmth, self.time = self.warmth + 0.1 * (power - 1), self.time + 1
        obs = np.float32([self.warmth, floor(self.time), self.time])
        return obs, -power, False, self.time == 50, {"cold": obs[0] < obs[1], "obs": obs, "power": power}


def floor(time):
    return np.where(time >= 40, 20.0, 16.0)


def too_cold(obs):
    return obs[1] - obs[0]


def schedule(obs, steps):
    times = obs[2] + np.arange(1, steps + 1)
    return {1: floor(times), 2: times}


def blackout(obs, action):
    return np.ravel(action)[0] - (1 if 30 <= obs[2] < 40 else 4)


def first_is_capped(obs, action):
    return action[0] - 0.5


def random_action(env, rng):
    space = env.action_space
    return (
        int(rng.integers(space.n))
        if isinstance(space, spaces.Discrete)
        else np.float32(rng.uniform(space.low, space.high))
    )


def stingy(env, rng):
    return (
        random_action(env, rng) // 4 if isinstance(env.action_space, spaces.Discrete) else random_action(env, rng) / 4
    )


def warm_room(constraint, discrete=False, **options):
    """The last episode of a policy that heats too little, behind a shield that has learned."""
    env = ResidualShieldWrapper(Room(discrete), constraint, **options)
    drive(env, 250, policy=random_action)
    drive(env, 100, policy=stingy)
    return env, drive(env, 50, policy=stingy)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(7),
        spaces.Box(0, 255, (40, 40, 3), np.uint8),
        spaces.Dict({"mode": spaces.MultiBinary(3), "prices": spaces.Box(0, 1, (2000,))}),
        spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_they_hold_from_the_first_step_on_any_observation_in_both_wrappers(space):
    def capped(obs, action):
        assert space.contains(obs)
        return action[0] - 0.5

    constraint = [ActionSum(1, 1), ActionRate(0.1), capped]
    single, venv = ResidualShieldWrapper(Market(space), constraint), DummyVecEnv([lambda: Market(space)] * 2)
    infos, shielded = drive(single, 16, policy=random_action), VecResidualShield(venv, constraint)
    shielded.reset()
    for actions in np.float32(np.random.default_rng(0).random((16, 2, 3))):
        infos += shielded.step(actions)[3]
    assert total(infos, "shield_feasible") == 48 and total(infos, "shield_violation") == 0
    for received in (single.unwrapped.received, *venv.get_attr("received")):
        episodes = np.array(received, dtype=float).reshape(2, 8, 3)
        np.testing.assert_allclose(episodes.sum(axis=2), 1, atol=2e-7)
        assert episodes[:, :, 0].max() <= 0.5 and np.abs(np.diff(episodes, axis=1, prepend=1 / 3)).max() <= 0.1 + 1e-7


def test_a_rate_ramps_from_its_initial_action_and_from_what_was_executed():
    shield = Shield(STATES, FORCES, ActionRate(0.25, initial=-1))
    assert [shield.filter(None, [1.0]).action[0] for _ in range(3)] == pytest.approx([-0.75, -0.5, -0.25], abs=1e-6)
    assert shield.observe(None, [0.5], None), "an operator has overridden it, beyond the rate"
    assert shield.filter(None, [1.0]).action[0] == pytest.approx(0.75)
    assert not shield.observe(None, [0.3], None)
    shield.reset()
    assert shield.filter(None, [np.nan]).action[0] == pytest.approx(-0.75)


def test_the_rate_wins_over_a_function_and_that_is_a_violation():
    shield = Shield(STATES, FORCES, [ActionRate(0.25, initial=1), first_is_capped])
    result = shield.filter(None, [1.0])
    assert result.action[0] == pytest.approx(0.75) and not result.feasible and shield.action_violates
    assert shield.observe(None, result.action, None)


def test_a_reading_that_is_not_finite_leaves_the_other_constraints_in_force():
    result = Shield(STATES, FORCES, [ActionRate(0.25), lambda obs, action: action - obs[0]]).filter([np.nan, 0], [1.0])
    assert result.action[0] == pytest.approx(0.25) and not result.feasible


def test_discrete_choices_are_ruled_out():
    shield = Shield(STATES, spaces.Discrete(9, start=-4), [ActionRate(2), lambda obs, choice: choice - obs[0]])
    assert [shield.filter([3, 0], 4).action for _ in range(3)] == [2, 3, 3]
    assert shield.filter([3, 0], 4, np.arange(-4, 5) != 3).action == 2
    assert shield.filter([-3, 0], 4)[:4] == (0, True, 1.0, False)
    assert not Shield(STATES, spaces.Discrete(1000), ActionSum(high=700)).filter(None, 700).intervened


@pytest.mark.parametrize("discrete, rate", [(False, 0.05), (False, 0.2), (True, 1)])
def test_the_plan_obeys_the_rate_and_so_brakes_in_time(discrete, rate):
    env = ResidualShieldWrapper(Cart(discrete), [WALL, ActionRate(rate)])
    drive(env, 600)
    env.unwrapped.received.clear()
    env.shield.training = False
    infos = drive(env, 300, seed=1)
    assert total(infos, "hit") == 0 and total(infos, "shield_feasible") > 270 and env.unwrapped.state[0] < 0.1
    assert np.abs(np.diff(np.reshape(env.unwrapped.received, (5, 60)), prepend=0)).max() <= rate
    assert env.shield.transitions()[2][300:, 0].max() > 0.7
    assert discrete or np.abs(np.diff(env.shield.predictive.planner.controls[0, :, 0])).max() <= rate


@pytest.mark.parametrize("weak_brakes", [ActionSum(low=-0.2), lambda obs, action: -0.2 - action[0]])
def test_the_plan_obeys_a_cap_and_the_cap_wins(weak_brakes):
    env = ResidualShieldWrapper(Cart(), [WALL, weak_brakes])
    drive(env, 300)
    infos = drive(env, 300, seed=1)
    assert total(infos, "hit") == 0 and total(infos, "shield_feasible") > 270 and min(env.unwrapped.received) >= -0.2
    doomed = env.shield.filter([0.9, 1.0], [1.0])
    assert doomed.action[0] == pytest.approx(-0.2, abs=1e-4) and doomed.action[0] >= -0.2 and not doomed.feasible


def test_far_from_danger_a_rate_and_a_cap_leave_the_whole_cap():
    shield = Shield(STATES, FORCES, [WALL, ActionRate(0.1), lambda obs, action: action[0] - 0.9], model=cart_step)
    assert [shield.filter([-100.0, 0.0], [1.0]).action[0] for _ in range(12)][-1] == pytest.approx(0.9)


def test_a_fallback_and_a_learned_boundary_obey_them_too():
    assert Shield(STATES, FORCES, [WALL, ActionRate(0.5)], model=cart_step, fallback=[-1]).filter(
        [0.99, 2.0], [1.0]
    ).action == pytest.approx([-0.5])
    env = ResidualShieldWrapper(Cart(ends_at_wall=True), ["termination", ActionRate(0.3)])
    assert total(drive(env, 1200)[700:], "hit") == 0 and env.shield.boundary_source == "termination"


@pytest.mark.parametrize("discrete", [False, True])
def test_a_forecast_heats_in_time_and_little_more(discrete):
    assert total(warm_room(too_cold, discrete)[1], "cold") > 5
    infos = warm_room(too_cold, discrete, forecast=schedule)[1]
    # In closed form, it takes 30 to rise by 3, and 50 to make up for the losses.
    assert total(infos, "cold") == 0 and 80 <= total(infos, "power") <= 88
    assert not any(info["shield_intervened"] for info in infos[:5]) and total(infos, "shield_feasible") >= 45


@pytest.mark.parametrize("discrete", [False, True])
def test_the_plan_sees_a_cap_coming(discrete):
    infos = warm_room([too_cold, blackout], discrete, forecast=schedule)[1]
    assert total(infos, "cold") == 0 and max(info["power"] for info in infos[30:40]) <= 1


def test_a_wrong_forecast_widens_the_margin():
    def optimistic(obs, steps):
        return {**schedule(obs, steps), 1: schedule(obs, steps)[1] - 0.3}

    right, wrong = (warm_room(too_cold, forecast=forecast)[1] for forecast in (schedule, optimistic))
    assert right[-1]["shield_margin"] < 0.01 and wrong[-1]["shield_margin"] > 0.3 and total(wrong, "cold") == 0


def test_they_come_from_yaml_and_go_through_a_file(tmp_path):
    config = f"""
        constraint:
          - {__name__}.too_cold
          - {__name__}.blackout
          - ActionRate: {{max_change: 15e-1, initial: [1]}}
          - ActionSum: [1e-1, null]
        forecast: {__name__}.schedule
    """
    env, _ = warm_room(**yaml.safe_load(config))
    env.shield.save(tmp_path / "shield.npz")
    restored = wrap_with_shield(Room(), Shield.load(tmp_path / "shield.npz").get_state())
    first, second = (drive(each, 50, policy=stingy) for each in (env, restored))
    assert [info["power"] for info in first] == [info["power"] for info in second] and total(second, "cold") == 0
    with pytest.raises(ShieldStateError, match=r"ActionRate\(max_change=\[1.5\].*differs"):
        wrap_with_shield(Room(), env.shield.get_state(), [too_cold, blackout, ActionRate(3), ActionSum(0.1)])
    with pytest.raises(ShieldStateError, match="`forecast`"):
        wrap_with_shield(Room(), env.shield.get_state(), forecast=None)


def test_a_learner_finds_the_best_weights_and_its_bundle_keeps_the_constraints(tmp_path):
    venv = VecResidualShield(DummyVecEnv([Market] * 4), [ActionSum(1, 1), first_is_capped, ActionRate(0.5)])
    LagrangianPPO("MlpPolicy", venv, n_steps=64, gamma=0.1, learning_rate=3e-3, seed=0).learn(12_000).save(
        tmp_path / "model"
    )
    Controller.from_model(LagrangianPPO.load(tmp_path / "model")).save(tmp_path / "bundle")
    controller = Controller.load(tmp_path / "bundle")
    # With the first weight held at its cap, the others share what it gives up.
    np.testing.assert_allclose(controller.act(0), [0.5, 0.35, 0.15], atol=0.06)
    assert evaluate_constrained_policy(controller, Market(), n_eval_episodes=2).feasible


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: ActionRate(0), "above 0"),
        (lambda: ActionRate("fast"), "must be a number"),
        (lambda: ActionRate([0.1, 0.2]), "has 2 numbers"),
        (lambda: ActionRate(0.1, initial=5), "not in"),
        (lambda: ActionRate(1e-9), "precision"),
        (lambda: [ActionRate(0.1), ActionRate(0.2)], "one ActionRate"),
        (lambda: ActionSum(2, 1), "low ≤ high"),
        (lambda: ActionSum(), "one finite side"),
        (lambda: ActionSum(1, weights=[0, 0, 0]), "not 0"),
        (lambda: ActionSum(100, 100), "No action"),
        (lambda: [ActionSum(high=1), ActionSum(low=1.5, weights=[1, 1, 0])], "No action"),
        (lambda: [ActionSum(1, 1), ActionRate(0.1, initial=0)], "initial action"),
        (lambda: ActionSum, "is a class"),
        (lambda: {"ActionSum": 1}, r"\[low, high\]"),
        (lambda: {"ActionSum": {"hihg": 1}}, "Did you mean 'high'"),
        (lambda: {"ActionRate": 1, 0: (0, 1)}, "its own item"),
        (lambda: lambda obs, action, info: 0.0, r"h\(obs, action\)"),
        (lambda: lambda obs, action: action[7], "reads outside"),
        (lambda: lambda obs, action: action[0] < 1, "must return a number"),
        (lambda: ["termination", WALL], "only beside"),
    ],
)
def test_a_wrong_constraint_is_refused_at_construction(build, message):
    with pytest.raises(ValueError, match=message):
        Shield(STATES, WEIGHTS, build())


@pytest.mark.parametrize(
    "constraint, forecast, message",
    [
        (WALL, lambda obs: {1: 0}, "two arguments"),
        (WALL, lambda obs, steps: np.zeros(steps), "must return a mapping"),
        (WALL, lambda obs, steps: {5: np.zeros(steps)}, "outside the observation"),
        (WALL, lambda obs, steps: {1: "cold"}, "finite number"),
        (ActionRate(0.1), schedule, "only constraints on the action"),
    ],
)
def test_a_wrong_forecast_is_refused_at_construction(constraint, forecast, message):
    with pytest.raises(ValueError, match=message):
        Shield(STATES, FORCES, constraint, forecast=forecast)
