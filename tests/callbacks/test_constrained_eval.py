import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import (
    BaseCallback,
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toy_envs import Throttle

from sb3_constraints import LagrangianPPO, Shield, VecResidualShield
from sb3_constraints.callbacks import ConstrainedEvalCallback
from sb3_constraints.core.errors import ConstraintWarning

STEPS = 20


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def envs(shielded=False):
    venv = DummyVecEnv([Throttle] * 2)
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


def test_an_eval_env_that_lacks_the_shield_is_refused():
    with pytest.raises(ValueError, match="a shield"):
        LagrangianPPO("MlpPolicy", envs(shielded=True)).learn(1, ConstrainedEvalCallback(envs()))


def test_an_eval_env_that_lacks_the_normaliser_is_given_one():
    model = LagrangianPPO("MlpPolicy", envs(), cost_limit=2, n_steps=32)
    callback = ConstrainedEvalCallback(Throttle(), n_eval_episodes=1, verbose=0)
    model.learn(64, callback)
    np.testing.assert_array_equal(callback.eval_env.obs_rms.mean, model.env.obs_rms.mean)


class NewLimit(BaseCallback):
    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def _on_step(self):
        if self.n_calls == STEPS + 1:
            self.model.cost_limit = self.limit
        return True


@pytest.mark.parametrize(("limit", "kept"), [(1, 0.1), (1.8, 0.3)])
@pytest.mark.parametrize("folder", [".", None])
def test_the_best_model_is_judged_again_when_a_limit_changes(limit, kept, folder):
    model = LagrangianPPO("MlpPolicy", envs(), cost_limit=2, learning_rate=0, n_steps=STEPS, batch_size=40)
    callback = ConstrainedEvalCallback(envs(), eval_freq=STEPS, best_model_save_path=folder, verbose=0)
    model.learn(4 * STEPS, [Script([(0.3, 0.01), (0.1, 0.01)]), NewLimit(limit), callback])
    assert callback.best.feasible
    assert callback.best.sampled.cost_limit == {"cost": limit}
    if folder:
        assert (best_throttle(), LagrangianPPO.load("best_model.zip").cost_limit) == (pytest.approx(kept), limit)


@pytest.mark.parametrize(("throttles", "rollouts"), [((0.9, 0.8, 0.7, 0.6, 0.3), 5), ((0.7, 0.8, 0.9, 0.9, 0.3), 3)])
def test_a_run_that_is_nearing_its_limit_counts_as_improving(throttles, rollouts):
    stop = StopTrainingOnNoModelImprovement(1)
    model, _ = follow([(throttle, 0.01) for throttle in throttles], callback_after_eval=stop)
    assert model.num_timesteps == 2 * STEPS * rollouts
