"""Cost limits for SB3 algorithms that learn from a replay buffer."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.save_util import save_to_pkl

from sb3_constraints.algorithms.mixin import LagrangianMixin
from sb3_constraints.algorithms.replay import check_shapeable, with_costs
from sb3_constraints.algorithms.saving import ZipPath, opened_for_saving
from sb3_constraints.core.errors import InputError

_STEPS_PER_UPDATE = 500


class OffPolicyLagrangianMixin(LagrangianMixin):
    """List it before an off-policy parent: ``class LagrangianTD3(OffPolicyLagrangianMixin, TD3)``."""

    replay_buffer_class: Any
    learning_starts: int
    n_steps: int

    @property
    def replay_buffer(self) -> Any:
        """Whichever of SB3's buffers is put here is shaped from then on. One that lacks the costs is refused."""
        return vars(self)["replay_buffer"]

    @replay_buffer.setter
    def replay_buffer(self, buffer: Any) -> None:
        vars(self)["replay_buffer"] = None if buffer is None else with_costs(buffer, self.constraints)

    def _setup_model(self) -> None:
        if self.replay_buffer_class is NStepReplayBuffer and self.n_steps > 1:
            self.replay_buffer_class = None  # SB3 chose it before saving, and would now take it for a custom one
        if self.replay_buffer_class is not None:
            check_shapeable(self.replay_buffer_class)
        super()._setup_model()
        self.replay_buffer = self.replay_buffer  # one from inside the zip has not passed the setter

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._setup_learn(*args, **kwargs)
        if "train" in vars(self):
            raise InputError(
                "A callback has replaced this model's `train`. rl-zoo's ParallelTrainCallback does so to train a plain "
                "copy, which knows nothing of the limits. Remove that callback."
            )
        return prepared

    def _update_is_due(self) -> bool:
        # Rollouts can be one step long, and before learning starts the policy cannot respond to λ.
        steps = len(self.constraints.ledger) * self.n_envs
        return steps >= _STEPS_PER_UPDATE and self.num_timesteps > self.learning_starts

    def _restart_episodes(self) -> None:
        super()._restart_episodes()
        self.replay_buffer.cut_episodes()

    def _store_transition(self, replay_buffer: Any, buffer_action: np.ndarray, *args: Any, **kwargs: Any) -> None:
        ledger = self.constraints.ledger
        if self._checked_env is not None and (played := self._checked_env.played) is not None:
            buffer_action = self.policy.scale_action(played) if isinstance(self.action_space, spaces.Box) else played
            self._checked_env.played = None
        replay_buffer.add_costs(ledger.latest_step_costs(), ledger.resetting)
        super()._store_transition(replay_buffer, buffer_action, *args, **kwargs)  # type: ignore[misc]

    def save_replay_buffer(self, path: ZipPath) -> None:
        """As in SB3, with the costs. An interrupted save leaves the earlier file whole."""
        with opened_for_saving(path, ".pkl") as file:
            save_to_pkl(file, self.replay_buffer.as_sb3s(), self.verbose)
