"""Discounted sums along a rollout. Time is the first axis and envs the second."""

import numpy as np


def discounted_sums(values: np.ndarray, ends: np.ndarray, discount: float) -> np.ndarray:
    """``out[t] = values[t] + discount * (not ends[t]) * out[t + 1]``, with nothing after the last step.

    On TD errors, with ``discount = γ λ_GAE``, this is GAE. Each pass doubles the span that it covers, so a
    rollout of T steps takes log₂ T array operations.

    :param values: ``(steps, envs)``
    :param ends: ``(steps, envs)``, true where the step is the last of its episode
    """
    sums = np.array(values, dtype=np.float64)
    carry = discount * (1.0 - ends.astype(np.float64))
    span = 1
    while span < len(sums):
        sums[:-span] += carry[:-span] * sums[span:]
        carry[:-span] *= carry[span:]
        span *= 2
    return sums
