"""How wrong the model is in each env right now, and the margin that follows from it."""

from typing import Any

import numpy as np

from sb3_constraints.shield import kernels
from sb3_constraints.shield.dynamics import Summary
from sb3_constraints.shield.options import ShieldOptions

EMA_RATE = 0.07
_DRIFT = 1e-3  # variance that the correction gains at each step, relative to that of the error
_SURPRISING = 4.0  # levels of error from which a change of dynamics is suspected
_LARGEST_VARIANCE = 100.0
_CLIP = 3.0  # an error counts as at most this many levels, or one typical step if that is more
_GLITCH = 10.0  # an error of this many typical steps is taken for a sensor fault
_RATES = np.array([EMA_RATE, _DRIFT, _SURPRISING, _LARGEST_VARIANCE, _CLIP, _GLITCH])


def residual_ratio(distance: Any, average: Any, floor: float, maximum: float) -> Any:
    """The plain rule's r = min(d / (σ_r + EMA[d]), r_max)."""
    return np.minimum(distance / np.maximum(floor + average, 1e-300), maximum)


class Residuals:
    """Each env's fast state. It follows every step, whether or not the slow model is training.

    :param n_envs: number of envs
    :param n: entries in a state
    :param m: entries in a control
    :param options: the shield's options
    """

    _PER_ENV = ("offsets", "_covariances", "levels", "averages", "ratios")

    def __init__(self, n_envs: int, n: int, m: int, options: ShieldOptions) -> None:
        self._options = options
        self.offsets = np.zeros((n_envs, m + 1, n))  # the linear correction of the model
        self._covariances = np.zeros((n_envs, n, m + 1, m + 1))
        self.levels = np.zeros((n_envs, n))  # running root mean square of the corrected model's error
        self.averages = np.zeros(n_envs)  # the plain rule's EMA[d]
        self.ratios = np.zeros(n_envs)  # the plain rule's r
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
        self._covariances[envs] = _DRIFT**0.5 * np.eye(self.offsets.shape[1])
        self.levels[envs] = self._fit_error
        self.averages[envs] = np.linalg.norm(self._fit_error)

    def update(self, envs: slice, controls: np.ndarray, errors: np.ndarray) -> None:
        """Take in finite ``errors``, observed minus predicted, and overwrite them."""
        options = self._options
        if options.margin == "scaled":
            state = self.offsets[envs], self._covariances[envs], self.levels[envs]
            kernels.track_errors(errors, controls, self._scales, _RATES, *state)
            return
        distances, averages = np.linalg.norm(errors, axis=1), self.averages[envs]
        self.ratios[envs] = residual_ratio(distances, averages, options.residual_floor, options.max_ratio)
        # Uncapped, one wild reading would inflate the average and so hide real errors for hundreds of steps.
        largest = _GLITCH * np.maximum(averages, np.linalg.norm(self._scales[0]))
        averages += EMA_RATE * (np.minimum(distances, largest) - averages)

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
