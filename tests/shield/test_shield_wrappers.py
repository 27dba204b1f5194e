import re
import subprocess
import sys
from inspect import signature
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env as gymnasium_check_env
from sb3_contrib.common.wrappers import ActionMasker
from shield_toys import FORCES, STATES, WALL, Cart, dict_cart, drive, rush, taught, total
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_checker import check_env as sb3_check_env
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_constraints import Bounds, LagrangianPPO, ResidualShieldWrapper, Shield, VecResidualShield
from sb3_constraints.callbacks.shield_logging import ShieldLoggingCallback
from sb3_constraints.core.errors import CostError
from sb3_constraints.wrappers.shield_state import check_shield_sees_masks

ROOT = Path(__file__).parents[2]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("env_id, constraint", [("Pendulum-v1", Bounds({2: (-6, 6)})), ("CartPole-v1", "termination")])
@pytest.mark.parametrize("steps_learned", [0, 300])
def test_both_env_checkers_pass(env_id, constraint, steps_learned):
    env = ResidualShieldWrapper(gym.make(env_id), constraint)
    env.action_space.seed(0)
    drive(env, steps_learned, policy=lambda env, rng: env.action_space.sample())
    assert env.shield.is_fitted == bool(steps_learned)
    gymnasium_check_env(env, skip_render_check=True)
    sb3_check_env(env)


@pytest.mark.parametrize(
    "make, constraint",
    [
        (Cart, WALL),
        (lambda: Cart(discrete=True), WALL),
        (lambda: Cart(ends_at_wall=True), "termination"),
        (dict_cart, {"place": (None, 1)}),
    ],
)
def test_the_single_and_vector_forms_agree(make, constraint):
    single = DummyVecEnv([lambda: ResidualShieldWrapper(make(), constraint)])
    vector = VecResidualShield(DummyVecEnv([make]), constraint)
    rng, intervened = np.random.default_rng(0), 0
    for venv in (single, vector):
        venv.seed(0)
        venv.reset()
    for _ in range(300):
        actions = np.array([rush(single, rng)])
        proposed = actions.copy()
        (first,), (second,) = single.step(actions)[3], vector.step(actions)[3]
        np.testing.assert_equal(first, second)
        np.testing.assert_equal(actions, proposed)
        assert all(type(first[key]) is float for key in first if key.startswith("shield") and key != "shield_action")
        intervened += first["shield_intervened"]
    assert intervened > 20


def test_envs_share_the_model_and_keep_their_own_residuals():
    venv, rng = VecResidualShield(DummyVecEnv([Cart] * 3), WALL), np.random.default_rng(0)
    venv.seed(0)
    venv.reset()

    def run(steps):
        return [venv.step(np.array([rush(venv, rng) for _ in range(3)]))[3] for _ in range(steps)]

    run(100)
    assert venv.shield.predictive.learner.memory.count == 300
    venv.shield.training = False
    venv.unwrapped.envs[1].gain = 0.6
    steps = run(150)
    residuals = np.max([[info["shield_residual"] for info in infos] for infos in steps], axis=0)
    assert residuals[1] > 100 * max(residuals[0], residuals[2])
    assert sum(total(infos, "hit") for infos in steps) == 0


def test_the_shield_reports_violations_and_never_a_cost():
    infos = drive(ResidualShieldWrapper(Cart(), {0: (None, -2.0)}), 3)
    assert [(info.get("cost"), info["shield_violation"]) for info in infos] == [(None, 1.0)] * 3


@pytest.mark.parametrize("constraint", [WALL, "termination"])
@pytest.mark.parametrize("reading", [np.nan, -np.inf])
def test_an_observation_that_is_not_finite_is_a_violation(constraint, reading):
    env = ResidualShieldWrapper(
        gym.wrappers.TransformObservation(Cart(), lambda obs: obs + reading, STATES), constraint
    )
    assert total(drive(env, 3), "shield_violation") == 3
    assert env.shield.violates([0, reading]) and not env.shield.violates([0, 0])
    assert env.shield.violates([2, 0]) == (constraint is WALL)


@pytest.mark.parametrize("pair", [(-160, 160), (0, 160), (16, 24), (-1, 1), (None, 1), (None, -2), (-1, 5)])
def test_bounds_that_the_space_cannot_reach_are_refused(pair):
    with pytest.raises(ValueError, match="own units"):
        Shield(FORCES, FORCES, {0: pair})


@pytest.mark.parametrize("pair", [(-1, 0.5), (0, 1), (-1e9, 0.5), (None, 0)])
def test_one_side_of_a_bound_may_be_idle(pair):
    assert Shield(FORCES, FORCES, {0: pair}).violates([0.7]) != Shield(FORCES, FORCES, {0: pair}).violates([-0.7])


def test_observations_normalised_inside_the_shield_are_refused():
    def make():
        return gym.wrappers.OrderEnforcing(gym.wrappers.NormalizeObservation(Cart()))

    with pytest.raises(ValueError, match="normaliser outside"):
        ResidualShieldWrapper(make(), WALL)
    with pytest.raises(ValueError, match="normaliser outside"):
        VecResidualShield(DummyVecEnv([make]), WALL)


@pytest.mark.skipif("dtype" not in signature(spaces.Discrete).parameters, reason="this Gymnasium has only int64")
def test_discrete_actions_keep_their_dtype():
    cart = Cart(discrete=True)
    cart.action_space = spaces.Discrete(3, start=-1, dtype=np.int32)
    venv, rng = VecResidualShield(DummyVecEnv([lambda: cart]), WALL), np.random.default_rng(0)
    venv.reset()
    assert total([venv.step(np.int32([rush(cart, rng)]))[3][0] for _ in range(200)], "shield_intervened")
    assert all(action in cart.action_space for action in cart.received)
    assert Shield.from_state(venv.shield.get_state()).filter([0.9, 0.5], 1).action.dtype == np.int32


def no_reverse(env):
    return np.array([False, True, True])


@pytest.mark.parametrize("shared", [False, True])
def test_both_wrappers_honour_the_envs_masks(shared):
    def masked():
        return ActionMasker(Cart(discrete=True), no_reverse)

    venv = DummyVecEnv([masked if shared else lambda: ResidualShieldWrapper(masked(), WALL)])
    venv = VecResidualShield(venv, WALL) if shared else venv
    check_shield_sees_masks(venv)
    venv.reset()
    rng = np.random.default_rng(0)
    infos = [venv.step(np.array([int(rng.random() < 0.8)]))[3][0] for _ in range(200)]
    assert {info["shield_action"] for info in infos} == {0, 1} and total(infos, "shield_intervened") > 10


@pytest.mark.parametrize("inner_masks", [False, True])
def test_masks_outside_the_shield_are_refused(inner_masks):
    env = ActionMasker(Cart(True), lambda env: [True] * 3) if inner_masks else Cart(True)
    with pytest.raises(ValueError, match="outside the shield"):
        check_shield_sees_masks(DummyVecEnv([lambda: ActionMasker(ResidualShieldWrapper(env, WALL), no_reverse)]))


class Recorder(KVWriter):
    def __init__(self):
        self.rows = []

    def write(self, key_values, key_excluded, step=0):
        self.rows.append((step, dict(key_values)))


class KeepInfos(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.infos = []

    def step(self, action):
        outcome = self.env.step(action)
        self.infos.append(outcome[4])
        return outcome


@pytest.mark.parametrize(
    "algorithm, settings",
    [(PPO, {"n_steps": 64, "n_epochs": 1}), (DQN, {"train_freq": 7, "learning_starts": 10**6, "buffer_size": 10})],
)
def test_logged_figures_are_means_since_the_last_log(algorithm, settings):
    env, recorder = KeepInfos(ResidualShieldWrapper(gym.make("CartPole-v1"), {2: (-0.03, 0.03)})), Recorder()
    model = algorithm("MlpPolicy", gym.wrappers.TimeLimit(env, 40), seed=0, **settings)
    model.set_logger(Logger(None, [recorder]))
    model.learn(256, callback=ShieldLoggingCallback(), log_interval=2)
    assert len(recorder.rows) >= 2
    for start, (end, row) in zip([0, *(step for step, _ in recorder.rows)], recorder.rows):
        infos = env.infos[start:end]
        assert row["shield/intervention_rate"] == pytest.approx(total(infos, "shield_intervened") / len(infos))
        assert row["shield/infeasible_rate"] == pytest.approx(1 - total(infos, "shield_feasible") / len(infos))
        assert row["shield/margin"] == pytest.approx(total(infos, "shield_margin") / len(infos))
        assert row["shield/residual"] == pytest.approx(total(infos, "shield_residual") / len(infos))
        assert row["shield/violations"] == total(env.infos[:end], "shield_violation")


def test_limiting_the_correction_teaches_a_policy_not_to_lean_on_the_shield():
    def late_correction(cost_limit):
        env = KeepInfos(ResidualShieldWrapper(Cart(), WALL))
        LagrangianPPO(
            "MlpPolicy", env, cost_limit=cost_limit, n_steps=480, batch_size=120, learning_rate=3e-3, seed=0
        ).learn(12_000)
        return total(env.infos[-1200:], "shield_correction") / 20

    assert late_correction({"shield_correction": 2.0}) < late_correction({"shield_violation": 0.0}) / 4


def test_options_as_yaml_delivers_them():
    config = yaml.safe_load(
        """
        constraint: [{"0": [null, 1e0], 1: [-9, .inf]}, shield_toys.past_the_wall]
        kappa: 1e-3
        horizon: "12"
        model: shield_toys.cart_step
        fallback: [-1e0]
        """
    )
    env = ResidualShieldWrapper(Cart(), **config)
    assert total(drive(env, 60), "hit") == 0
    assert (env.shield.horizon, env.shield.options.kappa) == (12, 0.001)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"horizn": 3}, "Did you mean 'horizon'"),
        ({"margin": "scale"}, "Did you mean 'scaled'"),
        ({"horizon": 2.5}, "whole number"),
        ({"kappa": -1}, "at least 0"),
        ({"kappa": "big"}, "must be a number"),
        ({"fallback": [0, 0]}, "not an action"),
        ({"model": 3}, "must be a function"),
        ({"constraint": {2: (0, 1)}}, "outside the observation"),
        ({"constraint": {"speed": (0, 1)}}, "use an entry's index"),
        ({"constraint": {0: (1, 0)}}, "low < high"),
        ({"constraint": {0: (None, None)}}, "one finite side"),
        ({"constraint": {0: (0, np.nan)}}, "must be a number"),
        ({"constraint": {0: "(0, 1)"}}, r"\[low, high\] in YAML"),
        ({"constraint": []}, "empty"),
        ({"constraint": "terminaton"}, "'termination'"),
        ({"constraint": "shield_toys.missing"}, "Cannot import"),
        ({"constraint": lambda obs: np.nan}, "never NaN"),
        ({"constraint": lambda obs: obs[0] > 1}, "grows towards danger"),
        ({"constraint": lambda obs: None}, "must return a number"),
        ({"constraint": lambda obs: obs[5]}, "outside the observation"),
        ({"model": lambda obs, action: [0.0]}, "must return the next observation"),
        ({"margin": [0.1, 0.2]}, "has 1 values"),
    ],
)
def test_bad_arguments_get_a_clear_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        drive(ResidualShieldWrapper(Cart(), **{"constraint": WALL, **arguments}), 20)


@pytest.mark.parametrize(
    "observation_space, action_space, message",
    [
        (spaces.Box(0, 255, (8, 8, 3), np.uint8), FORCES, "image"),
        (spaces.Dict({"state": STATES, "camera": spaces.Box(0, 255, (8, 8), np.uint8)}), FORCES, "'camera'.*image"),
        (spaces.Discrete(4), FORCES, "Box observations"),
        (spaces.Box(0, 1, (513,)), FORCES, "512"),
        (STATES, spaces.MultiDiscrete([2, 2]), "Box and Discrete actions"),
        (STATES, spaces.Box(-np.inf, np.inf, (1,)), "finite action bounds"),
        (STATES, spaces.Discrete(33), "32"),
    ],
)
def test_unsupported_spaces_are_refused_at_construction(observation_space, action_space, message):
    with pytest.raises(ValueError, match=message):
        Shield(observation_space, action_space)


def test_misuse_gets_a_clear_error():
    with pytest.raises(CostError, match=r"\['hit'\]"):
        drive(ResidualShieldWrapper(Cart()), 2000)
    with pytest.raises(ValueError, match="raw observations"):
        VecResidualShield(VecNormalize(DummyVecEnv([Cart])), WALL)
    with pytest.raises(ValueError, match="already has a shield"):
        VecResidualShield(DummyVecEnv([lambda: ResidualShieldWrapper(Cart(), WALL)]), WALL)
    with pytest.raises(ValueError, match="Expected 1 observation"):
        taught().filter(np.zeros(3), [0.0])
    with pytest.raises(ValueError, match="unsafe="):
        Shield(STATES, FORCES).observe(np.zeros(2), [0.0], np.zeros(2))
    with pytest.raises(ValueError, match="forbids every action"):
        Shield(STATES, spaces.Discrete(2), WALL).filter(np.zeros(2), 0, [False, False])


def test_the_example_learns_through_the_projection():
    output = subprocess.check_output([sys.executable, ROOT / "examples/train_through_shield.py"], text=True)
    before, after = (float(number) for number in re.findall(r"tracking error (\S+),", output))
    assert after < before / 3
