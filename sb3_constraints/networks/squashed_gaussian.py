"""SAC's action distribution, with its gradient. Rows are samples; all is float32."""

import math

import numpy as np

_LOG_SQRT_2PI = math.log(2 * math.pi) / 2


class SquashedGaussian:
    """a = tanh(μ + σ ε), with log π(a) = Σ −ε²/2 − log σ − log √2π − log(1 − a² + ``epsilon``).

    log σ is first clipped to ``log_std_range``.
    """

    def __init__(self, log_std_range: tuple[float, float], epsilon: float) -> None:
        self._low, self._high = map(np.float32, log_std_range)
        self._epsilon = np.float32(epsilon)

    def act(self, mean: np.ndarray, log_std: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Actions from standard normal ``noise``."""
        self._unclipped, self._log_std = log_std, np.minimum(np.maximum(log_std, self._low), self._high)
        self._offset = np.exp(self._log_std) * noise
        return np.tanh(mean + self._offset)

    def sample(self, mean: np.ndarray, log_std: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Actions and their log-probabilities."""
        self._actions = actions = self.act(mean, log_std, noise)
        self._slope = 1 - actions * actions
        terms = np.log(self._slope + self._epsilon) + self._log_std + 0.5 * noise * noise + _LOG_SQRT_2PI
        return actions, -terms.sum(1)

    def backward(self, action_gradient: np.ndarray, log_prob_weight: float) -> np.ndarray:
        """The gradient of ``action_gradient · actions + log_prob_weight * Σ log_prob`` at the last :meth:`sample`.

        The parts for μ and for log σ are side by side.
        """
        by_mean = self._slope * (action_gradient + 2 * log_prob_weight * self._actions / (self._slope + self._epsilon))
        by_log_std = (by_mean * self._offset - log_prob_weight) * (self._log_std == self._unclipped)
        return np.concatenate([by_mean, by_log_std], axis=1)
