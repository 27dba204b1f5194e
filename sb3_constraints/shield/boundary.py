"""A safe set learned from examples of safe and unsafe states."""

from typing import Any

import numpy as np

from sb3_constraints.shield.constraints import difference_steps, forward_differences
from sb3_constraints.shield.memory import Memory, centre_and_spread, trim_outliers
from sb3_constraints.shield.network import Network

_N_FACES = 4
_HALF_BATCH = 32
_LEARNING_RATE = 1e-2
_WEIGHT_DECAY = 0.05
_CAUTION = 1.0  # added to the logit: a state is unsafe from a probability of 27%
_MIN_ACCURACY = 0.7


class LearnedBoundary:
    """A classifier whose logit is the largest of a few outputs. Each output is one value of h.

    So the planner sees each face of the boundary apart, such as the two sides of a corridor.

    :param n: entries in a state
    """

    def __init__(self, n: int) -> None:
        self.safe, self.unsafe = Memory(n), Memory(n)
        self.is_fitted = False
        self._network = Network(n, _N_FACES, 32, "relu")
        self._normalization = np.zeros((2, n))
        self._spread = self._steps = np.zeros(0)

    def add(self, states: np.ndarray, unsafe: np.ndarray) -> None:
        """Store finite states with their labels."""
        for row, label in enumerate(unsafe):
            (self.unsafe if label else self.safe).add(states[row : row + 1])

    def fit(self, gradient_steps: int, rng: np.random.Generator) -> None:
        """Train on equal numbers of each kind, which puts the boundary on the safe side when dangers are rare."""
        if not (self.safe.count and self.unsafe.count):
            return
        safe, unsafe = self.safe.sample(2048, rng), self.unsafe.sample(1024, rng)
        clipped, usual = trim_outliers(np.vstack([safe, unsafe]), reach=20.0)
        centre, _, inverse_spread = centre_and_spread(clipped[usual] if usual.any() else clipped)
        normalization = np.array([centre, inverse_spread])
        self._network.renormalize(self._normalization, normalization)
        self._normalization = normalization
        shape = (gradient_steps, _HALF_BATCH)
        batches = np.hstack([rng.integers(len(safe), size=shape), len(safe) + rng.integers(len(unsafe), size=shape)])
        labels = np.repeat(np.float32([[0], [1]]), _HALF_BATCH, axis=0)

        def cross_entropy_gradient(outputs: np.ndarray, batch: np.ndarray) -> np.ndarray:
            # The logit is the log of the sum of the outputs' exponentials, a smooth maximum.
            odds = np.exp(np.minimum(np.maximum(outputs, -30.0, out=outputs), 30.0, out=outputs), out=outputs)
            total = odds.sum(axis=1, keepdims=True)
            return odds * (1 / (1 + total) - labels / total)

        self._network.train(self._inputs(clipped), batches, cross_entropy_gradient, _LEARNING_RATE, _WEIGHT_DECAY)
        # Labels that the state does not explain, such as a cost on the action, give no boundary.
        flagged = self.values(clipped).max(axis=1) > 0
        self.is_fitted = bool(1 - flagged[: len(safe)].mean() + flagged[len(safe) :].mean() > 2 * _MIN_ACCURACY)

    def _inputs(self, states: np.ndarray) -> np.ndarray:
        return ((states - self._normalization[0]) * self._normalization[1]).astype(np.float32)

    def values(self, states: np.ndarray) -> np.ndarray:
        return self._network.mlp.forward(self._inputs(states)).astype(float) + _CAUTION

    def linearize(self, states: np.ndarray, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if spread is not self._spread:
            self._spread, self._steps = spread, difference_steps(30 * spread)  # wide, to bridge the ReLUs' kinks
        return forward_differences(self.values, states, self._steps)

    def get_arrays(self) -> dict[str, Any]:
        parts = {"safe": self.safe, "unsafe": self.unsafe, "network": self._network}
        own = {"normalization": self._normalization, "is_fitted": np.array(self.is_fitted)}
        return {**own, **{name: part.get_arrays() for name, part in parts.items()}}  # type: ignore[attr-defined]

    def set_arrays(self, arrays: dict[str, Any]) -> None:
        self._normalization[:], self.is_fitted = arrays["normalization"], bool(arrays["is_fitted"])
        self.safe.set_arrays(arrays["safe"])
        self.unsafe.set_arrays(arrays["unsafe"])
        self._network.set_arrays(arrays["network"])
