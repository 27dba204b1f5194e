import json
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from toy_envs import Scripted, Wanderer

from sb3_constraints import (
    Bounds,
    LagrangianPPO,
    LagrangianSAC,
    Limit,
    MultiplierRule,
    ResidualShieldWrapper,
    evaluate_constrained_policy,
)
from sb3_constraints.core.errors import CostError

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
    loaded = LagrangianPPO.load(tmp_path / "model", Scripted(), multiplier=second)
    assert loaded.multiplier_kwargs is None
    assert loaded.learn(32).multipliers == pytest.approx(model.multipliers, rel=0.5)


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
    model = LagrangianPPO("MlpPolicy", env, n_steps=1024, n_epochs=1, seed=0).learn(2048)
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


def test_limits_are_saved_as_plain_data(tmp_path):
    limits = {"cost": Limit(0.5, mode="mean", worst=1), "heat": np.float32(2)}
    LagrangianPPO("MlpPolicy", Wanderer(), cost_limit=limits, **SMALL).save(tmp_path / "model")
    assert b"sb3_constraints." not in zipfile.ZipFile(tmp_path / "model.zip").read("data")
    assert LagrangianPPO.load(tmp_path / "model").constraints.limits == {"cost": limits["cost"], "heat": Limit(2)}


def test_a_number_in_the_place_of_a_limit_keeps_its_mode(tmp_path):
    model = LagrangianPPO("MlpPolicy", Scripted(), cost_limit=Limit(0.5, mode="mean", worst=1), **SMALL)
    model.save(tmp_path / "model")
    model.cost_limit = 0.3
    ways = ({"cost_limit": 0.3}, {"custom_objects": {"cost_limit": 0.3}})
    for each in (model.learn(32), *(LagrangianPPO.load(tmp_path / "model", **way) for way in ways)):
        assert each.constraints.limits == {"cost": Limit(0.3, mode="mean", worst=1)}


class Halving(MultiplierRule):
    def __init__(self, start=8.0):
        self.start, self.value, self.seen = start, start, np.zeros(0)

    def update(self, evidence):
        self.value, self.seen = self.value / 2, np.append(self.seen, evidence.cost)


@pytest.mark.parametrize("rule", [Halving, f"{__name__}.Halving"])
def test_a_users_own_rule_trains_saves_and_loads(rule, tmp_path):
    model = LagrangianPPO(
        "MlpPolicy", Scripted(), cost_limit=9, multiplier=rule, multiplier_kwargs={"start": 16}, **SMALL
    )
    model.learn(64).save(tmp_path / "model")
    loaded = LagrangianPPO.load(tmp_path / "model", Scripted()).learn(32)
    assert (loaded.multipliers, loaded.constraints["cost"].rule.seen.tolist()) == ({"cost": 2}, [5, 5, 5])


FORMAT_1 = Path(__file__).parents[1] / "data/format-1"


@pytest.mark.numpy_2_pickles
def test_a_model_of_format_1_opens_whole():
    expected = json.loads((FORMAT_1 / "models.json").read_bytes())["ppo"]
    env = VecNormalize.load(FORMAT_1 / "ppo_vecnormalize.pkl", make_vec_env("ObstacleNav-v0", 2))
    model = LagrangianPPO.load(FORMAT_1 / "ppo.zip", env)
    assert model.multipliers == expected["multipliers"]
    for key, constraint in model.constraints.items():
        before, now = expected["states"][key], json.loads(json.dumps(constraint.state()))
        assert now["rule_state"]["value"] == before.pop("rule_state")["value"]
        now["history"] = [update[:4] for update in now["history"]]
        assert all(
            now[name] == before[name] for name in before if name not in ("from_env", "deterministic_cost", "violations")
        )
    assert model.predict(np.ones(4), deterministic=True)[0] == pytest.approx(expected["action"], abs=1e-6)
    assert len(model.learn(256).constraints["cost"].history) == len(expected["states"]["cost"]["history"]) + 1
    assert 0.2 < model.multipliers["cost"] / expected["multipliers"]["cost"] < 5


@pytest.mark.parametrize("wrap", [lambda venv: venv, VecNormalize])
@pytest.mark.numpy_2_pickles
def test_a_model_of_format_1_is_refused_without_its_statistics(wrap):
    with pytest.raises(ValueError, match="without their statistics"):
        LagrangianPPO.load(FORMAT_1 / "ppo.zip", wrap(make_vec_env("ObstacleNav-v0")))
    with pytest.raises(ValueError, match="without their statistics"):
        evaluate_constrained_policy(LagrangianPPO.load(FORMAT_1 / "ppo.zip"), wrap(make_vec_env("ObstacleNav-v0")))


@pytest.mark.numpy_2_pickles
def test_a_format_1_limit_on_the_shields_stand_in_moves_to_its_violations_with_the_replay_buffer():
    expected, env = json.loads((FORMAT_1 / "models.json").read_bytes())["sac"], shielded()
    model = LagrangianSAC.load(FORMAT_1 / "sac.zip", env)
    model.load_replay_buffer(FORMAT_1 / "sac_replay_buffer.pkl")
    assert model.constraints.limits == {"shield_violation": Limit(1)}
    assert model.multipliers["shield_violation"] == expected["multipliers"]["cost"] > 0
    assert model.replay_buffer.stored_costs()["shield_violation"].sum() == expected["replay_cost"] > 0
    assert len(env.shield.transitions()[0]) == model.num_timesteps
    assert response(env) != pytest.approx(response(shielded()), abs=0.5)
    assert model.learn(16, reset_num_timesteps=False).replay_buffer.pos == expected["replay_size"] + 16
    with pytest.raises(CostError, match="never appeared"):
        LagrangianSAC.load(FORMAT_1 / "sac.zip", shielded(), cost_limit=1, multiplier_kwargs=None).learn(8)
