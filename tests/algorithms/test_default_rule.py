"""What the default rule does to training: deterministic episodes, the critic's unit, and short calls."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from test_algorithms import ALGORITHMS, build, weights
from test_lagrangian_ppo import SMALL, AtRolloutEnd
from toy_envs import Quadratic, Scripted, Throttle, Wanderer

from sb3_constraints import LagrangianPPO, LagrangianSAC
from sb3_constraints.core.multipliers import Fixed


class AlwaysChecks(Fixed):
    check_share = 0.5


class ScalesReturns(Fixed):
    scales_returns = True


class Gamble(Quadratic):
    """Action 1 pays 1 and costs 1. The best policy under a limit of 0.8 mostly takes it; its mode always does."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Discrete(2)

    def step(self, action):
        return np.zeros(1, np.float32), float(action), True, False, {"cost": float(action)}


def test_a_deterministic_policy_that_breaks_the_limit_is_brought_within_it():
    def share_of_late_updates_that_break_it(check_share):
        options = {"n_steps": 64, "n_epochs": 2, "seed": 0, "multiplier_kwargs": {"check_share": check_share}}
        options |= {"ent_coef": 0.5, "normalize_advantage": False, "learning_rate": 1e-3}
        model, modes = LagrangianPPO("MlpPolicy", make_vec_env(Gamble, 8), cost_limit=0.8, **options), []
        model.learn(40_000, AtRolloutEnd(lambda _: modes.append(model.predict(np.zeros(1), deterministic=True)[0])))
        return np.mean(modes[-30:])

    assert share_of_late_updates_that_break_it(0) == 1
    assert share_of_late_updates_that_break_it(0.1) <= 0.8


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_learner_plays_deterministic_episodes_among_its_counted_steps(name):
    discrete = name == "ppo_mask"
    env = make_vec_env(lambda: Wanderer(spaces.Discrete(3) if discrete else None), 4)
    model = build(name, env, cost_limit=100, multiplier=AlwaysChecks).learn(2048)
    assert model.constraints["cost"].deterministic_cost > 0
    assert sum(env.env_method("get_total_steps")) == model.num_timesteps
    assert np.isfinite(weights(model)).all()


@pytest.mark.parametrize("name", ["ppo", "trpo"])
def test_a_rollout_that_is_deterministic_throughout_does_no_harm(name):
    env = Monitor(Scripted(length=300), allow_early_resets=False)
    model = build(name, env, cost_limit=400, multiplier=AlwaysChecks, n_steps=64, batch_size=64).learn(1500)
    assert model.constraints["cost"].deterministic_cost == 300
    assert env.get_episode_lengths() == [300] * 5
    assert np.isfinite(weights(model)).all()


def test_a_replay_buffer_holds_the_actions_that_were_played():
    env = gym.wrappers.RescaleAction(Throttle(), np.float32(0), np.float32(10))
    model = LagrangianSAC("MlpPolicy", env, cost_limit=9, multiplier=AlwaysChecks, gradient_steps=0).learn(1100)
    assert model.constraints["cost"].deterministic_cost is not None
    np.testing.assert_allclose(
        model.replay_buffer.actions[:1100, 0, 0], model.replay_buffer.rewards[:1100, 0], atol=1e-5
    )


def test_a_deterministic_episode_that_loops_goes_on_with_sampled_actions():
    class NeedsLuck(Scripted):
        def step(self, action):
            obs, reward, _, _, info = super().step(action)
            return obs, reward, bool(abs(action[0]) > 0.9), False, info

    model = LagrangianPPO("MlpPolicy", NeedsLuck(), cost_limit=9, multiplier=AlwaysChecks, learning_rate=0, **SMALL)
    constraint = model.learn(1280).constraints["cost"]
    assert constraint.total_episodes > 20
    assert constraint.deterministic_cost > 2 * np.mean([update.cost for update in constraint.history])


def test_the_scaled_critic_gives_the_plain_ones_advantages_in_its_own_unit():
    def second_rollout(rule):
        model = LagrangianPPO("MlpPolicy", make_vec_env(Wanderer, 4), cost_limit=1, multiplier=rule, **SMALL)
        seen, model._n_updates, model.n_epochs = [], 1, 1
        model.lr_schedule = lambda _: 0.0
        model.learn(256, AtRolloutEnd(lambda _: seen.append(model.rollout_buffer.advantages * model.return_scale)))
        return seen[-1], model.return_scale

    (plain, one), (scaled, unit) = second_rollout(Fixed), second_rollout(ScalesReturns)
    assert one == 1 < unit
    np.testing.assert_allclose(scaled, plain, atol=1e-4)


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_training_is_the_same_in_any_unit_of_reward(unit):
    def trained(unit):
        env = make_vec_env(lambda: gym.wrappers.TransformReward(Throttle(), lambda reward: unit * reward), 4)
        return LagrangianPPO("MlpPolicy", env, cost_limit=-1, **SMALL).learn(512)

    plain, scaled = trained(1), trained(unit)
    assert scaled.multipliers["cost"] == pytest.approx(unit * plain.multipliers["cost"], rel=1e-3)
    np.testing.assert_allclose(weights(scaled), weights(plain), atol=1e-4)


def test_sixty_short_calls_do_what_one_long_call_does():
    def model():
        return LagrangianPPO("MlpPolicy", make_vec_env(Wanderer, 2), cost_limit=3.2, **SMALL)

    long, short = model().learn(60 * 64), model()
    for _ in range(60):
        short.learn(64, reset_num_timesteps=False)
    assert short.constraints["cost"].deterministic_cost is not None
    assert short.constraints.state() == long.constraints.state()
    np.testing.assert_array_equal(weights(short), weights(long))
