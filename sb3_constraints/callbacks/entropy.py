"""A schedule for the entropy bonus, which SB3's on-policy algorithms take only as a constant."""

from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_constraints.core.errors import InputError
from sb3_constraints.core.parsing import as_number


class EntropyDecayCallback(BaseCallback):
    """Holds ``ent_coef`` until a share ``start`` of the run is done, and takes it linearly to 0 by ``end``.

    A large bonus leads a constrained policy out of standing still, and the rest of the run lets it shed its noise.
    """

    model: Any

    def __init__(self, start: float = 1 / 3, end: float = 2 / 3) -> None:
        super().__init__()
        self.start, self.end = as_number(start, "start"), as_number(end, "end")
        if not 0 <= self.start < self.end <= 1:
            raise InputError(f"start and end are shares of the run, with 0 ≤ start < end ≤ 1, not {start} and {end}.")

    def _on_training_start(self) -> None:
        self._initial = self.model.ent_coef

    def _on_rollout_end(self) -> None:
        done = 1 - self.model._current_progress_remaining
        self.model.ent_coef = self._initial * float(np.interp(done, (self.start, self.end), (1, 0)))

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self.model.ent_coef = self._initial
