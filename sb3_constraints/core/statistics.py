"""Confidence bounds and comparisons."""

import math
from collections.abc import Sequence

import numpy as np

from sb3_constraints.core.errors import InputError


def mean_upper_bound(costs: Sequence[float], worst: float, confidence: float = 0.95) -> float:
    """An upper confidence bound on the mean of costs that do not exceed ``worst``.

    This is Gaffke's bound: add one episode of the worst cost to the sample, weight the sample by a flat Dirichlet
    distribution, and take a quantile of the weighted mean, here from the Beta law with the same two moments.
    On costs of 0 or 1 it is exactly the Clopper-Pearson bound. If no positive cost is known, nothing bounds the
    size of an unseen one, and the bound is infinite.
    """
    from scipy.special import betaincinv  # only here: SciPy would add a tenth to a training run's memory

    points = np.append(costs, max(worst, *costs))
    low, high = points.min(), points.max()
    if low == high:
        return float(high) if high else math.inf
    points = (points - low) / (high - low)
    mean, variance = points.mean(), points.var() / (len(points) + 1)
    concentration = mean * (1 - mean) / variance - 1
    return float(low + (high - low) * betaincinv(mean * concentration, (1 - mean) * concentration, confidence))


def paired_permutation_test(first: Sequence[float], second: Sequence[float]) -> float:
    """The two-sided p-value for equal means of results paired by seed. Exact up to 13 pairs."""
    from scipy.stats import permutation_test

    if len(first) != len(second):
        raise InputError(f"A paired test needs equally many results, not {len(first)} and {len(second)}.")
    if len(first) < 2:
        return 1.0
    differences = np.subtract(first, second)
    return float(permutation_test((differences,), np.mean, permutation_type="samples", random_state=0).pvalue)


def deviations(observations: np.ndarray) -> np.ndarray:
    """The standard deviation of each entry of ``(steps, envs, size)`` observations, or 1 where it is constant."""
    return np.where(np.ptp(observations, (0, 1)) > 0, observations.std((0, 1), float), 1.0)
