"""What the model remembers of an episode: recent changes of the observation, recent controls, and their fading means.

A *state* is the n entries of an observation followed by this memory. A linear function of it can be a state estimate:
lags recover what is hidden or delayed, and fading means average noise away.
"""

from typing import NamedTuple

import numpy as np

from sb3_constraints.networks.compiling import compiled
from sb3_constraints.networks.kernels import Array
from sb3_constraints.shield import tuning


class Layout(NamedTuple):
    """How much is remembered."""

    changes: int = 0  # lags of the change of each of the ``entries``
    controls: int = 0  # lags of the control
    fading: int = 0  # fading means of both, each of the one before
    entries: tuple[int, ...] = ()


class History:
    """The memory's rule: memory[i] ← keeps[i] memory[i] + (1 − keeps[i]) (state, control, change)[sources[i]].

    Entries that stem from controls come last, so they and the present control are one stretch of ``(state, control)``.

    :param n: entries in an observation
    :param neutral: the control that stands for no action
    :param layout: what to remember
    """

    def __init__(self, n: int, neutral: np.ndarray, layout: Layout) -> None:
        self.n, self.neutral, self.layout, m = n, neutral, layout, len(neutral)
        # A key is (origin, stage). Origins below m are controls. Stages count lags upwards and fading means downwards.
        fading = range(-1, -layout.fading - 1, -1)
        self.keys = [(m + i, stage) for stage in (*range(1, layout.changes + 1), *fading) for i in layout.entries]
        self.first_control = n + len(self.keys)
        self.keys += [(j, stage) for stage in (*fading, *range(1, layout.controls + 1)) for j in range(m)]
        self.size = n + len(self.keys)
        place = {key: n + index for index, key in enumerate(self.keys)}
        sources = [place.get((origin, stage - np.sign(stage)), self.size + origin) for origin, stage in self.keys]
        self.sources = np.array(sources, dtype=np.int64)
        self.keeps = np.array([tuning.FADING * (stage < 0) for _, stage in self.keys], dtype=float)
        self.actuators = np.array([origin for origin, _ in self.keys if origin < m] + [*range(m)], dtype=np.int64)
        self.rest = np.r_[np.zeros(self.first_control), neutral[self.actuators[:-m]]]  # as an episode begins
        self.largest = np.full(n, np.inf)  # a larger change is a sensor fault

    def at_rest(self, observations: np.ndarray) -> np.ndarray:
        """The states of episodes that begin with these observations."""
        return np.hstack([observations, np.tile(self.rest[self.n :], (len(observations), 1))])

    def recall(self, states: np.ndarray, ages: np.ndarray, observations: np.ndarray) -> None:
        """Put the observations into their states. One that does not continue its episode voids the changes."""
        recall(states, ages, observations, self.first_control)

    def advance(self, states: np.ndarray, ages: np.ndarray, controls: np.ndarray, following: np.ndarray) -> None:
        """Move the states on by one step."""
        advance(self.sources, self.keeps, self.largest, self.first_control, states, ages, controls, following)

    def calibrate(self, observations: np.ndarray, following: np.ndarray) -> None:
        """Take for a sensor fault any change far beyond the usual ones, and beyond the entry's whole range."""
        some = slice(None, None, 1 + len(observations) // 1000)
        low, high = np.quantile(observations[some], (0.02, 0.98), axis=0)
        usual = np.quantile(np.abs(following[some] - observations[some]), 0.95, axis=0)
        self.largest = np.where(high > low, np.maximum(tuning.GLITCH * usual, 2 * (high - low)), np.inf)

    def replay(self, observations: np.ndarray, controls: np.ndarray, following: np.ndarray) -> tuple[Array, Array]:
        """The state before each of a run of transitions, and how many steps of its episode it has seen."""
        states, ages = self.at_rest(observations), np.zeros(len(observations), dtype=np.int64)
        arrays = map(np.ascontiguousarray, (controls, following))
        replay(self.sources, self.keeps, self.largest, self.first_control, states, ages, *arrays)
        return states, ages

    def injection(self) -> np.ndarray:
        """d next state / d error in the next observation, which enters the memory of changes too."""
        unit = np.eye(self.n, self.size + len(self.neutral))
        return (self.linear_map(unit) - self.linear_map(0 * unit))[:, : self.n]

    def linear_map(self, slopes: np.ndarray) -> np.ndarray:
        """d next state / d (state, control), from d change / d (state, control)."""
        size, n = self.size, self.n
        signals = np.vstack([np.eye(slopes.shape[1]), slopes])
        keeps = self.keeps[:, None]
        return np.vstack([signals[:n] + slopes, keeps * signals[n:size] + (1 - keeps) * signals[self.sources]])


@compiled
def remember(sources: Array, keeps: Array, state: Array, control: Array, out: Array) -> None:
    """Write the memory of ``out``, which holds the observation after ``state``. The two must not overlap."""
    size, m = len(state), len(control)
    n = size - len(sources)
    for i in range(len(sources)):
        source = sources[i]
        if source < size:
            value = state[source]
        elif source < size + m:
            value = control[source - size]
        else:
            value = out[source - size - m] - state[source - size - m]
        out[n + i] = keeps[i] * state[n + i] + (1 - keeps[i]) * value


@compiled
def _follow(
    sources: Array, keeps: Array, largest: Array, first_control: int, state: Array, control: Array, out: Array
) -> bool:
    """:func:`remember`, but a change that is too large, or not finite, voids the changes. Returns whether it held."""
    remember(sources, keeps, state, control, out)
    for i in range(len(largest)):
        if not abs(out[i] - state[i]) <= min(largest[i], 1e150):
            for j in range(len(largest), first_control):
                out[j] = 0.0
            return False
    return True


@compiled
def recall(states: Array, ages: Array, observations: Array, first_control: int) -> None:
    """See :meth:`History.recall`."""
    n = observations.shape[1]
    for env in range(len(states)):
        continues = True
        for i in range(n):
            continues &= states[env, i] == observations[env, i]
            states[env, i] = observations[env, i]
        if not continues:
            ages[env] = 0
            for i in range(n, first_control):
                states[env, i] = 0.0


@compiled
def advance(
    sources: Array, keeps: Array, largest: Array, first_control: int,
    states: Array, ages: Array, controls: Array, following: Array,
) -> None:  # fmt: skip
    """See :meth:`History.advance`."""
    before = np.empty(states.shape[1])
    for env in range(len(states)):
        for i in range(len(before)):
            before[i] = states[env, i]
        for i in range(len(largest)):
            states[env, i] = following[env, i]
        held = _follow(sources, keeps, largest, first_control, before, controls[env], states[env])
        ages[env] = ages[env] + 1 if held else 0


@compiled
def replay(
    sources: Array, keeps: Array, largest: Array, first_control: int,
    states: Array, ages: Array, controls: Array, following: Array,
) -> None:  # fmt: skip
    """See :meth:`History.replay`. A row continues the last if it begins where that ended. Others stay at rest."""
    for row in range(1, len(states)):
        continues = True
        for i in range(len(largest)):
            continues &= states[row, i] == following[row - 1, i]
        if continues and _follow(
            sources, keeps, largest, first_control, states[row - 1], controls[row - 1], states[row]
        ):
            ages[row] = ages[row - 1] + 1
