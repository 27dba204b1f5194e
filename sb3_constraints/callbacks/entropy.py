"""A schedule for the entropy bonus, which SB3's on-policy algorithms take only as a constant."""

from typing import Any

from stable_baselines3.common.callbacks import BaseCallback


class EntropyDecayCallback(BaseCallback):
    """Holds ``ent_coef`` for the first third of a run and takes it linearly to 0 over the second.

    A large bonus leads a constrained policy out of standing still, and the last third lets it shed its noise.
    """

    model: Any

    def _on_training_start(self) -> None:
        self._initial = self.model.ent_coef

    def _on_rollout_end(self) -> None:
        self.model.ent_coef = self._initial * min(max(3 * self.model._current_progress_remaining - 1, 0.0), 1.0)

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self.model.ent_coef = self._initial
