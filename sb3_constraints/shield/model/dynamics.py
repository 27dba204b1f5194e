"""What the planner needs of a model, and how a plan is followed."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from sb3_constraints.networks.compiling import compiled
from sb3_constraints.networks.kernels import Array
from sb3_constraints.shield.model.history import History
from sb3_constraints.shield.model.regression import Summary


class Feedback(NamedTuple):
    """How a plan is followed: see :func:`follow_plan`."""

    gain: np.ndarray
    limits: np.ndarray
    mixture: bool
    rate: np.ndarray  # (m,) the largest change of a control in one step
    known: np.ndarray  # the entries of a planned state that are forecast, and stand


class Dynamics(ABC):
    """A model of the next observation, from a state of N entries and a control of m.

    An ``offset`` corrects it by ``(remembered controls, control, 1) @ offset``.
    """

    history: History
    summary: Summary | None = None

    @abstractmethod
    def fit(self, states: Array, controls: Array, following: Array, steps: int, rng: np.random.Generator) -> None:
        """Learn from transitions, in at most ``steps`` gradient steps, and set ``summary`` if they tell enough."""

    @abstractmethod
    def predict(self, states: Array, controls: Array) -> Array:
        """The next observation for each row."""

    @abstractmethod
    def roll_out(self, offsets: Array, feedback: Feedback, states: Array, controls: Array) -> None:
        """Replace each env's plan, ``(H + 1, N)`` and ``(H, m)``, by what following it is predicted to give.

        The first state and the first control are taken as they are.
        """

    @abstractmethod
    def jacobians(self, states: Array, controls: Array, offset: Array, steps: Array) -> Array:
        """d next observation / d (state, control) at these ``steps`` of a trajectory, ``(K, n, N + m)``."""

    def get_arrays(self) -> dict[str, Any]:
        return {"summary": self.summary._asdict()} if self.summary else {}

    def set_arrays(self, arrays: dict[str, Any]) -> None:
        self.summary = Summary(**arrays["summary"]) if "summary" in arrays else None


@compiled
def follow_plan(
    state: Array, planned_state: Array, previous: Array, gain: Array, limits: Array, mixture: bool, rate: Array,
    out: Array,
) -> None:  # fmt: skip
    """Add feedback towards the planned state to the planned control ``out``.

    It stays within ``limits``, and above all within ``rate`` of the ``previous`` control. A mixture sums to 1.
    """
    total = 0.0
    for j in range(len(out)):
        value = out[j]
        for i in range(len(state)):
            value += gain[j, i] * (state[i] - planned_state[i])
        value = limits[1, j] if value > limits[1, j] else (value if value > limits[0, j] else limits[0, j])
        out[j] = min(max(value, previous[j] - rate[j]), previous[j] + rate[j])
        total += out[j] - limits[0, j]
    if mixture:
        room = 1.0
        for j in range(len(out)):
            room -= limits[0, j]
        for j in range(len(out)):
            out[j] = limits[0, j] + (room * (out[j] - limits[0, j]) / total if total > 0 else room / len(out))
