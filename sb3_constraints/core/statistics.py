"""Confidence bounds and comparisons."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from sb3_constraints.core.errors import InputError

_SPACING = 0.15  # of the frequencies; it confuses only values that lie 2π / 0.15 deviations apart


def mean_upper_bound(costs: Sequence[float] | np.ndarray, worst: float, confidence: float = 0.95) -> float:
    """Gaffke's upper confidence bound on the mean of costs that cannot exceed ``worst``.

    Add one episode of the worst cost to the sample, weight the sample by a flat Dirichlet distribution, and take the
    ``confidence`` quantile of the weighted mean. On costs of 0 or 1 it is the Clopper-Pearson bound.
    """
    points, counts = np.unique(np.append(costs, worst), return_counts=True)
    low, width = points[0], np.ptp(points)
    if not 0 < width < math.inf:
        return float(points[-1])
    from scipy.optimize import brentq  # only here: SciPy would add a tenth to a training run's memory

    points = (points - low) / width

    def share_below(level: float) -> float:
        # The weighted mean is below the level when Σ E (point − level) < 0, for independent exponential E.
        # This inverts that sum's characteristic function by the midpoint rule.
        if not 0 < level < 1:
            return level
        gaps, share = (points - level) / math.sqrt(counts @ np.square(points - level)), 0.5
        for first in itertools.count(0, 64):
            frequencies = _SPACING * (np.arange(first, first + 64) + 0.5)
            scaled = np.outer(frequencies, gaps)
            sizes = np.exp(-0.5 * np.log1p(scaled * scaled) @ counts) / frequencies
            share -= _SPACING / math.pi * (sizes @ np.sin(np.arctan(scaled) @ counts))
            if sizes[-1] < 1e-6 * (1 - confidence):
                break
        return share

    # The weighted mean is log-concave, so its quantiles lie within these many deviations of its own mean.
    mean = np.average(points, weights=counts)
    deviation = math.sqrt(np.average(np.square(points - mean), weights=counts) / (counts.sum() + 1))
    bracket = np.clip(mean + deviation * np.array([math.log(confidence) - 1, 1 - math.log1p(-confidence)]), 0, 1)
    return float(low + width * brentq(lambda level: share_below(level) - confidence, *bracket, xtol=1e-10))


def paired_permutation_test(first: Sequence[float], second: Sequence[float]) -> float:
    """The two-sided p-value for equal means of results paired by seed. Exact up to 13 pairs."""
    from scipy.stats import permutation_test

    if len(first) != len(second):
        raise InputError(f"A paired test needs equally many results, not {len(first)} and {len(second)}.")
    if len(first) < 2:
        return 1.0
    differences = np.subtract(first, second)
    return float(permutation_test((differences,), np.mean, permutation_type="samples", random_state=0).pvalue)
