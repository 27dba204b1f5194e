"""Models of the next state: a learned one, and an adapter for one that the user gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sb3_constraints.core.errors import InputError
from sb3_constraints.networks.compiling import compiled
from sb3_constraints.networks.layers import Array, borrow, tanh_layer
from sb3_constraints.shield import tuning
from sb3_constraints.shield.differences import difference_steps, forward_differences
from sb3_constraints.shield.model.memory import centre_and_spread, trim_outliers
from sb3_constraints.shield.model.network import Network
from sb3_constraints.shield.spaces import ActionCodec, ObservationCodec

Weights = tuple[np.ndarray, ...]  # see LearnedDynamics.weights


class Summary(NamedTuple):
    """What a fit showed. All but ``slopes`` are in the observation's own units."""

    spread: np.ndarray  # (n,) of the states
    step: np.ndarray  # (n,) root mean square of one step's change
    error: np.ndarray  # (n,) root mean square of the model's error
    slopes: np.ndarray  # (n, n + m) best linear map from (state / spread, control) to change / spread
    trim: np.ndarray  # (m,) the control that comes nearest to holding the mean state still
    anchors: np.ndarray  # (count, n) some of the states


class Feedback(NamedTuple):
    """How a plan is followed: see :func:`follow_plan`."""

    gain: np.ndarray
    limits: np.ndarray
    mixture: bool


class _Regression:
    """Transitions without their outliers, normalised, with the least-squares line through them."""

    def __init__(self, transitions: np.ndarray, n: int) -> None:
        states, controls, changes = transitions[:, :n], transitions[:, n:-n], transitions[:, -n:] - transitions[:, :n]
        clipped, usual = trim_outliers(np.hstack([states, changes]))
        if usual.mean() < 0.5:
            usual[:] = True
        self.states, self.controls, self.changes = clipped[usual, :n], controls[usual], clipped[usual, n:]
        self.centre, self.spread, self.inverse_spread = centre_and_spread(self.states)
        self.inputs = np.hstack([(self.states - self.centre) * self.inverse_spread, self.controls])
        self.kept = np.ones(len(self.inputs), dtype=bool)
        self.line = self.fit_line(self.changes)
        kept = trim_outliers(self.changes - self.apply(self.line))[1]
        if 0.9 < kept.mean() < 1:
            self.kept = kept
            self.line = self.fit_line(self.changes)

    def fit_line(self, targets: np.ndarray) -> np.ndarray:
        """Ridge regression on the inputs: ``(outputs, n + m + 1)``, with the constant last."""
        inputs, targets = self.inputs[self.kept], targets[self.kept]
        mean = inputs.mean(axis=0)
        slopes = _ridge(inputs - mean, targets)
        return np.hstack([slopes.T, (targets.mean(axis=0) - mean @ slopes)[:, None]])

    def apply(self, line: np.ndarray) -> np.ndarray:
        return self.inputs @ line[:, :-1].T + line[:, -1]

    def size_of(self, errors: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(errors[self.kept]).mean(axis=0))

    def shows_effect_of_controls(self) -> bool:
        """False if the controls are constant or a linear function of the state, which hides what they do."""
        states, controls = self.inputs[:, : len(self.centre)], self.controls - self.controls.mean(axis=0)
        return bool((controls - states @ _ridge(states, controls)).std(axis=0).max() > tuning.MIN_EXCITATION)

    def summarize(self, error: np.ndarray) -> Summary:
        n = len(self.centre)
        slopes = self.line[:, :-1] / self.spread[:, None]
        trim = self.controls.mean(axis=0) - _ridge(slopes[:, n:], self.changes.mean(axis=0) / self.spread, 1e-9)
        anchors = self.states[:: -(len(self.states) // -tuning.N_ANCHORS)].copy()
        return Summary(self.spread, self.size_of(self.changes), error, slopes, trim, anchors)


def _ridge(inputs: np.ndarray, targets: np.ndarray, penalty: float = tuning.RIDGE) -> np.ndarray:
    return np.linalg.solve(inputs.T @ inputs + penalty * len(inputs) * np.eye(inputs.shape[1]), inputs.T @ targets)


class Dynamics(ABC):
    """A model f(state, control). An ``offset``, ``(m + 1, n)``, adds ``(control, 1) @ offset`` to its prediction."""

    summary: Summary | None = None

    @abstractmethod
    def fit(self, transitions: np.ndarray, gradient_steps: int, rng: np.random.Generator) -> None:
        """Learn from rows of ``(state, control, next state)``, and set ``summary`` if they tell enough."""

    @abstractmethod
    def predict(self, states: np.ndarray, controls: np.ndarray) -> np.ndarray:
        """The next state for each row."""

    @abstractmethod
    def roll_out(self, offsets: np.ndarray, feedback: Feedback, states: np.ndarray, controls: np.ndarray) -> None:
        """See :func:`roll_out`."""

    @abstractmethod
    def jacobians(self, states: np.ndarray, controls: np.ndarray, offset: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """See :func:`jacobians`."""

    def get_arrays(self) -> dict[str, Any]:
        return {"summary": self.summary._asdict()} if self.summary else {}

    def set_arrays(self, arrays: dict[str, Any]) -> None:
        self.summary = Summary(**arrays["summary"]) if "summary" in arrays else None


class LearnedDynamics(Dynamics):
    """A least-squares line, which needs few samples and extrapolates, plus a network for what the line misses.

    :param n: entries in a state
    :param m: entries in a control
    """

    def __init__(self, n: int, m: int) -> None:
        width = 32 if n + m <= 8 else 64
        self._network = Network([n + m, width, width, n], "tanh")
        self._network.parameters[-2][:] = 0
        self._normalization = np.zeros((2, n))
        self._line = np.zeros((n, n + m + 1))
        self._output_scale = np.zeros(n)
        self._no_offset = np.zeros((m + 1, n))
        self._work = np.ones((5, max(n + m, width) + 1))
        self._pack()

    def _pack(self) -> None:
        """Set ``weights``: (centre, inverse spread), the line, and each layer with its bias appended."""
        parameters = self._network.parameters
        first, second, last = (np.c_[weight, bias].astype(float) for weight, bias in zip(*[iter(parameters)] * 2))
        arrays = (self._normalization, self._line, first.T, second.T, last * self._output_scale[:, None])
        self.weights: Any = tuple(np.ascontiguousarray(array) for array in arrays)

    def fit(self, transitions: np.ndarray, gradient_steps: int, rng: np.random.Generator) -> None:
        n, n_terms = self._line.shape
        if len(transitions) < n_terms + 4:
            return
        data = _Regression(transitions, n)
        if len(data.inputs) < n_terms + 2 or not data.shows_effect_of_controls():
            return
        normalization = np.array([data.centre, data.inverse_spread])
        self._network.renormalize(self._normalization, normalization)
        scale = data.size_of(data.changes - data.apply(data.line))
        divisor = np.where(scale > 0, scale, 1.0)
        rescale = np.minimum(self._output_scale / divisor, 1.0)
        self._network.parameters[-2] *= rescale[:, None]
        self._network.parameters[-1] *= rescale
        inputs = data.inputs.astype(np.float32)

        def left_by_network() -> np.ndarray:
            return data.changes - scale * self._network.mlp.forward(inputs)

        if len(inputs) >= 8 * n_terms:
            targets = ((data.changes - data.apply(data.fit_line(left_by_network()))) / divisor).astype(np.float32)

            def huber_gradient(outputs: np.ndarray, batch: np.ndarray) -> np.ndarray:
                outputs -= targets.take(batch, axis=0)
                return np.minimum(np.maximum(outputs, -1.0, out=outputs), 1.0, out=outputs)

            # Far-out states are rare in the data, but they are where the boundary is.
            rarity = np.square(data.inputs[:, :n]).mean(axis=1) + 0.1
            batches = rng.choice(len(inputs), (gradient_steps, tuning.BATCH_SIZE), p=rarity / rarity.sum())
            self._network.train(inputs, batches, huber_gradient, tuning.LEARNING_RATE, tuning.WEIGHT_DECAY)
            self._solve_last_layer(data, left_by_network() / divisor)
        remainder = left_by_network()
        self._normalization, self._output_scale, self._line = normalization, scale, data.fit_line(remainder)
        self._pack()
        # The error on the fitted rows understates that on new ones, and most when the rows are few.
        optimism = np.sqrt((len(inputs) + n_terms) / (len(inputs) - n_terms))
        self.summary = data.summarize(optimism * data.size_of(remainder - data.apply(self._line)))

    def _solve_last_layer(self, data: _Regression, remainder: np.ndarray) -> None:
        """Finish by least squares what Adam would take thousands of steps to: it is linear in these weights."""
        hidden, last = self._network.hidden(data.inputs), self._network.parameters[-2]
        hidden, remainder = (part - data.apply(data.fit_line(part)) for part in (hidden, remainder))
        hidden, remainder = hidden[data.kept], remainder[data.kept]
        # The less the network explains, the more of the rest is noise, and the less the weights may move.
        penalty = np.square(remainder).mean() + 1e-6
        last += _ridge(hidden, remainder, penalty / len(hidden)).T

    def predict(self, states: np.ndarray, controls: np.ndarray) -> np.ndarray:
        following = np.empty(states.shape)
        predict(self.weights, self._work, states, controls, self._no_offset, following)
        return following

    def roll_out(self, offsets: np.ndarray, feedback: Feedback, states: np.ndarray, controls: np.ndarray) -> None:
        roll_out(self.weights, self._work, offsets, *feedback, states, controls)

    def jacobians(self, states: np.ndarray, controls: np.ndarray, offset: np.ndarray, steps: np.ndarray) -> np.ndarray:
        slopes = np.empty((len(steps), states.shape[1], states.shape[1] + controls.shape[1]))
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


class GivenDynamics(Dynamics):
    """A user's ``model(obs, action) -> next_obs``, differentiated numerically.

    :param model: the function
    :param observations: the observation space
    :param actions: the action space
    """

    def __init__(self, model: Callable[[Any, Any], Any], observations: ObservationCodec, actions: ActionCodec) -> None:
        self._model, self._observations, self._actions = model, observations, actions

    def imagine(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Short random runs of the model from ``state``, which stand in for data before there is any."""
        states, runs = np.tile(state, (16, 1)), []
        for _ in range(8):
            controls = self._actions.sample(len(states), rng)
            runs.append(np.hstack([states, controls, following := self.predict(states, controls)]))
            states = following
        return np.vstack(runs)

    def fit(self, transitions: np.ndarray, gradient_steps: int, rng: np.random.Generator) -> None:
        n, count = self._observations.size, 256 + 2 * self._observations.size
        if len(transitions) < 64:
            return
        real = _Regression(transitions[rng.integers(len(transitions), size=count)], n)
        error = real.size_of(real.states + real.changes - self.predict(real.states, real.controls))
        # Random controls show their effect whatever the policy did.
        controls = self._actions.sample(len(real.states), rng)
        imagined = np.hstack([real.states, controls, self.predict(real.states, controls)])
        self.summary = _Regression(imagined, n).summarize(error)

    def _call(self, obs: Any, action: Any) -> np.ndarray:
        following = self._model(obs, action)
        try:
            state = self._observations.encode(following, 1)[0]
        except ValueError as error:
            raise InputError(f"The shield's model must return the next observation. {error}") from None
        if not np.isfinite(state).all():
            raise InputError(f"The shield's model returned {following} for {obs} and {action}. It must be finite.")
        return state

    def predict(self, states: np.ndarray, controls: np.ndarray) -> np.ndarray:
        actions = self._actions
        following = np.zeros(states.shape)
        for row, control in enumerate(controls):
            if actions.is_discrete:  # a plan may mix the choices
                choices = [(control[index], actions.start + index) for index in np.flatnonzero(control)]
            else:
                choices = [(1.0, (actions.centre + actions.half_range * control).reshape(actions.space.shape or ()))]
            for share, action in choices:
                (obs,) = self._observations.decode(states[row : row + 1].copy())
                following[row] += share * self._call(obs, action)
        return following

    def roll_out(self, offsets: np.ndarray, feedback: Feedback, states: np.ndarray, controls: np.ndarray) -> None:
        for step in range(controls.shape[1]):
            predicted = self.predict(states[:, step], controls[:, step])
            for env, following in enumerate(predicted):
                following += controls[env, step] @ offsets[env, :-1] + offsets[env, -1]
                if step + 1 < controls.shape[1]:
                    control = controls[env, step + 1]
                    gain, limits = feedback.gain, feedback.limits[step + 1]
                    follow_plan(following, states[env, step + 1], control, gain, limits, feedback.mixture, control)
            states[:, step + 1] = predicted

    def jacobians(self, states: np.ndarray, controls: np.ndarray, offset: np.ndarray, steps: np.ndarray) -> np.ndarray:
        n = states.shape[1]
        spread = self.summary.spread if self.summary else np.ones(n)

        def predict(points: np.ndarray) -> np.ndarray:
            return self.predict(points[:, :n], points[:, n:])

        slopes = np.empty((len(steps), n, n + controls.shape[1]))
        for knot, step in enumerate(steps):
            # Step inwards: a model that clips its action would show no slope outside the bounds.
            inwards = np.where(controls[step] > 0, -1.0, 1.0)
            point = np.r_[states[step], controls[step]][None]
            slopes[knot] = forward_differences(predict, point, difference_steps(np.r_[spread, inwards]))[1][0]
        slopes[:, :, n:] += offset[:-1].T
        return slopes


@compiled
def _borrow_all(weights: Weights) -> Weights:
    return borrow(weights[0]), borrow(weights[1]), borrow(weights[2]), borrow(weights[3]), borrow(weights[4])


@compiled
def _forward(weights: Weights, state: Array, control: Array, offset: Array, work: Array, out: Array) -> None:
    """Write the next state to ``out``. ``work`` starts as ones, and is left holding each layer's input."""
    normalization, linear, first, second, last = weights
    n, m = len(state), len(control)
    for i in range(n):
        work[0, i] = (state[i] - normalization[0, i]) * normalization[1, i]
    for i in range(m):
        work[0, n + i] = control[i]
    tanh_layer(first, work[0], work[1])
    tanh_layer(second, work[1], work[2])
    for i in range(n):
        change = offset[m, i]
        for j in range(m):
            change += offset[j, i] * control[j]
        for j in range(n + m + 1):
            change += linear[i, j] * work[0, j]
        for j in range(last.shape[1]):
            change += last[i, j] * work[2, j]
        out[i] = state[i] + change


@compiled
def predict(weights: Weights, work: Array, states: Array, controls: Array, offset: Array, out: Array) -> None:
    """Write the next state for each row of ``states`` and ``controls`` to ``out``."""
    for row in range(len(states)):
        _forward(weights, states[row], controls[row], offset, work, out[row])


@compiled
def jacobians(
    weights: Weights, work: Array, states: Array, controls: Array, offset: Array, steps: Array, out: Array
) -> None:
    """Write d next state / d (state, control) at these ``steps`` of a trajectory to ``out``, ``(K, n, n + m)``."""
    weights, work, offset = _borrow_all(weights), borrow(work), borrow(offset)
    states, controls = borrow(states), borrow(controls)
    normalization, linear, first, second, last = weights
    n, m, width = states.shape[1], controls.shape[1], second.shape[1]
    for knot in range(len(steps)):
        _forward(weights, states[steps[knot]], controls[steps[knot]], offset, work, work[3])
        for i in range(n):
            for j in range(width):
                work[3, j] = last[i, j] * (1 - work[2, j] * work[2, j])
            for j in range(width):
                total = 0.0
                for unit in range(width):
                    total += second[j, unit] * work[3, unit]
                work[4, j] = total * (1 - work[1, j] * work[1, j])
            for j in range(n + m):
                total = linear[i, j]
                for unit in range(width):
                    total += first[j, unit] * work[4, unit]
                out[knot, i, j] = total * normalization[1, j] if j < n else total + offset[j - n, i]
            out[knot, i, i] += 1.0


@compiled
def follow_plan(
    state: Array, planned_state: Array, planned: Array, gain: Array, limits: Array, mixture: bool, out: Array
) -> None:
    """The planned control plus feedback towards the planned state, within ``limits``. A mixture sums to 1."""
    total = 0.0
    for j in range(len(out)):
        value = planned[j]
        for i in range(len(state)):
            value += gain[j, i] * (state[i] - planned_state[i])
        out[j] = limits[1, j] if value > limits[1, j] else (value if value > limits[0, j] else limits[0, j])
        total += out[j] - limits[0, j]
    if mixture:
        room = 1.0
        for j in range(len(out)):
            room -= limits[0, j]
        for j in range(len(out)):
            out[j] = limits[0, j] + (room * (out[j] - limits[0, j]) / total if total > 0 else room / len(out))


@compiled
def roll_out(
    weights: Weights,
    work: Array,
    offsets: Array,
    gain: Array,
    limits: Array,
    mixture: bool,
    states: Array,
    controls: Array,
) -> None:
    """Replace each env's plan, ``(H + 1, n)`` and ``(H, m)``, by what following it is predicted to give.

    The first state and the first control are taken as they are.
    """
    weights, work, offsets, gain, limits = (
        _borrow_all(weights),
        borrow(work),
        borrow(offsets),
        borrow(gain),
        borrow(limits),
    )
    states, controls = borrow(states), borrow(controls)
    following = work[3, : states.shape[2]]
    for env in range(len(states)):
        for step in range(controls.shape[1]):
            _forward(weights, states[env, step], controls[env, step], offsets[env], work, following)
            if step + 1 < controls.shape[1]:
                control = controls[env, step + 1]
                follow_plan(following, states[env, step + 1], control, gain, limits[step + 1], mixture, control)
            for i in range(len(following)):
                states[env, step + 1, i] = following[i]
