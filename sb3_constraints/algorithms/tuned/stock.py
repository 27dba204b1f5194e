"""Deciding whether a policy is exactly the stock one, and reading its weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from torch import nn

from sb3_constraints.networks.distributions import Categorical, Gaussian
from sb3_constraints.networks.mlp import Activation, Mlp

_ACTIVATIONS: dict[type, Activation] = {nn.Tanh: "tanh", nn.ReLU: "relu"}
_FLOAT32 = np.dtype(np.float32)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_ADAM_VARIANTS = ("weight_decay", "amsgrad", "maximize", "capturable", "differentiable", "fused")


class NotStock(Exception):
    """The model needs SB3's own code. The message says why."""


@dataclass
class StockPolicy:
    """The parameters of a stock MLP policy, in the order actor, critic, ``log_std``."""

    policy: ActorCriticPolicy
    parameters: list[nn.Parameter]
    n_actor: int
    n_critic: int
    activation: Activation

    def networks(
        self, arrays: list[np.ndarray], gradients: list[np.ndarray] | None = None
    ) -> tuple[Mlp, Mlp, Gaussian | Categorical]:
        """The actor, critic and action distribution on ``arrays``, which stand for ``parameters``."""
        actor, critic, log_std = self.split(arrays)
        distribution = Gaussian(log_std[0], gradients[-1] if gradients else None) if log_std else Categorical()
        return Mlp(actor, self.activation), Mlp(critic, self.activation), distribution

    def split(self, arrays: list[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray], list[np.ndarray]]:
        end = self.n_actor + self.n_critic
        return arrays[: self.n_actor], arrays[self.n_actor : end], arrays[end:]

    @cached_property
    def _observations_are_features(self) -> bool:
        space = self.policy.observation_space
        return isinstance(space, spaces.Box) and not is_image_space(space)

    def features(self, observations: np.ndarray) -> np.ndarray:
        """The networks' float32 input for a batch of observations."""
        if observations.dtype is _FLOAT32 and observations.ndim == 2 and self._observations_are_features:
            return observations
        n_rows = len(observations)
        if not self._observations_are_features:
            policy = self.policy
            tensor: Any = preprocess_obs(th.as_tensor(observations), policy.observation_space, policy.normalize_images)
            observations = tensor.numpy()
        if observations.ndim != 2:
            observations = observations.reshape(n_rows, -1)
        return observations.astype(np.float32, copy=False)


def read_stock_policy(policy: Any) -> StockPolicy:
    """Raise :class:`NotStock` unless NumPy would compute just what this policy and its optimiser do."""
    _require_type(policy, ActorCriticPolicy)
    _require_type(policy.action_dist, DiagGaussianDistribution, CategoricalDistribution)
    _require_type(policy.mlp_extractor, MlpExtractor)
    for extractor in {policy.features_extractor, policy.pi_features_extractor, policy.vf_features_extractor}:
        _require_type(extractor, FlattenExtractor)
        _require_type(extractor.flatten, nn.Flatten)
    actor, actor_activations = _read_network(policy.mlp_extractor.policy_net, policy.action_net)
    critic, critic_activations = _read_network(policy.mlp_extractor.value_net, policy.value_net)
    activations = actor_activations | critic_activations or {"tanh"}
    if len(activations) > 1:
        raise NotStock("it mixes activations")
    parameters = actor + critic + ([policy.log_std] if type(policy.action_dist) is DiagGaussianDistribution else [])
    for parameter in parameters:
        if type(parameter) is not nn.Parameter or not parameter.requires_grad:
            raise NotStock("a parameter is frozen or missing")
        if not parameter.is_cpu or parameter.dtype != th.float32:
            raise NotStock("it is not float32 on the CPU")
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise NotStock("a parameter has a hook")
    for module in policy.modules():
        if any(getattr(module, hooks) or getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS):
            raise NotStock("a layer has a hook")
        _require_no_patched_method(module)
    _require_no_patched_method(policy.action_dist)
    _check_optimizer(policy, parameters)
    return StockPolicy(policy, parameters, len(actor), len(critic), activations.pop())


def _read_network(hidden: Any, head: Any) -> tuple[list[nn.Parameter], set[Activation]]:
    _require_type(hidden, nn.Sequential)
    layers = [*hidden, head]
    if len(layers) % 2 == 0:
        raise NotStock("a layer was added or removed")
    for linear in layers[::2]:
        _require_type(linear, nn.Linear)
    for activation in layers[1::2]:
        _require_type(activation, *_ACTIVATIONS)
    parameters = [parameter for linear in layers[::2] for parameter in (linear.weight, linear.bias)]
    return parameters, {_ACTIVATIONS[type(activation)] for activation in layers[1::2]}


def _check_optimizer(policy: ActorCriticPolicy, parameters: list[nn.Parameter]) -> None:
    optimizer = policy.optimizer
    _require_type(optimizer, th.optim.Adam)
    _require_no_patched_method(optimizer)
    group, *other_groups = optimizer.param_groups
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if other_groups or hooked or any(group.get(variant) for variant in _ADAM_VARIANTS):
        raise NotStock("its optimiser is not plain Adam")
    identities = sorted(map(id, parameters))
    if not identities == sorted(map(id, group["params"])) == sorted(map(id, policy.parameters())):
        raise NotStock("its parameters are shared, added or not all optimised")
    if len({float(optimizer.state.get(parameter, {}).get("step", 0)) for parameter in parameters}) > 1:
        raise NotStock("its parameters have had different numbers of updates")


def _require_type(part: Any, *types: type) -> None:
    if type(part) not in types:
        raise NotStock(f"it uses {type(part).__name__}")


def _require_no_patched_method(part: Any) -> None:
    if any(callable(value) and hasattr(type(part), name) for name, value in vars(part).items()):
        raise NotStock(f"a method of its {type(part).__name__} was replaced")
