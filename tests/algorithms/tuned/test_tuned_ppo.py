import copy
from collections import UserList

import numpy as np
import pytest
import torch
from gymnasium import spaces
from numba.extending import is_jitted
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnvWrapper
from torch import nn
from toy_envs import Scripted, Wanderer

from sb3_constraints import LagrangianPPO, networks
from sb3_constraints.algorithms.tuned import update

BASE = {"n_steps": 32, "batch_size": 16, "n_epochs": 3, "learning_rate": 3e-3, "seed": 0, "device": "cpu"}
ACTIONS = [spaces.Box(-1, 1, (2,)), spaces.Discrete(3)]
OPTIONS = [
    {},
    {"policy_kwargs": {"net_arch": {"pi": [8], "vf": [16, 4, 8]}, "activation_fn": nn.ReLU}},
    {"policy_kwargs": {"net_arch": [], "log_std_init": -1, "share_features_extractor": False}},
    {"policy_kwargs": {"optimizer_kwargs": {"betas": (0.8, 0.9), "eps": 1e-3}}},
    {"ent_coef": 0.1, "vf_coef": 0.9, "max_grad_norm": 100},
    {"clip_range_vf": 0.05, "clip_range": 0.05},
    {"learning_rate": lambda left: 1e-3 + left * 1e-2, "clip_range": lambda left: 0.1 + left},
    {"target_kl": 1e-3},
    {"normalize_advantage": False},
    {"batch_size": 21},  # leaves a last batch of one
]


def weights(model):
    return model.policy.parameters_to_vector()


def make(algorithm=LagrangianPPO, action_space=None, **options):
    if algorithm is LagrangianPPO:
        options["cost_limit"] = {}
    return algorithm("MlpPolicy", make_vec_env(lambda: Wanderer(action_space), 2), **BASE | options)


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch")
@pytest.mark.parametrize("action_space", ACTIONS)
@pytest.mark.parametrize("options", OPTIONS)
def test_an_update_matches_sb3_on_the_same_buffer(action_space, options):
    reference = make(PPO, action_space, **options).learn(64)
    ours = make(LagrangianPPO, action_space, **options).learn(64)
    ours.set_parameters(copy.deepcopy(reference.get_parameters()))
    ours.rollout_buffer = copy.deepcopy(reference.rollout_buffer)
    for model in (reference, ours):
        model._current_progress_remaining = 0.5
        np.random.seed(1)
        model.train()

    assert ours.code_path == "numpy"
    for actual, expected in zip(ours.policy.parameters(), reference.policy.parameters()):
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)
        torch.testing.assert_close(ours.policy.optimizer.state[actual], reference.policy.optimizer.state[expected])
        if "target_kl" not in options:
            torch.testing.assert_close(actual.grad, expected.grad, atol=2e-5, rtol=1e-4)
    logged = {key: value for key, value in ours.logger.name_to_value.items() if key != "train/code_path"}
    assert logged == pytest.approx(dict(reference.logger.name_to_value), abs=1e-5, rel=1e-4)


@pytest.mark.parametrize("action_space", [*ACTIONS, spaces.Box(-1, 1, (2, 2))])
@pytest.mark.parametrize(
    "observation_space", [spaces.Box(-1, 1, (2, 3), np.float64), spaces.Box(0, 255, (1, 4, 4), np.uint8)]
)
def test_a_whole_run_follows_ppo_and_one_seed_gives_one_result(action_space, observation_space):
    def run(algorithm, **options):
        env = Scripted(observation_space=copy.deepcopy(observation_space), action_space=action_space)
        return weights(algorithm("MlpPolicy", env, **BASE | {"learning_rate": 3e-4}, **options).learn(96))

    ours = run(LagrangianPPO, cost_limit={})
    np.testing.assert_array_equal(ours, run(LagrangianPPO, cost_limit={}))
    np.testing.assert_allclose(ours, run(PPO), atol=1e-5)


def test_callbacks_see_the_torch_policy_and_their_changes_take_effect_at_once():
    model, checked = make(), []

    def meddle(local, _):
        assert type(model.policy) is ActorCriticPolicy
        values, log_probs, _ = model.policy.evaluate_actions(local["obs_tensor"], torch.as_tensor(local["actions"]))
        torch.testing.assert_close((local["values"], local["log_probs"]), (values, log_probs))
        checked.append(True)
        if len(checked) % 2:
            model.policy.load_from_vector(weights(model) + 0.01)  # replaces the storage
        else:
            model.policy.log_std.data -= 0.05
        return True

    model.learn(64, meddle)
    assert len(checked) == 32


def test_infos_are_still_copied_when_the_env_reuses_an_array():
    shared, kept = np.zeros(1), []
    env = Scripted(lambda step: {"array": np.add(shared, 1, shared)})
    LagrangianPPO("MlpPolicy", env, cost_limit={}, **BASE).learn(32, lambda local, _: not kept.extend(local["infos"]))
    assert [info["array"][0] for info in kept] == list(range(1, 33))


def test_an_error_in_the_env_leaves_the_model_whole():
    model = LagrangianPPO("MlpPolicy", Scripted(lambda step: 1 / 0), **BASE)
    with pytest.raises(ZeroDivisionError):
        model.learn(32)
    assert (type(model.policy), type(model.rollout_buffer)) == (ActorCriticPolicy, RolloutBuffer)


def test_a_nan_observation_is_an_error_and_spares_the_weights():
    model = make()
    before = weights(model)
    with pytest.raises(ValueError, match="NaN"):
        model.learn(64, lambda local, _: local["new_obs"].fill(np.nan) is None)
    np.testing.assert_array_equal(weights(model), before)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "layer subclass": lambda policy: setattr(policy.value_net, "__class__", Doubled),
    "policy subclass": lambda policy: setattr(policy, "__class__", type("Custom", (ActorCriticPolicy,), {})),
    "other activation": lambda policy: policy.mlp_extractor.policy_net.__setitem__(1, nn.ELU()),
    "mixed activations": lambda policy: policy.mlp_extractor.policy_net.__setitem__(1, nn.ReLU()),
    "added layer": lambda policy: policy.mlp_extractor.policy_net.append(nn.Tanh()),
    "replaced layer": lambda policy: setattr(policy, "value_net", nn.Linear(64, 1)),
    "shared trunk": lambda policy: setattr(policy.mlp_extractor, "value_net", policy.mlp_extractor.policy_net),
    "frozen": lambda policy: policy.log_std.requires_grad_(False),
    "forward hook": lambda policy: policy.value_net.register_forward_hook(lambda module, x, y: 2 * y),
    "gradient hook": lambda policy: policy.log_std.register_hook(lambda gradient: 0 * gradient),
    "backward hook": lambda policy: policy.value_net.register_full_backward_pre_hook(lambda module, g: (2 * g[0],)),
    "optimiser hook": lambda policy: policy.optimizer.register_step_post_hook(lambda *_: policy.log_std.data.zero_()),
    "patched method": lambda policy: setattr(policy.mlp_extractor, "forward_critic", lambda x: x[:, :1].repeat(1, 64)),
    "other optimiser": lambda policy: setattr(policy, "optimizer", torch.optim.AdamW(policy.parameters())),
    "weight decay": lambda policy: policy.optimizer.param_groups[0].update(weight_decay=0.1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_policy_is_trained_by_sb3s_own_code(change):
    results = []
    for algorithm in (PPO, LagrangianPPO):
        model = make(algorithm)
        CHANGES[change](model.policy)
        results.append(weights(model.learn(64)))
    assert model.code_path.startswith("sb3: ")
    np.testing.assert_array_equal(*results)


def test_an_env_may_ask_the_model_as_in_self_play():
    def run(algorithm, **options):
        env = Scripted(lambda step: {"opponent": model.predict(np.zeros(2, np.float32))[0]})
        model = algorithm("MlpPolicy", env, **BASE, **options)
        return weights(model.learn(64))

    np.testing.assert_allclose(run(LagrangianPPO, cost_limit={}), run(PPO), atol=1e-4)


def test_callbacks_get_the_locals_of_sb3s_loop():
    class Reader(BaseCallback):
        def _on_step(self):
            names = ("n_steps", "n_rollout_steps", "obs_tensor", "actions", "clipped_actions", "values", "log_probs")
            self.model.seen.append({name: copy.copy(self.locals[name]) for name in (*names, "new_obs", "dones")})
            assert self.locals["self"].env is self.locals["env"]
            assert self.locals["rollout_buffer"].pos == self.locals["n_steps"]
            return True

        def _on_rollout_end(self):
            self.model.seen.append({name: self.locals[name] for name in ("n_steps", "values", "dones")})

    records = []
    for algorithm in (LagrangianPPO, PPO):
        model = make(algorithm)
        model.seen = []
        records.append(model.learn(64, Reader()).seen)
    torch.testing.assert_close(*records)


def test_a_hook_added_in_mid_rollout_acts_from_the_next_step():
    model = make()

    def add_hook(local, _):
        if local["n_steps"] == 9:
            model.policy.value_net.register_forward_hook(lambda module, x, y: 0 * y + 7)
        return local["n_steps"] < 20

    values = model.learn(64, add_hook).rollout_buffer.values
    assert (values[:10] != 7).all()
    assert (values[10:20] == 7).all()


def test_lazy_infos_are_made_only_where_an_episode_ends():
    asked = []

    class Infos(UserList):
        def __getitem__(self, index):
            asked.append("episode" in self.data[index])
            return self.data[index]

    class Lazy(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            *rest, infos = self.venv.step_wait()
            return *rest, Infos(infos)

    model = LagrangianPPO("MlpPolicy", Lazy(make_vec_env(Wanderer, 2)), cost_limit={}, **BASE).learn(64)
    np.testing.assert_array_equal(weights(model), weights(make().learn(64)))
    # The cost ledger also looks at an episode's first step, which some simulators spend on the reset.
    assert asked.count(False) <= len(model.ep_info_buffer) <= asked.count(True)
    assert len(model.ep_info_buffer) > 0


@pytest.mark.parametrize("action_space", [*ACTIONS, spaces.MultiBinary(2)])
def test_nothing_is_compiled_once_the_env_has_been_reset(action_space):
    kernels = [
        value
        for module in (networks.kernels, networks.distributions, update)
        for value in vars(module).values()
        if is_jitted(value)
    ]
    model = make(action_space=action_space, ent_coef=1, vf_coef=1, max_grad_norm=1, clip_range_vf=1).learn(0)
    before = [kernel.signatures for kernel in kernels]
    model.learn(64).predict(np.zeros(3), deterministic=True)
    assert [kernel.signatures for kernel in kernels] == before
