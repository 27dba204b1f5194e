"""Stand-ins that let SB3's own rollout loop run on NumPy."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_constraints.algorithms.fast.stock import StockPolicy
from sb3_constraints.core.distributions import Gaussian
from sb3_constraints.core.shaping import discounted_sums


class NumpyPolicy:
    """Answers the rollout loop in the torch policy's place, from the same memory and the same random stream."""

    squash_output = False

    def __init__(self, stock: StockPolicy, n_envs: int) -> None:
        self.torch_policy = stock.policy
        self._stock = stock
        self._addresses: list[int] = []
        self.follow_weights()
        noise = th.empty(n_envs, len(self._actor.parameters[-1]), dtype=th.float32)
        self._draw_noise = noise.normal_ if isinstance(self._distribution, Gaussian) else noise.exponential_
        self._noise = noise.numpy()
        self._action_shape = (n_envs, *(stock.policy.action_space.shape or ()))
        self.set_training_mode = stock.policy.set_training_mode
        self.obs_to_tensor = stock.policy.obs_to_tensor

    def follow_weights(self) -> None:
        """Find the weights again if they have moved. Changes in place need no action."""
        addresses = [parameter.data_ptr() for parameter in self._stock.parameters]
        if addresses != self._addresses:
            self._addresses = addresses
            arrays = [parameter.detach().numpy() for parameter in self._stock.parameters]
            self._actor, self._critic, self._distribution = self._stock.networks(arrays)

    def __call__(self, observations: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        features = self._stock.features(observations.numpy())
        self._draw_noise()
        actions, log_probs = self._distribution.sample(self._actor.forward(features), self._noise)
        values = self._critic.forward(features)
        return th.from_numpy(actions.reshape(self._action_shape)), th.from_numpy(values), th.from_numpy(log_probs)

    def predict_values(self, observations: th.Tensor) -> th.Tensor:
        return th.from_numpy(self._critic.forward(self._stock.features(observations.numpy())))


class WithTorchPolicy:
    """Passes the rollout loop's calls on to a callback, with the model's real policy in place meanwhile."""

    def __init__(self, callback: BaseCallback, model: OnPolicyAlgorithm, stand_in: NumpyPolicy) -> None:
        self.update_locals = callback.update_locals
        self._callback = callback
        self._model: Any = model
        self._stand_in = stand_in

    def on_rollout_start(self) -> None:
        self._call(self._callback.on_rollout_start)

    def on_step(self) -> bool:
        return self._call(self._callback.on_step)

    def on_rollout_end(self) -> None:
        self._call(self._callback.on_rollout_end)

    def _call(self, event: Any) -> Any:
        if self._model.policy is not self._stand_in:
            return event()
        self._model.policy = self._stand_in.torch_policy
        result = event()
        # A policy that the callback put in place of ours finishes the rollout by itself.
        if self._model.policy is self._stand_in.torch_policy:
            self._stand_in.follow_weights()
            self._model.policy = self._stand_in
        return result


class LeanRolloutBuffer(RolloutBuffer):
    """SB3's buffer without its copy of each value on the way in, and with GAE in whole-array operations."""

    def add(
        self,
        obs: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        episode_start: np.ndarray,
        value: th.Tensor,
        log_prob: th.Tensor,
    ) -> None:
        step = self.pos
        self.observations[step] = obs.reshape(self.observations.shape[1:])
        self.actions[step] = action.reshape(self.actions.shape[1:])
        self.rewards[step] = reward
        self.episode_starts[step] = episode_start
        self.values[step] = value.numpy().ravel()
        self.log_probs[step] = log_prob.numpy()
        self.pos += 1
        self.full = self.pos == self.buffer_size

    def compute_returns_and_advantage(self, last_values: th.Tensor, dones: np.ndarray) -> None:
        ends = np.vstack([self.episode_starts[1:], dones])
        next_values = np.vstack([self.values[1:], last_values.numpy().ravel()])
        errors = self.rewards + self.gamma * next_values * (1 - ends) - self.values
        self.advantages[:] = discounted_sums(errors, ends, self.gamma * self.gae_lambda)
        self.returns = self.advantages + self.values
