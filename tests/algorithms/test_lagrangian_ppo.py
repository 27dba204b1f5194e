import copy
import itertools
import json
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Quadratic, Scripted, SixValues, Wanderer

from sb3_constraints import CostWrapper, LagrangianPPO, Limit, ResidualShieldWrapper, evaluate_constrained_policy
from sb3_constraints.callbacks import EntropyDecayCallback
from sb3_constraints.core.errors import ConstraintWarning, CostError

SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0, "device": "cpu"}
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)


class AtRolloutEnd(BaseCallback):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.function(self)


class Penalised(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward - 2 * info["cost"] - 0.5 * info["heat"], terminated, truncated, info


def first_rollout(model):
    """Advantages and returns as the user's callbacks see them."""
    seen, buffer = [], model.rollout_buffer
    model.learn(1, AtRolloutEnd(lambda _: seen.extend([buffer.advantages.copy(), buffer.returns.copy()])))
    return np.array(seen)


@pytest.mark.parametrize("fast", [True, False])
def test_reshaped_advantages_equal_gae_on_the_penalised_reward(fast):
    limits, fixed = {"cost": 1, "heat": 1}, {"initial": {"cost": 2, "heat": 0.5}}
    env = make_vec_env(Wanderer, 4)
    ours = LagrangianPPO(
        "MlpPolicy", env, cost_limit=limits, multiplier="fixed", multiplier_kwargs=fixed, fast=fast, **SMALL
    )
    actual = first_rollout(ours)
    reference = PPO("MlpPolicy", make_vec_env(Wanderer, 4, wrapper_class=Penalised), **SMALL)
    np.testing.assert_allclose(actual, first_rollout(reference), atol=1e-4)


def test_the_new_multiplier_reshapes_its_own_rollout_in_the_users_units():
    def model(**options):
        env = VecNormalize(make_vec_env(Scripted), norm_obs=False)
        return LagrangianPPO("MlpPolicy", env, multiplier="ascent", multiplier_kwargs={"learning_rate": 0.1}, **options)

    free = first_rollout(model(cost_limit=5, **SMALL))
    limited = model(cost_limit=2, **SMALL)
    shift = free - first_rollout(limited)
    assert limited.multipliers == {"cost": pytest.approx(0.3)}
    last_step_of_an_episode = shift[:, 4, 0]
    assert last_step_of_an_episode == pytest.approx(0.3 / np.sqrt(limited.env.ret_rms.var), rel=1e-4)


def test_ascent_finds_the_closed_form_action_and_multiplier():
    options = {"multiplier": "ascent", "multiplier_kwargs": {"learning_rate": 0.5}, "n_steps": 64, "seed": 0}
    model = LagrangianPPO("MlpPolicy", make_vec_env(Quadratic, 8), cost_limit=0.5, **options).learn(50_000)
    assert model.predict(np.zeros(1), deterministic=True)[0] == pytest.approx(0.5, abs=0.05)
    assert model.multipliers["cost"] == pytest.approx(1, abs=0.2)
    assert model.diagnosis == {"cost": "balanced"}


@pytest.mark.parametrize(
    ("policy", "observation_space", "action_space", "options"),
    [
        ("MlpPolicy", spaces.Discrete(3), spaces.Discrete(2), {}),
        ("MlpPolicy", spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([2, 3]), {}),
        ("MlpPolicy", spaces.MultiBinary(3), spaces.MultiBinary(2), {}),
        ("MlpPolicy", None, None, {"use_sde": True}),
        ("CnnPolicy", IMAGE, spaces.Discrete(2), {}),
        ("MultiInputPolicy", spaces.Dict(image=IMAGE, vector=spaces.Box(-1, 1, (2,))), None, {}),
    ],
)
def test_every_space_and_policy_trains_as_ppo_does_on_the_penalised_reward(
    policy, observation_space, action_space, options
):
    def env():
        return Scripted(lambda step: {"cost": step % 2, "heat": 0}, 5, copy.deepcopy(observation_space), action_space)

    fixed = {"multiplier": "fixed", "multiplier_kwargs": {"initial": 2}}
    ours = LagrangianPPO(policy, env(), cost_limit=3, **fixed, **SMALL, **options).learn(64)
    reference = PPO(policy, Penalised(env()), **SMALL, **options).learn(64)
    np.testing.assert_allclose(ours.policy.parameters_to_vector(), reference.policy.parameters_to_vector(), atol=1e-5)


def test_subprocess_envs_train_and_save(tmp_path):
    env = make_vec_env(
        lambda: Scripted(lambda step: {"cost": 1}),
        2,
        vec_env_cls=SubprocVecEnv,
        vec_env_kwargs={"start_method": "fork"},
    )
    model = LagrangianPPO("MlpPolicy", VecNormalize(env), cost_limit=1, **SMALL).learn(128)
    model.save(tmp_path / "model")
    env.close()
    assert model.constraints["cost"].history[-1].cost == 5
    assert LagrangianPPO.load(tmp_path / "model").multipliers == model.multipliers


def test_episodes_span_rollouts_and_a_reset_drops_the_unfinished_one():
    model = LagrangianPPO("MlpPolicy", Scripted(length=100), cost_limit=0, multiplier="ascent", **SMALL)
    model.learn(1000, lambda local, _: model.num_timesteps < 50)
    assert model.multipliers == {"cost": 0}
    model.learn(64).learn(64, reset_num_timesteps=False)
    assert [update.cost for update in model.constraints["cost"].history] == [100]
    assert 0 < model.multipliers["cost"] < np.inf


def test_the_mean_mode_serves_an_env_that_never_ends():
    model = LagrangianPPO("MlpPolicy", Scripted(length=None), cost_limit=0.5, cost_mode="mean", **SMALL).learn(64)
    assert model.multipliers["cost"] > 0


def test_a_sum_over_an_episode_that_never_ends_is_an_error(monkeypatch):
    monkeypatch.setattr("sb3_constraints.core.constraint_set._LONGEST_FIRST_EPISODE", 100)
    with pytest.raises(CostError, match="cost_mode='mean'"):
        LagrangianPPO("MlpPolicy", Scripted(length=None), cost_limit=1, **SMALL).learn(200)


def test_a_limit_changed_during_training_takes_effect():
    model = LagrangianPPO("MlpPolicy", Scripted(), cost_limit=5, multiplier="ascent", **SMALL)
    model.learn(64, AtRolloutEnd(lambda _: setattr(model, "cost_limit", 1)))
    assert model.multipliers["cost"] == pytest.approx(0.04)


def test_console_and_tensorboard_show_each_constraint(tmp_path, capsys):
    env = Scripted(lambda step: {"cost": 1, "heat": 2})
    options = {"multiplier": "ascent", "verbose": 1, "tensorboard_log": str(tmp_path)}
    LagrangianPPO("MlpPolicy", env, cost_limit={"cost": 9, "heat": 4}, **options, **SMALL).learn(32)
    events = EventAccumulator(str(next(tmp_path.iterdir()))).Reload()
    expected = {"episode_cost": 10, "limit": 4, "multiplier": 0.06, "drift": 6, "total_cost": 64}
    assert {name: events.Scalars(f"constraint/heat/{name}")[-1].value for name in expected} == pytest.approx(expected)
    console = capsys.readouterr().out
    assert all(f"heat/{name}" in console for name in expected)
    assert "numpy" in console


def test_an_impossible_limit_is_diagnosed_and_reported_once():
    with pytest.warns(ConstraintWarning, match="out of reach. Loosen cost_limit") as caught:
        model = LagrangianPPO("MlpPolicy", Scripted(), cost_limit=1, **SMALL).learn(32 * 100)
    assert len(caught) == 1
    assert model.diagnosis == {"cost": "saturated"}


def test_ending_above_the_limit_is_reported():
    with pytest.warns(ConstraintWarning, match="ended outside the limit"):
        LagrangianPPO("MlpPolicy", Scripted(), cost_limit=1, **SMALL).learn(32)


def test_a_schedule_never_runs_past_its_end():
    model = LagrangianPPO("MlpPolicy", Scripted(), cost_limit=9, learning_rate=lambda left: 1e-3 * left, **SMALL)
    assert model.learn(40).policy.optimizer.param_groups[0]["lr"] == 0


@pytest.mark.parametrize(
    ("window", "expected"), [((), [0.2, 0.2, 0.2, 0.1, 0, 0]), ((0, 1 / 3), [0.2, 0.1, 0, 0, 0, 0])]
)
def test_entropy_decays_over_its_window_and_is_restored(window, expected):
    model, seen = LagrangianPPO("MlpPolicy", Scripted(), cost_limit=9, ent_coef=0.2, **SMALL), []
    model.learn(32 * 6, [EntropyDecayCallback(*window), AtRolloutEnd(lambda _: seen.append(model.ent_coef))])
    assert [*seen, model.ent_coef] == pytest.approx([*expected, 0.2])
    with pytest.raises(ValueError, match="shares of the run"):
        EntropyDecayCallback(10_000, 50_000)


@pytest.mark.parametrize("reset", [True, False])
def test_entropy_decays_over_several_calls_as_over_one(reset):
    model, seen = LagrangianPPO("MlpPolicy", Scripted(), cost_limit=9, ent_coef=0.2, **SMALL), []
    callbacks = [EntropyDecayCallback(total_timesteps=32 * 6), AtRolloutEnd(lambda _: seen.append(model.ent_coef))]
    for _ in range(3):
        model.learn(32 * 2, callbacks, reset_num_timesteps=reset)
    assert seen == pytest.approx([0.2, 0.2, 0.2, 0.1, 0, 0])


def test_with_no_limit_and_no_cost_it_is_ppo_and_says_so_once():
    with pytest.warns(ConstraintWarning, match="unconstrained") as caught:
        ours = LagrangianPPO("MlpPolicy", "CartPole-v1", fast=False, **SMALL).learn(96)
    assert len(caught) == 1
    reference = PPO("MlpPolicy", "CartPole-v1", **SMALL).learn(96)
    np.testing.assert_array_equal(ours.policy.parameters_to_vector(), reference.policy.parameters_to_vector())


def test_with_no_limit_a_reported_cost_is_limited_to_zero():
    assert LagrangianPPO("MlpPolicy", Scripted(), **SMALL).learn(32).multipliers["cost"] > 0


def test_a_missing_cost_is_an_error_that_lists_the_keys_seen():
    model = LagrangianPPO("MlpPolicy", Scripted(lambda step: {"speed": 1}), cost_limit=1, **SMALL)
    with pytest.raises(CostError, match=r"never appeared.*'speed'"):
        model.learn(32)
    with pytest.raises(CostError):
        model.learn(10**9)


def test_a_step_without_the_key_costs_nothing():
    env = Scripted(lambda step: {"cost": True} if step == 40 else {}, length=50)
    model = LagrangianPPO("MlpPolicy", env, cost_limit=1, multiplier="ascent", **SMALL).learn(64)
    assert model.constraints["cost"].history[-1].cost == 1


@pytest.mark.parametrize("key", ["costs", "Cost"])
def test_a_near_miss_is_an_error_unless_the_user_opts_out(key):
    with pytest.raises(CostError, match=f"cost_limit={{'{key}'"):
        LagrangianPPO("MlpPolicy", Scripted(lambda step: {key: 1}), **SMALL).learn(32)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (
            LagrangianPPO("MlpPolicy", Scripted(lambda step: {key: 1}), cost_limit={}, **SMALL).learn(32).multipliers
            == {}
        )


def shielded(info):
    return ResidualShieldWrapper(Scripted(info), lambda obs: obs[0] - 0.5)


def test_with_no_limit_and_no_cost_a_shields_violations_are_limited_to_zero(tmp_path):
    model = LagrangianPPO("MlpPolicy", shielded(lambda step: {}), **SMALL).learn(64)
    assert model.constraints.limits == {"shield_violation": Limit(0)}
    assert model.multipliers["shield_violation"] > 0
    model.save(tmp_path / "model")
    assert LagrangianPPO.load(tmp_path / "model").multipliers == model.multipliers


@pytest.mark.parametrize("first_cost", [1, 50])
def test_with_no_limit_a_cost_behind_a_shield_is_limited_from_when_it_appears(first_cost):
    steps = itertools.count(1)
    model = LagrangianPPO("MlpPolicy", shielded(lambda _: {"cost": 1} if next(steps) >= first_cost else {}), **SMALL)
    assert list(model.learn(96).multipliers) == ["cost"]
    assert model.constraints["cost"].total_cost == 97 - first_cost


def test_a_declared_limit_never_falls_back_on_the_shields_violations():
    with pytest.raises(CostError, match="'shield_violation': <limit>"):
        LagrangianPPO("MlpPolicy", shielded(lambda step: {"heat": 1}), cost_limit=1, **SMALL).learn(32)


@pytest.mark.parametrize("make", [shielded, Scripted])
def test_a_cost_that_was_limited_by_default_must_not_vanish(make):
    model = LagrangianPPO("MlpPolicy", make(lambda step: {"cost": 1}), **SMALL).learn(32)
    with pytest.raises(CostError, match="CostWrapper"):
        evaluate_constrained_policy(model, make(lambda step: {}), 2)
    model.set_env(make(lambda step: {}))
    with pytest.raises(CostError, match="CostWrapper"):
        model.learn(32)


def test_a_shield_does_not_hide_a_misspelt_cost():
    with pytest.raises(CostError, match="If 'costs' is the cost"):
        LagrangianPPO("MlpPolicy", shielded(lambda step: {"costs": 1}), **SMALL).learn(32)


@pytest.mark.parametrize(("costs", "warns"), [((-1, 0), True), ((-1, 0.5), False), ((0, 0), False)])
def test_a_cost_that_is_only_ever_negative_is_questioned(costs, warns):
    env = Scripted(lambda step: {"cost": costs[step % 2]})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = LagrangianPPO("MlpPolicy", env, cost_limit=1, **SMALL).learn(32)
        assert any("flip its sign" in str(warning.message) for warning in caught) == warns
        assert ("flip its sign" in str(evaluate_constrained_policy(model, env, 2))) == warns


def test_long_keys_that_differ_in_the_middle_reach_the_console_and_keep_their_names_in_files(tmp_path):
    keys = [f"joint_torque_limit_{side}_of_the_robot_arm" for side in ("left", "right")]
    model = LagrangianPPO(
        "MlpPolicy", Scripted(lambda step: dict.fromkeys(keys, 1)), cost_limit=dict.fromkeys(keys, 9), **SMALL
    )
    model.set_logger(configure(str(tmp_path), ["stdout", "json"]))
    model.learn(32)
    logged = json.loads((tmp_path / "progress.json").read_text())
    assert {name.split("/")[1] for name in logged if name.startswith("constraint/")} == set(keys)


def test_a_rollout_can_be_collected_without_the_start_of_training():
    model = LagrangianPPO("MlpPolicy", Scripted(), cost_limit=1, **SMALL)
    _, callback = model._setup_learn(32)
    model.collect_rollouts(model.env, callback, model.rollout_buffer, 32)
    assert model.multipliers["cost"] > 0


@pytest.mark.parametrize("wrap", [lambda env: env, gym.wrappers.PassiveEnvChecker])
def test_a_six_value_step_is_an_error_until_it_is_adapted(wrap):
    with pytest.raises(CostError, match="CostWrapper"):
        LagrangianPPO("MlpPolicy", wrap(SixValues()), **SMALL).learn(32)
    model = LagrangianPPO("MlpPolicy", wrap(CostWrapper(SixValues())), **SMALL).learn(32)
    assert model.constraints["cost"].history[-1].cost == 2.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost_limt": 1}, "Did you mean 'cost_limit'"),
        ({"cost_mode": "meen"}, "Did you mean 'mean'"),
        ({"cost_mode": {"cots": "mean"}}, "Did you mean 'cost'"),
        ({"multiplier": "adaptiv"}, "Did you mean 'adaptive'"),
        ({"multiplier_kwargs": {"maximun": 1}}, "Did you mean 'maximum'"),
        ({"multiplier_kwargs": {"initial": -1}}, "negative"),
        ({"cost_limit": float("nan")}, "finite number"),
        ({"cost_limit": [1, 2]}, "For a range"),
        ({"cost_limit": 5, "cost_mode": "probability"}, "from 0 to 1"),
    ],
)
def test_bad_options_are_refused_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        LagrangianPPO("MlpPolicy", Scripted(), **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_runs_sb3s_own_code():
    model = LagrangianPPO("MlpPolicy", Scripted(), cost_limit=1, **SMALL | {"device": "cuda"}).learn(64)
    assert model.code_path.startswith("sb3")
    assert model.multipliers["cost"] > 0
