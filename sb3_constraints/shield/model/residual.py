"""Each env's fast state: its recent history, how wrong the model is there right now, and a correction for that."""

from typing import Any

import numpy as np

from sb3_constraints.networks.compiling import compiled
from sb3_constraints.networks.kernels import Array
from sb3_constraints.shield import tuning
from sb3_constraints.shield.model.dynamics import Dynamics
from sb3_constraints.shield.model.forecast import Forecast
from sb3_constraints.shield.options import ShieldOptions


def residual_ratio(distance: Any, average: Any, floor: float, maximum: float) -> Any:
    """The plain rule's r = min(d / (σ_r + EMA[d]), r_max)."""
    return np.minimum(distance / np.maximum(floor + average, 1e-300), maximum)


class Residuals:
    """Follows every step, whether or not the slow model is training.

    :param dynamics: the slow model
    :param states: each env's present state
    :param ages: how many steps of its episode each state has seen
    :param options: the shield's options
    :param forecast: what is known ahead, if anything
    """

    _PER_ENV = ("offsets", "covariances", "levels", "averages", "ratios")

    def __init__(
        self,
        dynamics: Dynamics,
        states: np.ndarray,
        ages: np.ndarray,
        options: ShieldOptions,
        forecast: Forecast | None = None,
    ) -> None:
        self._forecast = forecast
        self.dynamics, self._states, self._ages, self._options = dynamics, states, ages, options
        history = self._history = dynamics.history
        n_envs, n, m = len(states), history.n, len(history.neutral)
        self.offsets = np.zeros((n_envs, len(history.actuators) + 1, n))  # the linear correction of the model
        self.covariances = np.zeros((n_envs, n, m + 1, m + 1))
        self.levels = np.zeros((n_envs, n))  # running root mean square of the corrected model's error
        self.averages = np.zeros(n_envs)  # the plain rule's EMA[d]
        self.ratios = np.zeros(n_envs)  # the plain rule's r
        self._work = np.ones((3, len(history.actuators) + 1))
        self._fit_error, self._weights, self._scales = np.zeros(n), np.zeros(n), np.zeros((2, n))
        # The kernel is given these, since its cache would keep the old value of a constant from another file.
        self._settings = (
            tuning.LEVEL_RATE, tuning.GLITCH, tuning.CLIP, tuning.SURPRISING,
            tuning.STEADY_DRIFT, tuning.LOCAL_DRIFT, tuning.LARGEST_VARIANCE, tuning.CONSTANT_FEATURE,
        )  # fmt: skip

    def use_fit(self) -> None:
        """Take the scales of the model's latest fit."""
        if (summary := self.dynamics.summary) is not None:
            self._fit_error, self._timing = summary.error, summary.timing
            self._scales = np.array([summary.step, np.maximum(summary.error, tuning.EXACT * summary.step)])
            moves = summary.step > 0
            self._weights = moves / np.where(moves, np.square(summary.step), 1.0) / max(moves.sum(), 1)

    def clear(self, envs: int | slice = slice(None)) -> None:
        """Start again from the slow model and its error."""
        self.offsets[envs] = self.ratios[envs] = 0.0
        self.covariances[envs] = tuning.INITIAL_VARIANCE * np.eye(self.covariances.shape[-1])
        self.levels[envs] = self._fit_error
        self.averages[envs] = np.linalg.norm(self._fit_error)

    def begin_episode(self, env: int) -> None:
        """Forget an env's history."""
        self._states[env], self._ages[env] = self._history.rest, 0

    def states(self, observations: np.ndarray) -> np.ndarray:
        """Each env's observation with its history."""
        if not self._history.keys:
            return observations
        self._history.recall(self._states, self._ages, observations)
        return self._states

    def peek(self, observation: np.ndarray) -> np.ndarray:
        """The first env's state if this observation continues its episode, and otherwise a state at rest."""
        continues = np.array_equal(observation[0], self._states[0, : self._history.n])
        return self._states[:1] if continues else self._history.at_rest(observation)

    def update(self, observations: np.ndarray, controls: np.ndarray, following: np.ndarray, envs: list[slice]) -> None:
        """Take in one step of all envs, and the model's error in ``envs``, whose steps are finite."""
        history, states = self._history, self.states(observations)
        for some in envs if self.dynamics.summary else ():
            self._track(some, states[some], controls[some], following[some])
        if history.keys:
            history.advance(states, self._ages, np.nan_to_num(controls, posinf=0, neginf=0), following)

    def _track(self, envs: slice, states: np.ndarray, controls: np.ndarray, following: np.ndarray) -> None:
        options, history, errors = self._options, self._history, following - self.dynamics.predict(states, controls)
        if self._forecast is not None:
            self._track_forecast(self._forecast, self.levels[envs], states, following)
            errors[:, self._forecast.entries] = 0.0
        if options.margin == "scaled":
            track_errors(
                errors, states, controls, self._ages[envs], history.layout.changes, history.neutral, history.actuators,
                self._timing, self._scales, self.offsets[envs], self.covariances[envs], self.levels[envs], self._work,
                self._settings,
            )  # fmt: skip
            return
        distances, averages = np.linalg.norm(errors, axis=1), self.averages[envs]
        self.ratios[envs] = residual_ratio(distances, averages, options.residual_floor, options.max_ratio)
        # Uncapped, one wild reading would inflate the average and so hide real errors for hundreds of steps.
        largest = tuning.GLITCH * np.maximum(averages, np.linalg.norm(self._scales[0]))
        averages += tuning.LEVEL_RATE * (np.minimum(distances, largest) - averages)

    def _track_forecast(self, forecast: Forecast, levels: Array, states: Array, following: Array) -> None:
        """The level of an entry that is forecast follows the forecast's error, and not the model's."""
        expected = np.vstack([forecast(state, 1) for state in states[:, : self._history.n]])
        squares = np.square(levels[:, forecast.entries])
        squares += tuning.LEVEL_RATE * (np.square(following[:, forecast.entries] - expected) - squares)
        levels[:, forecast.entries] = np.sqrt(squares)

    def sizes(self) -> np.ndarray:
        """One number for each env: the error level as a share of a typical step, or the plain rule's r."""
        if self._options.margin == "scaled":
            return np.sqrt(np.square(self.levels).dot(self._weights))
        return self.ratios

    def get_arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in self._PER_ENV}

    def set_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        """Restore each env's state. Further envs repeat the saved ones."""
        for name in self._PER_ENV:
            if name != "offsets" or self._options.margin == "scaled":
                getattr(self, name)[:] = arrays[name][np.arange(len(self.levels)) % len(arrays[name])]


@compiled
def track_errors(
    errors: Array, states: Array, controls: Array, ages: Array, youngest: int, neutral: Array, actuators: Array,
    timing: Array, scales: Array, offsets: Array, covariances: Array, levels: Array, work: Array,
    settings: tuple[float, ...],
) -> None:  # fmt: skip
    """Update each env's error level, and its linear correction by one Kalman filter for each entry.

    The filter's features are a constant, and each actuator's controls as the ``timing`` weighs them.

    :param errors: ``(envs, n)``, observed minus predicted by the slow model. They are overwritten
    :param youngest: the age at which a state's history is whole. Errors before that widen the level, and no more
    :param scales: ``(2, n)``: a typical step's change, and the fit's error
    """
    level_rate, glitch, clip, surprising, steady_drift, local_drift, largest_variance, constant_feature = settings
    n, m, count = errors.shape[1], controls.shape[1], len(actuators)
    for env in range(len(errors)):
        for j in range(count):
            work[2, j] = controls[env, j - count + m] if j >= count - m else states[env, j - count + m]
        believable = ages[env] >= youngest
        for i in range(n):
            correction, largest = offsets[env, count, i], 0.0
            for j in range(count):
                correction += offsets[env, j, i] * work[2, j]
                largest = max(largest, abs(offsets[env, j, i]))
            # Where the slow model is right again by itself, as after a crash, the correction has had its day.
            if abs(correction) > clip * max(abs(errors[env, i]), scales[1, i], largest / 6):
                correction /= 2
                for j in range(count + 1):
                    offsets[env, j, i] /= 2
            errors[env, i] -= correction
            if scales[0, i] > 0 and abs(errors[env, i]) > glitch * max(levels[env, i], scales[0, i]):
                believable = False
        for i in range(n):
            error, level, step, fit_error = errors[env, i], levels[env, i], scales[0, i], scales[1, i]
            if step == 0:
                continue
            usual = max(level, fit_error)
            size = min(abs(error), max(clip * usual, step))
            rate = level_rate if usual / 30 < size <= clip * usual else 3 * level_rate
            levels[env, i] = np.sqrt(level * level * (1 - rate) + rate * size * size)
            if not believable:
                continue
            # A surprise reopens the estimate. A poor slow model is worth correcting locally; noise on top is not.
            surprise, poorness = error / (surprising * usual), fit_error / usual * min(fit_error / step, 0.3)
            added = steady_drift * (1 + surprise * surprise * surprise * surprise) + local_drift * poorness * poorness
            for j in range(m + 1):
                covariances[env, i, j, j] = min(covariances[env, i, j, j] + added, largest_variance)
                work[0, j] = 0.0 if j < m else constant_feature
            for j in range(count):
                work[0, actuators[j]] += timing[j, i] * (work[2, j] - neutral[actuators[j]])
            variance = 1.0
            for j in range(m + 1):
                work[1, j] = 0.0
                for k in range(m + 1):
                    work[1, j] += covariances[env, i, j, k] * work[0, k]
                variance += work[1, j] * work[0, j]
            for j in range(count):
                change = timing[j, i] * work[1, actuators[j]] * error / variance
                offsets[env, j, i] += change
                offsets[env, count, i] -= change * neutral[actuators[j]]
            offsets[env, count, i] += constant_feature * work[1, m] * error / variance
            for j in range(m + 1):
                for k in range(m + 1):
                    covariances[env, i, j, k] -= work[1, j] * work[1, k] / variance
