"""Chooses how much history the model needs, by the error that each choice is expected to have on new data."""

import numpy as np

from sb3_constraints.shield import tuning
from sb3_constraints.shield.model.history import History, Layout
from sb3_constraints.shield.model.memory import centre_and_spread, trim_outliers
from sb3_constraints.shield.model.network import Network


def choose_layout(transitions: np.ndarray, present: History, known: np.ndarray, rng: np.random.Generator) -> Layout:
    """The smallest history that predicts about as well as any.

    :param transitions: rows of ``(observation, control, next observation)``, episode by episode
    :param present: the history in use, which stays unless another is clearly better
    :param known: the entries that are forecast, and need no predicting
    """
    n, m = present.n, len(present.neutral)
    observations, controls, following = transitions[:, :n], transitions[:, n:-n], transitions[:, -n:]
    room = min(tuning.LARGEST_MEMORY, len(transitions) // 6)
    fading = tuning.FADING_STAGES * (tuning.FADING_STAGES * (n + m) <= room / 2)
    changes, lags = min(tuning.CHANGE_LAGS, room // n - fading), min(tuning.CONTROL_LAGS, room // m - fading)
    if max(changes, lags) < 1:
        return present.layout
    widest = History(n, present.neutral, Layout(max(changes, 0), lags, fading, tuple(range(n))))
    widest.calibrate(observations, following)
    states, ages = widest.replay(observations, controls, following)
    usual = trim_outliers(np.hstack([observations, following - observations]))[1]
    oldest = int(min(tuning.CHANGE_LAGS, np.median(ages)))
    rows = rng.permutation(np.flatnonzero(usual & (ages >= oldest)))[: tuning.SAMPLE_SIZE]
    if not oldest or len(rows) < 2 * (n + m) + 8:
        return present.layout
    targets = (following - observations)[rows]
    targets[:, known] = 0.0
    scores = _Scores(widest, states[rows], controls[rows], targets)
    if not scores.voters.any():
        return Layout()

    candidates = {}
    for count in sorted({min(count, widest.layout.changes, oldest) for count in (0, 1, 2, 3, 4, 6, 8)}):
        for stages in {0, fading}:
            layout = Layout(count, lags, stages, tuple(range(n)) if count or stages else ())
            candidates.update(
                {layout._replace(controls=lag): s for lag, s in enumerate(scores.by_control_lags(layout))}
            )
    good_enough = max(candidates.values()) - tuning.HISTORY_TOLERANCE
    best = min((layout for layout, score in candidates.items() if score >= good_enough), key=scores.size)
    score = candidates[best]
    for entry in best.entries if n <= tuning.LARGEST_MEMORY // 4 else ():
        fewer = best._replace(entries=tuple(other for other in best.entries if other != entry))
        if (without := scores.by_control_lags(fewer)[-1]) >= score - tuning.HISTORY_TOLERANCE / 4:
            best, score = fewer, without
    if score < tuning.HISTORY_TOLERANCE:
        return Layout()
    if set(present.keys) <= set(widest.keys) and scores.size(present.layout) <= 1.5 * scores.size(best):
        return (
            present.layout if scores.by_control_lags(present.layout)[-1] >= score - tuning.HISTORY_TOLERANCE else best
        )
    return best


class _Scores:
    """By how much each part of the ``widest`` history lowers the log variance of a regression's errors.

    The regression has random nonlinear features of the observation and control, so that history is not chosen
    merely because it can imitate a curve. For the same reason, only ``voters`` count: entries whose history
    explains clearly more than those features do.
    """

    def __init__(self, widest: History, states: np.ndarray, controls: np.ndarray, changes: np.ndarray) -> None:
        n, self._count, self._m = widest.n, len(states), controls.shape[1]
        self._neutral, self._n = widest.neutral, n
        plain = _standardized(np.hstack([states[:, :n], controls]))
        width = min(64, self._count // 8)
        curves = Network([plain.shape[1], width, width, 1], "tanh").hidden(plain)
        columns = _standardized(np.hstack([plain, curves, states[:, n:], changes]))
        self._gram = columns.T @ columns / self._count
        self._gram += tuning.RIDGE / 100 * np.eye(len(self._gram))
        self._base = plain.shape[1] + width
        self._place = {key: self._base + index for index, key in enumerate(widest.keys)}
        self._targets = list(range(len(self._gram) - n, len(self._gram)))
        variances = self._variances(list(range(len(self._gram) - n)))
        self._plain, fullest = variances[self._base], variances[self._base :].min(axis=0)
        gain, curves = self._plain - fullest, variances[plain.shape[1]] - self._plain
        # Under feedback, curves can imitate a history too. Then they add nothing once the history is there.
        curves_last = self._variances([*range(plain.shape[1]), *self._place.values()]).min(axis=0) - fullest
        self.voters = (gain > tuning.CURVE_SHARE * curves) | (curves_last < 0.02 * gain)
        self.voters &= gain > tuning.LEAST_GAIN * self._plain

    def _variances(self, columns: list[int]) -> np.ndarray:
        """The expected variance of each target's error on new data, given the first 0, 1, ... of these columns."""
        chosen = columns + self._targets
        explained = np.square(np.linalg.cholesky(self._gram[np.ix_(chosen, chosen)])[len(columns) :, : len(columns)])
        left = self._gram.diagonal()[self._targets] - np.vstack([np.zeros(self._n), explained.T.cumsum(axis=0)])
        used = np.arange(len(columns) + 1)[:, None] + 1
        # Akaike's final prediction error, with a heavier penalty since errors in one episode are not independent.
        optimism = (self._count + 2 * used) / np.maximum(self._count - 2 * used, 1e-9)
        return np.maximum(left, 1e-12) * optimism + tuning.EXACT**2

    def size(self, layout: Layout) -> int:
        return (layout.changes + layout.fading) * len(layout.entries) + (layout.controls + layout.fading) * self._m

    def by_control_lags(self, layout: Layout) -> list[float]:
        """The score of this layout with 0, 1, ... up to all of its lags of the control."""
        keys = History(self._n, self._neutral, layout).keys
        variances = self._variances([*range(self._base), *map(self._place.__getitem__, keys)])
        gains = np.log(self._plain / variances[-1 - layout.controls * self._m :: self._m])
        return gains[:, self.voters].clip(-tuning.HISTORY_TOLERANCE).sum(axis=1).tolist()


def _standardized(columns: np.ndarray) -> np.ndarray:
    centre, _, inverse_spread = centre_and_spread(columns)
    return (columns - centre) * inverse_spread
