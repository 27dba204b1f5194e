"""How wrong the model is in each env right now, and the margin that follows from it."""

from typing import Any

import numpy as np

from sb3_constraints.networks.compiling import compiled
from sb3_constraints.networks.layers import Array
from sb3_constraints.shield import tuning
from sb3_constraints.shield.model.dynamics import Summary
from sb3_constraints.shield.options import ShieldOptions
from sb3_constraints.shield.spaces import ActionCodec

# Passed to the kernel, since its cache would keep the old value of a constant from another file.
_SETTINGS = (
    tuning.LEVEL_RATE, tuning.GLITCH, tuning.CLIP, tuning.SURPRISING,
    tuning.STEADY_DRIFT, tuning.LOCAL_DRIFT, tuning.LARGEST_VARIANCE, tuning.CONSTANT_FEATURE,
)  # fmt: skip


def residual_ratio(distance: Any, average: Any, floor: float, maximum: float) -> Any:
    """The plain rule's r = min(d / (σ_r + EMA[d]), r_max)."""
    return np.minimum(distance / np.maximum(floor + average, 1e-300), maximum)


class Residuals:
    """Each env's fast state. It follows every step, whether or not the slow model is training.

    :param n_envs: number of envs
    :param n: entries in a state
    :param actions: the action space
    :param options: the shield's options
    """

    _PER_ENV = ("offsets", "_covariances", "levels", "averages", "ratios")

    def __init__(self, n_envs: int, n: int, actions: ActionCodec, options: ShieldOptions) -> None:
        self._options, self._neutral, m = options, actions.neutral, actions.size
        self.offsets = np.zeros((n_envs, m + 1, n))  # the linear correction of the model
        self._covariances = np.zeros((n_envs, n, m + 1, m + 1))
        self.levels = np.zeros((n_envs, n))  # running root mean square of the corrected model's error
        self.averages = np.zeros(n_envs)  # the plain rule's EMA[d]
        self.ratios = np.zeros(n_envs)  # the plain rule's r
        self._work = np.ones((2, m + 1))
        self._fit_error = np.zeros(n)
        self._scales = np.zeros((2, n))
        self._weights = np.zeros(n)

    def use_fit(self, summary: Summary) -> None:
        """Take the scales of a new fit."""
        self._fit_error = summary.error
        self._scales = np.array([summary.step, np.maximum(summary.error, 1e-3 * summary.step)])
        moves = summary.step > 0
        self._weights = moves / np.where(moves, np.square(summary.step), 1.0) / max(moves.sum(), 1)

    def clear(self, envs: int | slice = slice(None)) -> None:
        """Start again from the slow model and its error."""
        self.offsets[envs] = self.ratios[envs] = 0.0
        self._covariances[envs] = tuning.INITIAL_VARIANCE * np.eye(self.offsets.shape[1])
        self.levels[envs] = self._fit_error
        self.averages[envs] = np.linalg.norm(self._fit_error)

    def update(self, envs: slice, controls: np.ndarray, errors: np.ndarray) -> None:
        """Take in finite ``errors``, observed minus predicted, and overwrite them."""
        options = self._options
        if options.margin == "scaled":
            state = self.offsets[envs], self._covariances[envs], self.levels[envs]
            track_errors(errors, controls, self._neutral, self._scales, *state, self._work, _SETTINGS)
            return
        distances, averages = np.linalg.norm(errors, axis=1), self.averages[envs]
        self.ratios[envs] = residual_ratio(distances, averages, options.residual_floor, options.max_ratio)
        # Uncapped, one wild reading would inflate the average and so hide real errors for hundreds of steps.
        largest = tuning.GLITCH * np.maximum(averages, np.linalg.norm(self._scales[0]))
        averages += tuning.LEVEL_RATE * (np.minimum(distances, largest) - averages)

    def sizes(self) -> np.ndarray:
        """One number for each env: the error level as a share of a typical step, or the plain rule's r."""
        if self._options.margin == "scaled":
            return np.sqrt(np.square(self.levels).dot(self._weights))
        return self.ratios

    def get_arrays(self) -> dict[str, np.ndarray]:
        return {name.lstrip("_"): getattr(self, name) for name in self._PER_ENV}

    def set_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        """Restore each env's state. Further envs repeat the saved ones."""
        for name in self._PER_ENV:
            saved = arrays[name.lstrip("_")]
            getattr(self, name)[:] = saved[np.arange(len(self.levels)) % len(saved)]
        if self._options.margin != "scaled":
            self.offsets[:] = 0.0


@compiled
def track_errors(
    errors: Array,
    controls: Array,
    neutral: Array,
    scales: Array,
    offsets: Array,
    covariances: Array,
    levels: Array,
    work: Array,
    settings: tuple[float, ...],
) -> None:
    """Update each env's error level, and its linear correction by one Kalman filter for each state entry.

    :param errors: ``(envs, n)``, observed minus predicted by the slow model
    :param neutral: the control that stands for no action
    :param scales: ``(2, n)``: a typical step's change, and the fit's error
    :param work: ``(2, m + 1)``
    """
    level_rate, glitch, clip, surprising, steady_drift, local_drift, largest_variance, constant_feature = settings
    n, m = errors.shape[1], controls.shape[1]
    features, direction = work[0], work[1]
    for env in range(len(errors)):
        offset, level, error = offsets[env], levels[env], errors[env]
        for j in range(m + 1):
            features[j] = controls[env, j] - neutral[j] if j < m else constant_feature
        believable = True
        for i in range(n):
            correction, largest = offset[m, i], 0.0
            for j in range(m):
                correction += offset[j, i] * controls[env, j]
                largest = max(largest, abs(offset[j, i]))
            # Where the slow model is right again by itself, as after a crash, the correction has had its day.
            if abs(correction) > clip * max(abs(error[i]), scales[1, i], largest / 6):
                correction /= 2
                for j in range(m + 1):
                    offset[j, i] /= 2
            error[i] -= correction
            if scales[0, i] > 0 and abs(error[i]) > glitch * max(level[i], scales[0, i]):
                believable = False
        for i in range(n):
            step, fit_error = scales[0, i], scales[1, i]
            if step == 0:
                continue
            usual = max(level[i], fit_error)
            size = min(abs(error[i]), max(clip * usual, step))
            rate = level_rate if usual / 30 < size <= clip * usual else 3 * level_rate
            level[i] = np.sqrt(level[i] * level[i] * (1 - rate) + rate * size * size)
            if not believable:
                continue
            # A surprise reopens the estimate. A poor slow model is worth correcting locally; noise on top is not.
            surprise, poorness = error[i] / (surprising * usual), fit_error / usual * min(fit_error / step, 0.3)
            added = steady_drift * (1 + surprise * surprise * surprise * surprise) + local_drift * poorness * poorness
            covariance, variance = covariances[env, i], 1.0
            for j in range(m + 1):
                covariance[j, j] = min(covariance[j, j] + added, largest_variance)
            for j in range(m + 1):
                direction[j] = 0.0
                for k in range(m + 1):
                    direction[j] += covariance[j, k] * features[k]
                variance += direction[j] * features[j]
            for j in range(m + 1):
                change = direction[j] * error[i] / variance
                if j < m:
                    offset[j, i] += change
                offset[m, i] += change * (-neutral[j] if j < m else constant_feature)
                for k in range(m + 1):
                    covariance[j, k] -= direction[j] * direction[k] / variance
