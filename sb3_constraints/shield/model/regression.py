"""The least-squares line through a set of transitions, and what it shows of the system."""

from typing import NamedTuple

import numpy as np

from sb3_constraints.shield import tuning
from sb3_constraints.shield.model.history import History
from sb3_constraints.shield.model.memory import centre_and_spread, ellipsoid_around, trim_outliers


class Summary(NamedTuple):
    """What a fit showed, in the observation's own units. A state has N entries, of which the observation is n."""

    spread: np.ndarray  # (N,) of the states
    step: np.ndarray  # (n,) root mean square of one step's change
    error: np.ndarray  # (n,) root mean square of the model's error
    slopes: np.ndarray  # (n, N + m) best linear map from (state, control) to change
    trim: np.ndarray  # (m,) the control that comes nearest to holding the mean state still
    anchors: np.ndarray  # (count, N) some of the states
    timing: np.ndarray  # (remembered controls + m, n) when each actuator acts on each entry, with an effect of size 1
    coverage: np.ndarray  # (n + m, n + m + 1) maps (observation, control, 1) into the unit ball if the data covers it
    excitation: np.ndarray  # (m,) spread of each control that the state does not explain
    evidence: np.ndarray  # (n,) the controls' effect on each entry, in standard errors of its estimate


class Regression:
    """Transitions without their outliers, normalised, with the least-squares line through them."""

    def __init__(self, states: np.ndarray, controls: np.ndarray, following: np.ndarray) -> None:
        n = self.n = following.shape[1]
        clipped, usual = trim_outliers(np.hstack([states[:, :n], following - states[:, :n]]))
        if usual.mean() < 0.5:
            usual[:] = True
        self.states = np.hstack([clipped[usual, :n], states[usual, n:]])
        self.controls, self.changes = controls[usual], clipped[usual, n:]
        self.centre, self.spread, self.inverse_spread = centre_and_spread(self.states)
        self.inputs = np.hstack([(self.states - self.centre) * self.inverse_spread, self.controls])
        self._keep(np.ones(len(self.inputs), dtype=bool))
        kept = trim_outliers(self.changes - self.apply(self.line))[1]
        if 0.9 < kept.mean() < 1:
            self._keep(kept)

    def _keep(self, kept: np.ndarray) -> None:
        self.kept, self._mean = kept, self.inputs[kept].mean(axis=0)
        self._centred = self.inputs[kept] - self._mean
        self._gram = self._centred.T @ self._centred / len(self._centred)
        self.line = self.fit_line(self.changes)

    def fit_line(self, targets: np.ndarray) -> np.ndarray:
        """Ridge regression on the inputs: ``(outputs, N + m + 1)``, with the constant last."""
        targets = targets[self.kept]
        slopes = _solve(self._gram, self._centred.T @ targets / len(targets))
        return np.hstack([slopes.T, (targets.mean(axis=0) - self._mean @ slopes)[:, None]])

    def apply(self, line: np.ndarray) -> np.ndarray:
        return self.inputs @ line[:, :-1].T + line[:, -1]

    def unexplained(self, targets: np.ndarray) -> np.ndarray:
        """What a line leaves of the targets, in the rows that are kept."""
        return (targets - self.apply(self.fit_line(targets)))[self.kept]

    def size_of(self, errors: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(errors[self.kept]).mean(axis=0))

    def _covariance_given(self, count: int) -> np.ndarray:
        """Of the later inputs, once the first ``count`` have explained what they can."""
        first, across = self._gram[:count, :count], self._gram[:count, count:]
        return self._gram[count:, count:] - across.T @ _solve(first, across)

    def excitation(self) -> np.ndarray:
        """0 for a control that is constant or a linear function of the state, which hides what it does."""
        size = len(self.centre)
        explained = self._centred[:, :size] @ _solve(self._gram[:size, :size], self._gram[:size, size:])
        # By the mean size, since a few large moves, as at a change of target, show little.
        return np.abs(self._centred[:, size:] - explained).mean(axis=0) * np.sqrt(np.pi / 2)

    def summarize(self, history: History, error: np.ndarray) -> Summary:
        n, m, first = self.n, self.controls.shape[1], history.first_control
        slopes = self.line[:, :-1] * np.r_[self.inverse_spread, np.ones(m)]
        step, belongs = self.size_of(self.changes), np.eye(m)[history.actuators]
        lasting = slopes[:, first:] @ belongs / self.spread[:n, None]
        trim = self.controls.mean(axis=0) - ridge(lasting, self.changes.mean(axis=0) / self.spread[:n], 1e-9)
        anchors = self.states[:: -(len(self.states) // -tuning.N_ANCHORS)].copy()

        weights, spreads = self.line[:, first:-1].T, self.controls.std(axis=0)[:, None]
        same_actuator = self._gram[first:, first:] * (belongs @ belongs.T)
        sizes = np.sqrt(np.abs(belongs.T @ (weights * (same_actuator @ weights)))) / np.maximum(spreads, 1e-9)
        # Where the actuators' effect is lost in the noise, there is no change in it to be tracked.
        visible = np.linalg.norm(sizes, axis=0) / (tuning.VISIBLE * error + 1e-300)
        timing = slopes[:, first:].T / (belongs @ sizes + 1e-300) if len(weights) > m else np.ones((m, n))
        timing *= np.minimum(visible, 1.0)
        effect = (weights * (self._covariance_given(first) @ weights)).sum(axis=0)
        noise = np.maximum(error, tuning.EXACT * step) + 1e-150
        evidence = np.sqrt((len(self._centred) * effect / np.square(noise) - len(weights)).clip(0))
        coverage = ellipsoid_around(self.states[:, :n], self.controls)
        return Summary(
            self.spread, step, error, slopes, trim, anchors, timing.copy(), coverage, self.excitation(), evidence
        )


def _solve(gram: np.ndarray, right: np.ndarray, penalty: float = tuning.RIDGE) -> np.ndarray:
    return np.linalg.solve(gram + penalty * np.eye(len(gram)), right)


def ridge(inputs: np.ndarray, targets: np.ndarray, penalty: float) -> np.ndarray:
    """The slopes of a ridge regression through the origin."""
    return _solve(inputs.T @ inputs / len(inputs), inputs.T @ targets / len(inputs), penalty)
