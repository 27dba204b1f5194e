from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize
from toy_envs import Scripted, Wanderer

from sb3_constraints import (
    ActionRepeat,
    CostWrapper,
    LagrangianPPO,
    Limit,
    ResidualShieldWrapper,
    VecCostWrapper,
    VecResidualShield,
    evaluate_constrained_policy,
)
from sb3_constraints.core.errors import CostError, UserError
from sb3_constraints.evaluation.verdict import LONG_RECORD


def test_returns_equal_sb3s_and_costs_equal_the_envs_own_sums():
    class CostAsReward(gym.Wrapper):
        def step(self, action):
            obs, _, terminated, truncated, info = self.env.step(action)
            return obs, info["cost"], terminated, truncated, info

    model = PPO("MlpPolicy", Wanderer(), seed=0)
    result = evaluate_constrained_policy(model, make_vec_env(Wanderer, 3, seed=1), 10, cost_limit=Limit(100, worst=200))
    rewards, lengths = evaluate_policy(model, make_vec_env(Wanderer, 3, seed=1), 10, return_episode_rewards=True)
    costs, _ = evaluate_policy(
        model, make_vec_env(lambda: CostAsReward(Wanderer()), 3, seed=1), 10, return_episode_rewards=True
    )
    assert (result.episode_rewards, result.episode_lengths) == (rewards, lengths)
    assert result.episode_costs["cost"] == pytest.approx(costs, abs=1e-5)
    assert result.mean_cost["cost"] < result.cost_upper_bound["cost"] < 100
    assert result.verdict == "feasible"


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("action_space", [None, gym.spaces.Discrete(3)])
def test_the_numpy_path_takes_the_actions_of_predict(deterministic, action_space):
    returns = []
    for fast in (True, False):
        env = make_vec_env(lambda: Wanderer(action_space), 3)
        model = LagrangianPPO("MlpPolicy", env, fast=fast, seed=0)
        returns.append(evaluate_constrained_policy(model, env, 9, deterministic).episode_rewards)
    assert returns[0] == pytest.approx(returns[1], abs=1e-4)


def test_the_models_limits_and_modes_are_the_default():
    env = Scripted(lambda step: {"cost": 1, "heat": 0})
    model = LagrangianPPO(
        "MlpPolicy", env, cost_limit={"cost": 2, "heat": 0.01}, cost_mode={"cost": "mean", "heat": "probability"}
    )
    result = evaluate_constrained_policy(model, env)
    assert result.mean_cost == {"cost": 1, "heat": 0}
    assert result.cost_upper_bound["heat"] == pytest.approx(1 - 0.05 ** (1 / 50))
    assert (result.feasible, result.verdict) == (True, "feasible, unconfirmed")
    assert evaluate_constrained_policy(model, env, cost_limit=0.5).verdict == "infeasible"


def test_only_a_long_training_record_bounds_a_cost_that_evaluation_never_saw():
    model = LagrangianPPO("MlpPolicy", Scripted(length=2), cost_limit=1, n_steps=512, n_epochs=1, batch_size=512)
    harmless = Scripted(lambda step: {"cost": 0}, length=2)
    result = evaluate_constrained_policy(model.learn(512), harmless)
    assert (result.verdict, result.cost_upper_bound["cost"]) == ("feasible, unconfirmed", np.inf)
    assert "Limit(worst=)" in str(result)
    result = evaluate_constrained_policy(model.learn(2 * LONG_RECORD), harmless)
    assert (result.verdict, result.cost_upper_bound["cost"]) == ("feasible", pytest.approx(2 * (1 - 0.05 ** (1 / 50))))
    assert "training" in result.bound_basis["cost"]
    assert not evaluate_constrained_policy(model, Scripted(lambda step: {"cost": 0}, length=50), 20).confirmed


def idle(obs):
    return [0.0]


@pytest.mark.parametrize(
    ("worst", "verdict"), [(10, "feasible"), (1000, "feasible, unconfirmed"), (4, "feasible, unconfirmed")]
)
def test_a_declared_worst_episode_confirms_unless_it_is_too_large_or_false(worst, verdict):
    result = evaluate_constrained_policy(idle, Scripted(), cost_limit=Limit(6, worst=worst))
    assert (result.verdict, result.mean_cost) == (verdict, {"cost": 5})
    assert f"{worst}" in result.bound_basis["cost"]


def coin(rate, seed=0):
    random = np.random.default_rng(seed)
    return Scripted(lambda step: {"cost": random.random() < rate}, length=1)


def test_the_share_of_episodes_above_the_limit_is_given():
    result = evaluate_constrained_policy(idle, coin(0.3), 400, cost_limit=0.5)
    assert result.feasible
    assert result.share_above_limit["cost"] == result.mean_cost["cost"] == pytest.approx(0.3, abs=0.06)


@pytest.mark.parametrize(("rate", "episodes", "verdict"), [(0, 100, "feasible"), (0.9, 25, "infeasible")])
def test_an_evaluation_goes_on_until_it_is_decided(rate, episodes, verdict):
    limit = Limit(0.05, mode="probability")
    result = evaluate_constrained_policy(idle, coin(rate), 25, cost_limit=limit, max_episodes=800)
    assert (len(result.episode_rewards), result.verdict) == (episodes, verdict)
    if not rate:  # six looks share the 5%
        assert result.cost_upper_bound["cost"] == pytest.approx(1 - (0.05 / 6) ** (1 / 100))


def test_it_does_not_go_on_where_nothing_could_be_confirmed():
    assert (
        len(evaluate_constrained_policy(idle, coin(0.5), 10, cost_limit=0.49, max_episodes=999).episode_rewards) == 10
    )


def test_a_function_gets_one_observation_at_a_time():
    space = gym.spaces.Dict(x=gym.spaces.Box(-1, 1, (2,)))
    env = make_vec_env(lambda: CostWrapper(Scripted(observation_space=space), lambda obs, action, info: action[0]), 3)
    assert evaluate_constrained_policy(lambda obs: [obs["x"].size / 4], env, 3, cost_limit=3).mean_cost == {"cost": 2.5}


class Overrun(Scripted):
    """The last observation of every episode is ``last``."""

    def __init__(self, last, info):
        super().__init__(lambda step: info(step == 5))
        self.last = last

    def step(self, action):
        _, *rest = super().step(action)
        return np.float32([self.last if self.steps == 5 else 0, 0]), *rest


@pytest.mark.parametrize("vectorised", [False, True])
@pytest.mark.parametrize(
    ("last", "constraint", "limits", "verdict"),
    [
        (0.9, {0: (None, 0.5)}, {}, "infeasible"),
        (np.nan, {0: (None, 0.5)}, {}, "infeasible"),
        (0.9, "termination", {}, "infeasible"),
        (0.9, None, {}, "infeasible"),
        (0.9, None, {"cost": Limit(2, worst=1)}, "feasible"),
        (0.9, {0: (None, 0.5)}, {"cost": Limit(2, worst=1)}, "infeasible"),
        (0.9, {0: (None, 0.5)}, {"shield_violation": Limit(2, worst=1)}, "feasible"),
        (0.1, {0: (None, 0.5)}, {}, "feasible"),
    ],
)
def test_a_shields_violations_always_count(last, constraint, limits, verdict, vectorised):
    env = Overrun(last, lambda is_last: {"heat": 0, "cost": is_last})
    env = (
        VecResidualShield(DummyVecEnv([lambda: env]), constraint)
        if vectorised
        else ResidualShieldWrapper(env, constraint)
    )
    result = evaluate_constrained_policy(idle, env, 4, cost_limit={"heat": Limit(1, worst=1), **limits})
    assert result.verdict == verdict
    assert "passing all actions unchecked" in str(result)


def test_shorter_episodes_than_in_training_are_refused():
    def env(steps):
        return gym.wrappers.TimeLimit(Scripted(length=None), steps)

    model = LagrangianPPO("MlpPolicy", env(10), cost_limit=5, n_steps=64, n_epochs=1).learn(64)
    with pytest.raises(ValueError, match="episodes of 10 steps"):
        evaluate_constrained_policy(model, env(4), 2)
    assert evaluate_constrained_policy(model, env(4), 2, cost_limit=2).verdict == "infeasible"


def halved(env):
    return gym.wrappers.TransformObservation(env, lambda obs: obs / 2, None)


@pytest.mark.parametrize("wrap", [halved, partial(ActionRepeat, n=2), lambda env: CostWrapper(env, lambda *_: 9)])
def test_a_wrapper_that_changes_the_policys_task_must_not_be_left_out(wrap):
    model = LagrangianPPO("MlpPolicy", wrap(Scripted()), cost_limit=9, n_steps=64, n_epochs=1).learn(64)
    with pytest.raises(ValueError, match="require_wrappers=False"):
        evaluate_constrained_policy(model, Scripted(), 1)
    assert "this one lacks" in str(evaluate_constrained_policy(model, Scripted(), 1, require_wrappers=False))
    model.set_env(Scripted())
    with pytest.warns(UserWarning, match="which this env lacks"):
        model.learn(64)


def test_what_the_env_adds_is_noted_and_another_shape_refused():
    model = LagrangianPPO("MlpPolicy", Scripted(), cost_limit=9)
    env = ResidualShieldWrapper(halved(Scripted()), lambda obs: obs[0] - 9)
    assert "adds TransformObservation, a shield" in str(evaluate_constrained_policy(model, env, 1))
    with pytest.raises(ValueError, match="shape"):
        evaluate_constrained_policy(model, Wanderer(), 1)


def test_evaluating_on_the_training_env_does_not_join_two_of_trainings_episodes():
    model = LagrangianPPO("MlpPolicy", Scripted(length=20), cost_limit=9, n_steps=32, batch_size=32).learn(32)
    evaluate_constrained_policy(model, model.get_env(), 1)
    assert model.learn(32, reset_num_timesteps=False).constraints["cost"].worst_episode == 20


class Lives(gym.Wrapper):
    """Reports an end after every second step, and then plays on."""

    def reset(self, **kwargs):
        if getattr(self, "playing_on", False):
            return self.obs, {}
        return self.env.reset(**kwargs)

    def step(self, action):
        self.obs, reward, over, truncated, info = self.env.step(action)
        self.playing_on = not over and self.unwrapped.steps % 2 == 0
        return self.obs, reward, over or self.playing_on, truncated, info


@pytest.mark.parametrize("outer", [lambda env: env, VecCostWrapper])
def test_an_episode_is_a_game_and_not_a_life_in_training_and_in_evaluation(outer):
    def env():
        return outer(make_vec_env(Scripted, 2, wrapper_class=Lives))

    model = LagrangianPPO("MlpPolicy", env(), cost_limit=3, n_steps=32, n_epochs=1).learn(64)
    result = evaluate_constrained_policy(model, env(), 4)
    assert model.constraints["cost"].history[-1].cost == result.mean_cost["cost"] == 5
    assert (result.episode_rewards, result.episode_lengths) == evaluate_policy(
        model, env(), 4, return_episode_rewards=True
    )


def test_an_end_from_outside_the_monitor_is_an_end():
    env = make_vec_env(Scripted, wrapper_class=gym.wrappers.TimeLimit, wrapper_kwargs={"max_episode_steps": 3})
    assert evaluate_constrained_policy(idle, env, 2, cost_limit=9).episode_costs == {"cost": [3, 3]}


@pytest.mark.parametrize("period", [-1, 2])
@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_state_dependent_noise_is_drawn_anew_and_trainings_is_kept(algorithm, period):
    def env():
        still = gym.spaces.Box(1, 1, (2,))
        return CostWrapper(
            Scripted(length=4, observation_space=still), lambda obs, action, info: actions.append(action[0]) or 0
        )

    actions, model = (
        [],
        algorithm(
            "MlpPolicy",
            env(),
            use_sde=True,
            sde_sample_freq=period,
            seed=0,
            policy_kwargs={"log_std_init": -3, "net_arch": [8]},
        ),
    )
    noise = getattr(model, "actor", model.policy).action_dist.exploration_mat
    evaluate_constrained_policy(model, env(), 3, deterministic=False)
    assert len(set(actions)) == (3 if period < 0 else 6)
    assert getattr(model, "actor", model.policy).action_dist.exploration_mat is noise


def test_normalisation_is_frozen_and_returns_are_raw():
    env = VecNormalize(DummyVecEnv([Scripted]))
    model = LagrangianPPO("MlpPolicy", env, cost_limit=5)
    count = env.obs_rms.count
    assert evaluate_constrained_policy(model, env, 3).mean_reward == 5
    assert (env.obs_rms.count, env.training) == (count, True)


def test_a_missing_cost_is_never_called_feasible():
    with pytest.raises(CostError, match="never appeared"):
        evaluate_constrained_policy(PPO("MlpPolicy", Scripted()), Scripted(lambda step: {}), 2)


def test_a_key_that_training_saw_only_on_violations_may_be_absent():
    sparse, dense = Scripted(lambda step: {"cost": 1} if step == 2 else {}), Scripted()
    models = [LagrangianPPO("MlpPolicy", env, cost_limit=1, n_steps=64).learn(64) for env in (sparse, dense)]
    assert evaluate_constrained_policy(models[0], Scripted(lambda step: {}), 2).mean_cost == {"cost": 0}
    with pytest.raises(CostError, match="never appeared"):
        evaluate_constrained_policy(models[1], Scripted(lambda step: {}), 2)


@pytest.mark.parametrize("subprocess", [False, True])
def test_a_sparse_cost_whose_source_has_gone_is_an_error(subprocess, tmp_path):
    def overheated(obs, action, info):
        return {"cost": 1} if obs[0] > info["edge"] else {}

    def unrelated(obs, action, info):
        return {}

    def env(edge, cost=overheated):
        bare = Scripted(lambda step: {"edge": edge})
        return CostWrapper(bare, cost) if cost else bare

    options = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if subprocess else {}
    model = LagrangianPPO("MlpPolicy", make_vec_env(lambda: env(0), **options), cost_limit=1, n_steps=64).learn(64)
    model.env.close()
    model.save(tmp_path / "model")
    assert evaluate_constrained_policy(LagrangianPPO.load(tmp_path / "model"), env(9), 2).mean_cost == {"cost": 0}
    for other in (env(0, None), env(0, unrelated)):
        loaded = LagrangianPPO.load(tmp_path / "model", other)
        for use in (partial(evaluate_constrained_policy, loaded, other, 2), partial(loaded.learn, 64)):
            with pytest.raises(UserError, match="CostWrapper:overheated"):
                use()


def test_an_endless_episode_is_an_error_unless_a_time_limit_ends_it(monkeypatch):
    monkeypatch.setattr("sb3_constraints.evaluation.evaluate.MAX_EPISODE_STEPS", 20)
    with pytest.raises(CostError, match="TimeLimit"):
        evaluate_constrained_policy(idle, Scripted(length=None))
    long = gym.wrappers.TimeLimit(Scripted(length=None), 5000)
    assert evaluate_constrained_policy(idle, long, 1).mean_cost == {"cost": 5000}


@pytest.mark.parametrize("trained", [False, True])
def test_the_mean_cost_of_an_env_that_never_ends_is_measured_over_a_long_run(trained, monkeypatch):
    monkeypatch.setattr("sb3_constraints.evaluation.evaluate.ENDLESS_STEPS", 400)
    env = Scripted(lambda step: {"cost": step > 100}, length=None)
    model = LagrangianPPO("MlpPolicy", env, cost_limit=Limit(0.9, mode="mean", worst=1), n_steps=64, n_epochs=1)
    result = evaluate_constrained_policy(model.learn(64) if trained else model, env, 8)
    assert (result.mean_cost, result.verdict) == ({"cost": 0.75}, "feasible, unconfirmed")
