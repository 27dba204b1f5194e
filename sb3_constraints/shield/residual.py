"""How wrong the model is in each env right now, and the margin that follows from it."""

from typing import Any

import numpy as np

from sb3_constraints.shield import kernels
from sb3_constraints.shield.dynamics import Summary
from sb3_constraints.shield.options import ShieldOptions
from sb3_constraints.shield.spaces import ActionCodec

_INITIAL_VARIANCE = 0.03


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
        self._covariances[envs] = _INITIAL_VARIANCE * np.eye(self.offsets.shape[1])
        self.levels[envs] = self._fit_error
        self.averages[envs] = np.linalg.norm(self._fit_error)

    def update(self, envs: slice, controls: np.ndarray, errors: np.ndarray) -> None:
        """Take in finite ``errors``, observed minus predicted, and overwrite them."""
        options = self._options
        if options.margin == "scaled":
            state = self.offsets[envs], self._covariances[envs], self.levels[envs]
            kernels.track_errors(errors, controls, self._neutral, self._scales, *state, self._work)
            return
        distances, averages = np.linalg.norm(errors, axis=1), self.averages[envs]
        self.ratios[envs] = residual_ratio(distances, averages, options.residual_floor, options.max_ratio)
        # Uncapped, one wild reading would inflate the average and so hide real errors for hundreds of steps.
        largest = kernels.GLITCH * np.maximum(averages, np.linalg.norm(self._scales[0]))
        averages += kernels.LEVEL_RATE * (np.minimum(distances, largest) - averages)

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
