"""The learned model, with the kernels that roll it out. In NumPy, dispatch would cost fifty times the arithmetic."""

from typing import Any

import numpy as np

from sb3_constraints.networks.compiling import compiled
from sb3_constraints.networks.kernels import Array, borrow, forward, layer
from sb3_constraints.shield import tuning
from sb3_constraints.shield.model.dynamics import Dynamics, Feedback, follow_plan
from sb3_constraints.shield.model.history import History, remember
from sb3_constraints.shield.model.network import Network
from sb3_constraints.shield.model.regression import Regression, ridge

Weights = tuple[Array, ...]  # see LearnedDynamics.weights


class LearnedDynamics(Dynamics):
    """A least-squares line, which needs few samples and extrapolates, plus a network wherever the line misses a curve.

    :param history: what a state holds
    """

    def __init__(self, history: History) -> None:
        self.history, n, size, m = history, history.n, history.size, len(history.neutral)
        width = 32 if n + m <= 8 else 64
        self._sizes = [size + m, width, width, n]
        self.network = Network(self._sizes, "tanh")
        self.network.parameters[-2][:] = 0
        self._normalization = np.zeros((2, size))
        self._line = np.zeros((n, size + m + 1))
        self._output_scale = np.zeros(n)
        self._no_offset = np.zeros((len(history.actuators) + 1, n))
        self._work = np.ones((2, size + m + 1))
        self._activations = tuple(np.zeros(shape, np.float32) for shape in ((1, size + m), 4 * width, (1, n)))

    @property
    def weights(self) -> Weights:
        """(centre, inverse spread), the line, the network's scale and table, and room for its activations."""
        return self._normalization, self._line, self._output_scale, self.network.mlp.table, *self._activations

    def fit(self, states: Array, controls: Array, following: Array, steps: int, rng: np.random.Generator) -> None:
        n_terms = self._line.shape[1]
        if len(states) < n_terms + 4:
            return
        data = Regression(states, controls, following)
        count = len(data.inputs)
        if count < n_terms + 2 or data.excitation().max() <= tuning.MIN_EXCITATION:
            return
        normalization = np.array([data.centre, data.inverse_spread])
        self.network.renormalize(self._normalization, normalization)
        scale = data.size_of(data.changes - data.apply(data.line))
        scale *= self._is_curved(data, scale) if count >= 8 * n_terms else 0.0
        divisor = np.where(scale > 0, scale, 1.0)
        rescale = np.minimum(self._output_scale / divisor, 1.0) * (scale > 0)
        self.network.parameters[-2] *= rescale[:, None]
        self.network.parameters[-1] *= rescale
        remainder = data.changes
        if scale.any():
            remainder = self._train_network(data, scale, steps if self._output_scale.any() else max(steps, 300), rng)
        self._normalization, self._output_scale, self._line[:] = normalization, scale, data.fit_line(remainder)
        # The error on the fitted rows understates that on new ones, and most when the rows are few.
        optimism = np.sqrt((count + n_terms) / (count - n_terms))
        self.summary = data.summarize(self.history, optimism * data.size_of(remainder - data.apply(self._line)))

    def _is_curved(self, data: Regression, error: np.ndarray) -> np.ndarray:
        """For each entry, whether an untrained network's features explain the line's error better than by chance."""
        inexact = error > tuning.EXACT * data.size_of(data.changes)
        if not inexact.any():
            return inexact
        features = data.unexplained(Network(self._sizes, "tanh").hidden(data.inputs))
        errors = (data.changes - data.apply(data.line))[data.kept]
        explained = np.square(features @ ridge(features, errors, tuning.RIDGE)).mean(axis=0)
        least = tuning.CURVED_WITH_HISTORY if self.history.keys else tuning.CURVED
        return inexact & (explained > (least + 1.5 * features.shape[1] / len(features)) * np.square(error))

    def _train_network(self, data: Regression, scale: np.ndarray, steps: int, rng: np.random.Generator) -> np.ndarray:
        """Returns the changes less the network's part."""
        network, inputs, inverse = self.network, data.inputs.astype(np.float32), (scale > 0) / (scale + 1e-300)
        # An actuator that has never moved must not seem to do anything.
        idle = len(data.centre) + np.flatnonzero(data.controls.std(axis=0) < tuning.MIN_EXCITATION)
        inputs[:, idle] = network.parameters[0][:, idle] = 0.0

        def left_by_network() -> np.ndarray:
            return data.changes - scale * network.mlp.forward(inputs)

        def huber_gradient(outputs: np.ndarray, batch: np.ndarray) -> np.ndarray:
            outputs -= targets.take(batch, axis=0)
            return np.minimum(np.maximum(outputs, -1.0, out=outputs), 1.0, out=outputs)

        targets = ((data.changes - data.apply(data.fit_line(left_by_network()))) * inverse).astype(np.float32)
        # Far-out states are rare in the data, but they are where the boundary is.
        rarity = np.square(data.inputs[:, : data.n]).mean(axis=1) + 0.1
        batches = rng.choice(len(inputs), (steps, tuning.BATCH_SIZE), p=rarity / rarity.sum())
        network.train(inputs, batches, huber_gradient, tuning.LEARNING_RATE, tuning.WEIGHT_DECAY)
        # Finish by least squares what Adam would take thousands of steps to. The less the network explains, the more
        # of the rest is noise, and the less the weights may move.
        hidden, remainder = data.unexplained(network.hidden(data.inputs)), data.unexplained(left_by_network() * inverse)
        penalty = np.square(remainder[:, scale > 0]).mean() + 1e-6
        network.parameters[-2] += ridge(hidden, remainder, penalty / len(hidden)).T
        return left_by_network()

    def predict(self, states: Array, controls: Array) -> Array:
        following = np.empty((len(states), self.history.n))
        predict(self.weights, self._work, states, controls, self._no_offset, following)
        return following

    def roll_out(self, offsets: Array, feedback: Feedback, states: Array, controls: Array) -> None:
        history = self.history
        roll_out(self.weights, self._work, history.sources, history.keeps, offsets, *feedback, states, controls)

    def jacobians(self, states: Array, controls: Array, offset: Array, steps: Array) -> Array:
        slopes = np.empty((len(steps), self.history.n, states.shape[1] + controls.shape[1]))
        jacobians(self.weights, self._work, states, controls, offset, steps, slopes)
        return slopes

    def get_arrays(self) -> dict[str, Any]:
        own = {"normalization": self._normalization, "line": self._line, "output_scale": self._output_scale}
        return {**super().get_arrays(), **own, "network": self.network.get_arrays()}

    def set_arrays(self, arrays: dict[str, Any]) -> None:
        super().set_arrays(arrays)
        self._normalization[:], self._line[:] = arrays["normalization"], arrays["line"]
        self._output_scale[:] = arrays["output_scale"]
        self.network.set_arrays(arrays["network"])


@compiled
def _borrow_all(weights: Weights) -> Weights:
    a, b, c, d, e, f, g = weights
    return borrow(a), borrow(b), borrow(c), borrow(d), borrow(e), borrow(f), borrow(g)


@compiled
def _forward(weights: Weights, state: Array, control: Array, offset: Array, work: Array, out: Array) -> None:
    """Write the next observation to ``out``. ``work`` starts as ones; its first row becomes the line's input."""
    normalization, linear, scale, table, inputs, hidden, outputs = weights
    size, m, has_network = len(state), len(control), scale.any()
    remembered = len(offset) - m - 1
    for i in range(size):
        work[0, i] = (state[i] - normalization[0, i]) * normalization[1, i]
    for i in range(m):
        work[0, size + i] = control[i]
    if has_network:
        for i in range(size + m):
            inputs[0, i] = work[0, i]
        forward(table, inputs, hidden, outputs)
    for i in range(len(linear)):
        change = offset[remembered + m, i]
        for j in range(remembered):
            change += offset[j, i] * state[size - remembered + j]
        for j in range(m):
            change += offset[remembered + j, i] * control[j]
        for j in range(size + m + 1):
            change += linear[i, j] * work[0, j]
        if has_network:
            change += scale[i] * outputs[0, i]
        out[i] = state[i] + change


@compiled
def predict(weights: Weights, work: Array, states: Array, controls: Array, offset: Array, out: Array) -> None:
    """See :meth:`Dynamics.predict`."""
    for row in range(len(states)):
        _forward(weights, states[row], controls[row], offset, work, out[row])


@compiled
def _row_times(row: Array, matrix: Array, out: Array) -> None:
    """``out = row @ matrix``, four rows at a time to spare loads and stores. Every width is a multiple of four."""
    for j in range(len(out)):
        out[j] = 0
    for i in range(0, len(row), 4):
        a, b, c, d = row[i], row[i + 1], row[i + 2], row[i + 3]
        for j in range(len(out)):
            out[j] += a * matrix[i, j] + b * matrix[i + 1, j] + c * matrix[i + 2, j] + d * matrix[i + 3, j]


@compiled
def jacobians(
    weights: Weights, work: Array, states: Array, controls: Array, offset: Array, steps: Array, out: Array
) -> None:
    """See :meth:`Dynamics.jacobians`."""
    weights, work, offset = _borrow_all(weights), borrow(work), borrow(offset)
    states, controls = borrow(states), borrow(controls)
    normalization, linear, scale, table, inputs, hidden, _ = weights
    size, m, width = states.shape[1], controls.shape[1], len(hidden) // 4
    first_control, has_network = size + m + 1 - len(offset), scale.any()
    by_second, by_first, by_input = hidden[2 * width : 3 * width], hidden[3 * width :], inputs[0]
    for knot in range(len(steps)):
        if has_network:
            _forward(weights, states[steps[knot]], controls[steps[knot]], offset, work, work[1])
        for i in range(len(linear)):
            if has_network:
                last = layer(table, 2)[0]
                for unit in range(width):
                    by_second[unit] = last[i, unit] * (np.float32(1) - hidden[width + unit] ** 2)
                _row_times(by_second, layer(table, 1)[0], by_first)
                for unit in range(width):
                    by_first[unit] *= np.float32(1) - hidden[unit] ** 2
                _row_times(by_first, layer(table, 0)[0], by_input)
            for j in range(size + m):
                total = linear[i, j] + scale[i] * by_input[j] if has_network else linear[i, j]
                total *= normalization[1, j] if j < size else 1.0
                out[knot, i, j] = total + offset[j - first_control, i] if j >= first_control else total
            out[knot, i, i] += 1.0


@compiled
def roll_out(
    weights: Weights, work: Array, sources: Array, keeps: Array, offsets: Array,
    gain: Array, limits: Array, mixture: bool, rate: Array, known: Array, states: Array, controls: Array,
) -> None:  # fmt: skip
    """See :meth:`Dynamics.roll_out`."""
    weights, work, sources, keeps = _borrow_all(weights), borrow(work), borrow(sources), borrow(keeps)
    offsets, gain, limits, rate = borrow(offsets), borrow(gain), borrow(limits), borrow(rate)
    states, controls = borrow(states), borrow(controls)
    following = work[1, : states.shape[2]]
    for env in range(len(states)):
        for step in range(controls.shape[1]):
            _forward(weights, states[env, step], controls[env, step], offsets[env], work, following)
            for index in range(len(known)):
                following[known[index]] = states[env, step + 1, known[index]]
            if len(sources):
                remember(sources, keeps, states[env, step], controls[env, step], following)
            if step + 1 < controls.shape[1]:
                last, control = controls[env, step], controls[env, step + 1]
                follow_plan(following, states[env, step + 1], last, gain, limits[step + 1], mixture, rate, control)
            for i in range(len(following)):
                states[env, step + 1, i] = following[i]
