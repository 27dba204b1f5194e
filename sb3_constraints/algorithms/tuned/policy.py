"""The two ways to ask an actor-critic policy for actions and values. Both take and give NumPy arrays."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.maskable import distributions as maskable
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy, MaskableMultiInputActorCriticPolicy
from stable_baselines3.common import distributions as plain
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.common.utils import obs_as_tensor
from torch import nn

from sb3_constraints.algorithms.tuned import stock
from sb3_constraints.algorithms.tuned.features import as_batch, read_encoder
from sb3_constraints.core.errors import InputError
from sb3_constraints.networks.distributions import NO_MASKS, Bernoulli, Categorical, Distribution, Gaussian
from sb3_constraints.networks.kernels import has_nan
from sb3_constraints.networks.mlp import Mlp

_POLICIES = (
    ActorCriticPolicy,
    MultiInputActorCriticPolicy,
    MaskableActorCriticPolicy,
    MaskableMultiInputActorCriticPolicy,
)
_ONE_CHOICE = (plain.CategoricalDistribution, maskable.MaskableCategoricalDistribution)
_SEVERAL_CHOICES = (
    plain.MultiCategoricalDistribution,
    maskable.MaskableMultiCategoricalDistribution,
    maskable.MaskableBernoulliDistribution,
)
_DISTRIBUTIONS = (plain.DiagGaussianDistribution, plain.BernoulliDistribution, *_ONE_CHOICE, *_SEVERAL_CHOICES)


def read_policy(policy: Any, barred: str | None) -> "TunedPolicy | TorchPolicy":
    """The tuned way if it computes just what ``policy`` does. Either holds while its ``snapshot`` does."""
    try:
        return TorchPolicy(policy, barred) if barred else TunedPolicy(policy)
    except stock.NotStock as reason:
        return TorchPolicy(policy, str(reason))


class _Reading:
    snapshot: stock.Snapshot

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A copy of the model gets None, and reads its own policy.
        return type(None), ()


class TunedPolicy(_Reading):
    """Computes what a stock policy would, from the same memory and the same random stream."""

    def __init__(self, policy: Any) -> None:
        stock.require_type(policy, *_POLICIES)
        stock.require_type(policy.action_dist, *_DISTRIBUTIONS)
        stock.require_unpatched(policy.action_dist)
        stock.require_type(policy.mlp_extractor, MlpExtractor)
        actor_layers, critic_layers = policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net
        stock.require_type(actor_layers, nn.Sequential)
        stock.require_type(critic_layers, nn.Sequential)
        extractors = (policy.features_extractor, policy.pi_features_extractor, policy.vf_features_extractor)
        self.encode = read_encoder(policy, *extractors)
        actor, self._actor_activation = stock.read_network([*actor_layers, policy.action_net])
        critic, self._critic_activation = stock.read_network([*critic_layers, policy.value_net])
        log_std = [policy.log_std] if type(policy.action_dist) is plain.DiagGaussianDistribution else []
        stock.require_readable(log_std)
        stock.require_plain_forward(policy)
        self._policy, self._ends = policy, (len(actor), len(actor) + len(critic))
        self.parameters = actor + critic + log_std
        self._actor, self._critic, self._distribution = self.networks([p.detach().numpy() for p in self.parameters])
        if policy.squash_output or (self._actor.sizes[-1], self._critic.sizes[-1]) != (self._distribution.size, 1):
            raise stock.NotStock("its outputs were changed")
        self.snapshot = stock.Snapshot(policy)
        self._action_shape = (-1, *policy.action_space.shape)
        self._noise = np.empty(0, np.float32)
        self._draws: list[Any] = []
        # A batch of no rows compiles the kernels now, and not in mid-episode.
        outputs, masks = self._outputs(np.empty((0, self._actor.sizes[0])), None)
        self._distribution.sample(outputs, self._noise, masks)

    def networks(self, arrays: list[np.ndarray], gradients: Any = (None,)) -> tuple[Mlp, Mlp, Distribution]:
        """The actor, critic and action distribution on ``arrays``, which stand for ``parameters``."""
        actor, critic, log_std = self.split(arrays)
        source = self._policy.action_dist
        distribution: Distribution
        if log_std:
            distribution = Gaussian(log_std[0], gradients[-1])
        elif type(source) is plain.BernoulliDistribution:
            distribution = Bernoulli(source.action_dims)
        else:
            distribution = Categorical([source.action_dim] if type(source) in _ONE_CHOICE else source.action_dims)
        return Mlp(actor, self._actor_activation), Mlp(critic, self._critic_activation), distribution

    def split(self, arrays: list[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray], list[np.ndarray]]:
        """The actor's part, the critic's and ``log_std``'s."""
        return arrays[: self._ends[0]], arrays[self._ends[0] : self._ends[1]], arrays[self._ends[1] :]

    def act(self, observations: Any, masks: Any = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sampled actions, values and log-probabilities."""
        features = self.encode(observations)
        outputs, masks = self._outputs(features, masks)
        actions, log_probs = self._distribution.sample(outputs, self._draw_noise(outputs), masks)
        return actions.reshape(self._action_shape), self._critic.forward(features), log_probs

    def values(self, observations: Any) -> np.ndarray:
        return self._critic.forward(self.encode(observations))

    def predict(self, observation: Any, deterministic: bool, masks: Any = None) -> np.ndarray | None:
        """The actions of ``policy.predict``. None if the observation's form is one to leave to that."""
        if (given := as_batch(observation, self._policy.observation_space)) is None:
            return None
        if self._policy.training:
            self._policy.set_training_mode(False)
        outputs, masks = self._outputs(self.encode(given[0]), masks)
        if deterministic:
            actions = self._distribution.mode(outputs, masks)
        else:
            actions, _ = self._distribution.sample(outputs, self._draw_noise(outputs), masks)
        actions = actions.reshape(self._action_shape if given[1] else self._action_shape[1:])
        return clip_actions(actions, self._policy.action_space) if type(self._distribution) is Gaussian else actions

    def _outputs(self, features: np.ndarray, masks: Any) -> tuple[np.ndarray, np.ndarray]:
        outputs = self._actor.forward(features)
        if has_nan(outputs):
            raise InputError(
                "The policy's output is NaN, so it has no action. Check the env's observations with VecCheckNan."
            )
        return outputs, NO_MASKS if masks is None else np.array(masks, bool, order="C").reshape(outputs.shape)

    def _draw_noise(self, outputs: np.ndarray) -> np.ndarray:
        """The numbers that torch's distribution would draw, in as many calls."""
        if self._noise.size != outputs.size:
            noise = th.empty(outputs.size, dtype=th.float32, device="cpu")
            self._noise, distribution = noise.numpy(), self._distribution
            if type(distribution) is Categorical:
                edges = (len(outputs) * distribution.edges).tolist()
                self._draws = [noise[start:end].exponential_ for start, end in pairwise(edges)]
            else:
                self._draws = [noise.normal_ if type(distribution) is Gaussian else noise.uniform_]
        for draw in self._draws:
            draw()
        return self._noise


class TorchPolicy(_Reading):
    """Any other policy."""

    def __init__(self, policy: Any, reason: str) -> None:
        self.reason = reason
        self.snapshot = stock.Snapshot(policy)
        self._policy = policy

    @th.no_grad()
    def act(self, observations: Any, masks: Any = None) -> tuple[np.ndarray, ...]:
        masking = {} if masks is None else {"action_masks": masks}
        parts = self._policy(obs_as_tensor(observations, self._policy.device), **masking)
        return tuple(part.cpu().numpy() for part in parts)

    @th.no_grad()
    def values(self, observations: Any) -> np.ndarray:
        return self._policy.predict_values(obs_as_tensor(observations, self._policy.device)).cpu().numpy()

    def predict(self, observation: Any, deterministic: bool, masks: Any = None) -> None:
        """Left to ``policy.predict``."""


def clip_actions(actions: np.ndarray, space: Any) -> np.ndarray:
    """``np.clip`` to a Box, at a third of its price."""
    return np.minimum(np.maximum(actions, space.low), space.high)
