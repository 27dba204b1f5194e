"""A Controller's actions are SB3's own, from a model and from its bundle."""

import logging
import sys

import numpy as np
import pytest
import torch as th
from deployment_toys import OFF_POLICY, ON_POLICY, SMALL, noise
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from stable_baselines3 import DQN, PPO, TD3
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_constraints as sc
from sb3_constraints import Controller
from sb3_constraints.core.errors import InputError

VECTOR, GRID, IMAGE = Box(3, 90, (3,)), Box(3, 90, (2, 3)), Box(0, 255, (36, 40, 3), np.uint8)
LOPSIDED = Box(np.array([0.1, -3]), np.array([0.3, 7]), dtype=np.float64)
PARTS = Dict({"level": VECTOR, "gear": Discrete(3), "switches": MultiDiscrete([2, 3]), "lamps": MultiBinary(2)})
CNN = {**ON_POLICY, "policy_kwargs": {"net_arch": [], "features_extractor_kwargs": {"features_dim": 8}}}
LSTM = {**ON_POLICY, "policy_kwargs": {"net_arch": [8], "lstm_hidden_size": 4, "n_lstm_layers": 2}}


def normalized(observations=VECTOR, actions=LOPSIDED, **options):
    return VecNormalize(noise(observations, actions), clip_obs=1.2, **options)


EXPORTED = {
    "ppo, stacked": lambda: sc.LagrangianPPO("MlpPolicy", VecFrameStack(normalized(), 3), **ON_POLICY),
    "sac, gSDE": lambda: sc.LagrangianSAC("MlpPolicy", normalized(), use_sde=True, **OFF_POLICY),
    "tqc, dict": lambda: sc.LagrangianTQC("MultiInputPolicy", normalized(PARTS, norm_obs_keys=["level"]), **OFF_POLICY),
    "lstm": lambda: sc.LagrangianRecurrentPPO("MlpLstmPolicy", normalized(), **LSTM),
    "masks": lambda: sc.LagrangianMaskablePPO("MlpPolicy", normalized(actions=MultiDiscrete([3, 4])), **ON_POLICY),
    "plain ppo, stacked images": lambda: PPO("CnnPolicy", VecFrameStack(noise(IMAGE, Box(-1, 1, (2,))), 2), **CNN),
}
OTHERS = {
    "trpo": lambda: sc.LagrangianTRPO("MlpPolicy", normalized(actions=MultiBinary(3)), **ON_POLICY),
    "grpo": lambda: sc.LagrangianGRPO("MlpPolicy", normalized(), **SMALL),
    "sac": lambda: sc.LagrangianSAC("MlpPolicy", normalized(), **OFF_POLICY),
    "td3": lambda: TD3("MlpPolicy", normalized(norm_obs=False), **OFF_POLICY),
    "dqn": lambda: DQN("MlpPolicy", noise(Discrete(9), Discrete(4)), **OFF_POLICY),
    "stacked first": lambda: PPO("MlpPolicy", VecFrameStack(normalized(GRID), 3, "first"), **ON_POLICY),
    "stacked dict": lambda: PPO("MultiInputPolicy", VecFrameStack(normalized(Dict(a=GRID, b=VECTOR)), 2), **ON_POLICY),
    "normalised images": lambda: PPO("MlpPolicy", normalized(IMAGE), **ON_POLICY),
}


def assert_acts_as_sb3(model, *controllers):
    env, state, ended = model.env, None, np.ones(1, bool)
    if model.get_vec_normalize_env():
        model.get_vec_normalize_env().training = False
    obs, inner = env.reset(), env.unwrapped.envs[0].unwrapped
    for _ in range(12):
        masks = {"action_masks": inner.action_masks()} if "Maskable" in type(model).__name__ else {}
        expected, state = model.policy.predict(obs, state, ended, deterministic=True, **masks)
        for controller in controllers:
            if ended[0]:
                controller.reset()
            action = controller.act(inner.obs, **masks)
            assert (action.shape, action.dtype) == (expected[0].shape, expected.dtype)
            np.testing.assert_allclose(action, expected[0], atol=2e-5)
        obs, _, ended, _ = env.step(expected)


def trained(make):
    model = make().learn(32)
    for parameter in model.policy.parameters():  # a new policy's actions hardly depend on what it sees
        parameter.data += 0.1 * th.randn_like(parameter) * (parameter.numel() < 1000)
    return model


@pytest.mark.parametrize("make", EXPORTED.values(), ids=EXPORTED)
def test_a_model_and_its_bundle_act_as_sb3_does(make, tmp_path, capfd):
    model, level = trained(make), logging.getLogger("torch.onnx").level
    controller = Controller.from_model(model)
    controller.save(tmp_path)
    assert capfd.readouterr() == ("", "") and logging.getLogger("torch.onnx").level == level
    assert sys.prefix.encode() not in (tmp_path / "policy.onnx").read_bytes()
    with pytest.raises(ValueError):  # torch checks distributions again
        th.distributions.Normal(0.0, -1.0)
    assert_acts_as_sb3(model, controller, Controller.load(tmp_path))


@pytest.mark.parametrize("make", OTHERS.values(), ids=OTHERS)
def test_other_models_act_as_sb3_does(make):
    model = trained(make)
    assert_acts_as_sb3(model, Controller.from_model(model))


def test_it_is_a_snapshot_that_leaves_training_alone():
    model, obs = sc.LagrangianPPO("MlpPolicy", normalized(actions=Box(-9, 9)), **ON_POLICY).learn(32), [50, 40, 30]
    streams = th.get_rng_state(), np.random.get_state()[1].copy()
    controller = Controller.from_model(model)
    before = controller.act(obs)
    assert th.equal(streams[0], th.get_rng_state()) and np.array_equal(streams[1], np.random.get_state()[1])
    model.learn(64)
    assert controller.act(obs) == before != Controller.from_model(model).act(obs)


@pytest.mark.parametrize("obs", [np.zeros((1, 3)), np.zeros(4), (np.zeros(3), {}), {"a": 1}, None, [0, np.nan, 0]])
def test_a_bad_observation_is_refused(obs):
    with pytest.raises(InputError, match="observation"):
        Controller.from_model(PPO("MlpPolicy", noise(VECTOR, Discrete(2)), **ON_POLICY)).act(obs)


def test_an_image_of_fractions_is_not_rounded_to_black():
    with pytest.raises(InputError, match="uint8"):
        Controller.from_model(PPO("CnnPolicy", noise(IMAGE, Discrete(2)), **CNN)).act(IMAGE.sample() / 255)


@pytest.mark.parametrize("masks", [None, [True], [False] * 3])
def test_a_masked_policy_needs_its_masks(masks):
    model = sc.LagrangianMaskablePPO("MlpPolicy", noise(VECTOR, Discrete(3)), **ON_POLICY)
    with pytest.raises(InputError, match="action_masks"):
        Controller.from_model(model).act(VECTOR.sample(), masks)


class Untraceable(FlattenExtractor):
    def forward(self, observations):
        return observations if observations.sum() > 0 else -observations


class Fickle(FlattenExtractor):
    def forward(self, observations):
        return -observations if th.compiler.is_compiling() else observations


@pytest.mark.parametrize("extractor", [Untraceable, Fickle])
def test_a_graph_that_is_not_the_policy_is_not_written(extractor, tmp_path):
    model = PPO("MlpPolicy", noise(VECTOR, Box(-9, 9)), policy_kwargs={"features_extractor_class": extractor})
    with pytest.raises(InputError, match="nothing was written"):
        Controller.from_model(model).save(tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()
