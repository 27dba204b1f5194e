"""The nearest admissible action, against DAQP, SLSQP and closed forms."""

import daqp
import numpy as np
import pytest
from gymnasium import spaces
from scipy.optimize import minimize

from sb3_constraints import ActionRate, ActionSum, Shield

ANY = spaces.Discrete(1)


def box(low, high, size=None, dtype=np.float64):
    return spaces.Box(low, high, None if size is None else (size,), dtype)


def tangents(rows, lower, upper):
    """The rows as one function, which construction cannot refuse."""
    return lambda obs, action: np.r_[rows @ action - upper, lower - rows @ action]


def random_problem(rng, kind):
    size, count = rng.integers(1, 25), rng.integers(1, 7)
    scales = 10 ** rng.uniform(-2, 2, size)
    low = scales * rng.uniform(-3, 1, size)
    high = low + 2 * scales
    rows = rng.normal(size=(count, size)) * (rng.random((count, size)) < 0.7) / scales
    rows[:, 0] += ~rows.any(axis=1)
    inside = rng.uniform(low, high)
    if kind == "degenerate":  # repeated rows, and a solution set that may be one corner
        rows = np.vstack([rows, 3 * rows[0], rows[0] + rows[-1]])
        inside = np.where(rng.random(size) < 0.8, np.where(rows[0] > 0, high, low), inside)
    widths = rng.uniform(0, 1, (2, len(rows))) * (rng.random(len(rows)) < 0.6)
    values = rows @ inside + (kind == "infeasible") * rng.normal(0, 8, len(rows))
    return low, high, rows, values - widths[0], values + widths[1], rng.uniform(low, high)


def reference(low, high, rows, lower, upper, proposal, weight):
    """DAQP in halves of each range, with a slack of this weight on each row. Also returns the rows' violation."""
    scales, size = (high - low) / 2, len(low)
    lengths = np.linalg.norm(rows * scales, axis=1)
    matrix = np.hstack([rows * scales / lengths[:, None], np.eye(len(rows)) / np.sqrt(weight)])
    bounds = [
        np.r_[(side - proposal) / scales, np.full(len(rows), free), (limit - rows @ proposal) / lengths]
        for side, limit, free in ((high, upper, 1e30), (low, lower, -1e30))
    ]
    width, sense = matrix.shape[1], np.zeros(len(bounds[0]), np.intc)
    solution, _, status, _ = daqp.solve(
        np.eye(width), np.zeros(width), matrix, *bounds, sense, sing_tol=1e-15, primal_tol=1e-10
    )
    assert status > 0
    return proposal + scales * solution[:size], lambda x: np.linalg.norm(
        (rows @ x - (rows @ x).clip(lower, upper)) / lengths
    )


@pytest.mark.parametrize("kind", ["regular", "degenerate"])
@pytest.mark.parametrize("as_function", [False, True])
def test_linear_constraints_agree_with_daqp(kind, as_function):
    rng = np.random.default_rng(0)
    for _ in range(150):
        low, high, rows, lower, upper, proposal = problem = random_problem(rng, kind)
        constraint = tangents(rows, lower, upper) if as_function else list(map(ActionSum, lower, upper, rows))
        result = Shield(ANY, box(low, high), constraint).filter(0, proposal)
        expected, violation = reference(*problem, weight=1e10)
        assert result.feasible and violation(result.action) < 1e-8
        np.testing.assert_allclose((result.action - expected) / (high - low), 0, atol=1e-4)


def test_constraints_that_contradict_are_violated_least():
    rng, refused = np.random.default_rng(1), 0
    for _ in range(100):
        low, high, rows, lower, upper, proposal = problem = random_problem(rng, "infeasible")
        shield = Shield(ANY, box(low, high), tangents(rows, lower, upper))
        result = shield.filter(0, proposal)
        expected, violation = reference(*problem, weight=1e7)
        assert (low <= result.action).all() and (result.action <= high).all()
        assert violation(result.action) == pytest.approx(violation(expected), abs=1e-4, rel=1e-3)
        assert result.feasible == (violation(expected) < 1e-5) != shield.observe(0, result.action, 0)
        refused += not result.feasible
    assert refused > 50


@pytest.mark.parametrize("size", [2, 10, 1000])
def test_weights_go_to_the_simplex_as_by_sorting(size):
    rng, shield = np.random.default_rng(size), Shield(ANY, box(0, 1, size, np.float32), ActionSum(1, 1))
    for scale in (0.0, 1e-3, 0.3, 1.0):
        proposal = np.float32(scale * rng.random(size))
        shift = ((np.sort(proposal)[::-1].cumsum(dtype=float) - 1) / np.arange(1, size + 1)).max()
        action = shield.filter(0, proposal).action
        np.testing.assert_allclose(action, (proposal - shift).clip(0), atol=1e-7)
        assert abs(action.sum(dtype=float) - 1) < 2e-7 and shield.filter(0, action).action is action


def test_inequalities_hold_to_the_last_bit_of_a_float32():
    rng, weights = np.random.default_rng(2), np.float32([1, -2, 0.3, 1])
    constraint = [
        ActionRate([0.1, 0.7, None, 0.3]),
        ActionSum(high=0.1, weights=weights),
        lambda obs, a: a[2] * a[3] - obs,
    ]
    shield, previous = Shield(box(1, 2, 1), box(-3, 7, 4, np.float32), constraint), np.zeros(4, np.float32)
    for _ in range(500):
        cap, proposal = np.float32(rng.uniform(1, 2, 1)), np.float32(rng.uniform(-3, 7, 4))
        action, _, _, feasible, *_ = shield.filter(cap, proposal)
        assert feasible and action.dtype == np.float32 and weights @ action <= 0.1 and action[2] * action[3] <= cap
        assert (np.abs(action - previous.astype(float)) <= [0.1, 0.7, np.inf, 0.3]).all()
        previous = action


@pytest.mark.parametrize("radius", [0.01, 0.3, 1.0])
def test_a_ball_scales_the_action(radius):
    rng, shield = np.random.default_rng(3), Shield(ANY, box(-1, 1, 6), lambda obs, action: action @ action - radius**2)
    for proposal in rng.uniform(-1, 1, (20, 6)):
        action = shield.filter(0, proposal).action
        np.testing.assert_allclose(action, proposal * min(1, radius / np.linalg.norm(proposal)), atol=5e-4)
        assert action @ action <= radius**2


def test_curved_constraints_agree_with_slsqp():
    rng = np.random.default_rng(4)
    for _ in range(40):
        shapes, proposal = rng.normal(size=(2, 4, 4)), rng.uniform(-1, 1, 4)

        def ellipsoids(obs, action, shapes=shapes):
            return np.square(shapes @ action).sum(axis=1) - 0.5

        result = Shield(ANY, box(-1, 1, 4), [ellipsoids, ActionSum(0, 0)]).filter(0, proposal)
        rules = [{"type": "ineq", "fun": lambda x, h=ellipsoids: -h(0, x)}, {"type": "eq", "fun": np.sum}]
        expected = minimize(
            lambda x, to=proposal: np.square(x - to).sum(),
            np.zeros(4),
            bounds=[(-1, 1)] * 4,
            constraints=rules,
            tol=1e-12,
        )
        assert result.feasible and ellipsoids(0, result.action).max() <= 0
        np.testing.assert_allclose(result.action, expected.x, atol=2e-3)


def test_power_is_voltage_times_current():
    def balance(power, action):
        return [action[0] * action[1] - power, power - action[0] * action[1]]

    rng, shield = np.random.default_rng(5), Shield(ANY, box(np.zeros(2), np.array([400.0, 30.0])), balance)
    for proposal in [np.zeros(2), *rng.uniform(0, (400, 30), (30, 2))]:
        result, volts = shield.filter(2000.0, proposal), np.linspace(2000 / 30, 400, 100_000)
        nearest = np.hypot((volts - proposal[0]) / 400, (2000 / volts - proposal[1]) / 30).min()
        assert result.feasible and result.action.prod() == pytest.approx(2000, rel=1e-7)
        assert np.linalg.norm((result.action - proposal) / (400, 30)) <= 1.02 * nearest + 1e-4
