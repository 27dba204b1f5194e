"""SAC's and TQC's stock policy, as NumPy reads it."""

from typing import Any

import numpy as np
import torch as th
from sb3_contrib.tqc import policies as tqc
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.sac import policies as sac
from torch import nn

from sb3_constraints.algorithms.tuned import stock
from sb3_constraints.algorithms.tuned.features import as_batch, read_encoder
from sb3_constraints.networks.kernels import has_nan
from sb3_constraints.networks.mlp import Mlp
from sb3_constraints.networks.squashed_gaussian import SquashedGaussian


class SacPolicy:
    """Computes what the actor would, from the same memory and the same random stream, while ``snapshot`` holds.

    Raises :class:`~sb3_constraints.algorithms.tuned.stock.NotStock` for any policy but the stock MLP.
    """

    def __init__(self, policy: Any) -> None:
        stock.require_type(policy, sac.SACPolicy, sac.MultiInputPolicy, tqc.TQCPolicy, tqc.MultiInputPolicy)
        actor, critics = policy.actor, (policy.critic, policy.critic_target)
        stock.require_type(actor, sac.Actor, tqc.Actor)
        stock.require_type(actor.action_dist, SquashedDiagGaussianDistribution)
        stock.require_unpatched(actor.action_dist)
        stock.require_type(actor.latent_pi, nn.Sequential)
        for critic in critics:
            stock.require_type(critic, ContinuousCritic, tqc.Critic)
        self.encode = read_encoder(actor, *(part.features_extractor for part in (actor, *critics)))
        self.mean_parameters, self.activation = stock.read_network([*actor.latent_pi, actor.mu])
        self.log_std_parameters, _ = stock.read_network([*actor.latent_pi, actor.log_std])
        stock.require_plain_forward(policy)
        if not policy.squash_output:
            raise stock.NotStock("its outputs were changed")
        self._mean, self._log_std = (
            Mlp([parameter.detach().numpy() for parameter in parameters], self.activation)
            for parameters in (self.mean_parameters, self.log_std_parameters)
        )
        self._policy = policy
        self._distribution = self.distribution()
        self.snapshot = stock.Snapshot(policy)
        has_nan(np.empty((0, 0), np.float32))  # compiles now, not in mid-episode

    def distribution(self) -> SquashedGaussian:
        limits = sac if type(self._policy.actor) is sac.Actor else tqc
        return SquashedGaussian((limits.LOG_STD_MIN, limits.LOG_STD_MAX), self._policy.actor.action_dist.epsilon)

    def predict(self, observation: Any, deterministic: bool) -> np.ndarray | None:
        """The actions of ``policy.predict``. None leaves an unusual form of observation, or a NaN, to that."""
        if (given := as_batch(observation, self._policy.observation_space)) is None:
            return None
        features = self.encode(given[0])
        mean = self._mean.forward(features)
        if has_nan(mean):
            return None
        if deterministic:
            actions = np.tanh(mean)
        else:
            actions = self._distribution.act(mean, self._log_std.forward(features), normal_noise(mean.shape))
        space = self._policy.action_space
        return self._policy.unscale_action(actions.reshape((-1, *space.shape) if given[1] else space.shape))


def normal_noise(shape: tuple[int, ...]) -> np.ndarray:
    """What ``torch.distributions.Normal`` would draw."""
    return th.randn(shape, dtype=th.float32, device="cpu").numpy()
