"""Advantages without a critic: episodes from one start state are compared with each other."""

import numpy as np


def group_advantages(scores: np.ndarray) -> np.ndarray:
    """The mean of each score's standardised value and standardised rank in its group.

    The rank keeps one outlier from flattening the rest of its group. Ties share a rank, and a group of equal
    scores gets zeros.

    :param scores: ``(groups, group_size)``, already shaped with the multipliers
    """
    ranks = np.sign(scores[:, :, None] - scores[:, None, :]).sum(axis=2)
    return (_standardise(scores) + _standardise(ranks)) / 2


def _standardise(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(axis=1, keepdims=True)
    varies = np.ptp(values, axis=1, keepdims=True) > 0
    return np.divide(centred, values.std(axis=1, keepdims=True), out=np.zeros(values.shape), where=varies)
