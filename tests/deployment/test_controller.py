"""The shield in a Controller, and what a Controller refuses to run without."""

import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from deployment_toys import BOUNDS, OFF_POLICY, ON_POLICY, SPEED_LIMIT, Cart, drive, full_throttle
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnvWrapper, VecNormalize

from sb3_constraints import (
    Controller,
    LagrangianMaskablePPO,
    LagrangianPPO,
    LagrangianSAC,
    Limit,
    ResidualShieldWrapper,
    Shield,
    VecResidualShield,
)
from sb3_constraints.core.errors import InputError, UserError

ROOT = Path(__file__).parents[2]
LIMIT = Limit(0.5, mode="mean", worst=1)


def train(env, steps=1500, algorithm=LagrangianPPO, **options):
    limit = {"cost_limit": LIMIT} if algorithm is LagrangianPPO else {}
    return full_throttle(algorithm("MlpPolicy", env, n_epochs=1, **ON_POLICY | limit | options).learn(steps))


def assert_safe_and_fast(speeds):
    assert 0.8 * SPEED_LIMIT < speeds.max() <= SPEED_LIMIT


@pytest.fixture(scope="module")
def model():
    return train(VecNormalize(VecResidualShield(make_vec_env(Cart, 4, seed=0), BOUNDS)))


@pytest.fixture(scope="module")
def bundle(model, tmp_path_factory):
    Controller.from_model(model).save(folder := tmp_path_factory.mktemp("bundle"), {"env": "Cart"})
    return folder


def test_it_does_what_the_shielded_env_does(model, bundle, tmp_path):
    env = model.wrap_with_shield(Cart())
    env.shield.training, expected = False, []
    env.unwrapped.reset(seed=0)
    for episode in range(2):
        env.unwrapped.np_random = np.random.default_rng(episode)  # a seed would clear the shield's residual
        obs, _ = env.reset()
        for _ in range(50):
            obs, *_ = env.step(model.predict(model.env.normalize_obs(obs), deterministic=True)[0])
            expected.append(obs[0])
    assert_safe_and_fast(np.array(expected))
    model.save(tmp_path / "model")
    loaded = LagrangianPPO.load(tmp_path / "model")
    for controller in (Controller.from_model(model), Controller.from_model(loaded), Controller.load(bundle)):
        np.testing.assert_allclose(drive(controller), expected, atol=1e-4)
        assert controller.last_result.intervened and controller.violations == 0
        assert controller.cost_limit == {"cost": LIMIT}
    assert drive(Controller.load(bundle, shield=False)).max() > 2 * SPEED_LIMIT


def test_the_shield_sees_each_step_once_and_none_across_a_reset(model, monkeypatch):
    controller, steps = Controller.from_model(model), []
    observe = controller.shield.observe

    def spy(obs, action, next_obs):
        steps.append((obs[0], action[0], next_obs[0]))
        return observe(obs, action, next_obs)

    monkeypatch.setattr(controller.shield, "observe", spy)
    sensor = np.zeros(2)
    controller.act(sensor)[0] = 77  # a driver may reuse both arrays
    sensor[0] = 0.2
    controller.act(sensor)
    controller.act([0.1, 0], executed=[-0.5])
    controller.reset()
    assert controller.last_result is None
    controller.act([-1, 0])
    assert steps == [(0, 1, 0.2), (0.2, -0.5, 0.1)]


def test_the_shields_model_is_frozen_and_its_residual_is_live(model):
    class Downhill(Cart):
        def step(self, action):
            return super().step(action + 0.3)

    controller = Controller.from_model(model)
    before = controller.shield.predict([1, 0], [1])
    drive(controller)
    residual = controller.last_result.residual
    assert_safe_and_fast(drive(controller, Downhill(), episodes=6))
    assert controller.last_result.residual > 3 * residual
    assert np.array_equal(controller.shield.predict([1, 0], [1]), before)
    assert model.env.venv.shield.training


def test_a_lost_reading_gets_the_shields_action_and_counts_as_a_violation(bundle):
    controller = Controller.load(bundle)
    drive(controller)
    assert Cart.action_space.contains(controller.act([np.nan, 0]))
    assert not controller.last_result.feasible and controller.violations == 1
    assert_safe_and_fast(drive(controller))


def test_lambdas_come_from_a_live_env_and_are_passed_again_to_a_bundle(tmp_path):
    def constraint(obs):
        return abs(obs[0]) - SPEED_LIMIT

    env = make_vec_env(lambda: ResidualShieldWrapper(Cart(), constraint), 2, seed=0)
    model = train(env, algorithm=PPO)
    controller = Controller.from_model(model, fallback=[0.0])
    assert len(controller.shield.transitions()[1]) == model.num_timesteps  # both envs' data
    assert_safe_and_fast(drive(controller))
    with pytest.warns(UserWarning, match="constraint="):
        controller.save(tmp_path)
    assert "constraint=" in (tmp_path / "bundle.json").read_text()
    with pytest.raises(UserError, match="constraint="):
        Controller.load(tmp_path)
    with pytest.raises(UserError, match="differs"):
        Controller.load(tmp_path, lambda obs: obs[0] - 9)
    assert_safe_and_fast(drive(Controller.load(tmp_path, constraint)))


def test_a_shield_that_has_learned_nothing_does_not_pass_for_protection(model):
    blank = PPO("MlpPolicy", ResidualShieldWrapper(Cart(), BOUNDS), **ON_POLICY)
    with pytest.raises(InputError, match="unchecked"):
        drive(Controller.from_model(blank))
    fitted = Shield.from_state(model.shield_state)
    assert_safe_and_fast(drive(Controller.from_model(full_throttle(blank), shield=fitted)))
    assert fitted.training


def halved():
    return gym.wrappers.RescaleAction(Cart(), np.float32(-2), np.float32(2))


def test_other_wrappers_must_be_applied_by_the_loop(tmp_path):
    model = train(halved(), 32)
    with pytest.warns(UserWarning, match="RescaleAction"):
        Controller.from_model(model).save(tmp_path)
    for build, source in ((Controller.from_model, model), (Controller.load, tmp_path)):
        with pytest.raises(InputError, match=r"loop_applies=\['RescaleAction'\]"):
            build(source, loop_applies=["ClipAction"]).act([0, 0])
        assert build(source, loop_applies=["RescaleAction"]).act([0, 0]) == 2


def test_a_wrapper_between_shield_and_policy_is_refused():
    model = train(gym.wrappers.RescaleAction(ResidualShieldWrapper(Cart(), BOUNDS), np.float32(0), np.float32(1)), 32)
    with pytest.raises(InputError, match="between the shield and the policy"):
        Controller.from_model(model, loop_applies=["RescaleAction"]).act([0, 0])
    assert Controller.from_model(model, loop_applies=["RescaleAction"], shield=False).act([0, 0]) == 1


class Negated(VecEnvWrapper):
    def reset(self):
        return -self.venv.reset()

    def step_wait(self):
        obs, *rest = self.venv.step_wait()
        return -obs, *rest


@pytest.mark.parametrize("wrapper", [Negated, VecNormalize])
def test_a_wrapper_between_normaliser_and_policy_is_refused(wrapper):
    model = train(wrapper(VecNormalize(make_vec_env(Cart))), 32)
    with pytest.raises(InputError, match="between VecNormalize and the policy"):
        Controller.from_model(model, loop_applies=[wrapper.__name__])


def test_a_plain_model_whose_workers_are_gone_is_refused():
    model = train(SubprocVecEnv([Cart], start_method="fork"), 32, PPO)
    model.env.close()
    with pytest.raises(InputError, match="closed"):
        Controller.from_model(model, normalizer=False)


@pytest.mark.parametrize(("algorithm", "options"), [(PPO, ON_POLICY), (SAC, OFF_POLICY)])
def test_a_zip_with_no_record_does_not_run_without_its_statistics(algorithm, options, tmp_path):
    live = algorithm("MlpPolicy", VecNormalize(make_vec_env(Cart, seed=0)), **options).learn(32)
    live.save(tmp_path / "model")
    live.env.save(tmp_path / "statistics.pkl")
    blank = VecNormalize(make_vec_env(Cart))
    for env in (None, blank):
        loaded = algorithm.load(tmp_path / "model", env)
        with pytest.raises(InputError, match="normalizer="):
            Controller.from_model(loaded)
        with pytest.raises(InputError, match="trained"):
            Controller.from_model(loaded, normalizer=blank)
        controller = Controller.from_model(loaded, normalizer=tmp_path / "statistics.pkl")
        assert np.array_equal(drive(controller), drive(Controller.from_model(live)))
    with pytest.raises(InputError, match="differs"):
        Controller.from_model(live, normalizer=False)


def test_a_bundle_runs_the_example_without_torch_or_sb3(bundle):
    script = (
        f"import runpy, sys; sys.argv[1:] = [{str(bundle)!r}]; runpy.run_path('control_loop.py')\n"
        "assert not {'torch', 'stable_baselines3', 'onnx'} & set(sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "examples/zoo", text=True)
    assert " 0 violations" in output and " 0 corrections" not in output


def test_a_model_needs_no_onnx_until_it_is_saved(model, tmp_path, monkeypatch):
    for name in ("onnx", "onnxscript", "onnxruntime"):
        monkeypatch.setitem(sys.modules, name, None)
    controller = Controller.from_model(model)
    assert_safe_and_fast(drive(controller))
    with pytest.raises(InputError, match=r"sb3-constraints\[deploy\]"):
        controller.save(tmp_path)


def test_a_loaded_bundle_is_saved_again_whole(bundle, tmp_path):
    first = Controller.load(bundle)
    assert first.about == {"algo": None, "env": "Cart", "model": None, "evaluation": None}
    shutil.copytree(bundle, tmp_path / "copy")
    first.save(tmp_path / "copy", first.about)
    second = Controller.load(tmp_path / "copy")
    assert (second.about, second.cost_limit) == (first.about, first.cost_limit)
    assert np.array_equal(drive(first), drive(second))


@pytest.mark.numpy_2_pickles
def test_models_of_format_1_run_with_their_statistics_and_shield():
    folder = ROOT / "tests/data/format-1"
    ppo, sac = LagrangianPPO.load(folder / "ppo.zip"), LagrangianSAC.load(folder / "sac.zip")
    for normalizer in (None, False):
        with pytest.raises(InputError, match="without their statistics"):
            Controller.from_model(ppo, normalizer=normalizer)
    statistics, obs = VecNormalize.load(folder / "ppo_vecnormalize.pkl", make_vec_env("ObstacleNav-v0")), np.ones(4)
    expected, _ = ppo.predict(statistics.normalize_obs(obs), deterministic=True)
    controller = Controller.from_model(ppo, normalizer=folder / "ppo_vecnormalize.pkl")
    np.testing.assert_allclose(controller.act(obs), expected, atol=1e-6)
    assert len(Controller.from_model(sac, normalizer=False).shield.transitions()[1]) == sac.num_timesteps


class Gears(Cart):
    """Dict observations, and a choice of brake, coast, half throttle and full throttle."""

    observation_space = gym.spaces.Dict(speed=gym.spaces.Box(-9, 9), slope=gym.spaces.Box(-9, 9))
    action_space = gym.spaces.Discrete(4)

    def action_masks(self):
        return np.array([True, self.steps % 2 == 0, True, True])

    def reset(self, **kwargs):
        obs, info = super().reset(**kwargs)
        return {"speed": obs[:1], "slope": obs[1:]}, info

    def step(self, action):
        assert self.action_masks()[action]
        obs, *rest = super().step(np.array([[-1, 0, 0.5, 1][action]]))
        return {"speed": obs[:1], "slope": obs[1:]}, *rest


def test_a_shield_on_discrete_actions_obeys_the_masks():
    def shielded():
        return ResidualShieldWrapper(Gears(), lambda obs: abs(obs["speed"][0]) - SPEED_LIMIT)

    model = LagrangianMaskablePPO("MultiInputPolicy", shielded(), n_epochs=1, **ON_POLICY).learn(1000)
    model.policy.action_net.bias.data[3] = 9
    controller, env, speeds = Controller.from_model(model), Gears(), []
    obs, _ = env.reset(seed=0)
    for step in range(50):
        reading = obs | {"speed": [np.inf]} if step == 31 else obs
        obs, *_ = env.step(controller.act(reading, env.action_masks()))
        speeds.append(obs["speed"][0])
    assert_safe_and_fast(np.array(speeds))
