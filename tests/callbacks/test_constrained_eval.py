import zoo_envs  # noqa: F401
import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_constraints import LagrangianPPO, Shield, VecResidualShield
from sb3_constraints.callbacks import ConstrainedEvalCallback
from sb3_constraints.core.errors import ConstraintWarning

STEPS = 20


def envs(shielded=False):
    venv = DummyVecEnv([lambda: gym.make("Throttle-v0")] * 2)
    return VecNormalize(VecResidualShield(venv, {0: (-0.5, 0.5)}) if shielded else venv)


class Script(BaseCallback):
    """Gives the policy a new throttle and spread for each rollout."""

    def __init__(self, policies):
        super().__init__()
        self.policies = iter(policies)

    def _on_rollout_start(self):
        throttle, spread = next(self.policies)
        policy = self.model.policy
        with torch.no_grad():
            policy.action_net.weight.zero_()
            policy.action_net.bias.fill_(throttle)
            policy.log_std.fill_(np.log(spread))

    def _on_step(self):
        return True


def follow(policies, model=None, **options):
    """Evaluates each policy in turn. Five steps at a throttle of 0.4 just meet the limit."""
    model = model or LagrangianPPO("MlpPolicy", envs(), cost_limit=2, learning_rate=0, n_steps=STEPS, batch_size=40)
    callback = ConstrainedEvalCallback(envs(), eval_freq=STEPS, best_model_save_path=".", verbose=0, **options)
    model.learn(2 * STEPS * len(policies), [Script(policies), callback])
    return model, callback


def best_throttle():
    return LagrangianPPO.load("best_model.zip").policy.action_net.bias.item()


def test_the_highest_return_is_not_kept_if_it_is_infeasible():
    model, callback = follow([(0.9, 0.01), (0.1, 0.01), (0.3, 0.01), (1.0, 0.01)], log_path=".")
    assert best_throttle() == pytest.approx(0.3)
    assert callback.best_mean_reward == pytest.approx(1.5)
    assert np.load("evaluations.npz")["feasible"].tolist() == [False, True, True, False, False]
    # The statistics are those of the third rollout, not the final ones.
    saved = VecNormalize.load("best_model_vecnormalize.pkl", envs().venv)
    assert model.env.obs_rms.count - saved.obs_rms.count == pytest.approx(2 * STEPS)


@pytest.mark.parametrize(("throttle", "limit"), [(0.9, 2), (-0.9, -2)])
def test_both_kinds_of_action_must_be_feasible(throttle, limit):
    # Wide noise is clipped, so sampled actions cost about 0 whatever the deterministic one costs.
    _, callback = follow([(throttle, 50.0)], cost_limit=limit)
    assert callback.best.deterministic.feasible != callback.best.sampled.feasible
    assert not callback.best.feasible


def test_with_none_feasible_it_keeps_the_least_violating_and_says_so():
    with pytest.warns(ConstraintWarning, match="least violating"):
        follow([(0.9, 0.01), (0.5, 0.01), (0.7, 0.01)])
    assert best_throttle() == pytest.approx(0.5)


def test_a_resumed_run_must_beat_the_saved_best_under_its_own_limit():
    model, _ = follow([(0.3, 0.01)])
    follow([(0.1, 0.01)], model)
    assert best_throttle() == pytest.approx(0.3)
    model.cost_limit = 1
    follow([(0.1, 0.01)], model)
    assert best_throttle() == pytest.approx(0.1)


def test_a_reward_threshold_is_not_met_by_an_infeasible_policy():
    stop = StopTrainingOnRewardThreshold(1.0)
    model, _ = follow([(0.9, 0.01), (0.3, 0.01), (0.1, 0.01)], callback_on_new_best=stop)
    assert model.num_timesteps == 4 * STEPS


def test_evaluating_does_not_change_training():
    weights = []
    for callback in (None, ConstrainedEvalCallback(envs(), n_eval_episodes=2, eval_freq=30, verbose=0)):
        model = LagrangianPPO("MlpPolicy", envs(), cost_limit=2, n_steps=32, seed=0).learn(128, callback)
        weights.append(model.policy.parameters_to_vector())
    assert (weights[0] == weights[1]).all()


def test_the_eval_env_gets_the_shield_and_does_not_train_it():
    env, eval_env = envs(shielded=True), envs(shielded=True)
    callback = ConstrainedEvalCallback(eval_env, best_model_save_path="best", cost_limit=3, verbose=0)
    PPO("MlpPolicy", env, n_steps=256, n_epochs=1, seed=0).learn(1024, callback)
    assert env.shield.is_fitted
    for shield in (eval_env.shield, Shield.load("best/best_model_shield.npz")):
        assert (shield.transitions()[1] == env.shield.transitions()[1]).all()


@pytest.mark.parametrize(("eval_env", "missing"), [(envs(), "a shield"), (envs(True).venv, "VecNormalize")])
def test_an_eval_env_that_lacks_a_wrapper_is_refused(eval_env, missing):
    with pytest.raises(ValueError, match=missing):
        LagrangianPPO("MlpPolicy", envs(shielded=True)).learn(1, ConstrainedEvalCallback(eval_env))
