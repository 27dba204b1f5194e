"""A schedule for the entropy bonus, which SB3's on-policy algorithms take only as a constant."""

import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_constraints.core.errors import ConstraintWarning, InputError
from sb3_constraints.core.parsing import as_number


class EntropyDecayCallback(BaseCallback):
    """Holds ``ent_coef`` until a share ``start`` of the run is done, and takes it linearly to 0 by ``end``.

    A large bonus leads a constrained policy out of standing still, and the rest of the run lets it shed its noise.

    :param total_timesteps: the length of the run, if that is made of several ``learn`` calls
    """

    model: Any

    def __init__(self, start: float = 1 / 3, end: float = 2 / 3, total_timesteps: int | None = None) -> None:
        super().__init__()
        self.start, self.end = as_number(start, "start"), as_number(end, "end")
        self.total_timesteps = None if total_timesteps is None else as_number(total_timesteps, "total_timesteps")
        self._steps_done: int | None = None
        if not 0 <= self.start < self.end <= 1:
            raise InputError(f"start and end are shares of the run, with 0 ≤ start < end ≤ 1, not {start} and {end}.")

    def _on_training_start(self) -> None:
        if self._steps_done is not None and self.total_timesteps is None:
            message = "EntropyDecayCallback takes each learn() call for the whole run. Give it total_timesteps."
            warnings.warn(message, ConstraintWarning, stacklevel=2)
        self._initial = self.model.ent_coef
        self._offset = max((self._steps_done or 0) - self.model.num_timesteps, 0)  # learn() may have reset the count

    def _on_rollout_start(self) -> None:
        self._at_rollout_start = self._offset + self.model.num_timesteps

    def _on_rollout_end(self) -> None:
        done = 1 - self.model._current_progress_remaining
        if self.total_timesteps:
            # As in SB3's own measure of progress, the rollout that has just ended does not count yet.
            done = self._at_rollout_start / self.total_timesteps
        self.model.ent_coef = self._initial * float(np.interp(done, (self.start, self.end), (1, 0)))

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self.model.ent_coef, self._steps_done = self._initial, self._offset + self.model.num_timesteps
