"""The learned model, with the kernels that roll it out. In NumPy, dispatch would cost fifty times the arithmetic."""

from typing import Any

import numpy as np

from sb3_constraints.networks.compiling import compiled
from sb3_constraints.networks.layers import Array, borrow, tanh_layer
from sb3_constraints.shield import tuning
from sb3_constraints.shield.model.dynamics import Dynamics, Feedback, follow_plan
from sb3_constraints.shield.model.history import History, remember
from sb3_constraints.shield.model.network import Network
from sb3_constraints.shield.model.regression import Regression, ridge

Weights = tuple[Array, ...]  # (centre, inverse spread), the line, and the three layers, each with its bias appended


class LearnedDynamics(Dynamics):
    """A least-squares line, which needs few samples and extrapolates, plus a network wherever the line misses a curve.

    :param history: what a state holds
    """

    def __init__(self, history: History) -> None:
        self.history, n, size, m = history, history.n, history.size, len(history.neutral)
        width = 32 if n + m <= 8 else 64
        self._sizes = [size + m, width, width, n]
        self._network = Network(self._sizes, "tanh")
        self._network.parameters[-2][:] = 0
        self._normalization = np.zeros((2, size))
        self._line = np.zeros((n, size + m + 1))
        self._output_scale = np.zeros(n)
        self._no_offset = np.zeros((len(history.actuators) + 1, n))
        self._work = np.ones((5, max(size + m, width) + 1))
        self._pack()

    def _pack(self) -> None:
        parameters = self._network.parameters
        first, second, last = (np.c_[weight, bias].astype(float) for weight, bias in zip(*[iter(parameters)] * 2))
        if not self._output_scale.any():  # layers of no width take no time
            first, second, last = first[:0], second[:0, -1:], last[:, -1:]
        arrays = (self._normalization, self._line, first.T, second.T, last * self._output_scale[:, None])
        self.weights: Weights = tuple(np.array(array, order="C") for array in arrays)
        self._work[:] = 1.0

    def fit(self, states: Array, controls: Array, following: Array, steps: int, rng: np.random.Generator) -> None:
        n_terms = self._line.shape[1]
        if len(states) < n_terms + 4:
            return
        data = Regression(states, controls, following)
        count = len(data.inputs)
        if count < n_terms + 2 or data.excitation().max() <= tuning.MIN_EXCITATION:
            return
        normalization = np.array([data.centre, data.inverse_spread])
        self._network.renormalize(self._normalization, normalization)
        scale = data.size_of(data.changes - data.apply(data.line))
        scale *= self._is_curved(data, scale) if count >= 8 * n_terms else 0.0
        divisor = np.where(scale > 0, scale, 1.0)
        rescale = np.minimum(self._output_scale / divisor, 1.0) * (scale > 0)
        self._network.parameters[-2] *= rescale[:, None]
        self._network.parameters[-1] *= rescale
        remainder = data.changes
        if scale.any():
            remainder = self._train_network(data, scale, steps if self._output_scale.any() else max(steps, 300), rng)
        self._normalization, self._output_scale, self._line = normalization, scale, data.fit_line(remainder)
        self._pack()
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
        network, inputs, inverse = self._network, data.inputs.astype(np.float32), (scale > 0) / (scale + 1e-300)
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
        return {**super().get_arrays(), **own, "network": self._network.get_arrays()}

    def set_arrays(self, arrays: dict[str, Any]) -> None:
        super().set_arrays(arrays)
        self._normalization[:], self._line[:] = arrays["normalization"], arrays["line"]
        self._output_scale[:] = arrays["output_scale"]
        self._network.set_arrays(arrays["network"])
        self._pack()


@compiled
def _borrow_all(weights: Weights) -> Weights:
    return borrow(weights[0]), borrow(weights[1]), borrow(weights[2]), borrow(weights[3]), borrow(weights[4])


@compiled
def _forward(weights: Weights, state: Array, control: Array, offset: Array, work: Array, out: Array) -> None:
    """Write the next observation to ``out``. ``work`` starts as ones, and is left holding each layer's input."""
    normalization, linear, first, second, last = weights
    size, m = len(state), len(control)
    remembered = len(offset) - m - 1
    for i in range(size):
        work[0, i] = (state[i] - normalization[0, i]) * normalization[1, i]
    for i in range(m):
        work[0, size + i] = control[i]
    if first.shape[1]:
        tanh_layer(first, work[0], work[1])
        tanh_layer(second, work[1], work[2])
    for i in range(len(linear)):
        change = offset[remembered + m, i]
        for j in range(remembered):
            change += offset[j, i] * state[size - remembered + j]
        for j in range(m):
            change += offset[remembered + j, i] * control[j]
        for j in range(size + m + 1):
            change += linear[i, j] * work[0, j]
        for j in range(last.shape[1]):
            change += last[i, j] * work[2, j]
        out[i] = state[i] + change


@compiled
def predict(weights: Weights, work: Array, states: Array, controls: Array, offset: Array, out: Array) -> None:
    """See :meth:`Dynamics.predict`."""
    for row in range(len(states)):
        _forward(weights, states[row], controls[row], offset, work, out[row])


@compiled
def jacobians(
    weights: Weights, work: Array, states: Array, controls: Array, offset: Array, steps: Array, out: Array
) -> None:
    """See :meth:`Dynamics.jacobians`."""
    weights, work, offset = _borrow_all(weights), borrow(work), borrow(offset)
    states, controls = borrow(states), borrow(controls)
    normalization, linear, first, second, last = weights
    size, m, width = states.shape[1], controls.shape[1], second.shape[1]
    first_control = size + m + 1 - len(offset)
    for knot in range(len(steps)):
        if width:
            _forward(weights, states[steps[knot]], controls[steps[knot]], offset, work, work[3])
        for i in range(len(linear)):
            for j in range(width):
                work[3, j] = last[i, j] * (1 - work[2, j] * work[2, j])
            for j in range(width):
                total = 0.0
                for unit in range(width):
                    total += second[j, unit] * work[3, unit]
                work[4, j] = total * (1 - work[1, j] * work[1, j])
            for j in range(size + m):
                total = linear[i, j]
                for unit in range(width):
                    total += first[j, unit] * work[4, unit]
                total *= normalization[1, j] if j < size else 1.0
                out[knot, i, j] = total + offset[j - first_control, i] if j >= first_control else total
            out[knot, i, i] += 1.0


@compiled
def roll_out(
    weights: Weights, work: Array, sources: Array, keeps: Array, offsets: Array,
    gain: Array, limits: Array, mixture: bool, states: Array, controls: Array,
) -> None:  # fmt: skip
    """See :meth:`Dynamics.roll_out`."""
    weights, work, sources, keeps = _borrow_all(weights), borrow(work), borrow(sources), borrow(keeps)
    offsets, gain, limits = borrow(offsets), borrow(gain), borrow(limits)
    states, controls = borrow(states), borrow(controls)
    following = work[3, : states.shape[2]]
    for env in range(len(states)):
        for step in range(controls.shape[1]):
            _forward(weights, states[env, step], controls[env, step], offsets[env], work, following)
            if len(sources):
                remember(sources, keeps, states[env, step], controls[env, step], following)
            if step + 1 < controls.shape[1]:
                control = controls[env, step + 1]
                follow_plan(following, states[env, step + 1], control, gain, limits[step + 1], mixture, control)
            for i in range(len(following)):
                states[env, step + 1, i] = following[i]
