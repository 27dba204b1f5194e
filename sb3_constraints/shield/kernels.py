"""The loops that run at every step, compiled by Numba. In NumPy, dispatch would cost fifty times the arithmetic.

Sizes: n state entries, m control entries, p constraint values, H steps of horizon, K knots.
They are written as plain loops because array expressions triple the time to compile.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

Array = np.ndarray
Weights = tuple[Array, Array, Array, Array, Array]  # see LearnedDynamics.weights


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Sums may be reordered, so that they vectorise; NaN and infinity keep their meaning.
    options: dict[str, Any] = {"fastmath": {"reassoc", "contract", "arcp"}, "error_model": "numpy"}
    options["_nrt"] = False  # no kernel allocates, and counting references to array views would double their time
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no writable place for the cache
        return numba.njit(**options)(function)


@_compiled
def _tanh_layer(weight: Array, inputs: Array, outputs: Array) -> None:
    """``outputs = tanh(inputs @ weight)``, by a Padé approximant that vectorises and is within 1e-4."""
    width = weight.shape[1]
    for j in range(width):
        outputs[j] = 0.0
    whole = weight.shape[0] // 4 * 4
    for i in range(0, whole, 4):  # four rows at a time spare three loads and stores of the outputs
        a, b, c, d = inputs[i], inputs[i + 1], inputs[i + 2], inputs[i + 3]
        for j in range(width):
            outputs[j] += a * weight[i, j] + b * weight[i + 1, j] + c * weight[i + 2, j] + d * weight[i + 3, j]
    for i in range(whole, weight.shape[0]):
        value = inputs[i]
        for j in range(width):
            outputs[j] += value * weight[i, j]
    for j in range(width):
        x = outputs[j]
        x = 4.97 if x > 4.97 else (-4.97 if x < -4.97 else x)
        s = x * x
        outputs[j] = x * (135135 + s * (17325 + s * (378 + s))) / (135135 + s * (62370 + s * (3150 + 28 * s)))


@_compiled
def _forward(weights: Weights, state: Array, control: Array, offset: Array, work: Array, out: Array) -> None:
    """Write the next state to ``out``. ``work`` starts as ones, and is left holding each layer's input."""
    normalization, linear, first, second, last = weights
    n, m = len(state), len(control)
    for i in range(n):
        work[0, i] = (state[i] - normalization[0, i]) * normalization[1, i]
    for i in range(m):
        work[0, n + i] = control[i]
    _tanh_layer(first, work[0], work[1])
    _tanh_layer(second, work[1], work[2])
    for i in range(n):
        change = offset[m, i]
        for j in range(m):
            change += offset[j, i] * control[j]
        for j in range(n + m + 1):
            change += linear[i, j] * work[0, j]
        for j in range(last.shape[1]):
            change += last[i, j] * work[2, j]
        out[i] = state[i] + change


@_compiled
def predict(weights: Weights, work: Array, states: Array, controls: Array, offset: Array, out: Array) -> None:
    """Write the next state for each row of ``states`` and ``controls`` to ``out``."""
    for row in range(len(states)):
        _forward(weights, states[row], controls[row], offset, work, out[row])


@_compiled
def jacobians(
    weights: Weights, work: Array, states: Array, controls: Array, offset: Array, steps: Array, out: Array
) -> None:
    """Write d next state / d (state, control) at these ``steps`` of a trajectory to ``out``, ``(K, n, n + m)``."""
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


@_compiled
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


@_compiled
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
    following = work[3, : states.shape[2]]
    for env in range(len(states)):
        for step in range(controls.shape[1]):
            _forward(weights, states[env, step], controls[env, step], offsets[env], work, following)
            if step + 1 < controls.shape[1]:
                control = controls[env, step + 1]
                follow_plan(following, states[env, step + 1], control, gain, limits[step + 1], mixture, control)
            for i in range(len(following)):
                states[env, step + 1, i] = following[i]


@_compiled
def advance(states: Array, controls: Array, first_states: Array, first_controls: Array) -> None:
    """Move each env's plan on by a step, repeating its end, and give it a new start."""
    for env in range(len(states)):
        for step in range(controls.shape[1]):
            later = min(step + 1, controls.shape[1] - 1)
            for i in range(states.shape[2]):
                states[env, step, i] = states[env, step + 1, i] if step else first_states[env, i]
            for j in range(controls.shape[2]):
                controls[env, step, j] = controls[env, later, j] if step else first_controls[env, j]


@_compiled
def assess(
    values: Array,
    gradients: Array,
    levels: Array,
    fixed_margins: Array,
    growth: Array,
    caps: Array,
    standoff: Array,
    units: Array,
    verdicts: Array,
) -> None:
    """Turn h at the knots, ``values`` of shape ``(envs K, p)``, into the excess (h + margin + standoff) / units.

    The margin carries an env's one-step error ``levels`` along the horizon and through the gradient of h:

        margin[k, c] = fixed_margins[c] + √(Σ_i (∂h_c / ∂x_i)² Σ_j growth[k, i, j] levels[j]²)

    The root never narrows along the horizon, and widens no further than ``caps``. Each env's row of ``verdicts``
    receives the largest excess, the same without the standoff, the widest margin, and the sum of squared violations.
    """
    n_knots, p = standoff.shape
    n = levels.shape[1]
    for env in range(len(levels)):
        worst, worst_without_standoff, widest, violation = -np.inf, -np.inf, 0.0, 0.0
        for c in range(p):
            carried = 0.0
            for knot in range(n_knots):
                row, total = env * n_knots + knot, 0.0
                for i in range(n):
                    slope = gradients[row % len(gradients), c, i]
                    if slope != 0.0:
                        for j in range(n):
                            error = slope * levels[env, j]
                            total += error * error * growth[knot, i, j]
                carried = max(carried, min(np.sqrt(total), caps[c] if knot else np.inf))
                margin = fixed_margins[env, c] + carried
                excess = (values[row, c] + margin + standoff[knot, c]) / units[c]
                values[row, c] = excess
                worst, widest = max(worst, excess), max(widest, margin)
                worst_without_standoff = max(worst_without_standoff, excess - standoff[knot, c] / units[c])
                violation += 0.0 if excess <= 0 else excess * excess  # NaN shows up here
        verdicts[env, 0], verdicts[env, 1] = worst, worst_without_standoff
        verdicts[env, 2], verdicts[env, 3] = widest, violation


@_compiled
def condense(
    slopes: Array, knots: Array, controls: Array, proposal: Array, free: bool, reference: Array, moves: Array
) -> None:
    """How a trajectory moves when the control from knot k − 1 to knot k is held at ``reference[k] + change[k]``.

    :param free: whether the first control may change
    :param reference: ``(K, m)``, receives the proposal and then the plan's mean between knots
    :param moves: ``(H + 1, n, K m + 1)``, receives the map from ``(change, 1)`` to each state's move
    """
    n, m, constant = moves.shape[1], controls.shape[1], moves.shape[2] - 1
    start = 0
    for knot in range(len(knots)):
        for j in range(m):
            total = 0.0
            for step in range(start, knots[knot]):
                total += controls[step, j]
            reference[knot, j] = total / (knots[knot] - start) if knot else proposal[j]
        for step in range(start, knots[knot]):
            for i in range(n):
                for column in range(constant + 1):
                    moves[step + 1, i, column] = 0.0
                for j in range(n):
                    slope = slopes[knot, i, j]
                    for column in range(constant + 1):
                        moves[step + 1, i, column] += slope * moves[step, j, column]
                for j in range(m):
                    slope = slopes[knot, i, n + j]
                    moves[step + 1, i, knot * m + j] += slope if free or knot else 0.0
                    moves[step + 1, i, constant] += slope * (reference[knot, j] - controls[step, j])
        start = knots[knot]


@_compiled
def fill_program(
    moves: Array,
    knots: Array,
    gradients: Array,
    units: Array,
    excess: Array,
    tolerances: Array,
    reference: Array,
    limits: Array,
    rows: Array,
    bounds: Array,
) -> None:
    """Write the linearised constraints in DAQP's form: ``bounds`` is (lower, upper), on the changes, then the rows."""
    p, m, n_changes = len(units), reference.shape[1], moves.shape[2] - 1
    for knot in range(len(knots)):
        step = knots[knot]
        for j in range(m):
            for side in range(2):
                bounds[side, knot * m + j] = limits[step - 1, side, j] - reference[knot, j]
        for c in range(p):
            row, value = knot * p + c, excess[knot, c] + tolerances[knot]
            for column in range(n_changes):
                rows[row, column] = 0.0
            for i in range(moves.shape[1]):
                slope = gradients[knot % len(gradients), c, i] / units[c]
                value += slope * moves[step, i, n_changes]
                for column in range(n_changes):
                    rows[row, column] += slope * moves[step, i, column]
            bounds[1, n_changes + row] = -value


@_compiled
def apply_changes(
    solution: Array, moves: Array, knots: Array, reference: Array, negligible: float, states: Array, controls: Array
) -> float:
    """Write the solved plan, and return its largest slack. A ``negligible`` change of the first control is dropped."""
    m, n_changes = reference.shape[1], moves.shape[2] - 1
    first_change, slack, knot = 0.0, 0.0, 0
    for j in range(m):
        first_change = max(first_change, abs(solution[j]))
    for step in range(len(controls)):
        if step == knots[knot]:
            knot += 1
        slack = max(slack, solution[n_changes + knot])
        for j in range(m):
            change = solution[knot * m + j] if knot or first_change >= negligible else 0.0
            controls[step, j] = reference[knot, j] + change
        for i in range(states.shape[1]):
            move = moves[step + 1, i, n_changes]
            for column in range(n_changes):
                move += moves[step + 1, i, column] * solution[column]
            states[step + 1, i] += move
    return slack


# Settings of track_errors. An error's usual size is its level, or the fit's error if that is more.
LEVEL_RATE = 0.07
GLITCH = 10.0  # an error of this many typical steps is taken for a sensor fault
_CLIP = 3.0  # an error counts as at most this many usual sizes, or one typical step if that is more
_SURPRISING = 4.0  # usual sizes from which a change of dynamics is suspected
# Variances of the correction, relative to that of the error: gained at each step, and at most.
_STEADY_DRIFT, _LOCAL_DRIFT, _LARGEST_VARIANCE = 1e-3, 0.6, 10.0
# While only one action has been tried, weaker actuators and a push look alike. A constant feature below 1 blames
# the actuators, which is the safer guess: a push would mean that the opposite action had grown stronger.
_CONSTANT_FEATURE = 0.35


@_compiled
def track_errors(
    errors: Array,
    controls: Array,
    neutral: Array,
    scales: Array,
    offsets: Array,
    covariances: Array,
    levels: Array,
    work: Array,
) -> None:
    """Update each env's error level, and its linear correction by one Kalman filter for each state entry.

    :param errors: ``(envs, n)``, observed minus predicted by the slow model
    :param neutral: the control that stands for no action
    :param scales: ``(2, n)``: a typical step's change, and the fit's error
    :param work: ``(2, m + 1)``
    """
    n, m = errors.shape[1], controls.shape[1]
    features, direction = work[0], work[1]
    for env in range(len(errors)):
        offset, level, error = offsets[env], levels[env], errors[env]
        for j in range(m + 1):
            features[j] = controls[env, j] - neutral[j] if j < m else _CONSTANT_FEATURE
        believable = True
        for i in range(n):
            correction, largest = offset[m, i], 0.0
            for j in range(m):
                correction += offset[j, i] * controls[env, j]
                largest = max(largest, abs(offset[j, i]))
            # Where the slow model is right again by itself, as after a crash, the correction has had its day.
            if abs(correction) > _CLIP * max(abs(error[i]), scales[1, i], largest / 6):
                correction /= 2
                for j in range(m + 1):
                    offset[j, i] /= 2
            error[i] -= correction
            if scales[0, i] > 0 and abs(error[i]) > GLITCH * max(level[i], scales[0, i]):
                believable = False
        for i in range(n):
            step, fit_error = scales[0, i], scales[1, i]
            if step == 0:
                continue
            usual = max(level[i], fit_error)
            size = min(abs(error[i]), max(_CLIP * usual, step))
            rate = LEVEL_RATE if usual / 30 < size <= _CLIP * usual else 3 * LEVEL_RATE
            level[i] = np.sqrt(level[i] * level[i] * (1 - rate) + rate * size * size)
            if not believable:
                continue
            # A surprise reopens the estimate. A poor slow model is worth correcting locally; noise on top is not.
            surprise, poorness = error[i] / (_SURPRISING * usual), fit_error / usual * min(fit_error / step, 0.3)
            added = _STEADY_DRIFT * (1 + surprise * surprise * surprise * surprise) + _LOCAL_DRIFT * poorness * poorness
            covariance, variance = covariances[env, i], 1.0
            for j in range(m + 1):
                covariance[j, j] = min(covariance[j, j] + added, _LARGEST_VARIANCE)
            for j in range(m + 1):
                direction[j] = 0.0
                for k in range(m + 1):
                    direction[j] += covariance[j, k] * features[k]
                variance += direction[j] * features[j]
            for j in range(m + 1):
                change = direction[j] * error[i] / variance
                if j < m:
                    offset[j, i] += change
                offset[m, i] += change * (-neutral[j] if j < m else _CONSTANT_FEATURE)
                for k in range(m + 1):
                    covariance[j, k] -= direction[j] * direction[k] / variance
