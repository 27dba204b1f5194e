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
def scaled_margins(gradients: Array, growth: Array, errors: Array, caps: Array, out: Array) -> None:
    """Carry each env's one-step ``errors`` along the horizon and through the gradient of h, to ``(envs, K, p)``.

        margin[k, c]² = Σ_i (∂h_c / ∂x_i)² Σ_j growth[k, i, j] errors[j]²

    Margins never narrow along the horizon, and widen no further than ``caps``.
    """
    n_envs, n_knots, p = out.shape
    n = errors.shape[1]
    for env in range(n_envs):
        for knot in range(n_knots):
            row = (env * n_knots + knot) % len(gradients)
            for c in range(p):
                total = 0.0
                for i in range(n):
                    slope = gradients[row, c, i]
                    if slope != 0.0:
                        for j in range(n):
                            total += (slope * errors[env, j]) ** 2 * growth[knot, i, j]
                margin = np.sqrt(total)
                if knot:
                    margin = max(min(margin, caps[c]), out[env, knot - 1, c])
                out[env, knot, c] = margin


@_compiled
def condense(slopes: Array, knots: Array, controls: Array, reference: Array, out: Array) -> None:
    """How a trajectory moves when the control between knots k − 1 and k is held at ``reference[k] + change[k]``.

    ``out``, ``(H + 1, n, K m + 1)`` and zero on entry, receives the map from ``(change, 1)`` to each state's move.
    """
    n, m, constant = out.shape[1], controls.shape[1], out.shape[2] - 1
    knot = 0
    for step in range(len(controls)):
        if step == knots[knot]:
            knot += 1
        for i in range(n):
            for j in range(n):
                slope = slopes[knot, i, j]
                for column in range(constant + 1):
                    out[step + 1, i, column] += slope * out[step, j, column]
            for j in range(m):
                slope = slopes[knot, i, n + j]
                out[step + 1, i, knot * m + j] += slope
                out[step + 1, i, constant] += slope * (reference[knot, j] - controls[step, j])


@_compiled
def track_errors(
    errors: Array, controls: Array, scales: Array, rates: Array, offsets: Array, covariances: Array, levels: Array
) -> None:
    """Update each env's linear correction, by a Kalman filter on ``(control, 1)``, and its running error level.

    :param errors: ``(envs, n)``, observed minus predicted by the slow model
    :param scales: ``(2, n)``: a typical step's change, and the smallest level that is believed
    :param rates: see :mod:`sb3_constraints.shield.residual`
    """
    level_rate, drift, surprising, largest_variance, clip, glitch = (
        rates[0], rates[1], rates[2], rates[3], rates[4], rates[5],
    )  # fmt: skip
    n, m = errors.shape[1], controls.shape[1]
    features, direction = np.ones(m + 1), np.ones(m + 1)
    for env in range(len(errors)):
        offset, level, error = offsets[env], levels[env], errors[env]
        for j in range(m):
            features[j] = controls[env, j]
        believable = True
        for i in range(n):
            correction = 0.0
            for j in range(m + 1):
                correction += offset[j, i] * features[j]
            # Where the slow model is right again by itself, as after a crash, the correction has had its day.
            if abs(correction) > clip * max(abs(error[i]), scales[1, i]):
                correction /= 2
                for j in range(m + 1):
                    offset[j, i] /= 2
            error[i] -= correction
            if scales[0, i] > 0 and abs(error[i]) > glitch * max(level[i], scales[0, i]):
                believable = False
        for i in range(n):
            if scales[0, i] == 0:
                continue
            usual = max(level[i], scales[1, i])
            size = min(abs(error[i]), max(clip * usual, scales[0, i]))
            level[i] = np.sqrt(level[i] ** 2 + level_rate * (size**2 - level[i] ** 2))
            if not believable:
                continue
            # An error far above the usual level means that the dynamics have changed: reopen the estimate.
            added = drift * (1 + (error[i] / (surprising * usual)) ** 4)
            covariance, variance = covariances[env, i], 1.0
            for j in range(m + 1):
                covariance[j, j] = min(covariance[j, j] + added, largest_variance)
            for j in range(m + 1):
                direction[j] = 0.0
                for k in range(m + 1):
                    direction[j] += covariance[j, k] * features[k]
                variance += direction[j] * features[j]
            for j in range(m + 1):
                offset[j, i] += direction[j] * error[i] / variance
                for k in range(m + 1):
                    covariance[j, k] -= direction[j] * direction[k] / variance
