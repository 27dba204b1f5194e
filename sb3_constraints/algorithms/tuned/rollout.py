"""Stand-ins that let SB3's own rollout loop run on NumPy."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_constraints.algorithms.tuned.stock import StockPolicy
from sb3_constraints.core.shaping import discounted_sums
from sb3_constraints.networks.distributions import Gaussian

_IMMUTABLE = frozenset({float, bool, int, str, type(None), np.float64, np.float32, np.int64, np.bool_})


class NumpyPolicy:
    """Answers the rollout loop in the torch policy's place, from the same memory and the same random stream."""

    squash_output = False
    predict: Any = BasePolicy.predict

    def __init__(self, stock: StockPolicy, n_envs: int) -> None:
        self.torch_policy = stock.policy
        self._stock = stock
        self._addresses: list[int] = []
        stock.policy.set_training_mode(False)
        self.follow_weights()
        noise = th.empty(n_envs, len(self._actor.parameters[-1]), dtype=th.float32)
        self._draw_noise = noise.normal_ if isinstance(self._distribution, Gaussian) else noise.exponential_
        self._noise = noise.numpy()
        self._action_shape = (n_envs, *(stock.policy.action_space.shape or ()))
        self.action_space = stock.policy.action_space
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

    def set_training_mode(self, mode: bool) -> None:
        """Stock layers act the same in both modes."""

    def _predict(self, observations: th.Tensor, deterministic: bool) -> th.Tensor:
        if not deterministic:
            return self(observations)[0]
        output = self._actor.forward(self._stock.features(observations.numpy()))
        return th.from_numpy(output if isinstance(self._distribution, Gaussian) else output.argmax(1))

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
        self.observations[step] = obs if obs.ndim > 1 else obs[:, None]
        self.actions[step] = action if action.ndim == 2 else action.reshape(self.n_envs, -1)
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


class QuickInfos(list):
    """DummyVecEnv deep-copies its infos at every step. This gives the same copy without visiting plain numbers."""

    def __deepcopy__(self, memo: dict[int, Any]) -> list[Any]:
        return [
            {key: value if type(value) in _IMMUTABLE else deepcopy(value, memo) for key, value in info.items()}
            if type(info) is dict
            else deepcopy(info, memo)
            for info in self
        ]


@contextmanager
def stand_ins(model: Any, stock: StockPolicy, env: VecEnv, callback: BaseCallback) -> Iterator[Any]:
    """Put the stand-ins in place for one rollout, and give the callback that the loop should call."""
    policy, buffer, inner_env = NumpyPolicy(stock, env.num_envs), model.rollout_buffer, env.unwrapped
    if type(inner_env) is DummyVecEnv:
        inner_env.buf_infos = QuickInfos(inner_env.buf_infos)
    model.policy, buffer.__class__ = policy, LeanRolloutBuffer
    try:
        yield WithTorchPolicy(callback, model, policy)
    finally:
        buffer.__class__ = RolloutBuffer
        if model.policy is policy:
            model.policy = stock.policy
        if type(inner_env) is DummyVecEnv:
            inner_env.buf_infos = list(inner_env.buf_infos)
