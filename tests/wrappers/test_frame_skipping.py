"""The costs of skipped frames are added up or refused, whoever wrote the wrapper."""

import cProfile
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from rl_zoo3.wrappers import FrameSkip
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper
from toy_envs import Scripted

from sb3_constraints import ActionRepeat, CostWrapper, LagrangianPPO, ResidualShieldWrapper
from sb3_constraints import evaluate_constrained_policy as evaluate
from sb3_constraints.core.errors import CostError

SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 1}
HEAT = [0, 2, 0, 0, -3, 0, 1, 0, 0.5]


def heated(sparse=False):
    return Scripted(lambda step: {} if sparse and not HEAT[step - 1] else {"heat": HEAT[step - 1], "x": step}, length=9)


def idle(obs):
    return [0.0]


class Sticky(gym.Wrapper):
    """Repeats only one action of each episode, in a method of its own."""

    def again(self, action):
        return self.env.step(action)

    def step(self, action):
        result = self.env.step(action)
        return self.again(action) if self.unwrapped.steps == 2 else result


class Summing(FrameSkip):
    def step(self, action):
        steps = [self.env.step(action) for _ in range(3)]
        return *steps[-1][:4], {"heat": sum(step[4]["heat"] for step in steps)}


class VecSkip(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        self.venv.step_wait()
        self.venv.step(np.zeros((self.num_envs, 1)))
        return self.venv.step(np.zeros((self.num_envs, 1)))


def in_workers(make):
    return SubprocVecEnv([make] * 2, start_method="fork")


LOSSY = {
    "zoo": lambda: FrameSkip(heated(), 3),
    "gymnasium": lambda: gym.wrappers.MaxAndSkipObservation(heated(), 3),
    "now and then": lambda: Sticky(heated()),
    "sparse": lambda: FrameSkip(heated(sparse=True), 3),
    "in workers": lambda: in_workers(lambda: Sticky(heated())),
    "vectorised": lambda: VecSkip(DummyVecEnv([heated] * 2)),
}


@pytest.mark.parametrize("name", LOSSY)
def test_lost_costs_are_refused_in_training_and_in_evaluation(name):
    env = LOSSY[name]()
    with pytest.raises(CostError, match=r"'heat'.*ActionRepeat"):
        evaluate(idle, env, 2, cost_limit={"heat": 9})
    with pytest.raises(CostError, match="ActionRepeat"):
        LagrangianPPO("MlpPolicy", env, cost_limit={"heat": 9}, **SMALL).learn(32)
    env.close()
    assert sys.getprofile() is None


def test_a_shields_violations_in_skipped_frames_are_not_lost():
    def shielded():
        return ResidualShieldWrapper(heated(), lambda obs: obs[0])

    with pytest.raises(CostError, match="shield_violation"):
        evaluate(idle, FrameSkip(shielded(), 3), 9, cost_limit={})
    frames, held = (
        evaluate(idle, make_vec_env(make, seed=0), 4, cost_limit={})
        for make in (shielded, lambda: ActionRepeat(shielded(), 3))
    )
    assert held.episode_costs == frames.episode_costs


def test_training_goes_on_watching_until_a_skipped_frame_has_had_a_cost():
    steps = iter(range(10**6))
    env = FrameSkip(Scripted(lambda _: {"cost": next(steps) == 1500}, length=4), 2)
    with pytest.raises(CostError, match="ActionRepeat"):
        LagrangianPPO("MlpPolicy", env, cost_limit=1, **SMALL).learn(1000)


@pytest.mark.parametrize("make", [lambda: Summing(heated()), lambda: in_workers(lambda: Summing(heated()))])
def test_a_wrapper_that_adds_costs_up_is_accepted(make):
    env = make()
    assert evaluate(idle, env, 2, cost_limit={"heat": 9}).mean_cost == {"heat": sum(HEAT)}
    env.close()


def test_a_cost_that_is_computed_outside_the_skip_is_accepted():
    env = CostWrapper(FrameSkip(heated(), 3), lambda *_: 1)
    assert evaluate(idle, env, 2, cost_limit=9).mean_cost == {"cost": 3}


def test_a_profiler_carries_on():
    with cProfile.Profile() as profile:
        evaluate(idle, Summing(heated()), 1, cost_limit={"heat": 9})
        heated()
    assert sum(entry.callcount for entry in profile.getstats() if entry.code is heated.__code__) == 2


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("wrap", [lambda env: ActionRepeat(env, 3), lambda env: ActionRepeat(ActionRepeat(env, 3), 3)])
@pytest.mark.parametrize(("mode", "expected"), [("sum", 0.5), ("mean", 0.5 / 9), ("terminal", 0.5), ("probability", 1)])
def test_action_repeat_measures_what_the_frames_would(mode, expected, wrap, sparse):
    result = evaluate(idle, wrap(heated(sparse)), 2, cost_limit={"heat": 1}, cost_mode=mode)
    assert (result.mean_cost["heat"], result.mean_reward) == (pytest.approx(expected), 9)


def test_action_repeat_sums_costs_keeps_other_entries_and_stops_at_the_end():
    env = ActionRepeat(CostWrapper(heated(), lambda obs, action, info: {"wear": 1, "cost": 2}), "4")
    env.reset()
    steps = [env.step(np.zeros(1)) for _ in range(3)]
    assert [(step[1], step[4]["wear"], step[4]["cost"], step[4]["x"]) for step in steps] == [
        (4, 4, 8, 4),
        (4, 4, 8, 8),
        (1, 1, 2, 9),
    ]
    with pytest.raises(ValueError, match="whole number"):
        ActionRepeat(heated(), 0)


def test_a_cost_that_is_rewritten_outside_action_repeat_stands():
    env = CostWrapper(ActionRepeat(heated(), 3), lambda *_: {"heat": 7})
    assert evaluate(idle, env, 1, cost_limit={"heat": 1}).mean_cost == {"heat": 21}


@pytest.mark.filterwarnings("ignore")
def test_action_repeat_passes_gymnasiums_checker():
    check_env(ActionRepeat(gym.make("ObstacleNav-v0"), 2), skip_render_check=True)
