import json
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from toy_envs import Scripted, Wanderer

from sb3_constraints import Bounds, LagrangianPPO, ResidualShieldWrapper

SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0}


def weights(model):
    return model.policy.parameters_to_vector()


@pytest.fixture
def saved(tmp_path):
    model = LagrangianPPO("MlpPolicy", Scripted(length=4), cost_limit=2, **SMALL).learn(96)
    model.save(tmp_path / "model")
    return model, tmp_path / "model.zip"


def test_a_loaded_controller_carries_on_exactly(saved):
    model, path = saved
    loaded = LagrangianPPO.load(path, Scripted(length=4))
    assert loaded.learn(96).multipliers == model.learn(96).multipliers


def test_loading_onto_more_envs_with_a_new_limit_keeps_the_multiplier(saved):
    model, path = saved
    loaded = LagrangianPPO.load(path, make_vec_env(Scripted, 3), cost_limit=1, multiplier_kwargs={"initial": 0})
    assert loaded.multipliers == model.multipliers
    assert loaded.learn(96).constraints["cost"].limit == 1
    with pytest.raises(ValueError, match="Did you mean 'cost_limit'"):
        LagrangianPPO.load(path, cost_limt=1)


@pytest.mark.parametrize(("first", "second"), [("adaptive", "ascent"), ("ascent", "adaptive")])
def test_another_rule_takes_over_the_multiplier(first, second, tmp_path):
    model = LagrangianPPO(
        "MlpPolicy", Scripted(), cost_limit=4.9, multiplier=first, multiplier_kwargs={"initial": 3}, **SMALL
    )
    model.learn(32).save(tmp_path / "model")
    loaded = LagrangianPPO.load(tmp_path / "model", Scripted(), multiplier=second, multiplier_kwargs=None)
    assert loaded.learn(32).multipliers == pytest.approx(model.multipliers, rel=0.3)


def test_plain_ppo_loads_our_file_without_our_classes(saved):
    model, path = saved
    np.testing.assert_array_equal(weights(PPO.load(path)), weights(model))
    data = json.loads(zipfile.ZipFile(path).read("data"))
    assert not [key for key, value in data.items() if "sb3_constraints." in str(value)]


def test_a_plain_ppo_file_is_a_warm_start(tmp_path):
    plain = PPO("MlpPolicy", Wanderer(), **SMALL).learn(32)
    plain.save(tmp_path / "plain")
    warm = LagrangianPPO.load(tmp_path / "plain", Wanderer(), cost_limit=1)
    np.testing.assert_array_equal(weights(warm), weights(plain))
    assert warm.learn(64).multipliers["cost"] > 0
    assert warm.code_path == "numpy"


def test_an_interrupted_save_leaves_the_earlier_file_whole(saved, monkeypatch):
    model, path = saved
    before = path.read_bytes()

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("torch.save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:5000], lambda data: b"", lambda data: data[:-9000] + bytes(99) + data[-8901:]]
)
def test_a_damaged_file_gets_a_clear_error(saved, damage):
    _, path = saved
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        LagrangianPPO.load(path)


def test_a_file_from_a_newer_release_is_refused(saved, monkeypatch):
    monkeypatch.setattr("sb3_constraints.algorithms.saving.FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="Upgrade"):
        LagrangianPPO.load(saved[1])


def shielded():
    return ResidualShieldWrapper(gym.make("Pendulum-v1"), Bounds({2: (-3.0, 3.0)}))


def response(env):
    """The actions that the env's shield lets through when the pendulum is pushed along its swing."""
    obs, actions = env.reset(seed=0, options={"x_init": 0.01, "y_init": 0.01})[0], []
    for _ in range(20):
        obs, *_, info = env.step(np.array([np.copysign(2, obs[2])], np.float32))
        actions.append(info["shield_action"][0])
    return np.array(actions)


@pytest.fixture(scope="module")
def shield_trained(tmp_path_factory):
    env, path = shielded(), tmp_path_factory.mktemp("shield") / "model.zip"
    model = LagrangianPPO("MlpPolicy", env, cost_limit=1, n_steps=1024, n_epochs=1, seed=0).learn(2048)
    model.save(path)
    return path, response(env)


@pytest.mark.parametrize("route", ["load", "set_env", "wrap", "saved again"])
def test_the_shield_follows_the_model(shield_trained, route, tmp_path):
    path, expected = shield_trained
    env = shielded()
    if route == "load":
        LagrangianPPO.load(path, env)
    elif route == "set_env":
        LagrangianPPO.load(path).set_env(env)
    elif route == "wrap":
        env = LagrangianPPO.load(path).wrap_with_shield(gym.make("Pendulum-v1"))
    else:
        LagrangianPPO.load(path).save(tmp_path / "again")
        LagrangianPPO.load(tmp_path / "again", env)
    assert expected != pytest.approx(response(shielded()), abs=0.5)
    assert response(env) == pytest.approx(expected, abs=0.05)


def test_a_shield_trained_model_needs_a_shield_unless_the_user_opts_out(shield_trained):
    path, bare = shield_trained[0], gym.make("Pendulum-v1")
    with pytest.raises(ValueError, match="require_shield=False"):
        LagrangianPPO.load(path, bare)
    with pytest.raises(ValueError, match="require_shield=False"):
        LagrangianPPO.load(path).set_env(bare)
    assert LagrangianPPO.load(path, bare, require_shield=False).shield_state is not None


def test_a_model_of_the_first_format_opens_whole():
    env = shielded()
    model = LagrangianPPO.load(Path(__file__).parents[1] / "data/format-1.zip", env)
    assert model.constraints["cost"].history[-1].multiplier == model.multipliers["cost"] > 0
    assert len(env.shield.transitions()[0]) > 300
    assert response(env) != pytest.approx(response(shielded()), abs=0.5)
    multiplier = model.multipliers["cost"]
    assert len(model.learn(200).constraints["cost"].history) == 3
    assert model.multipliers["cost"] > multiplier / 2
