"""The tuned path of SAC and TQC, against their own ``train`` and ``predict``."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import TQC
from sb3_contrib.common.utils import quantile_huber_loss as torch_quantile_huber_loss
from stable_baselines3 import SAC
from stable_baselines3.common import base_class
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from toy_envs import Scripted, Wanderer

from sb3_constraints import LagrangianSAC, LagrangianTQC
from sb3_constraints.algorithms.tuned.sac import TunedSACMixin
from sb3_constraints.networks.quantiles import quantile_huber_loss

PARTS = spaces.Dict(a=spaces.Box(-1, 1, (2, 2), np.float64), b=spaces.Discrete(3), c=spaces.MultiBinary(2))
LOPSIDED = spaces.Box(np.float32([[0, -3]]), np.float32([[1, 7]]))
both = pytest.mark.parametrize("algorithm", [LagrangianSAC, LagrangianTQC])


def build(algorithm=LagrangianSAC, env=Wanderer, n_envs=1, normalize=False, network=None, **options):
    venv = make_vec_env(env, n_envs, seed=0)
    policy = "MultiInputPolicy" if isinstance(venv.observation_space, spaces.Dict) else "MlpPolicy"
    penalty = {"cost_limit": 1, "multiplier": "fixed", "multiplier_kwargs": {"initial": 0.7}}
    options = {"learning_starts": 40, "batch_size": 24, "buffer_size": 50, "seed": 0, "tau": 0.1} | options
    options |= {"policy_kwargs": {"net_arch": [16, 12]} | (network or {})} | (
        penalty if hasattr(algorithm, "multipliers") else {}
    )
    return algorithm(policy, VecNormalize(venv) if normalize else venv, **options)


def state_of(model):
    """Every number that training changes, by name."""
    state = {"log_ent_coef": model.log_ent_coef} if model.ent_coef_optimizer else {}
    for name, part in model.get_parameters().items():
        if "state" in part:
            part = {f"{i}.{key}": value for i, entries in part["state"].items() for key, value in entries.items()}
        state |= {f"{name}.{key}": value for key, value in part.items()}
    return {name: value.detach().numpy().copy() for name, value in state.items()}


def assert_alike(tuned, parent, tolerance=1e-4):
    ours, theirs = state_of(tuned), state_of(parent)
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        np.testing.assert_allclose(ours[name], expected, atol=tolerance * np.abs(expected).max(), rtol=0, err_msg=name)


SETTINGS = {
    "default": {},
    "n-step, normalised": {"n_steps": 3, "n_envs": 2, "normalize": True},
    "dict": {"env": lambda: Scripted(observation_space=PARTS, action_space=LOPSIDED)},
    "discrete observations": {"env": lambda: Scripted(observation_space=spaces.Discrete(5))},
    "fixed entropy weight": {"ent_coef": 0.3, "gamma": 0.9, "learning_rate": lambda progress: 1e-3 * (1 + progress)},
    "several steps": {"gradient_steps": 3, "target_update_interval": 2, "ent_coef": "auto_0.1", "target_entropy": 1},
    "three tanh critics": {"network": {"n_critics": 3, "activation_fn": nn.Tanh, "share_features_extractor": True}},
    # With bounded observations, since 1 − tanh² of a large input is all rounding, in torch too.
    "linear actor, one critic": {"env": Scripted, "network": {"net_arch": {"pi": [], "qf": [9, 8, 7]}, "n_critics": 1}},
    "other Adam": {"network": {"optimizer_kwargs": {"betas": (0.5, 0.9), "eps": 1e-4}}},
    "small buffer": {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
    "action noise": {"action_noise": NormalActionNoise(np.zeros(2), np.ones(2))},
}


@both
@pytest.mark.parametrize("options", SETTINGS.values(), ids=SETTINGS)
def test_updates_and_logs_are_the_parents(algorithm, options):
    tuned, parent = (build(algorithm, fast=fast, **options).learn(44, log_interval=None) for fast in (True, False))
    assert (tuned.code_path, parent.code_path) == ("numpy", "sb3: fast=False")
    assert tuned._n_updates == parent._n_updates > 1
    assert_alike(tuned, parent)
    logged, expected = (dict(model.logger.name_to_value) for model in (tuned, parent))
    assert (logged.pop("train/code_path"), expected.pop("train/code_path")) == (tuned.code_path, parent.code_path)
    assert logged == pytest.approx(expected, rel=1e-4, abs=1e-6, nan_ok=True)


def test_it_serves_plain_sac_and_is_then_sb3_itself():
    class TunedSAC(TunedSACMixin, SAC):
        pass

    tuned = build(TunedSAC, n_steps=2).learn(44)
    assert tuned.code_path == "numpy"
    assert_alike(tuned, build(SAC, n_steps=2).learn(44))


def test_the_quantile_loss_and_its_gradient_are_sb3_contribs():
    quantiles, targets = (3 * th.randn(37, size, generator=th.Generator().manual_seed(size)) for size in (5, 8))
    expected = torch_quantile_huber_loss(quantiles.requires_grad_(), targets, sum_over_quantiles=False) * 37 * 5 * 8
    expected.backward()
    loss, gradient = quantile_huber_loss(quantiles.detach().numpy(), targets.numpy())
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, quantiles.grad, atol=1e-5)


def keep_log_std_at_its_limits(model):
    model.actor.log_std.bias.data[:] = th.tensor([3.0, -30.0])
    model.actor.mu.weight.data[1] = model.actor.mu.bias.data[1] = 0  # or torch's (u − μ) / σ is all rounding


def reset_moments(model):
    model.critic.optimizer.state.clear()


def replace_layer(model):
    model.actor.mu = nn.Linear(12, 2)
    model.actor.optimizer = th.optim.Adam(model.actor.parameters(), eps=1e-5)


def replace_weights(model):
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(model.critic.parameters()) / 2, model.critic.parameters()
    )


def restart_one_parameter(model):
    model.actor.optimizer.state[model.actor.mu.bias]["step"].zero_()


CHANGES = {
    "weights in place": (True, lambda model: model.critic.qf0[0].weight.data.mul_(2)),
    "new weights": (True, replace_weights),
    "new target": (True, lambda model: setattr(model.critic_target.qf1[4].bias, "data", th.full((1,), -9.0))),
    "new layer": (True, replace_layer),
    "new entropy weight": (True, lambda model: setattr(model.log_ent_coef, "data", th.tensor([-2.0]))),
    "set_parameters": (True, lambda model: model.set_parameters(build(SAC, seed=1).learn(42).get_parameters())),
    "reset moments": (True, reset_moments),
    "other betas": (True, lambda model: model.actor.optimizer.param_groups[0].update(betas=(0.1, 0.5))),
    "other tau": (True, lambda model: setattr(model, "tau", 0.5)),
    "own sampling": (True, lambda model: setattr(model.replay_buffer, "sample", halved(model.replay_buffer.sample))),
    "fast off": (False, lambda model: setattr(model, "fast", False)),
    "frozen": (False, lambda model: model.actor.mu.weight.requires_grad_(False)),
    "forward hook": (False, lambda model: model.critic_target.qf0.register_forward_hook(lambda *io: io[2] - 5)),
    "backward hook": (False, lambda model: model.actor.mu.register_full_backward_hook(lambda _, g, __: (-g[0],))),
    "gradient hook": (False, lambda model: model.critic.qf1[0].bias.register_hook(lambda gradient: -gradient)),
    "step hook": (False, lambda model: model.actor.optimizer.register_step_pre_hook(lambda o, *_: o.zero_grad())),
    "weight decay": (False, lambda model: model.critic.optimizer.param_groups[0].update(weight_decay=9.0)),
    "other optimiser": (False, lambda m: setattr(m.critic, "optimizer", th.optim.SGD(m.critic.parameters()))),
    "other activation": (False, lambda model: model.critic.qf0.__setitem__(1, nn.ELU())),
    "fewer critics": (False, lambda model: model.critic.q_networks.pop()),
    "other target": (False, lambda model: setattr(model, "critic_target", model.critic)),
    "uneven steps": (False, restart_one_parameter),
}


def halved(sample):
    def halve(*args, **kwargs):
        batch = sample(*args, **kwargs)
        return batch._replace(rewards=batch.rewards / 2)

    return halve


@pytest.mark.parametrize(("stays_tuned", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_between_two_updates_takes_effect_at_once(stays_tuned, change):
    def run(fast):
        def callback(variables, _):
            if model.num_timesteps == 43:
                change(model)
            return True

        return (model := build(fast=fast)).learn(45, callback)

    tuned = run(True)
    assert (tuned.logger.name_to_value["train/code_path"] == "numpy") == (tuned.code_path == "numpy") == stays_tuned
    assert_alike(tuned, run(False))


def test_a_clipped_log_std_gets_no_gradient():
    def run(fast):
        keep_log_std_at_its_limits(model := build(fast=fast, ent_coef=0.0))
        return model.learn(41)

    tuned = run(True)
    assert tuned.actor.log_std.bias.tolist() == [3, -30]
    assert_alike(tuned, run(False), 1e-3)


def test_it_goes_on_from_sb3s_updates_and_returns_once_it_can():
    def run(fast):
        model = build(fast=fast).learn(42)
        hook = model.actor.register_forward_hook(lambda *_: None)
        model.learn(2, reset_num_timesteps=False)
        hook.remove()
        return model.learn(2, reset_num_timesteps=False)

    tuned = run(True)
    assert tuned.logger.name_to_value["train/code_path"] == "numpy"
    assert_alike(tuned, run(False))


@pytest.mark.parametrize("options", [{"n_envs": 3, "train_freq": 2}, {"train_freq": (1, "episode")}])
def test_callbacks_noise_and_logs_see_what_they_see_in_sb3s_loop(options):
    class Recorder(BaseCallback):
        def _on_rollout_start(self):
            events.append(("start", self.num_timesteps))

        def _on_rollout_end(self):
            events.append(("end", self.model._episode_num, self.model._current_progress_remaining))

        def _on_step(self):
            names = ("num_collected_steps", "num_collected_episodes", "continue_training", "learning_starts")
            arrays = [self.locals[name] for name in ("actions", "buffer_actions", "new_obs", "rewards", "dones")]
            events.append((*map(self.locals.get, names), *np.concatenate(arrays, axis=None)))
            events.append((self.num_timesteps, *map(len, self.locals["infos"]), len(self.model.ep_info_buffer)))
            events.append((len(self.logger.name_to_value), self.locals["replay_buffer"].pos))
            return self.num_timesteps < 90

    runs = []
    for fast in (True, False):
        noise = OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))
        runs.append(events := [])
        model = build(fast=fast, action_noise=noise, **options).learn(200, Recorder(), log_interval=2)
    assert model.num_timesteps == 90 and model._n_updates > 2 and len(runs[0]) == len(runs[1])
    for tuned, parent in zip(*runs):
        assert tuned == pytest.approx(parent, abs=1e-4)


class Doubled(FlattenExtractor):
    def forward(self, observations):
        return 2 * observations


@pytest.mark.parametrize(
    "options",
    [
        {"use_sde": True},
        {"network": {"features_extractor_class": Doubled}},
        {"network": {"optimizer_class": th.optim.AdamW}},
        {"env": lambda: Scripted(observation_space=spaces.Dict(a=spaces.Box(0, 255, (1, 36, 36), np.uint8)))},
    ],
)
def test_anything_else_falls_back(options):
    tuned, parent = (build(fast=fast, **options).learn(41) for fast in (True, False))
    assert tuned.code_path.startswith("sb3: it")
    assert_alike(tuned, parent, 1e-6)


@pytest.mark.parametrize(("algorithm", "plain"), [(LagrangianSAC, SAC), (LagrangianTQC, TQC)])
def test_a_saved_model_holds_the_latest_update_and_resumes_alike(algorithm, plain, tmp_path):
    model = build(algorithm).learn(44)
    model.save(tmp_path / "model")
    assert_alike(plain.load(tmp_path / "model"), model, 0)
    tuned, parent = (algorithm.load(tmp_path / "model", Wanderer(), fast=fast).learn(43) for fast in (True, False))
    assert (tuned.code_path, parent.code_path) == ("numpy", "sb3: fast=False")
    assert_alike(tuned, parent)


def test_copies_share_nothing_with_the_original():
    model = build().learn(42)
    before, twin, policy = state_of(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model.actor.state_dict()))
    other = build()
    other.set_parameters(model.get_parameters())
    other.learn(43)
    twin.train(2, 8)
    assert twin.code_path == "numpy" and not th.equal(twin.actor.mu.bias, policy["mu.bias"])
    assert all(np.array_equal(value, before[name]) for name, value in state_of(model).items())


@both
@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (3,), np.float64), spaces.MultiDiscrete([2, 3]), PARTS])
@pytest.mark.parametrize("deterministic", [True, False])
def test_predict_is_the_policys(algorithm, space, deterministic):
    model = build(algorithm, lambda: Scripted(observation_space=space, action_space=LOPSIDED), n_envs=3)
    for obs in (space.sample(), model.env.reset()):
        th.manual_seed(1)
        actions, state = model.predict(obs, deterministic=deterministic)
        th.manual_seed(1)
        expected, _ = model.policy.predict(obs, deterministic=deterministic)
        assert (actions.shape, actions.dtype, state) == (expected.shape, expected.dtype, None)
        np.testing.assert_allclose(actions, expected, atol=1e-5)


@pytest.mark.parametrize("obs", [np.full(3, np.nan), np.zeros(4), (np.zeros(3), {})])
def test_predict_refuses_what_sb3_refuses(obs):
    with pytest.raises(ValueError):
        build().predict(obs)


@both
def test_a_reward_that_is_not_finite_stops_training_before_it_spoils_the_weights(algorithm):
    model = build(algorithm).learn(42)
    before = state_of(model)
    model.replay_buffer.rewards[::2] = np.nan
    with pytest.raises(ValueError, match="not finite"):
        model.train(1, 24)
    assert all(np.array_equal(value, before[name]) for name, value in state_of(model).items())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("width", "device"), [(256, "cpu"), (1024, "meta")])
def test_auto_takes_the_cpu_for_default_networks_and_the_accelerator_for_large_ones(width, device, monkeypatch):
    monkeypatch.setattr(base_class, "get_device", lambda _: th.device("meta"))
    model = build(env=lambda: gym.make("Pendulum-v1"), n_steps=3, batch_size=256, network={"net_arch": [width] * 2})
    assert model.device.type == model.policy.device.type == model.replay_buffer.device.type == device
    assert model.log_ent_coef.device.type == device and model.replay_buffer.n_steps == 3
