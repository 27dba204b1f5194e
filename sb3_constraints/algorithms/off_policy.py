"""Cost limits for SB3 algorithms that learn from a replay buffer."""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_constraints.algorithms.mixin import LagrangianMixin
from sb3_constraints.algorithms.saving import ZipPath
from sb3_constraints.core.errors import InputError

FORMAT_VERSION = 1
_STEPS_PER_UPDATE = 500
_SUPPORTED_BUFFERS = (None, ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)


class OffPolicyLagrangianMixin(LagrangianMixin):
    """List it before an off-policy parent: ``class LagrangianTD3(OffPolicyLagrangianMixin, TD3)``.

    The replay buffer stays SB3's own and gains ``constraint_costs``: the unshaped costs, beside its rewards.
    """

    replay_buffer: Any
    replay_buffer_class: Any
    learning_starts: int

    def _setup_model(self) -> None:
        if self.replay_buffer_class not in _SUPPORTED_BUFFERS:
            raise InputError(
                f"{self.replay_buffer_class.__name__} builds its samples in its own way, so they cannot be shaped "
                "with costs. Leave replay_buffer_class out; for n-step returns, pass n_steps."
            )
        super()._setup_model()

    def _update_is_due(self, steps: int) -> bool:
        # Rollouts can be one step long, and before learning starts the policy cannot respond to λ.
        return steps >= _STEPS_PER_UPDATE and self.num_timesteps > self.learning_starts

    def _restart_episodes(self) -> None:
        super()._restart_episodes()
        # An n-step return must not run on into the next episode.
        buffer = self.replay_buffer
        buffer.timeouts[buffer.pos - 1, buffer.dones[buffer.pos - 1] == 0] = 1

    def _stored_costs(self) -> dict[str, np.ndarray]:
        """The buffer's cost arrays by key, which are made here if the buffer is still empty."""
        buffer = self.replay_buffer
        stored = getattr(buffer, "constraint_costs", {"format": FORMAT_VERSION, "modes": {}, "costs": {}})
        if stored["format"] > FORMAT_VERSION:
            raise InputError("This replay buffer was saved by a newer sb3-constraints. Upgrade the package.")
        modes = {key: constraint.mode for key, constraint in self.constraints.items()}
        if modes != stored["modes"]:
            if buffer.size():
                raise InputError(
                    f"The replay buffer holds the costs {stored['modes']}, but the limits need {modes}. "
                    "Use a buffer saved with the same keys and modes, or empty it with model.replay_buffer.reset()."
                )
            costs = {key: np.zeros(buffer.rewards.shape, dtype=np.float32) for key in modes}
            stored = buffer.constraint_costs = {"format": FORMAT_VERSION, "modes": modes, "costs": costs}
        return stored["costs"]

    def _store_transition(self, replay_buffer: ReplayBuffer, *args: Any, **kwargs: Any) -> None:
        callback: Any = self._lagrangian_callback
        for key, costs in self._stored_costs().items():
            costs[replay_buffer.pos] = callback.ledgers[key].batch.charges[-self.n_envs :]
        super()._store_transition(replay_buffer, *args, **kwargs)  # type: ignore[misc]

    def train(self, *args: Any, **kwargs: Any) -> None:
        buffer, costs, scale = self.replay_buffer, self._stored_costs(), self._reward_scale()
        rewards, normalize = buffer.rewards, buffer._normalize_reward

        def shaped(index: Any) -> np.ndarray:
            # The penalty comes after VecNormalize's clipping, which would otherwise cap it.
            sample = normalize(rewards[index], self._vec_normalize_env)
            penalty = self._penalty({key: cost[index] for key, cost in costs.items()}, sample.shape)
            return (sample - penalty / scale).astype(np.float32)

        # The buffers draw their env indices internally, so shaping happens where they look their rewards up.
        buffer.rewards, buffer._normalize_reward = _Lookup(shaped), lambda sample, env: sample
        try:
            super().train(*args, **kwargs)  # type: ignore[misc]
        finally:
            buffer.rewards = rewards
            del buffer._normalize_reward

    def load_replay_buffer(self, path: ZipPath, truncate_last_traj: bool = True) -> None:
        """As in SB3. The buffer must hold the costs that this model limits."""
        earlier = self.replay_buffer
        super().load_replay_buffer(path, truncate_last_traj)  # type: ignore[misc]
        try:
            self._stored_costs()
        except ValueError:
            self.replay_buffer = earlier
            raise


class _Lookup:
    def __init__(self, function: Callable[[Any], np.ndarray]) -> None:
        self._function = function

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._function(index)
