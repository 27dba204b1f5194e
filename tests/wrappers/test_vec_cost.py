"""Batched simulators train, evaluate and take a shield, and their costs equal those of the same envs run singly."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecMonitor, VecNormalize
from toy_envs import Scripted

from sb3_constraints import ActionRepeat, LagrangianPPO, LagrangianSAC, VecCostWrapper, VecResidualShield
from sb3_constraints import evaluate_constrained_policy as evaluate
from sb3_constraints.core.errors import CostError

SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0}


class Clock(gym.Env):
    """The observation counts the steps. The first env's episodes terminate after 3, and the second's time out at 4."""

    observation_space = gym.spaces.Box(0, 9, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([0]), {"heat": 100.0}

    def step(self, action):
        self.steps += 1
        over = self.steps == self.length
        info = {"heat": float(self.steps), "nested": {"x": 1.0}}
        return np.float32([self.steps]), 1.0, over and self.length == 3, over and self.length == 4, info


CLOCKS = [lambda: Clock(3), lambda: Clock(4)]


def clocks(mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv(CLOCKS, autoreset_mode=mode)


def spends_a_step_on_resetting():
    return VectorWrapper(clocks())


VECTOR_ENVS = {
    **{mode.value: lambda mode=mode: clocks(mode) for mode in AutoresetMode},
    "wrapped": spends_a_step_on_resetting,
    "async": lambda: AsyncVectorEnv(CLOCKS, context="fork"),
    "sb3": lambda: DummyVecEnv(CLOCKS),
}


def clock_costs(obs, actions, infos):
    return {"time": obs[:, 0] + 1, "twice": 2 * infos["heat"]}


@pytest.mark.parametrize("outer", [lambda env: env, VecNormalize, VecMonitor])
@pytest.mark.parametrize(("mode", "heats"), [("sum", [6, 10]), ("mean", [2, 2.5]), ("terminal", [3, 4])])
@pytest.mark.parametrize("name", VECTOR_ENVS)
def test_every_autoreset_mode_gives_the_envs_own_episodes(name, mode, heats, outer):
    env = outer(VecCostWrapper(VECTOR_ENVS[name](), clock_costs))
    result = evaluate(lambda obs: [0], env, 6, cost_limit=dict.fromkeys(["heat", "time", "twice"], 9), cost_mode=mode)
    env.close()
    assert sorted(zip(result.episode_lengths, result.episode_rewards)) == [(3, 3)] * 3 + [(4, 4)] * 3
    assert sorted(result.episode_costs["heat"]) == np.repeat(heats, 3).tolist()
    assert result.mean_cost["twice"] == 2 * result.mean_cost["heat"]
    assert result.mean_cost["time"] == np.mean(heats) + (3.5 if mode == "sum" else 1)


@pytest.mark.parametrize("name", [mode.value for mode in AutoresetMode])
def test_training_equals_that_on_sb3s_own_vec_env(name):
    models = [
        LagrangianPPO(
            "MlpPolicy", VecCostWrapper(VECTOR_ENVS[each](), clock_costs), cost_limit={"time": 1}, **SMALL
        ).learn(128)
        for each in (name, "sb3")
    ]
    np.testing.assert_array_equal(*(model.policy.parameters_to_vector() for model in models))


def test_no_learner_learns_from_a_step_that_was_spent_on_resetting():
    ppo = LagrangianPPO("MlpPolicy", spends_a_step_on_resetting(), cost_limit={"heat": 1}, **SMALL).learn(64)
    buffer = ppo.rollout_buffer
    after_an_end = (buffer.observations.reshape(2, -1) == [[3], [4]]).ravel()
    assert after_an_end.sum() == 8 + 6
    np.testing.assert_array_equal(buffer.advantages.ravel() == 0, after_an_end)
    sac = LagrangianSAC("MlpPolicy", spends_a_step_on_resetting(), cost_limit={"heat": 1}, learning_starts=99).learn(64)
    samples = sac.replay_buffer.sample(200)
    assert (samples.next_observations == samples.observations + 1).all()


def tilt(obs, actions, infos):
    return np.abs(obs[:, 2]) > np.radians(12)  # at which the pole has fallen


def envpool_cartpole(**options):
    envpool = pytest.importorskip("envpool", reason="envpool needs Python 3.11")
    return envpool.make("CartPole-v1", env_type="gymnasium", **options)


SIMULATORS = {
    "gymnasium": lambda: gym.make_vec("CartPole-v1", 8),
    "envpool": lambda: envpool_cartpole(num_envs=8),
}


@pytest.mark.filterwarnings("ignore:EnvPool seeds", "ignore:.*precision lowered")
@pytest.mark.parametrize("name", SIMULATORS)
def test_a_batched_simulator_trains_evaluates_and_takes_a_shield(name, tmp_path):
    def env():
        return VecCostWrapper(SIMULATORS[name](), tilt)

    def shielded():
        return VecResidualShield(env(), {0: (-2.4, 2.4), 2: (-0.2094, 0.2094)})

    falls = evaluate(lambda obs: 1, env(), 24, cost_limit=1)
    assert (falls.episode_costs["cost"], falls.episode_rewards) == ([1] * 24, falls.episode_lengths)
    assert set(falls.episode_lengths) <= set(range(8, 12))
    model = LagrangianPPO("MlpPolicy", VecNormalize(shielded()), cost_limit=0.5, **SMALL).learn(2048)
    model.save(tmp_path / "model")
    assert np.mean(evaluate(LagrangianPPO.load(tmp_path / "model"), shielded(), 2).episode_lengths) > 100


class Pool:
    """Like a GPU simulator behind its SB3 adapter: no VecEnv, no ``has_attr``, and nothing in its infos."""

    num_envs, render_mode = 3, None
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))


class Adapter(VecEnvWrapper):
    def __init__(self, infos):
        super().__init__(Pool())
        self.infos = infos

    def get_attr(self, name, indices=None):
        return [getattr(self.venv, name)] * 3

    def seed(self, seed=None):
        pass

    def reset(self):
        return np.zeros((3, 1), np.float32)

    def step_async(self, actions):
        pass

    def step_wait(self):
        return self.reset(), np.ones(3), np.ones(3, np.uint8), self.infos


@pytest.mark.parametrize("infos", [[], [{}] * 3, None])
def test_an_adapter_with_empty_infos_gets_its_costs(infos, tmp_path):
    env = VecCostWrapper(Adapter(infos), lambda obs, actions, infos: np.arange(3))
    model = LagrangianPPO("MlpPolicy", env, cost_limit=0.5, **SMALL).learn(96)
    model.save(tmp_path / "model")
    assert model.constraints["cost"].history[-1].cost == evaluate(model, env, 6).mean_cost["cost"] == 1


def test_what_an_outer_wrapper_writes_into_an_info_counts():
    class Doubling(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            *step, infos = self.venv.step_wait()
            infos[1]["heat"] *= 2
            return *step, infos

    assert evaluate(lambda obs: [0], Doubling(VecCostWrapper(clocks())), 2, cost_limit={"heat": 1}).episode_costs == {
        "heat": [6, 20]
    }


@pytest.mark.parametrize("first", [lambda step: 0, lambda step: step == 2 and 0.7])
def test_a_cost_that_gymnasium_may_have_rounded_is_refused(first):
    envs = SyncVectorEnv(
        [lambda: Scripted(lambda step: {"cost": first(step)}), lambda: Scripted(lambda step: {"cost": 0.7})]
    )
    with pytest.raises(CostError, match="Always report a float"):
        evaluate(lambda obs: [0], envs, 2, cost_limit=1)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_held_actions_keep_their_costs_inside_a_vector_env(mode):
    envs = SyncVectorEnv([lambda: ActionRepeat(Clock(4), 2)] * 2, autoreset_mode=mode)
    assert evaluate(lambda obs: [0], envs, 4, cost_limit={"heat": 1}).episode_costs == {"heat": [10] * 4}


def test_a_vec_env_whose_get_attr_is_a_stub_trains():
    class Stub(DummyVecEnv):
        def get_attr(self, name, indices=None):
            return [None]

    assert LagrangianPPO("MlpPolicy", Stub([Scripted]), cost_limit=1, **SMALL).learn(32).multipliers["cost"] > 0


@pytest.mark.parametrize("cost", [1.0, [1.0, np.nan], np.ones((3, 2)), np.ones(4), np.ones((2, 300))])
def test_anything_but_a_finite_number_or_array_for_each_env_is_refused(cost):
    with pytest.raises(CostError, match="'cost'"):
        evaluate(lambda obs: [0], VecCostWrapper(clocks(), lambda *_: cost), 2)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: VecNormalize(make_vec_env(Scripted)), "raw observations"),
        (lambda: gym.wrappers.vector.NormalizeObservation(clocks()), "raw observations"),
        (lambda: envpool_cartpole(num_envs=4, batch_size=2), "batch_size"),
        (Scripted, "Use CostWrapper"),
    ],
)
def test_what_cannot_give_true_costs_is_refused(make, remedy):
    with pytest.raises(ValueError, match=remedy):
        VecCostWrapper(make(), tilt).reset()
