"""The two ways to ask a policy for actions and values. Both take and give NumPy arrays."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import obs_as_tensor

from sb3_constraints.algorithms.tuned.stock import StockPolicy
from sb3_constraints.networks.distributions import Gaussian


class NumpyPolicy:
    """Computes what a stock policy would, from the same memory and the same random stream."""

    squash_output = False
    predict: Any = BasePolicy.predict

    def __init__(self, stock: StockPolicy, n_envs: int) -> None:
        self._stock = stock
        self._addresses = [parameter.data_ptr() for parameter in stock.parameters]
        self._actor, self._critic, self._distribution = stock.networks([p.detach().numpy() for p in stock.parameters])
        noise = th.empty(n_envs, len(self._actor.parameters[-1]), dtype=th.float32)
        self._draw_noise = noise.normal_ if isinstance(self._distribution, Gaussian) else noise.exponential_
        self._noise = noise.numpy()
        self._action_shape = (n_envs, *(stock.policy.action_space.shape or ()))
        self.action_space = stock.policy.action_space
        self.obs_to_tensor = stock.policy.obs_to_tensor

    def stands_for(self, policy: BasePolicy) -> bool:
        """False once the policy is another, or its weights have moved. Changes in place are seen anyway."""
        return policy is self._stock.policy and self._addresses == [p.data_ptr() for p in self._stock.parameters]

    def act(self, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sampled actions, values and log-probabilities."""
        features = self._stock.features(observations)
        self._draw_noise()
        actions, log_probs = self._distribution.sample(self._actor.forward(features), self._noise)
        return actions.reshape(self._action_shape), self._critic.forward(features), log_probs

    def values(self, observations: np.ndarray) -> np.ndarray:
        return self._critic.forward(self._stock.features(observations))

    def set_training_mode(self, mode: bool) -> None:
        """Stock layers act the same in both modes."""

    def _predict(self, observations: th.Tensor, deterministic: bool) -> th.Tensor:
        if not deterministic:
            return th.from_numpy(self.act(observations.numpy())[0])
        output = self._actor.forward(self._stock.features(observations.numpy()))
        return th.from_numpy(output if isinstance(self._distribution, Gaussian) else output.argmax(1))


class TorchPolicy:
    """Any other policy."""

    def __init__(self, policy: Any) -> None:
        self._policy = policy

    def stands_for(self, policy: BasePolicy) -> bool:
        return policy is self._policy

    @th.no_grad()
    def act(self, observations: Any) -> tuple[np.ndarray, ...]:
        return tuple(part.cpu().numpy() for part in self._policy(obs_as_tensor(observations, self._policy.device)))

    @th.no_grad()
    def values(self, observations: Any) -> np.ndarray:
        return self._policy.predict_values(obs_as_tensor(observations, self._policy.device)).cpu().numpy()
