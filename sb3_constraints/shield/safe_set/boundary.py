"""A safe set learned from examples of safe and unsafe states."""

from typing import Any

import numpy as np

from sb3_constraints.shield import tuning
from sb3_constraints.shield.differences import difference_steps, forward_differences
from sb3_constraints.shield.model.memory import Memory, centre_and_spread, trim_outliers
from sb3_constraints.shield.model.network import Network

_HALF_BATCH = 32


class LearnedBoundary:
    """Limits on single entries, if such limits explain every example. If not, a classifier.

    The classifier's logit is the largest of a few outputs, and each is one value of h. So the planner sees the
    faces of the boundary apart, such as the two sides of a corridor.

    :param n: entries in a state
    """

    def __init__(self, n: int) -> None:
        self.safe, self.unsafe = Memory(n), Memory(n)
        self.is_fitted = False
        self._limits = np.zeros((0, n + 1))  # rows (slope, constant); none while the classifier is in use
        self._network = Network([n, 32, 32, tuning.N_FACES], "relu")
        self._normalization = np.zeros((2, n))
        self._caution = 0.0
        self._spread = self._steps = np.zeros(0)

    def add(self, states: np.ndarray, unsafe: Any) -> None:
        """Store finite states with their labels."""
        for row, label in enumerate(unsafe):
            (self.unsafe if label else self.safe).add(states[row : row + 1])

    def fit(self, gradient_steps: int, rng: np.random.Generator) -> None:
        """Refit, once there are examples of both kinds."""
        if not (self.safe.count and self.unsafe.count):
            return
        safe, unsafe = self.safe.rows, self.unsafe.sample(1024, rng)
        self._limits = _separating_limits(safe, unsafe)
        if len(self._limits):
            self.is_fitted = True
        else:
            self._train_classifier(self.safe.sample(2048, rng), unsafe, gradient_steps, rng)
        self._caution = 0.0
        self._caution = tuning.CAUTION * max(0.0, -float(np.quantile(self.values(safe[:2048]).max(axis=1), 0.25)))

    def _train_classifier(self, safe: np.ndarray, unsafe: np.ndarray, steps: int, rng: np.random.Generator) -> None:
        """Train on equal numbers of each kind, which puts the boundary on the safe side when dangers are rare."""
        clipped, usual = trim_outliers(np.vstack([safe, unsafe]), reach=20.0)
        centre, _, inverse_spread = centre_and_spread(clipped[usual] if usual.any() else clipped)
        normalization = np.array([centre, inverse_spread])
        self._network.renormalize(self._normalization, normalization)
        self._normalization = normalization
        shape = (steps, _HALF_BATCH)
        batches = np.hstack([rng.integers(len(safe), size=shape), len(safe) + rng.integers(len(unsafe), size=shape)])
        labels = np.repeat(np.array([[0], [1]], np.float32), _HALF_BATCH, axis=0)

        def cross_entropy_gradient(outputs: np.ndarray, batch: np.ndarray) -> np.ndarray:
            # The logit is the log of the sum of the outputs' exponentials, a smooth maximum.
            odds = np.exp(np.minimum(np.maximum(outputs, -30.0, out=outputs), 30.0, out=outputs), out=outputs)
            total = odds.sum(axis=1, keepdims=True)
            return odds * (1 / (1 + total) - labels / total)

        inputs = self._inputs(clipped)
        self._network.train(
            inputs, batches, cross_entropy_gradient, tuning.BOUNDARY_LEARNING_RATE, tuning.BOUNDARY_WEIGHT_DECAY
        )
        # Labels that the state does not explain, such as a cost on the action, give no boundary.
        flagged = self._network.mlp.forward(inputs).max(axis=1) > -1
        self.is_fitted = bool(1 - flagged[: len(safe)].mean() + flagged[len(safe) :].mean() > 2 * tuning.MIN_ACCURACY)

    def _inputs(self, states: np.ndarray) -> np.ndarray:
        return ((states - self._normalization[0]) * self._normalization[1]).astype(np.float32)

    def values(self, states: np.ndarray) -> np.ndarray:
        if len(self._limits):
            return states.dot(self._limits[:, :-1].T) + (self._limits[:, -1] + self._caution)
        # Plus 1, so that a face counts from a probability of 27%: several may share a danger between them.
        return self._network.mlp.forward(self._inputs(states)).astype(float) + (1 + self._caution)

    def linearize(self, states: np.ndarray, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if len(self._limits):
            return self.values(states), self._limits[None, :, :-1].copy()
        if spread is not self._spread:
            self._spread, self._steps = spread, difference_steps(30 * spread)  # wide, to bridge the ReLUs' kinks
        return forward_differences(self.values, states, self._steps)

    def get_arrays(self) -> dict[str, Any]:
        return {
            "safe": self.safe.get_arrays(),
            "unsafe": self.unsafe.get_arrays(),
            "network": self._network.get_arrays(),
            "limits": self._limits,
            "normalization": self._normalization,
            "caution": np.array(self._caution),
            "is_fitted": np.array(self.is_fitted),
        }

    def set_arrays(self, arrays: dict[str, Any]) -> None:
        self.safe.set_arrays(arrays["safe"])
        self.unsafe.set_arrays(arrays["unsafe"])
        self._network.set_arrays(arrays["network"])
        self._limits, self._normalization[:] = arrays["limits"], arrays["normalization"]
        self._caution, self.is_fitted = float(arrays["caution"]), bool(arrays["is_fitted"])


def _separating_limits(safe: np.ndarray, unsafe: np.ndarray) -> np.ndarray:
    """The fewest sides of the box around the safe states that shut out all unsafe ones; none if the box cannot."""
    n = safe.shape[1]
    sides = np.vstack([np.eye(n), -np.eye(n)])
    edges = np.r_[safe.max(axis=0), -safe.min(axis=0)]
    widths = np.tile(edges[:n] + edges[n:], 2)
    widths[widths == 0] = np.inf  # an entry that never moves gives the planner nothing to steer by
    beyond = (np.hstack([unsafe, -unsafe]) - edges) / widths
    if len(unsafe) < 2 or not (beyond > 0).any(axis=1).all():
        return np.zeros((0, n + 1))
    chosen = []
    while len(beyond):
        # The side that shuts out the most, and of equals the one that does so most clearly.
        side = np.lexsort((beyond.clip(0).sum(axis=0), (beyond > 0).sum(axis=0)))[-1]
        chosen.append(side)
        beyond = beyond[beyond[:, side] <= 0]
    return np.c_[sides, -edges][chosen] / widths[chosen, None]
