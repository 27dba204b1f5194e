"""Everything that the shield learns slowly, and when it refits."""

from typing import Any

import numpy as np

from sb3_constraints.shield import tuning
from sb3_constraints.shield.evidence import Sharpness, is_far_inside, least_excitation
from sb3_constraints.shield.model.dynamics import Dynamics
from sb3_constraints.shield.model.forecast import NO_ENTRIES, Forecast
from sb3_constraints.shield.model.history import History, Layout
from sb3_constraints.shield.model.learned import LearnedDynamics
from sb3_constraints.shield.model.memory import Memory
from sb3_constraints.shield.model.regression import Summary
from sb3_constraints.shield.model.selection import choose_layout
from sb3_constraints.shield.safe_set.boundary import LearnedBoundary
from sb3_constraints.shield.safe_set.constraints import SafeSet

_UNSAFE, _ENV = -2, -1  # the columns that follow (observation, control, next observation) in a stored row


class Learner:
    """Stored transitions, the dynamics model and, if there is one, the learned boundary.

    :param dynamics: the model to fit, with no history yet
    :param constraint: the given constraint, or None to learn a boundary
    :param uses_history: whether the model may be replaced by one with a history
    :param forecast: what is known ahead, if anything
    """

    def __init__(
        self, dynamics: Dynamics, constraint: SafeSet | None, uses_history: bool, forecast: Forecast | None
    ) -> None:
        self._forecast = forecast
        self.dynamics, self._constraint, self._uses_history = dynamics, constraint, uses_history
        self.boundary = None if constraint else LearnedBoundary(dynamics.history.n)
        self.is_proven = not isinstance(dynamics, LearnedDynamics)  # whether its probation is over: see ``evidence``
        self._n, self._neutral = dynamics.history.n, dynamics.history.neutral
        self.memory = Memory(2 * self._n + len(self._neutral) + 2)
        self._dynamics_fitted_at = self._boundary_fitted_at = self._layout_chosen_at = 0
        self._boundary_missed = False
        self.memoryless = dynamics  # the model to beat, which is also ``dynamics`` unless a history does better

    @property
    def safe_set(self) -> SafeSet | None:
        """The given constraint, or the boundary once it is learned."""
        return self._constraint or (self.boundary if self.boundary and self.boundary.is_fitted else None)

    @property
    def known(self) -> np.ndarray:
        """The entries that are forecast. The model holds them still."""
        if self._forecast is None:
            return NO_ENTRIES
        if not len(self._forecast.entries):  # its first call names them
            seen = self.memory.rows if self.dynamics.summary is None else self.dynamics.summary.anchors
            self._forecast(seen[0, : self._n], 1)
        return self._forecast.entries

    def add(
        self, observations: np.ndarray, controls: np.ndarray, following: np.ndarray, unsafe: Any, envs: Any
    ) -> None:
        """Store finite transitions of these ``envs``. ``unsafe`` labels the observations that they led to."""
        self.memory.add(np.concatenate((observations, controls, following, np.array((unsafe, envs)).T), axis=1))
        if self.boundary is not None:
            self.boundary.add(following, unsafe)
            self._boundary_missed |= any(unsafe)

    def add_unsafe(self, observations: np.ndarray) -> None:
        """Store examples of danger that come with no transition."""
        if self.boundary is not None and len(observations):
            self.boundary.unsafe.add(observations)
            self._boundary_missed = self.is_proven = True

    def episodes(self) -> np.ndarray:
        """The stored rows, env by env and in order of time."""
        rows = self.memory.in_order()
        return rows[np.argsort(rows[:, _ENV], kind="stable")]

    def split(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The observations, controls and next observations of stored rows."""
        return rows[:, : self._n], rows[:, self._n : _UNSAFE - self._n], rows[:, _UNSAFE - self._n : _UNSAFE]

    def latest_states(self, n_envs: int) -> tuple[np.ndarray, np.ndarray]:
        """Each env's state after its last stored step, under the present history, and its age."""
        history, rows = self.dynamics.history, self.episodes()
        states, ages = history.at_rest(np.zeros((n_envs, self._n))), np.zeros(n_envs, dtype=np.int64)
        if history.keys:
            envs = rows[:, _ENV].astype(int)  # a log's rows belong to none
            last = np.flatnonzero((np.diff(envs, append=-2) != 0) & (envs >= 0) & (envs < n_envs))
            found = [part[last] for part in history.replay(*self.split(rows))]
            history.advance(*found, *(part.copy() for part in self.split(rows[last])[1:]))
            states[envs[last]], ages[envs[last]] = found
        return states, ages

    def fit_if_due(self, is_accurate: bool) -> bool:
        """Refit often while data is scarce, and then at a steady rate. Returns whether anything was refitted.

        :param is_accurate: whether the model is right on new steps that its data covers, so that they teach little
        """
        count = self.memory.count
        new = count - self._dynamics_fitted_at
        longest_wait = tuning.LONGEST_WAIT if self.dynamics.summary else tuning.LONGEST_WAIT_UNFITTED
        growth = (
            tuning.REFIT_GROWTH_IF_ACCURATE
            if is_accurate and self.is_proven and self.dynamics.summary
            else tuning.REFIT_GROWTH
        )
        if new >= min(growth * self._dynamics_fitted_at, longest_wait):
            self.fit(min(20 + 2 * new, tuning.ONLINE_STEPS), tuning.SAMPLE_SIZE)
            return True
        if self._boundary_missed and count - self._boundary_fitted_at >= min(count / 50, tuning.LONGEST_WAIT / 4):
            self._fit_boundary(100, np.random.default_rng(count))
            return True
        return False

    def fit(self, gradient_steps: int, sample_size: int = tuning.CAPACITY, rechoose: bool = False) -> None:
        """Refit now. The history is chosen again when the data has grown enough, or if asked."""
        count, rows = self.memory.count, self.episodes()
        rng, history = np.random.default_rng(count), self.dynamics.history
        self._dynamics_fitted_at = count
        rechoose |= count - self._layout_chosen_at >= min(
            tuning.RECHOOSE_GROWTH * self._layout_chosen_at, tuning.CAPACITY
        )
        if rechoose or not history.keys:
            self._fit_model(self.memoryless, rows, gradient_steps, sample_size, rng)
        dynamics = self.dynamics
        if rechoose and self._uses_history and (plain := self.memoryless.summary):
            self._layout_chosen_at = count
            needs_none = self.safe_set and Sharpness(self.memoryless, plain, self.safe_set).holds_for(plain.error)
            layout = Layout() if needs_none else choose_layout(rows[:, :_UNSAFE], history, self.known, rng)
            if layout != history.layout:
                dynamics = self.memoryless if layout == Layout() else self._blank_model(layout)
        if dynamics is not self.memoryless:
            self._fit_model(dynamics, rows, gradient_steps, sample_size, rng)
            # The choice only estimated the curves. With contacts, a trained network may need no history after all.
            if rechoose and _is_worse(dynamics.summary, self.memoryless.summary):
                dynamics = self.memoryless
        if dynamics.summary is not None:
            self.dynamics = dynamics
            if not self.is_proven and self.safe_set and count >= tuning.WELL_FED:
                self.is_proven = (
                    is_far_inside(dynamics.summary, self.safe_set) and self.excitation() >= tuning.WELL_EXCITED
                )
        self._fit_boundary(max(gradient_steps // 4, 100), rng)

    def excitation(self) -> float:
        """How freely the stored actions vary. See :func:`least_excitation`."""
        observations, controls, _ = self.split(self.episodes()[-tuning.SAMPLE_SIZE :])
        return least_excitation(observations, controls)

    def foresees_violations(self) -> bool:
        """Whether the model carries most of the latest violating steps over the boundary. An impact it does not."""
        rows = self.memory.rows
        observations, controls, _ = self.split(rows[rows[:, _UNSAFE] > 0][-256:])
        if self.safe_set is None or self.memoryless.summary is None or not len(controls):
            return True
        predicted = self.memoryless.predict(observations.copy(), controls.copy())
        foreseen = (self.safe_set.values(predicted).max(axis=1) > 0).sum()
        return bool((foreseen + 1) / (len(controls) + 2) > tuning.FORESEEN)  # Laplace's rule: one case shows nothing

    def _blank_model(self, layout: Layout) -> LearnedDynamics:
        return LearnedDynamics(History(self._n, self._neutral, layout))

    def _fit_model(
        self, dynamics: Dynamics, rows: np.ndarray, steps: int, limit: int, rng: np.random.Generator
    ) -> None:
        states, controls, following = self.split(rows)
        chosen = np.arange(len(rows))
        if dynamics.history.keys:
            dynamics.history.calibrate(states, following)
            states, ages = dynamics.history.replay(states, controls, following)
            chosen = chosen[ages >= min(dynamics.history.layout.changes, np.median(ages))]
        # What happens outside the safe set, such as a crash, would blur the model inside it, where it matters.
        inside = chosen[rows[chosen, _UNSAFE] == 0]
        if len(inside) >= max(len(chosen) / 2, 5 * (rows.shape[1] + len(dynamics.history.keys))):
            chosen = inside
        chosen = chosen if len(chosen) <= limit else rng.choice(chosen, limit, replace=False)
        states, following = states[chosen], following[chosen]
        following[:, self.known] = states[:, self.known]
        dynamics.fit(states, controls[chosen], following, steps, rng)

    def _fit_boundary(self, gradient_steps: int, rng: np.random.Generator) -> None:
        self._boundary_fitted_at, self._boundary_missed = self.memory.count, False
        if self.boundary is not None:
            self.boundary.fit(gradient_steps, rng)

    def absorb(self, arrays: dict[str, Any]) -> None:
        """Add the data of another learner, from its :meth:`get_arrays`."""
        other = Memory(self.memory.rows.shape[1])
        other.set_arrays(arrays["memory"])
        self.memory.add(other.in_order())
        self.is_proven |= bool(arrays["clock"][-1])
        if self.boundary is not None:
            self.boundary.safe.add(arrays["boundary"]["safe"]["rows"])
            self.boundary.unsafe.add(arrays["boundary"]["unsafe"]["rows"])

    def get_arrays(self) -> dict[str, Any]:
        clock = self._dynamics_fitted_at, self._boundary_fitted_at, self._boundary_missed, self._layout_chosen_at
        history = self.dynamics.history
        layout = np.array([*history.layout[:3], *history.layout.entries])
        return {
            "clock": np.array([*clock, self.is_proven]),
            "memory": self.memory.get_arrays(),
            "history": {"layout": layout, "largest": history.largest, **self.dynamics.get_arrays()}
            if history.keys
            else {},
            "dynamics": self.memoryless.get_arrays(),
            "boundary": self.boundary.get_arrays() if self.boundary else {},
        }

    def set_arrays(self, arrays: dict[str, Any]) -> None:
        self._dynamics_fitted_at, self._boundary_fitted_at, missed, self._layout_chosen_at, needed = arrays[
            "clock"
        ].tolist()
        self._boundary_missed, self.is_proven = bool(missed), bool(needed)
        self.memory.set_arrays(arrays["memory"])
        self.memoryless.set_arrays(arrays.get("dynamics", {}))
        if self._uses_history and (saved := arrays.get("history")):
            changes, controls, fading, *entries = saved["layout"].tolist()
            self.dynamics = self._blank_model(Layout(changes, controls, fading, tuple(entries)))
            self.dynamics.history.largest[:] = saved["largest"]
            self.dynamics.set_arrays(saved)
        if self.boundary is not None:
            self.boundary.set_arrays(arrays["boundary"])


def _is_worse(one: Summary | None, other: Summary | None) -> bool:
    """Whether one fit has the larger errors, by their geometric mean."""
    if one is None or other is None:
        return False
    floor = tuning.EXACT * other.step + 1e-300
    return bool(np.log((one.error + floor) / (other.error + floor)).sum() > 0)
