"""A critic that is solved for in closed form, where a network would take many updates to follow a rising λ."""

import numpy as np

from sb3_constraints.core.shaping import discounted_sums
from sb3_constraints.core.statistics import deviations

_FEATURES = 64
_RIDGE = 5.0
FEWEST_STEPS = 2 * _FEATURES


class LinearCritic:
    """Linear in fixed random features of one rollout's observations. Arrays are ``(steps, envs)`` unless noted.

    :param observations: ``(steps, envs, size)``, in any units
    """

    def __init__(self, observations: np.ndarray) -> None:
        random, size = np.random.default_rng(0), observations.shape[-1]
        directions = (random.normal(size=(size, _FEATURES)) / size**0.5).astype(np.float32)
        offsets = random.normal(size=_FEATURES).astype(np.float32)
        standard = ((observations - observations.mean((0, 1), float)) / deviations(observations)).astype(np.float32)
        self._features = np.ones((*observations.shape[:2], _FEATURES + 1), np.float32)
        self._features[..., 1:] = np.tanh(standard @ directions + offsets)

    def advantage_error(
        self, advantages: np.ndarray, ends: np.ndarray, timeouts: np.ndarray, gamma: float, gae_lambda: float
    ) -> np.ndarray:
        """The part of these GAE advantages that comes from a wrong critic, by least-squares TD(λ).

        Each half of the rollout gets its own fit, which is trusted as far as the two agree. That keeps out noise, and
        an ill-conditioned fit too.
        """
        features = self._features
        # The state after a timeout or after the rollout is not stored, so the one before it stands in.
        following = np.concatenate([features[1:], features[-1:]])
        following[ends] = features[ends] * timeouts[ends][:, None]
        # Adding features @ w to the critic would lower the advantages by effects @ w.
        effects = discounted_sums(features - gamma * following, ends[..., None], gamma * gae_lambda, np.float32)
        by_env = int(advantages.shape[1] > 1)
        halves = zip(*(np.array_split(array, 2, axis=by_env) for array in (features, effects, advantages)))
        first, second = (effects @ _solve(*half) for half in halves)
        agreement = 2 * np.vdot(first, second) / (np.vdot(first, first) + np.vdot(second, second) or 1.0)
        return max(agreement, 0) * (first + second) / 2

    def surprise(self, values: np.ndarray) -> np.ndarray:
        """What is left of these values after taking off what the observations predict."""
        return values - self._features @ _solve(self._features, self._features, values)


def _solve(features: np.ndarray, effects: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The weights for which ``targets − effects @ weights`` is uncorrelated with every feature, but for a ridge."""
    rows = features.reshape(targets.size, -1).T
    matrix = rows @ effects.reshape(targets.size, -1) + _RIDGE * np.eye(len(rows))
    return np.linalg.solve(matrix, rows @ targets.ravel())
