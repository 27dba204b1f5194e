"""A bounded store of rows, and statistics of it that outliers cannot move."""

import numpy as np

from sb3_constraints.shield.tuning import CAPACITY, COVERED, MIN_EXCITATION

_KEPT = CAPACITY // 10


class Memory:
    """The latest rows, and the first tenth for good: early exploration shows what a settled policy never tries.

    :param width: numbers in a row
    """

    def __init__(self, width: int) -> None:
        self.count = 0
        self._rows = np.empty((CAPACITY, width))

    @property
    def rows(self) -> np.ndarray:
        """What is stored, as a view."""
        return self._rows[: self.count]

    def in_order(self) -> np.ndarray:
        """What is stored, oldest first."""
        if self.count <= CAPACITY:
            return self.rows
        oldest = _KEPT + (self.count - _KEPT) % (CAPACITY - _KEPT)
        return np.vstack([self._rows[:_KEPT], self._rows[oldest:], self._rows[_KEPT:oldest]])

    def add(self, rows: np.ndarray) -> None:
        """Store these rows, in the place of the oldest ones if there is no room."""
        for row in rows:
            index = self.count if self.count < CAPACITY else _KEPT + (self.count - _KEPT) % (CAPACITY - _KEPT)
            self._rows[index] = row
            self.count += 1

    def sample(self, limit: int, rng: np.random.Generator) -> np.ndarray:
        """A copy of all rows, or of ``limit`` random ones."""
        rows = self.rows
        return rows.copy() if len(rows) <= limit else rows[rng.choice(len(rows), limit, replace=False)]

    def get_arrays(self) -> dict[str, np.ndarray]:
        return {"rows": self.rows, "count": np.array(self.count)}

    def set_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        self.count = int(arrays["count"])
        self.rows[:] = arrays["rows"]


def trim_outliers(rows: np.ndarray, reach: float = 5.0) -> tuple[np.ndarray, np.ndarray]:
    """Find values that lie more than ``reach`` times the bulk's range outside the bulk of their column.

    :return: the rows with such values clipped, and a mask of the rows that have none. A column whose bulk is
        constant, such as a rare flag, marks no row
    """
    cut = min(2 + len(rows) // 50, (len(rows) - 1) // 3)
    low, high = np.partition(rows, (cut, len(rows) - 1 - cut), axis=0)[[cut, len(rows) - 1 - cut]]
    clipped = rows.clip(low - reach * (high - low), high + reach * (high - low))
    return clipped, ~((clipped != rows) & (high > low)).any(axis=1)


def centre_and_spread(states: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's mean, its spread, and the inverse of that. A constant column has an inverse of 0."""
    centre, spread = states.mean(axis=0), states.std(axis=0)
    varies = spread > 1e-12 * np.abs(centre)
    spread = np.where(varies, spread, np.where(centre == 0, 1.0, np.abs(centre)))
    return centre, spread, varies / spread


def ellipsoid_around(observations: np.ndarray, controls: np.ndarray) -> np.ndarray:
    """The map from ``(observation, control, 1)`` that puts what these rows cover into the unit ball.

    What they cover is thin along whatever they never varied.
    """
    points = np.hstack([observations, controls])
    centre, scale = points.mean(axis=0), np.r_[centre_and_spread(observations)[1], np.ones(controls.shape[1])]
    points = (points - centre) / scale
    covariance = points.T @ points / len(points) + MIN_EXCITATION**2 * np.eye(len(centre))
    whitening = np.linalg.inv(np.linalg.cholesky(covariance))
    radius = np.sqrt(np.square(points @ whitening.T).sum(axis=1).max())
    whitening /= COVERED * max(radius, 1.0) * scale
    return np.c_[whitening, -whitening @ centre]
