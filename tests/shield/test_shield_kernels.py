"""Each compiled kernel against the same thing in plain NumPy."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import solve_discrete_are
from scipy.optimize import approx_fprime

from sb3_constraints.shield import tuning
from sb3_constraints.shield.model.dynamics import Feedback
from sb3_constraints.shield.model.history import History, Layout
from sb3_constraints.shield.model.learned import LearnedDynamics
from sb3_constraints.shield.model.residual import track_errors
from sb3_constraints.shield.planning.lookahead import _regulator
from sb3_constraints.shield.planning.planner import assess, measure_novelty, shift_plans
from sb3_constraints.shield.planning.projection import apply_changes, condense, fill_program

N, M, NEUTRAL = 3, 2, np.array([0.0, -0.5])
KNOTS = np.array([1, 2, 4, 7])


@pytest.fixture(params=[Layout(), Layout(2, 3, 2, (0, 2))], ids=["memoryless", "history"])
def history(request):
    return History(N, NEUTRAL, request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def model(history, rng):
    model = LearnedDynamics(history)
    arrays = model.get_arrays()
    for array in (arrays["normalization"], arrays["line"], arrays["output_scale"], arrays["network"]["parameters"]):
        array[:] = rng.normal(0, 0.3, array.shape)
    model.set_arrays(arrays)
    return model


def next_observation(model, state, control, offset):
    (centre, inverse_spread), line, scale = model.weights[:3]
    w1, b1, w2, b2, w3, b3 = model.network.parameters
    inputs = np.r_[(state - centre) * inverse_spread, control, 1]
    hidden = np.tanh(w2 @ np.tanh(w1 @ inputs[:-1] + b1) + b2)
    correction = np.r_[state[model.history.first_control :], control, 1] @ offset
    return state[:N] + line @ inputs + scale * (w3 @ hidden + b3) + correction


def next_state(history, state, control, following):
    memory, signals = dict(zip(history.keys, state[N:])), np.r_[control, following - state[:N]]

    def renewed(origin, stage):
        source = signals[origin] if abs(stage) == 1 else memory[origin, stage - np.sign(stage)]
        return source if stage > 0 else tuning.FADING * memory[origin, stage] + (1 - tuning.FADING) * source

    return np.r_[following, [renewed(*key) for key in history.keys]]


def random_offset(history, rng):
    return rng.normal(0, 0.1, (len(history.actuators) + 1, N))


def test_a_copy_of_the_model_has_weights_of_its_own(model, history, rng):
    states, controls, twin = rng.normal(size=(4, history.size)), rng.normal(size=(4, M)), copy.deepcopy(model)
    expected = model.predict(states, controls)
    model.network.parameters[0][:] = 0
    np.testing.assert_array_equal(twin.predict(states, controls), expected)


def test_predict_and_jacobians(model, history, rng):
    size, offset = history.size, random_offset(history, rng)
    states, controls = rng.normal(size=(4, size)), rng.normal(size=(4, M))
    expected = [next_observation(model, *pair, 0 * offset) for pair in zip(states, controls)]
    np.testing.assert_allclose(model.predict(states, controls), expected, atol=1e-4)
    for step, slope in zip((3, 1), model.jacobians(states, controls, offset, np.array([3, 1]))):
        point = np.r_[states[step], controls[step]]
        expected = approx_fprime(point, lambda x: next_observation(model, x[:size], x[size:], offset))
        np.testing.assert_allclose(slope, expected, atol=1e-4)


@pytest.mark.parametrize("mixture", [False, True])
def test_roll_out(model, history, mixture, rng):
    rate, known = np.full(M, np.inf if mixture else 0.3), np.arange(1 - mixture)
    gain, offset, (low, high) = rng.normal(0, 0.2, (M, history.size)), random_offset(history, rng), (0.1, 0.9)
    planned, controls = rng.normal(size=(6, history.size)), rng.uniform(size=(5, M))
    states, executed = [planned[0]], []
    for step, control in enumerate(controls):
        if step:
            control = (control + gain @ (states[-1] - planned[step])).clip(low, high)
            control = control.clip(executed[-1] - rate, executed[-1] + rate)
        if step and mixture:
            shares = control - low if control.max() > low else np.ones(M)
            control = low + (1 - M * low) * shares / shares.sum()
        executed.append(control)
        following = next_observation(model, states[-1], control, offset)
        following[known] = planned[step + 1, known]
        states.append(next_state(history, states[-1], control, following))
    model.roll_out(
        offset[None],
        Feedback(gain, np.tile([[low], [high]], (5, 1, M)), mixture, rate, known),
        planned[None],
        controls[None],
    )
    np.testing.assert_allclose(planned, states, atol=1e-3)
    np.testing.assert_allclose(controls, executed, atol=1e-3)


def test_a_history_is_the_same_live_and_replayed(history, rng):
    following, controls = rng.normal(size=(12, N)), rng.normal(size=(12, M))
    observations = np.vstack([rng.normal(size=N), following[:-1]])
    observations[7] = rng.normal(size=N)  # a second episode
    replayed, ages = history.replay(observations, controls, following)
    assert ages.tolist() == [*range(7), *range(5)]
    for row in range(12):
        if row in (0, 7):
            expected, live, age = (
                history.at_rest(observations[row : row + 1])[0],
                history.rest[None].copy(),
                ages[:1].copy(),
            )
        history.recall(live, age, observations[row : row + 1])
        np.testing.assert_allclose([live[0], replayed[row]], [expected, expected], atol=1e-12)
        assert age[0] == ages[row]
        expected = next_state(history, expected, controls[row], following[row])
        history.advance(live, age, controls[row : row + 1], following[row : row + 1])
    history.advance(live, age, controls[:1], np.full((1, N), np.nan))
    assert age[0] == 0 and not live[0, N : history.first_control].any()


def test_track_errors(history, rng):
    level_rate, glitch, clip, surprising, steady, local, largest, constant = settings = (
        0.1,
        8.0,
        3.0,
        4.0,
        0.01,
        0.5,
        2.0,
        0.4,
    )
    count, belongs = len(history.actuators), np.eye(M)[history.actuators]
    timing, (steps, fit_errors) = rng.normal(size=(count, N)), (scales := np.array([[1.0] * N, [0.1] * N]))
    tracked = np.zeros((1, count + 1, N)), np.tile(0.1 * np.eye(M + 1), (1, N, 1, 1)), np.full((1, N), 0.1)
    offset, covariances, levels = (array[0].copy() for array in tracked)
    for age in range(60):
        state, control = rng.normal(size=history.size), rng.normal(size=M)
        errors = rng.normal(0, rng.choice([0.001, 0.1, 1, 30]), N)
        arguments = errors[None].copy(), state[None], control[None], np.array([age]), 2, NEUTRAL, history.actuators
        track_errors(*arguments, timing, scales, *tracked, np.ones((3, count + 1)), settings)

        recent = np.r_[state[history.first_control :], control]
        plausible = np.max([np.abs(errors), fit_errors, np.abs(offset[:-1]).max(axis=0) / 6], axis=0)
        offset[:, np.abs(np.r_[recent, 1] @ offset) > clip * plausible] /= 2
        errors -= np.r_[recent, 1] @ offset
        believable = age >= 2 and (np.abs(errors) <= glitch * np.maximum(levels, steps)).all()
        usual = np.maximum(levels, fit_errors)
        sizes = np.minimum(np.abs(errors), np.maximum(clip * usual, steps))
        rates = level_rate * np.where((usual / 30 < sizes) & (sizes <= clip * usual), 1, 3)
        levels = np.sqrt((1 - rates) * levels**2 + rates * sizes**2)
        poorness = fit_errors / usual * np.minimum(fit_errors / steps, 0.3)
        drifts = steady * (1 + (errors / surprising / usual) ** 4) + local * poorness**2
        for i, covariance in enumerate(covariances if believable else ()):
            np.fill_diagonal(covariance, np.minimum(covariance.diagonal() + drifts[i], largest))
            to_offset = np.zeros((count + 1, M + 1))
            to_offset[:-1, :-1] = timing[:, i, None] * belongs
            to_offset[-1] = np.r_[-NEUTRAL[history.actuators] @ to_offset[:-1, :-1], constant]
            features = np.r_[recent, 1] @ to_offset
            kalman_gain = covariance @ features / (1 + features @ covariance @ features)
            offset[:, i] += to_offset @ kalman_gain * errors[i]
            covariance -= np.outer(kalman_gain, features @ covariance)
    for actual, expected in zip(tracked, (offset, covariances, levels)):
        np.testing.assert_allclose(actual[0], expected, atol=1e-8)


def test_assess(rng):
    envs, count, p, steerable = 2, len(KNOTS), 2, np.array([0, 2])
    values, gradients = rng.normal(-1, 1, (envs, count, p)), rng.normal(size=(envs, count, p, N))
    levels, fixed, present = rng.uniform(0, 0.3, (envs, N)), rng.uniform(size=(envs, p)), rng.normal(-1, 1, (envs, p))
    growth, caps, units = rng.uniform(size=(count, N, N)), np.array([0.2, 9.0]), np.array([0.5, 2.0])
    standoff, approach = np.sort(rng.uniform(size=(2, count, p)), axis=0), rng.uniform(size=count)

    roots = np.sqrt(np.einsum("ekci,kij,ej->ekc", gradients**2, growth, levels**2))
    roots[:, 1:] = np.minimum(roots[:, 1:], caps)
    margins = fixed[:, None] + np.maximum.accumulate(roots, axis=1)
    exposed = (values + margins) / units
    excess = exposed + (-approach[:, None] * present[:, None]).clip(*standoff) / units
    excess[:, np.arange(count)[:, None] < steerable] = -np.inf
    expected = [part.max(axis=(1, 2)) for part in (excess, exposed, margins)] + [(excess.clip(0) ** 2).sum(axis=(1, 2))]

    verdicts, flat = np.empty((envs, 4)), (values.reshape(-1, p), gradients.reshape(-1, p, N))
    assess(*flat, levels, fixed, present, steerable, growth, caps, standoff, approach, units, verdicts)
    np.testing.assert_allclose(values, excess)
    np.testing.assert_allclose(verdicts.T, expected)


def test_shift_plans_and_measure_novelty(rng):
    states, controls, first = rng.normal(size=(2, 5, N)), rng.normal(size=(2, 4, M)), rng.normal(size=(2, N + M))
    expected = states[:, [0, 2, 3, 4, 4]], controls[:, [0, 2, 3, 3]]
    expected[0][:, 0], expected[1][:, 0] = first[:, :N], first[:, N:]
    shift_plans(states, controls, first[:, :N].copy(), first[:, N:].copy())
    np.testing.assert_equal((states, controls), expected)
    coverage, distances = rng.normal(size=(N + M, N + M + 1)), np.empty(2)
    assert measure_novelty(coverage, states, controls, distances) == distances.max()
    np.testing.assert_allclose(distances, np.linalg.norm(np.c_[first, [1, 1]] @ coverage.T, axis=1))


@pytest.mark.parametrize("free, ramps", [(False, False), (True, False), (True, True)])
def test_the_quadratic_program(history, free, ramps, rng):
    count, horizon, size, p = len(KNOTS), KNOTS[-1], history.size, 2
    slopes, controls, proposal = (
        rng.normal(0, 0.3, (count, N, size + M)),
        rng.normal(size=(horizon, M)),
        rng.normal(size=M),
    )
    segments = np.searchsorted(KNOTS, np.arange(horizon), side="right")
    means = np.array([proposal, *(controls[segments == knot].mean(axis=0) for knot in range(1, count))])
    changes = rng.normal(size=(count, M))
    changes[0] *= free
    blends, planned = np.ones(horizon), (means + changes)[segments]
    if ramps:
        blends = np.concatenate([np.linspace(0, 1, gap + 1)[1:] for gap in np.diff(KNOTS, prepend=0)])
        means[1:] = controls[KNOTS[1:] - 1]
        planned = np.array([np.interp(np.arange(horizon), KNOTS - 1, each) for each in (means + changes).T]).T
    moved = [np.zeros(size)]
    for step, knot in enumerate(segments):
        shift = planned[step] - controls[step]
        moved.append(next_state(history, moved[-1], shift, slopes[knot] @ np.r_[moved[-1], shift]))

    reference, moves = np.empty((count, M)), np.zeros((horizon + 1, size, 1 + count * M))
    condense(slopes, history.sources, history.keeps, KNOTS, blends, controls, proposal, free, reference, moves)
    np.testing.assert_allclose(moves @ np.r_[1, changes.ravel()], moved, atol=1e-12)
    assert free or not moves[:, :, 1 : 1 + M].any()

    gradients, units, excess = rng.normal(size=(count, p, N)), np.array([0.5, 2.0]), rng.normal(size=(count, p))
    tolerances, limits = rng.uniform(size=count), rng.normal(size=(horizon, 2, M))
    rows, bounds = np.zeros((count * p, count * M)), np.zeros((2, count * (M + p)))
    fill_program(moves, KNOTS, KNOTS, gradients, units, excess, tolerances, reference, limits, rows, bounds)
    linearised = excess + tolerances[:, None] + np.einsum("kci,ki->kc", gradients, np.array(moved)[KNOTS, :N]) / units
    np.testing.assert_allclose(rows @ changes.ravel() - bounds[1, count * M :], linearised.ravel())
    np.testing.assert_allclose(bounds[:, : count * M], np.hstack(limits[KNOTS - 1] - means[:, None]))

    states, slacks = np.zeros((horizon + 1, size)), rng.uniform(size=count)
    assert (
        apply_changes(np.r_[changes.ravel(), slacks], moves, KNOTS, blends, reference, 1e-3, states, controls)
        == slacks.max()
    )
    np.testing.assert_allclose(states, moved, atol=1e-12)
    np.testing.assert_allclose(controls, planned)


def test_the_regulator_agrees_with_scipy(rng):
    transition, influence, effort = rng.normal(0, 0.7, (4, 4)), rng.normal(size=(4, M)), tuning.EFFORT * np.eye(M)
    pull = influence.T @ solve_discrete_are(transition, influence, np.eye(4), effort)
    expected = -np.linalg.solve(effort + pull @ influence, pull @ transition)
    np.testing.assert_allclose(_regulator(transition, influence, np.eye(4)), expected, atol=1e-6)


def test_nothing_is_compiled_once_a_shield_is_built():
    script = """
import gc, numba, warnings
from shield_toys import *
from sb3_constraints import ResidualShieldWrapper as Wrapper
warnings.simplefilter("ignore")
envs = [Wrapper(Flawed(delay=2, hidden=True), WALL), Wrapper(Cart(True, True), "termination")]
envs += [Wrapper(Cart(), past_the_wall)]
envs += [Wrapper(Cart(), WALL, **PLAIN), Wrapper(Cart(), WALL, model=cart_step, horizon=2)]
kernels = [each for each in gc.get_objects() if issubclass(type(each), numba.core.dispatcher.Dispatcher)]
before = [len(kernel.signatures) for kernel in kernels]
for env in envs:
    drive(env, 300)
    env.shield.filter([np.nan] * env.observation_space.shape[0], env.action_space.sample())
assert envs[0].shield.predictive.learner.dynamics.history.keys
print(*(kernel for kernel, count in zip(kernels, before) if len(kernel.signatures) > count))
"""
    assert not subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent, text=True).strip()
