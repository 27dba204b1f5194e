"""The tuned path of SAC and of TQC."""

from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

from sb3_constraints.algorithms.replay import CLASSES
from sb3_constraints.algorithms.tuned.choice import TunedMixin
from sb3_constraints.algorithms.tuned.sac_policy import SacPolicy
from sb3_constraints.algorithms.tuned.sac_update import SacUpdate, TqcUpdate
from sb3_constraints.algorithms.tuned.stepping import step_envs
from sb3_constraints.algorithms.tuned.stock import NotStock

# One of SAC's updates takes torch several times as many calls as one of PPO's, and counts its targets' weights too.
_DISPATCH_RATIO = 6


class _RepeatableSetup(OffPolicyAlgorithm):
    """The choice of device may set a model up twice, and SB3 keeps the replay buffer of the first time."""

    replay_buffer: Any

    def _setup_model(self) -> None:
        if self.replay_buffer_class is NStepReplayBuffer and self.n_steps > 1:
            self.replay_buffer_class = None  # SB3 chose it, and would now take it for a custom one
        super()._setup_model()  # type: ignore[safe-super]
        self.replay_buffer.device = self.device


class TunedSACMixin(TunedMixin, _RepeatableSetup):
    """List it before SAC. It predicts and trains with compiled kernels while the policy is a stock one."""

    _update_class: ClassVar[type[SacUpdate]] = SacUpdate
    target_update_interval: int

    def _setup_model(self) -> None:
        self._readings = _Readings()
        super()._setup_model()
        self._acting_policy()  # compiles

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        self._why_not_tuned()  # looks afresh, and compiles before the env is reset
        return super()._setup_learn(*args, **kwargs)

    def _update_size(self) -> float:
        return super()._update_size() / _DISPATCH_RATIO

    def _acting_policy(self) -> SacPolicy | str:
        """The tuned way to ask the policy as it is at this moment, or why there is none."""
        policy = self._readings.policy
        if policy is None or (isinstance(policy, SacPolicy) and not policy.snapshot.describes(self.policy)):
            policy = self._readings.policy = self._read(SacPolicy, self.policy)
        return policy

    def _update(self) -> SacUpdate | str:
        """The tuned way to train the model as it is at this moment, or why there is none."""
        update = self._readings.update
        if update is None or (isinstance(update, SacUpdate) and not update.describes(self)):
            update = self._readings.update = self._read(self._update_class, self)
        return update

    def _read(self, reader: Any, source: Any) -> Any:
        try:
            return self._why_barred() or reader(source)
        except NotStock as reason:
            return str(reason)

    def _why_not_tuned(self) -> str | None:
        # Looking afresh takes too long to do at every step, and SB3's own code is never wrong in the meantime.
        if isinstance(self._readings.update, str) or isinstance(self._readings.policy, str):
            self._readings = _Readings()
        return update if isinstance(update := self._update(), str) else None

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The policy's action for an observation or a batch of them, and ``state``, as in SB3."""
        policy = self.fast and self._acting_policy()
        if isinstance(policy, SacPolicy) and (actions := policy.predict(observation, deterministic)) is not None:
            return actions, state
        return super().predict(observation, state, episode_start, deterministic)

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """SB3's loop, with its variables' names for callbacks. That one spends half its time setting layers' modes."""
        is_usual = train_freq.frequency > 0 and (env.num_envs == 1 or train_freq.unit == TrainFrequencyUnit.STEP)
        # After a tuned update the layers are still in evaluation mode, and there is no gSDE noise to draw.
        if not (self.fast and isinstance(self._readings.update, SacUpdate) and is_usual) or self.policy.training:
            arguments = (env, callback, train_freq, replay_buffer, action_noise, learning_starts, log_interval)
            return super().collect_rollouts(*arguments)
        num_collected_steps = num_collected_episodes = 0
        callback.on_rollout_start()
        continue_training = True
        while should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = step_envs(env, actions)
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            callback.update_locals(locals())
            if not callback.on_step():
                return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, False)

            self._update_info_buffer(infos, dones)
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            for index in dones.nonzero()[0].tolist():
                num_collected_episodes += 1
                self._episode_num += 1
                if action_noise is not None:
                    action_noise.reset(**({"indices": [index]} if env.num_envs > 1 else {}))
                if log_interval is not None and self._episode_num % log_interval == 0:
                    self.dump_logs()
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        update = self._update() if self.fast else "fast=False"
        self.logger.record("train/code_path", f"sb3: {update}" if isinstance(update, str) else "numpy")
        if isinstance(update, str):
            return super().train(gradient_steps, batch_size)  # type: ignore[misc]
        self._update_learning_rate(update.optimizers)
        steps = [
            update.step(self, self._sample(batch_size), update_target=step % self.target_update_interval == 0)
            for step in range(gradient_steps)
        ]
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name in steps[0] if steps else ():
            self.logger.record(f"train/{name}", sum(figures[name] for figures in steps) / gradient_steps)

    def _sample(self, batch_size: int) -> tuple[Any, ...]:
        """The fields of ``replay_buffer.sample``, as arrays."""
        buffer, normalizer = self.replay_buffer, self._vec_normalize_env
        is_uniform = type(buffer) in CLASSES.values() and type(buffer).sample is not HerReplayBuffer.sample
        if is_uniform and not buffer.optimize_memory_usage and "sample" not in vars(buffer):
            return buffer.arrays_at(np.random.randint(0, buffer.size(), size=batch_size), normalizer)
        return tuple(map(_as_arrays, buffer.sample(batch_size, env=normalizer)))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_readings"]


class TunedTQCMixin(TunedSACMixin):
    """List it before TQC."""

    _update_class = TqcUpdate


class _Readings:
    """What was last made of the policy and of the whole model. None until they are needed."""

    policy: SacPolicy | str | None = None
    update: SacUpdate | str | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Readings, ()  # a copy of the model has memory of its own


def _as_arrays(field: Any) -> Any:
    if isinstance(field, dict):
        return {key: part.numpy() for key, part in field.items()}
    return None if field is None else field.numpy()
