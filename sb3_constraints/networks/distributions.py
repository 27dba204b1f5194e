"""Action distributions on top of a network's output, with their gradients. Rows are samples; all is float32."""

import math

import numpy as np


class Gaussian:
    """Independent normal actions: the network gives the mean, and ``log_std`` is a parameter, read in place."""

    def __init__(self, log_std: np.ndarray, log_std_gradient: np.ndarray | None = None) -> None:
        self._log_std = log_std[None]
        self._gradient = log_std_gradient
        self._minus_halves = np.full(len(log_std), -0.5, dtype=np.float32)
        self._log_normaliser = 0.5 * len(log_std) * math.log(2 * math.pi)

    def sample(self, mean: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Actions and their log-probabilities, from standard normal ``noise``."""
        actions = noise * np.exp(self._log_std)
        actions += mean
        return actions, self._log_prob(noise * noise)

    def evaluate(self, mean: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, float]:
        """The log-probabilities of ``actions``, and the mean entropy."""
        self._inverse_std = np.exp(-self._log_std)
        self._score = actions - mean
        self._score *= self._inverse_std
        self._square = self._score * self._score
        return self._log_prob(self._square), self._offset + 0.5 * mean.shape[1]

    def backward(self, weights: np.ndarray, entropy_weight: float) -> np.ndarray:
        """The gradient of ``weights · log_prob + entropy_weight * entropy`` at the last :meth:`evaluate`."""
        self._square -= np.float32(1)
        gradient = weights.dot(self._square, self._gradient)
        if entropy_weight:
            gradient += entropy_weight
        self._score *= self._inverse_std
        self._score *= weights[:, None]
        return self._score

    def _log_prob(self, square: np.ndarray) -> np.ndarray:
        self._offset = sum(self._log_std[0].tolist()) + self._log_normaliser
        log_prob = square.dot(self._minus_halves)
        log_prob -= self._offset
        return log_prob


class Categorical:
    """One of several actions: the network gives the logits."""

    def sample(self, logits: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Actions and their log-probabilities, from standard exponential ``noise``."""
        log_probs = self._normalise(logits)
        actions = (np.exp(log_probs) / noise).argmax(1)
        return actions, log_probs[np.arange(len(actions)), actions]

    def evaluate(self, logits: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, float]:
        """The log-probabilities of ``actions``, and the mean entropy."""
        self._log_probs = self._normalise(logits)
        self._probs = np.exp(self._log_probs)
        self._taken = np.arange(0, logits.size, logits.shape[1]) + actions.ravel()
        return self._log_probs.take(self._taken), -float(np.vdot(self._probs, self._log_probs)) / len(logits)

    def backward(self, weights: np.ndarray, entropy_weight: float) -> np.ndarray:
        """The gradient of ``weights · log_prob + entropy_weight * entropy`` at the last :meth:`evaluate`."""
        gradient = self._probs * -weights[:, None]
        gradient.ravel()[self._taken] += weights
        if entropy_weight:
            terms = self._probs * self._log_probs
            gradient -= (terms - self._probs * terms.sum(1, keepdims=True)) * (entropy_weight / len(weights))
        return gradient

    @staticmethod
    def _normalise(logits: np.ndarray) -> np.ndarray:
        shifted = logits - np.maximum.reduce(logits, 1, keepdims=True)
        shifted -= np.log(np.add.reduce(np.exp(shifted), 1, keepdims=True))
        return shifted
