"""Everything that the shield learns slowly, and when it refits."""

from typing import Any

import numpy as np

from sb3_constraints.shield import tuning
from sb3_constraints.shield.model.dynamics import Dynamics
from sb3_constraints.shield.model.memory import Memory
from sb3_constraints.shield.safe_set.boundary import LearnedBoundary


class Learner:
    """Stored transitions, the dynamics model and, if there is one, the learned boundary.

    :param dynamics: the model to fit
    :param boundary: the boundary to fit, or None if the constraint is given
    :param width: numbers in a row of ``(state, control, next state)``
    """

    def __init__(self, dynamics: Dynamics, boundary: LearnedBoundary | None, width: int) -> None:
        self.dynamics, self.boundary = dynamics, boundary
        self.memory = Memory(width + 1)  # and whether the next state was unsafe
        self._dynamics_fitted_at = self._boundary_fitted_at = 0
        self._boundary_missed = False

    def add(self, states: np.ndarray, controls: np.ndarray, following: np.ndarray, unsafe: Any) -> None:
        """Store finite transitions. ``unsafe`` labels the states that they led to."""
        self.memory.add(np.concatenate((states, controls, following, np.array(unsafe)[:, None]), axis=1))
        if self.boundary is not None:
            self.boundary.add(following, unsafe)
            self._boundary_missed |= any(unsafe)

    def fit_if_due(self) -> bool:
        """Refit often while data is scarce, and then at a steady rate. Returns whether anything was refitted."""
        count = self.memory.count
        new = count - self._dynamics_fitted_at
        longest_wait = tuning.LONGEST_WAIT if self.dynamics.summary else tuning.LONGEST_WAIT_UNFITTED
        if new >= min(tuning.REFIT_GROWTH * self._dynamics_fitted_at, longest_wait):
            self.fit(min(20 + 2 * new, tuning.ONLINE_STEPS))
            return True
        if self._boundary_missed and count - self._boundary_fitted_at >= min(count / 50, tuning.LONGEST_WAIT / 4):
            self._fit_boundary(100, np.random.default_rng(count))
            return True
        return False

    def fit(self, gradient_steps: int, sample_size: int = tuning.SAMPLE_SIZE) -> None:
        """Refit now."""
        rng = np.random.default_rng(self.memory.count)
        self._dynamics_fitted_at = self.memory.count
        rows = self.memory.sample(sample_size, rng)
        # What happens outside the safe set, such as a crash, would blur the model inside it, where it matters.
        inside = rows[:, -1] == 0
        if inside.sum() >= max(len(rows) / 2, 5 * rows.shape[1]):
            rows = rows[inside]
        self.dynamics.fit(rows[:, :-1], gradient_steps, rng)
        self._fit_boundary(max(gradient_steps // 4, 100), rng)

    def _fit_boundary(self, gradient_steps: int, rng: np.random.Generator) -> None:
        self._boundary_fitted_at, self._boundary_missed = self.memory.count, False
        if self.boundary is not None:
            self.boundary.fit(gradient_steps, rng)

    def absorb(self, arrays: dict[str, Any]) -> None:
        """Add the data of another learner, from its :meth:`get_arrays`."""
        self.memory.add(arrays["memory"]["rows"])
        if self.boundary is not None:
            self.boundary.safe.add(arrays["boundary"]["safe"]["rows"])
            self.boundary.unsafe.add(arrays["boundary"]["unsafe"]["rows"])

    def get_arrays(self) -> dict[str, Any]:
        return {
            "clock": np.array([self._dynamics_fitted_at, self._boundary_fitted_at, self._boundary_missed]),
            "memory": self.memory.get_arrays(),
            "dynamics": self.dynamics.get_arrays(),
            "boundary": self.boundary.get_arrays() if self.boundary else {},
        }

    def set_arrays(self, arrays: dict[str, Any]) -> None:
        self._dynamics_fitted_at, self._boundary_fitted_at, missed = arrays["clock"].tolist()
        self._boundary_missed = bool(missed)
        self.memory.set_arrays(arrays["memory"])
        self.dynamics.set_arrays(arrays.get("dynamics", {}))
        if self.boundary is not None:
            self.boundary.set_arrays(arrays["boundary"])
