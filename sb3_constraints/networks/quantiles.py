"""The loss of a critic that predicts quantiles of the return (Kuznetsov et al., arXiv 2005.04269)."""

import numpy as np

from sb3_constraints.networks.compiling import compiled


def quantile_huber_loss(quantiles: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """Σ |τ − [δ < 0]| Huber(δ) over all pairs δ = target − quantile in each row, and its gradient.

    :param quantiles: ``(batch, n)``, float32, for the levels τ = (i + ½) / n
    :param targets: ``(batch, m)``, float32
    """
    # The batch is the only axis that is long enough for vector instructions, so it goes last.
    gradient = np.zeros(quantiles.shape[::-1], np.float32)
    loss = _pairwise(np.ascontiguousarray(quantiles.T), np.ascontiguousarray(targets.T), gradient)
    return loss, np.ascontiguousarray(gradient.T)


@compiled
def _pairwise(quantiles: np.ndarray, targets: np.ndarray, gradient: np.ndarray) -> float:
    one, half, total = np.float32(1), np.float32(0.5), 0.0
    for i in range(len(quantiles)):
        level = np.float32((i + 0.5) / len(quantiles))
        for j in range(len(targets)):
            loss = np.float32(0)
            for row in range(quantiles.shape[1]):
                error = targets[j, row] - quantiles[i, row]
                slope = min(max(error, -one), one)
                weighted = slope * (one - level if error < 0 else level)
                gradient[i, row] -= weighted
                loss += weighted * (error - half * slope)
            total += np.float64(loss)
    return total
