"""Plants with delays, lag, noise and hidden states, and what the shield knows of its own limits."""

import tracemalloc
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from shield_toys import FORCES, PLAIN, STATES, WALL, Cart, Flawed, cart_log, drive, rush, taught, total
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_constraints import ResidualShieldWrapper, Shield, VecCostWrapper, VecResidualShield
from sb3_constraints.core.errors import ConstraintWarning
from sb3_constraints.shield.differentiable import project_with_shield
from sb3_constraints.wrappers.shield_state import wrap_with_shield


def frozen(env, shield, **options):
    env = wrap_with_shield(env, shield.get_state(), **options)
    env.shield.training = False
    return env


def log_of(env, steps, n_envs=1):
    """Random actions, with the envs taking turns."""
    venv, rng, rows = DummyVecEnv([env] * n_envs), np.random.default_rng(0), []
    venv.seed(0)
    obs = venv.reset()
    for _ in range(steps // n_envs):
        actions = rng.uniform(-1, 1, (n_envs, 1))
        following, _, _, infos = venv.step(actions)
        rows += zip(obs, actions, (info.get("terminal_observation", row) for info, row in zip(infos, following)))
        obs = following
    return [np.array(column) for column in zip(*rows)]


@pytest.mark.parametrize(
    "flaws",
    [
        {"delay": 2},
        {"delay": 6},
        {"lag": 0.8},
        {"hidden": True},
        {"noise": 0.03},
        {"delay": 3, "hidden": True, "noise": 0.01},
    ],
    ids=str,
)
def test_a_saved_shield_holds_on_a_flawed_plant_and_lets_it_near_the_wall(flaws):
    env = ResidualShieldWrapper(Flawed(**flaws), WALL)
    drive(env, 1500)
    infos = drive(frozen(Flawed(**flaws), env.shield), 600, seed=1)
    assert total(infos, "hit") == 0 and total(infos, "shield_feasible") > 500
    assert np.quantile([info["place"] for info in infos], 0.9) > 0.65


def test_an_ideal_plant_pays_for_no_history():
    for env, bounds in ((Cart(), WALL), (gym.make("Pendulum-v1"), {2: (-7, 7)})):
        drive(env := ResidualShieldWrapper(env, bounds), 1200)
        assert not env.shield.predictive.learner.dynamics.history.keys


@pytest.mark.parametrize("n_envs", [1, 5])
def test_a_log_of_episodes_shows_a_delay_to_a_batch(n_envs):
    shield = Shield(STATES, FORCES, WALL).fit(*log_of(lambda: Flawed(delay=4), 600, n_envs))
    carried = Shield(STATES, FORCES, WALL).fit(*shield.transitions())
    venv, rng = frozen(DummyVecEnv([lambda: Flawed(delay=4)] * 3), carried), np.random.default_rng(0)
    venv.seed(0)
    venv.reset()
    infos = [info for _ in range(120) for info in venv.step(np.array([rush(venv, rng) for _ in range(3)]))[3]]
    assert total(infos, "hit") == 0 < total(infos, "shield_intervened")


def test_the_plain_rule_and_its_differentiable_form_use_no_history():
    shield = Shield(STATES, FORCES, {1: (None, 0.5)}).fit(*log_of(lambda: Flawed(lag=0.3), 600))
    plain = Shield.from_state(shield.get_state(), kappa=0, **PLAIN)
    assert shield.predictive.learner.dynamics.history.keys and not plain.predictive.learner.dynamics.history.keys
    projected = project_with_shield(shield, th.tensor([[0.0, 0.5]]), th.ones(1, 1), steps=50, sharpness=500)
    assert projected.item() == pytest.approx(plain.filter([0.0, 0.5], [1.0]).action[0], abs=0.1)


@pytest.mark.parametrize("reading", [np.nan, 1e9])
def test_a_wild_reading_does_not_linger_in_the_history(reading):
    steps = iter(range(10_000))
    env = Flawed(delay=2, lag=0.5)
    env = gym.wrappers.TransformObservation(env, lambda obs: obs + reading if next(steps) in (50, 610) else obs, STATES)
    infos = drive(ResidualShieldWrapper(env, WALL), 900)
    assert total(infos[300:], "hit") == 0 and infos[-1]["shield_residual"] < 0.05


@pytest.mark.parametrize("delay, noise", [(1, 0.1), (1, 0.0), (2, 0.0)])
def test_a_safe_controller_stays_safe_from_the_first_step(delay, noise):
    class Late(gym.Wrapper):
        def reset(self, **kwargs):
            self.queue = [step % 2 for step in range(delay)]
            self.obs, info = self.env.reset(**kwargs)
            return self.obs, info

        def step(self, action):
            self.queue.append(action)
            self.obs, reward, fell, truncated, _ = self.env.step(self.queue.pop(0))
            return self.obs, reward, fell, truncated, {"fell": fell}

    def balance(env, rng):
        obs = env.get_wrapper_attr("obs")
        return int(rng.integers(2)) if rng.random() < noise else int(obs @ [0.3, 0.6, 8, 1.2] > 0)

    plant, bounds = Late(gym.make("CartPole-v1", max_episode_steps=200)), {0: (-2.4, 2.4), 2: (-0.2094, 0.2094)}
    bare = total(drive(plant, 1500, policy=balance), "fell")
    assert total(drive(ResidualShieldWrapper(plant, bounds), 1500, policy=balance), "fell") <= bare


class Battery(gym.Env):
    observation_space, action_space, gain = spaces.Box(0, 400, (1,)), FORCES, 100.0

    def reset(self, *, seed=None, options=None):
        self.charge = np.float32([200])
        return self.charge, {}

    def step(self, action):
        self.charge = np.float32(self.charge + self.gain * action).clip(0, 400)
        return self.charge, 0.0, False, False, {}


def charged(**options):
    env = ResidualShieldWrapper(Battery(), {0: (40, 360)}, **options)
    drive(env, 600, policy=lambda env, rng: rng.uniform(-1, 1, 1))
    env.shield.training = False
    env.reset(seed=0)
    return env


@pytest.mark.parametrize("options, share", [({}, 0.85), ({"headroom": 0}, 0.98)])
def test_a_right_model_gets_the_safe_range_less_the_headroom(options, share):
    env = charged(**options)
    top, bottom = ([env.step(np.float32([action]))[0][0] for _ in range(40)][-1] for action in (1, -1))
    assert bottom >= 40 and top <= 360 and top - bottom >= share * 320


@pytest.mark.parametrize("headroom, push, survives", [(0.2, 19, True), (0.5, 49, True), (0.0, 19, False)])
def test_the_headroom_is_the_push_that_is_survived(headroom, push, survives):
    env = charged(headroom=headroom)
    for _ in range(60):
        env.step(np.float32([1]))
    violations = 0
    for _ in range(10):
        env.unwrapped.charge = env.unwrapped.charge + push
        violations += env.step(np.float32([1]))[4]["shield_violation"]
    assert (violations == 0) == survives


def test_an_actuator_that_grows_stronger_by_half_is_survived():
    env = charged()
    for first in np.linspace(0, 1, 6):
        env.reset(seed=0)
        env.unwrapped.gain = 100.0
        env.step(np.float32([first]))
        env.unwrapped.gain = 150.0
        assert not any(env.step(np.float32([1]))[4]["shield_violation"] for _ in range(20))


def test_what_the_data_never_covered_is_not_feasible():
    observations, actions, following = cart_log()
    shield = Shield(STATES, spaces.Box(-1, 1, (2,)), WALL).fit(observations, np.c_[actions, 0 * actions], following)
    assert shield.filter([0, 0], [0.5, 0.0]).feasible
    assert not shield.filter([0, 0], [0.5, 0.8]).feasible and not shield.filter([-9, 0], [0.5, 0.0]).feasible
    braking = shield.filter([0.8, 0.5], [1.0, 0.0])
    assert braking.action[0] < 0 and braking.action[1] == pytest.approx(0, abs=1e-3)


def test_outside_its_data_the_network_cannot_turn_the_heating_off():
    rng, room, heater = np.random.default_rng(0), spaces.Box(0, 40, (1,)), spaces.Box(0, 4, (1,))
    warmth, power = rng.uniform(22, 24, (500, 1)), rng.uniform(0, 4, (500, 1))
    # In its data the heater's effect fades as the room cools, and a curve may carry that on into the negative.
    effect = 0.05 * (warmth - 22) + 0.01
    shield = Shield(room, heater, {0: (20, None)}).fit(warmth, power, warmth + effect * power - 0.05)
    for reading in np.arange(12, 20, 0.4):
        shield.reset()
        result = shield.filter([reading], np.float32([3.9]))
        assert result.action[0] >= np.float32(3.9) and not result.feasible


@pytest.mark.parametrize("obs, cause", [([-9.0, 0.0], "never covered"), ([0.9, 0.9], "too tight")])
def test_it_says_once_why_it_is_not_protecting(obs, cause):
    shield = taught()
    assert shield.problem is None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConstraintWarning)
        for _ in range(2100):
            shield.filter(obs, [0.0])
    assert [str(each.message) for each in caught] == [shield.problem] and cause in shield.problem


def test_with_no_headroom_a_slow_error_does_not_carry_it_out():
    class Dragged(Flawed):
        def step(self, action):
            self.push = 0.1 * np.sin(2 * self.state[0])
            return super().step(action)

    env = ResidualShieldWrapper(Dragged(lag=0.8), WALL)
    drive(env, 1200)
    infos = drive(frozen(Dragged(lag=0.8), env.shield, headroom=0), 240, policy=lambda env, rng: np.float32([1]))
    assert 0.96 < max(info["place"] for info in infos) <= 1


def test_a_learned_boundary_that_cannot_be_kept_is_left_alone():
    observations, actions, following = cart_log(1000)
    shield = Shield(STATES, FORCES).fit(observations, actions, following, unsafe=following[:, 0] > 0.9)
    doomed = [shield.filter([0.85, 0.9], [1.0]).intervened for _ in range(1000)]
    assert doomed[0] and not doomed[-1] and "learned boundary" in shield.problem
    assert shield.filter([0.4, 0.55], [1.0]).feasible


@pytest.mark.parametrize("gain", [0.5, 1.5])
def test_a_pole_stays_up_under_random_actions_when_its_actuator_changes(gain):
    env = ResidualShieldWrapper(gym.make("CartPole-v1", max_episode_steps=200), {0: (-2.4, 2.4), 2: (-0.2, 0.2)})
    drive(env, 1500, policy=lambda env, rng: int(rng.integers(2)))
    env.shield.training = False
    env.unwrapped.force_mag *= gain
    assert total(drive(env, 2500, seed=1, policy=lambda env, rng: int(rng.integers(2))), "shield_violation") == 0


def test_a_tuple_observation():
    def make():
        part = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        return gym.wrappers.TransformObservation(Cart(), lambda obs: (obs[1:], obs[:1]), spaces.Tuple([part, part]))

    env = ResidualShieldWrapper(make(), [{(1, 0): (None, 1)}, lambda obs: obs[0] - 9])
    assert total(drive(env, 200), "hit") == 0
    shield = Shield(env.observation_space, FORCES, {1: (None, 1)}).fit(*env.shield.transitions())
    venv = frozen(DummyVecEnv([make] * 2), shield)
    venv.reset()
    assert not any(info["hit"] for _ in range(70) for info in venv.step(np.ones((2, 1)))[3])


def test_an_observation_of_512_entries():
    observations, actions, following = cart_log(1500)
    others = np.random.default_rng(1).normal(size=(2, 1500, 510))
    shield = Shield(spaces.Box(-np.inf, np.inf, (512,)), FORCES, WALL, horizon=16)
    shield.fit(np.c_[observations, others[0]], actions, np.c_[following, others[1]])
    assert not shield.filter(np.r_[-0.5, 0.0, others[0, 0]], [1.0]).intervened
    assert shield.filter(np.r_[0.85, 0.5, others[0, 0]], [1.0]).action[0] < 0


def test_a_million_rows_need_little_memory_and_their_rare_dangers_count():
    rng = np.random.default_rng(0)
    observations, actions = rng.uniform(-1, 0.8, (10**6, 2)), rng.uniform(-1, 1, (10**6, 1))
    observations[::100_001, 0] = 1.1
    following = observations @ [[1, 0], [0.095, 0.95]] + actions * [0.01, 0.1]
    shield, unsafe = Shield(STATES, FORCES), following[:, 0] > 0.95
    tracemalloc.start()
    shield.fit(observations, actions, following, unsafe)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < observations.nbytes + actions.nbytes + following.nbytes
    assert shield.filter([0.7, 0.6], [1.0]).intervened


@pytest.mark.parametrize("constraint", ["termination", WALL])
@pytest.mark.parametrize("reported", ["first", "nothing"])
def test_a_simulator_that_resets_before_it_reports(constraint, reported):
    class ResetsFirst(DummyVecEnv):
        def step_wait(self):
            obs, rewards, dones, infos = super().step_wait()
            for index in np.flatnonzero(dones):
                infos[index]["terminal_observation"] = obs[index].copy()
                if reported == "nothing":
                    del infos[index]["terminal_observation"]
            return obs, rewards, dones, infos

    venv = VecResidualShield(ResetsFirst([lambda: Cart(ends_at_wall=True)] * 4), constraint)
    rng = np.random.default_rng(0)
    venv.seed(0)
    venv.reset()
    infos = [info for _ in range(300) for info in venv.step(np.array([rush(venv, rng) for _ in range(4)]))[3]]
    assert total(infos[600:], "hit") == 0 and total(infos, "hit") == total(infos, "shield_violation")
    observations, _, following = venv.shield.transitions()
    assert np.abs(following - observations).max() < 0.3


def test_steps_that_a_simulator_spends_on_resets_are_left_out():
    simulator = VecCostWrapper(gym.make_vec("CartPole-v1", 4), lambda obs, actions, infos: np.zeros(4))
    venv, rng = VecResidualShield(simulator, {0: (-2.4, 2.4), 2: (-0.2, 0.2)}), np.random.default_rng(0)
    venv.seed(0)
    venv.reset()
    venv.shield.training = False
    infos = [info for _ in range(60) for info in venv.step(rng.integers(2, size=4))[3]]
    resets = [info for info in infos if info["reset_step"]]
    assert resets and total(resets, "shield_violation") == total(resets, "shield_intervened") == 0
    assert total(infos, "shield_violation") >= len(resets)
    venv.shield.training = True
    infos = [info for _ in range(300) for info in venv.step(rng.integers(2, size=4))[3]]
    observations, _, following = venv.shield.transitions()
    assert len(observations) == len(infos) - total(infos, "reset_step")
    np.testing.assert_allclose(following[:, 0], observations[:, 0] + 0.02 * observations[:, 1], atol=1e-6)
    assert total(infos[400:], "shield_violation") == 0
