"""Action distributions on top of a network's output, with their gradients. Rows are samples; all is float32.

Each has the same four methods. ``sample`` takes its noise from the caller, so that it can follow torch's random
stream. ``backward`` gives the gradient of ``weights · log_probs + entropy_weight * mean entropy`` at the output that
``evaluate`` last saw. ``masks`` has a flag for each output, or no rows; only :class:`Categorical` reads it.
"""

import math
from collections.abc import Sequence

import numpy as np
from numba import float32

from sb3_constraints.networks.compiling import compiled

NO_MASKS = np.empty((0, 0), bool)
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_MASKED_LOGIT = -1e8  # sb3-contrib's


class Gaussian:
    """Independent normal actions: the network gives the mean, and ``log_std`` is a parameter, read in place."""

    def __init__(self, log_std: np.ndarray, log_std_gradient: np.ndarray | None = None) -> None:
        self.size = len(log_std)
        self._log_std = log_std
        self._gradient = log_std_gradient

    def sample(self, mean: np.ndarray, noise: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Actions and their log-probabilities, from standard normal ``noise``. The actions overwrite ``mean``."""
        log_probs = np.empty(len(mean), np.float32)
        _sample_gaussian(mean, self._log_std, noise, log_probs)
        return mean, log_probs

    def mode(self, mean: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return mean

    def evaluate(self, mean: np.ndarray, actions: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, float]:
        """The log-probabilities of ``actions``, and the mean entropy."""
        self._scores, log_probs = np.empty_like(mean), np.empty(len(mean), np.float32)
        return log_probs, _evaluate_gaussian(mean, self._log_std, actions, self._scores, log_probs)

    def backward(self, weights: np.ndarray, entropy_weight: float) -> np.ndarray:
        _gaussian_gradient(self._scores, self._log_std, weights, entropy_weight, self._gradient)
        return self._scores


@compiled
def _sample_gaussian(mean: np.ndarray, log_std: np.ndarray, noise: np.ndarray, log_probs: np.ndarray) -> None:
    rows, width = mean.shape
    log_probs.fill(0)
    for column in range(width):
        std = np.exp(log_std[column])
        for row in range(rows):
            score = noise[row * width + column]
            mean[row, column] += std * score
            log_probs[row] -= 0.5 * score * score + log_std[column] + _LOG_ROOT_TWO_PI


@compiled
def _evaluate_gaussian(
    mean: np.ndarray, log_std: np.ndarray, actions: np.ndarray, scores: np.ndarray, log_probs: np.ndarray
) -> float:
    log_probs.fill(0)
    entropy = 0.0
    for column in range(len(log_std)):
        inverse_std = np.exp(-log_std[column])
        entropy += 0.5 + log_std[column] + _LOG_ROOT_TWO_PI
        for row in range(len(mean)):
            scores[row, column] = score = (actions[row, column] - mean[row, column]) * inverse_std
            log_probs[row] -= 0.5 * score * score + log_std[column] + _LOG_ROOT_TWO_PI
    return entropy


@compiled
def _gaussian_gradient(
    scores: np.ndarray, log_std: np.ndarray, weights: np.ndarray, entropy_weight: float, log_std_gradient: np.ndarray
) -> None:
    for column in range(len(log_std)):
        inverse_std, total = np.exp(-log_std[column]), entropy_weight
        for row in range(len(scores)):
            total += weights[row] * (scores[row, column] * scores[row, column] - 1)
            scores[row, column] *= weights[row] * inverse_std
        log_std_gradient[column] = total


class Categorical:
    """Independent choices among ``sizes[i]`` options each: the network gives all their logits, side by side."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.edges = np.cumsum([0, *sizes], dtype=np.int64)
        self.size = int(self.edges[-1])

    def sample(self, logits: np.ndarray, noise: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Actions and their log-probabilities, from standard exponential ``noise``: a block for each choice."""
        actions, log_probs = np.empty((len(logits), len(self.edges) - 1), np.int64), np.empty(len(logits), np.float32)
        _sample_categorical(logits, self.edges, masks, noise, actions, log_probs)
        return actions, log_probs

    def mode(self, logits: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return self.sample(logits, np.empty(0, np.float32), masks)[0]

    def evaluate(self, logits: np.ndarray, actions: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, float]:
        """The log-probabilities of ``actions``, and the mean entropy."""
        self._slopes, log_probs = np.empty((2, *logits.shape), np.float32), np.empty(len(logits), np.float32)
        _shift_logits(logits, self.edges, masks)
        np.exp(logits, out=self._slopes[1])  # NumPy's is vectorised, and Numba's is not
        return log_probs, _evaluate_categorical(logits, self.edges, masks, actions, log_probs, self._slopes)

    def backward(self, weights: np.ndarray, entropy_weight: float) -> np.ndarray:
        _combine_slopes(self._slopes, weights, entropy_weight)
        return self._slopes[0]


@compiled
def _shift_logits(logits: np.ndarray, edges: np.ndarray, masks: np.ndarray) -> None:
    """Apply the masks, and make each choice's largest logit 0, so that no exponential overflows."""
    for row in range(len(logits)):
        for choice in range(len(edges) - 1):
            largest = float32(-np.inf)
            for k in range(edges[choice], edges[choice + 1]):
                if len(masks) and not masks[row, k]:
                    logits[row, k] = _MASKED_LOGIT
                largest = max(largest, logits[row, k])
            for k in range(edges[choice], edges[choice + 1]):
                logits[row, k] -= largest


@compiled
def _sample_categorical(
    logits: np.ndarray,
    edges: np.ndarray,
    masks: np.ndarray,
    noise: np.ndarray,
    actions: np.ndarray,
    log_probs: np.ndarray,
) -> None:
    """The option with the largest probability ÷ noise, as in ``torch.multinomial``. Without noise, the likeliest."""
    log_probs.fill(0)
    _shift_logits(logits, edges, masks)
    drawn = 0
    for choice in range(len(edges) - 1):
        start, end = edges[choice], edges[choice + 1]
        for row in range(len(logits)):
            best, best_score, total = start, float32(-1), float32(0)
            for k in range(start, end):
                odds = np.exp(logits[row, k])
                total += odds
                score = odds / (noise[drawn] if len(noise) else float32(1))
                drawn += 1
                if score > best_score:
                    best, best_score = k, score
            actions[row, choice] = best - start
            log_probs[row] += logits[row, best] - np.log(total)


@compiled
def _evaluate_categorical(
    logits: np.ndarray,
    edges: np.ndarray,
    masks: np.ndarray,
    actions: np.ndarray,
    log_probs: np.ndarray,
    slopes: np.ndarray,
) -> float:
    """``slopes[1]`` holds exp(``logits``). ``slopes`` receives each row's gradients of log-probability and entropy."""
    log_probs.fill(0)
    total_entropy = 0.0
    for row in range(len(logits)):
        for choice in range(len(edges) - 1):
            start, end = edges[choice], edges[choice + 1]
            total = slopes[1, row, start:end].sum()
            entropy, log_total = float32(0), np.log(total)
            for k in range(start, end):
                logits[row, k] -= log_total
                allowed, taken = not len(masks) or masks[row, k], actions[row, choice] == k - start
                slopes[1, row, k] = probability = slopes[1, row, k] / total if allowed else float32(0)
                slopes[0, row, k] = float32(allowed and taken) - probability
                entropy -= probability * logits[row, k]
                if taken:
                    log_probs[row] += logits[row, k]
            for k in range(start, end):
                slopes[1, row, k] *= -logits[row, k] - entropy
            total_entropy += float(entropy)
    return total_entropy / len(logits)


@compiled
def _combine_slopes(slopes: np.ndarray, weights: np.ndarray, entropy_weight: float) -> None:
    share = float32(entropy_weight / len(weights))
    for row in range(len(weights)):
        for k in range(slopes.shape[2]):
            slopes[0, row, k] = weights[row] * slopes[0, row, k] + share * slopes[1, row, k]


class Bernoulli(Categorical):
    """Independent switches: the network gives each one's log-odds. A switch is a choice between logits 0 and that."""

    def __init__(self, size: int) -> None:
        super().__init__([2] * size)
        self.size = size

    def sample(self, logits: np.ndarray, noise: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Actions and their log-probabilities, from uniform ``noise``."""
        actions, log_probs = np.empty_like(logits), np.empty(len(logits), np.float32)
        _sample_bernoulli(logits, noise, actions, log_probs)
        return actions, log_probs

    def mode(self, logits: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return (logits > 0).astype(np.float32)

    def evaluate(self, logits: np.ndarray, actions: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, float]:
        pairs = np.zeros((len(logits), 2 * logits.shape[1]), np.float32)
        pairs[:, 1::2] = logits
        return super().evaluate(pairs, actions, NO_MASKS)

    def backward(self, weights: np.ndarray, entropy_weight: float) -> np.ndarray:
        return super().backward(weights, entropy_weight)[:, 1::2]


@compiled
def _sample_bernoulli(logits: np.ndarray, noise: np.ndarray, actions: np.ndarray, log_probs: np.ndarray) -> None:
    rows, width = logits.shape
    log_probs.fill(0)
    for row in range(rows):
        for column in range(width):
            logit = logits[row, column]
            actions[row, column] = on = noise[row * width + column] < float32(1) / (float32(1) + np.exp(-logit))
            log_probs[row] += min(logit if on else -logit, float32(0)) - np.log1p(np.exp(-abs(logit)))


Distribution = Gaussian | Categorical
