import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toy_envs import Scripted, Wanderer

from sb3_constraints import LagrangianPPO, evaluate_constrained_policy
from sb3_constraints.core.errors import CostError


def test_returns_equal_sb3s_and_costs_equal_the_envs_own_sums():
    class CostAsReward(gym.Wrapper):
        def step(self, action):
            obs, _, terminated, truncated, info = self.env.step(action)
            return obs, info["cost"], terminated, truncated, info

    model = PPO("MlpPolicy", Wanderer(), seed=0)
    result = evaluate_constrained_policy(model, make_vec_env(Wanderer, 3, seed=1), 10, cost_limit=100)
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


def test_the_worst_training_episode_bounds_a_cost_that_evaluation_never_saw():
    model, harmless = (
        LagrangianPPO("MlpPolicy", Scripted(), cost_limit=5, n_steps=64),
        Scripted(lambda step: {"cost": 0}),
    )
    assert evaluate_constrained_policy(model, harmless).cost_upper_bound["cost"] == np.inf
    bound = evaluate_constrained_policy(model.learn(64), harmless).cost_upper_bound["cost"]
    assert bound == pytest.approx(5 * (1 - 0.05 ** (1 / 50)))


def test_normalisation_is_frozen_and_returns_are_raw():
    env = VecNormalize(DummyVecEnv([Scripted]))
    model = LagrangianPPO("MlpPolicy", env, cost_limit=5)
    count = env.obs_rms.count
    assert evaluate_constrained_policy(model, env, 3).mean_reward == 5
    assert (env.obs_rms.count, env.training) == (count, True)
    with pytest.raises(ValueError, match="VecNormalize"):
        evaluate_constrained_policy(model, Scripted())


def test_a_missing_cost_is_never_called_feasible():
    with pytest.raises(CostError, match="never appeared"):
        evaluate_constrained_policy(PPO("MlpPolicy", Scripted()), Scripted(lambda step: {}), 2)


def test_a_key_that_training_saw_only_on_violations_may_be_absent():
    sparse, dense = Scripted(lambda step: {"cost": 1} if step == 2 else {}), Scripted()
    models = [LagrangianPPO("MlpPolicy", env, cost_limit=1, n_steps=64).learn(64) for env in (sparse, dense)]
    assert evaluate_constrained_policy(models[0], Scripted(lambda step: {}), 2).mean_cost == {"cost": 0}
    with pytest.raises(CostError, match="never appeared"):
        evaluate_constrained_policy(models[1], Scripted(lambda step: {}), 2)


def test_an_endless_episode_is_an_error(monkeypatch):
    monkeypatch.setattr("sb3_constraints.evaluation.episodes.MAX_EPISODE_STEPS", 20)
    with pytest.raises(CostError, match="TimeLimit"):
        evaluate_constrained_policy(PPO("MlpPolicy", Scripted()), Scripted(length=None))
