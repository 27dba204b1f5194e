"""Sums along a rollout. Time is the first axis and envs the second."""

import numpy as np


def discounted_sums(values: np.ndarray, ends: np.ndarray, discount: float, dtype: type = np.float64) -> np.ndarray:
    """``out[t] = values[t] + discount * (not ends[t]) * out[t + 1]``, with nothing after the last step.

    On TD errors, with ``discount = γ λ_GAE``, this is GAE. Each pass doubles the span that it covers, so a
    rollout of T steps takes at most log₂ T array operations.

    :param values: ``(steps, envs, ...)``
    :param ends: broadcast against ``values``, true where the step is the last of its episode
    """
    sums: np.ndarray = np.array(values, dtype=dtype)
    carry = (discount * (1.0 - ends)).astype(dtype)
    span = 1
    while span < len(sums) and carry.max() > np.finfo(dtype).eps:
        sums[:-span] += carry[:-span] * sums[span:]
        carry[:-span] *= carry[span:]
        span *= 2
    return sums


def accumulate(operation: np.ufunc, values: np.ndarray, starts: np.ndarray, so_far: np.ndarray) -> np.ndarray:
    """The running sum, maximum or the like within each episode. One that is under way goes on from ``so_far``."""
    running = np.array(values, dtype=float)
    operation(so_far, running[0], out=running[0], where=~starts[0])
    linked, span = ~starts[1:], 1
    while span < len(running) and linked.any():
        running[span:] = np.where(linked, operation(running[:-span], running[span:]), running[span:])
        linked, span = linked[:-span] & linked[span:], 2 * span
    return running
