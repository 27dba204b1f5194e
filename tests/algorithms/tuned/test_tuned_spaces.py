"""Each kind of observation and action, and ``predict``, against SB3 itself."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from toy_envs import Scripted

from sb3_constraints import LagrangianGRPO, LagrangianMaskablePPO, LagrangianPPO

BOX = spaces.Box(-1, 1, (2,))
DICT = spaces.Dict(  # as keywords, the keys stay unsorted
    z=spaces.Box(-1, 1, (2, 2), np.float64),
    a=spaces.Discrete(3),
    m=spaces.MultiDiscrete([2, 3]),
    b=spaces.MultiBinary(2),
)
CHOICES = [spaces.Discrete(4), spaces.MultiDiscrete([3, 2, 9]), spaces.MultiBinary(3)]
CASES = [
    *((PPO, observations, BOX) for observations in (DICT, *CHOICES)),
    *((PPO, BOX, actions) for actions in (BOX, *CHOICES)),
    *((MaskablePPO, BOX, actions) for actions in CHOICES),
    (MaskablePPO, DICT, CHOICES[0]),
]
OURS = {PPO: LagrangianPPO, MaskablePPO: LagrangianMaskablePPO}


class Anything(Scripted):
    """Pays for its actions, times out, and masks at random, now and then every option of a choice."""

    def step(self, action):
        obs, _, ended, _, info = super().step(action)
        return obs, float(np.sum(action)), False, ended, info

    def action_masks(self):
        size = spaces.flatdim(self.action_space) * (1 + isinstance(self.action_space, spaces.MultiBinary))
        return self.np_random.random(size) < 0.7


def make(algorithm, observations=BOX, actions=BOX, **options):
    env = make_vec_env(lambda: Anything(observation_space=copy.deepcopy(observations), action_space=actions), 3)
    options |= {} if algorithm is LagrangianGRPO else {"n_steps": 16}
    options |= {} if algorithm in OURS else {"cost_limit": {}}
    policy = "MultiInputPolicy" if isinstance(observations, spaces.Dict) else "MlpPolicy"
    return algorithm(policy, env, batch_size=16, n_epochs=2, ent_coef=0.1, seed=0, device="cpu", **options)


def weights(model):
    return model.policy.parameters_to_vector()


@pytest.mark.parametrize(("parent", "observations", "actions"), CASES)
def test_a_whole_run_follows_the_parent(parent, observations, actions):
    ours, reference = (
        make(kind, observations, actions, learning_rate=3e-3).learn(96) for kind in (OURS[parent], parent)
    )
    assert ours.code_path == "numpy"
    np.testing.assert_allclose(ours.rollout_buffer.actions, reference.rollout_buffer.actions, atol=1e-4)
    np.testing.assert_allclose(weights(ours), weights(reference), atol=2e-5)
    for key in ("train/loss", "train/entropy_loss", "train/approx_kl"):
        assert ours.logger.name_to_value[key] == pytest.approx(reference.logger.name_to_value[key], 1e-4, 1e-5)


@pytest.mark.parametrize(("observations", "actions"), [(BOX, BOX), (DICT, CHOICES[1])])
def test_grpo_follows_its_torch_path(observations, actions):
    ours, reference = (
        make(LagrangianGRPO, observations, actions, n_groups=2, fast=fast).learn(150) for fast in (True, False)
    )
    assert (ours.code_path, reference.code_path) == ("numpy", "sb3: fast=False")
    np.testing.assert_allclose(weights(ours), weights(reference), atol=2e-5)


def test_masking_can_be_turned_off_and_is_never_silently_absent():
    ours, reference = (
        make(kind, BOX, CHOICES[0]).learn(48, use_masking=False) for kind in (LagrangianMaskablePPO, MaskablePPO)
    )
    np.testing.assert_allclose(weights(ours), weights(reference), atol=2e-5)
    with pytest.raises(ValueError, match="action_masks"):
        LagrangianMaskablePPO("MlpPolicy", Scripted(action_space=CHOICES[0])).learn(1)


@pytest.mark.parametrize(("parent", "observations", "actions"), CASES)
def test_predict_gives_what_the_policy_does(parent, observations, actions, monkeypatch):
    model = make(OURS[parent], observations, actions)
    model.policy.action_net.weight.data *= 200
    batch, all_masks = model.env.reset(), np.stack(model.env.env_method("action_masks"))
    for obs, masks in [(batch, all_masks), (model.env.envs[0].reset()[0], all_masks[0])]:
        for options in ({"deterministic": True}, {"deterministic": False}):
            options |= {"action_masks": masks} if parent is MaskablePPO else {}
            torch.manual_seed(1)
            expected, _ = model.policy.predict(obs, **options)
            torch.manual_seed(1)
            with monkeypatch.context() as patch:
                patch.setattr(type(model.policy), "predict", None)  # so that the answer is the kernels' own
                actual, _ = model.predict(obs, **options)
            np.testing.assert_allclose(actual, expected, atol=1e-5)
            assert (type(actual), actual.shape, actual.dtype) == (type(expected), expected.shape, expected.dtype)


CHANGES = {
    "in place": lambda policy: policy.action_net.bias.data.add_(0.5),
    "new storage": lambda policy: policy.load_from_vector(policy.parameters_to_vector() + 0.01),
    "new parameter": lambda policy: setattr(policy.action_net, "bias", torch.nn.Parameter(torch.full((2,), 0.3))),
    "no bias": lambda policy: setattr(policy.action_net, "bias", None),
    "copied in": lambda policy: policy.mlp_extractor.policy_net[2].weight.data.copy_(torch.eye(64)),
    "transposed": lambda policy: policy.mlp_extractor.policy_net[2].weight.requires_grad_(False).t_(),
    "new layer": lambda policy: setattr(policy, "action_net", torch.nn.Linear(64, 2)),
    "new activation": lambda policy: policy.mlp_extractor.policy_net.__setitem__(1, torch.nn.Sigmoid()),
    "new class": lambda policy: setattr(policy.mlp_extractor.policy_net[3], "__class__", torch.nn.Sigmoid),
    "hook": lambda policy: policy.action_net.register_forward_hook(lambda module, x, y: y + 0.5),
    "pre-hook": lambda policy: policy.action_net.register_forward_pre_hook(lambda module, x: 0 * x[0]),
    "patched layer": lambda policy: setattr(policy.mlp_extractor, "forward_actor", lambda x: torch.ones(1, 64)),
    "patched distribution": lambda policy: setattr(policy.action_dist, "mode", lambda: torch.ones(1, 2)),
    "new bounds": lambda policy: setattr(policy, "action_space", spaces.Box(0.5, 1, (2,))),
    "moved by a cast": lambda policy: policy.double().float().action_net.bias.data.add_(0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_predict_never_misses_a_change(change):
    model, obs = make(LagrangianPPO), np.ones(2, np.float32)
    model.policy.action_net.bias.data += 0.1
    before, _ = model.predict(obs, deterministic=True)
    CHANGES[change](model.policy)
    after, _ = model.predict(obs, deterministic=True)
    assert not np.allclose(after, before)
    np.testing.assert_allclose(after, model.policy.predict(obs, deterministic=True)[0], atol=1e-6)


def test_a_global_hook_is_obeyed_until_it_is_removed():
    model, obs = make(LagrangianPPO), np.ones(2, np.float32)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, x, y: torch.full_like(y, 0.25)):
        assert (model.predict(obs, deterministic=True)[0] == 0.25).all()
    assert model.code_path == "numpy"


def test_a_copy_of_the_model_predicts_from_its_own_weights():
    model, obs = make(LagrangianPPO), np.ones(2, np.float32)
    expected, _ = model.predict(obs, deterministic=True)
    model.env = None
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.policy.action_net.bias.data += 0.5
    for duplicate in copies:
        np.testing.assert_array_equal(duplicate.predict(obs, deterministic=True)[0], expected)


def test_predict_takes_and_refuses_what_sb3_does():
    model = make(LagrangianPPO)
    assert model.predict([0.5, 0.5])[0].shape == (2,)
    for bad, message in [(np.ones(3), "shape"), ((np.ones(2), {}), "tuple"), (np.full(2, np.nan), "NaN")]:
        with pytest.raises(ValueError, match=message):
            model.predict(bad)
    for outside in (-1, 4):
        with pytest.raises(ValueError, match="Discrete"):
            make(LagrangianPPO, CHOICES[0]).predict(outside)


def test_an_image_in_a_dict_falls_back():
    model = make(LagrangianPPO, spaces.Dict({"image": spaces.Box(0, 255, (1, 36, 36), np.uint8)}))
    assert model.code_path == "sb3: it uses NatureCNN"


def test_another_parents_methods_are_not_skipped():
    class Cautious(PPO):
        def predict(self, *args):
            return "cautious", None

    model = make(type("Both", (LagrangianPPO, Cautious), {}))
    assert (model.predict(np.ones(2))[0], "Cautious" in model.code_path) == ("cautious", True)
