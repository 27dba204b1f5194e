"""The tuned path of PPO and of MaskablePPO."""

from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_constraints.algorithms.tuned import stock
from sb3_constraints.algorithms.tuned.choice import TunedMixin
from sb3_constraints.algorithms.tuned.features import as_batch
from sb3_constraints.algorithms.tuned.policy import TorchPolicy, TunedPolicy, read_policy
from sb3_constraints.algorithms.tuned.rollout import Step, add_step, compute_advantages, play
from sb3_constraints.algorithms.tuned.update import PpoUpdate
from sb3_constraints.core.errors import InputError

_BUFFERS = (RolloutBuffer, DictRolloutBuffer, MaskableRolloutBuffer, MaskableDictRolloutBuffer)


class TunedPPOMixin(TunedMixin):
    """List it before PPO. It acts, predicts and trains with compiled kernels while the policy is a stock one."""

    gamma: float
    rollout_buffer: Any
    _last_obs: Any
    _last_episode_starts: Any

    def _setup_model(self) -> None:
        self._readings: dict[bool, TunedPolicy | TorchPolicy] = {}
        super()._setup_model()
        self._acting_policy()  # compiles

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        if self.code_path == "numpy":
            self._new_update().compile()
        return super()._setup_learn(*args, **kwargs)

    def _acting_policy(self) -> TunedPolicy | TorchPolicy:
        """The way to ask the policy as it is at this moment."""
        reading = self._readings.get(self.fast)
        if reading is None or not reading.snapshot.describes(self.policy):
            reading = self._readings[self.fast] = read_policy(self.policy, self._why_barred())
        return reading

    def _why_not_tuned(self) -> str | None:
        policy = self._acting_policy()
        if isinstance(policy, TorchPolicy):
            return policy.reason
        try:
            stock.require_type(self.rollout_buffer, *_BUFFERS)
            stock.require_unpatched(self.rollout_buffer)
            stock.require_plain_training(self.policy, self.policy.optimizer, policy.parameters)
        except stock.NotStock as reason:
            return str(reason)
        return None

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The policy's action for an observation or a batch of them, and ``state``, as in SB3."""
        actions = self._acting_policy().predict(observation, deterministic)
        if actions is None:
            return super().predict(observation, state, episode_start, deterministic)
        return actions, state

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int, **masking: bool
    ) -> bool:
        code_path = self.code_path
        self.logger.record("train/code_path", code_path)
        if code_path != "numpy" or rollout_buffer is not self.rollout_buffer:
            return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps, **masking)  # type: ignore[misc]
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        callback.on_rollout_start()
        if not play(self, env, callback, rollout_buffer, n_rollout_steps, self._keep, **masking):  # type: ignore[arg-type]
            return False
        values = self._acting_policy().values(self._last_obs)
        compute_advantages(rollout_buffer, values, self._last_episode_starts)
        callback.update_locals({"values": th.from_numpy(values), "n_steps": n_rollout_steps})
        callback.on_rollout_end()
        return True

    def _keep(self, step: Step) -> None:
        ended = step.dones.nonzero()[0].tolist()
        last_infos = [step.infos[index] for index in ended] if ended else []
        if isinstance(step.infos, (list, tuple)):
            self._update_info_buffer(step.infos, step.dones)  # type: ignore[arg-type]
        elif ended:  # a batched simulator's infos, each of which is made only when it is asked for
            self._update_info_buffer(last_infos, step.dones[ended])
        # An episode that was cut off would have gone on earning.
        for index, info in zip(ended, last_infos):
            if info.get("TimeLimit.truncated", False) and info.get("terminal_observation") is not None:
                step.rewards[index] += self.gamma * self._value_of(info["terminal_observation"])
        add_step(self.rollout_buffer, step, self._last_episode_starts)

    def _value_of(self, observation: Any) -> float:
        if given := as_batch(observation, self.observation_space):
            return self._acting_policy().values(given[0]).item()
        with th.no_grad():
            return self.policy.predict_values(self.policy.obs_to_tensor(observation)[0]).item()  # type: ignore[operator]

    def train(self) -> None:
        if self.code_path != "numpy":
            return super().train()  # type: ignore[misc]
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        self._new_update().run()

    def _new_update(self) -> PpoUpdate:
        return PpoUpdate(self, self._acting_policy())  # type: ignore[arg-type]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_readings"]


class TunedMaskableMixin(TunedPPOMixin):
    """List it before MaskablePPO."""

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The policy's action among those that ``action_masks`` allows, and ``state``, as in sb3-contrib."""
        actions = self._acting_policy().predict(observation, deterministic, action_masks)
        if actions is None:
            parent: Any = super(TunedPPOMixin, self)
            return parent.predict(observation, state, episode_start, deterministic, action_masks)
        return actions, state

    def collect_rollouts(  # type: ignore[override]
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        if use_masking and not is_masking_supported(env):
            raise InputError(
                "Environment does not support action masking. Give it an action_masks() method, wrap it in "
                "sb3-contrib's ActionMasker, or pass use_masking=False."
            )
        return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps, use_masking=use_masking)
