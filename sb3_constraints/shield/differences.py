"""Numerical derivatives of the functions that a user gives."""

from collections.abc import Callable

import numpy as np

DIFFERENCE_STEP = 1e-3  # of an entry's spread: large enough for a function that computes in float32


def forward_differences(
    function: Callable[[np.ndarray], np.ndarray], points: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Values ``(count, p)`` and gradients ``(count, p, n)`` of a function of rows.

    :param steps: ``(1 + directions, n)``: a row of zeros, then rows that each move one entry
    """
    values = function((points[:, None] + steps).reshape(-1, points.shape[1])).reshape(len(points), len(steps), -1)
    inverse = steps[1:] / np.square(steps[1:]).sum(axis=1, keepdims=True)
    gradients = (values[:, 1:] - values[:, :1]).transpose(0, 2, 1) @ inverse
    return np.ascontiguousarray(values[:, 0]), np.ascontiguousarray(gradients)


def difference_steps(spread: np.ndarray) -> np.ndarray:
    """Steps for :func:`forward_differences` along every entry."""
    return np.eye(len(spread) + 1, len(spread), -1) * (DIFFERENCE_STEP * spread)
