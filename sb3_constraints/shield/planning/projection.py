"""The quadratic program that moves a linearised plan into the safe set."""

from typing import NamedTuple

import daqp
import numpy as np

from sb3_constraints.networks.compiling import compiled
from sb3_constraints.networks.kernels import Array
from sb3_constraints.shield import tuning
from sb3_constraints.shield.model.history import History
from sb3_constraints.shield.planning.lookahead import Lookahead
from sb3_constraints.shield.spaces import ActionCodec

_UNBOUNDED = 1e30
_EQUALITY = 5  # DAQP's code


class ActionRows(NamedTuple):
    """``bounds[0] ≤ rows @ controls + slacks @ s ≤ bounds[1]``, for the K controls before the knots and K slacks."""

    rows: np.ndarray
    slacks: np.ndarray
    bounds: np.ndarray
    asked: np.ndarray  # the first control as it was before these constraints changed it


def blends_of(lookahead: Lookahead) -> np.ndarray:
    """How much of each step's control is the next knot's, and not the last one's. Under a rate, it ramps."""
    knots, steps = lookahead.knots, np.arange(1, lookahead.knots[-1] + 1)
    if np.isinf(lookahead.feedback.rate).all():
        return np.ones(len(steps))
    segments, starts = np.searchsorted(knots, steps), np.r_[0, knots]
    return (steps - starts[segments]) / np.diff(starts)[segments]


class Projection:
    """Solves, for a change y_k of the control before each knot and a slack s_k at each,

        minimise  ‖y_1‖² + ε Σ ‖y_k‖² + ρ Σ s_k²   subject to   excess_k + slopes_k y ≤ s_k,   controls in range

    With ρ large and ε small, it changes the first control as little as it can, and violates least if it must.
    A Discrete first action stays as it is, and later controls are shares of the choices. Constraints on the action
    add rows with slacks of their own, which weigh more.

    :param lookahead: the planner's settings
    :param history: what a state holds
    :param actions: the action space
    :param weights: the weight of each control entry in the norm
    """

    def __init__(self, lookahead: Lookahead, history: History, actions: ActionCodec, weights: np.ndarray) -> None:
        self._lookahead, self._history, self._first_is_free = lookahead, history, not actions.is_discrete
        (n_knots, p), m, horizon = lookahead.standoff.shape[1:], actions.size, lookahead.knots[-1]
        self._tolerances = np.interp(
            lookahead.knots, (1, max(horizon, 2)), (tuning.FIRST_TOLERANCE, tuning.LAST_TOLERANCE)
        )
        self._negligible = np.inf if actions.is_discrete else tuning.NEGLIGIBLE * (horizon > 1)
        self._reference = np.zeros((n_knots, m))
        self._blends, self._weights = blends_of(lookahead), weights
        self._moves = np.zeros((horizon + 1, history.size, n_knots * m + 1))

        later_weights = np.tile(tuning.PLAN_WEIGHT * weights, n_knots - 1)
        slack_weights = np.r_[tuning.FIRST_SLACK_WEIGHT, np.full(n_knots - 1, tuning.LATER_SLACK_WEIGHT)]
        self._hessian = np.diag(np.r_[weights, later_weights, slack_weights])
        self._linear = np.zeros(len(self._hessian))
        self._wider_hessian = np.diag(np.r_[self._hessian.diagonal(), np.full(n_knots, tuning.ACTION_SLACK_WEIGHT)])
        self._rows = np.hstack([np.zeros((n_knots * p, n_knots * m)), -np.eye(n_knots).repeat(p, axis=0)])
        if actions.is_discrete:  # the shares keep their sum
            sums = np.hstack([np.eye(n_knots).repeat(m, axis=1), np.zeros((n_knots, n_knots))])
            self._rows = np.vstack([self._rows, sums])
        self._bounds = np.zeros((2, n_knots * m + len(self._rows)))
        self._bounds[0, : n_knots * (m + p)] = -_UNBOUNDED
        self._sense = np.zeros(self._bounds.shape[1], dtype=np.intc)
        self._sense[n_knots * (m + p) :] = _EQUALITY

    def improve(
        self,
        states: np.ndarray,
        controls: np.ndarray,
        proposal: np.ndarray,
        slopes: np.ndarray,
        excess: np.ndarray,
        gradients: np.ndarray,
        checks: np.ndarray,
        limits: np.ndarray,
        on_actions: ActionRows | None = None,
    ) -> float | None:
        """Replace a plan by the solution. Returns the largest slack, or None if the solver fails.

        :param states: the plan's states, ``(H + 1, N)``
        :param controls: the plan's controls, ``(H, m)``
        :param proposal: the first control to stay near
        :param slopes: the model's Jacobian before each knot
        :param excess: ``(K, p)``, from :func:`assess`
        :param gradients: of h at the ``checks``
        :param checks: for each knot, the step at which h was taken
        :param limits: the lowest and highest control at each step
        :param on_actions: further constraints on the controls
        """
        lookahead, moves, reference, bounds = self._lookahead, self._moves, self._reference, self._bounds
        knots, units, blends = lookahead.knots, lookahead.units, self._blends
        sources, keeps = self._history.sources, self._history.keeps
        condense(slopes, sources, keeps, knots, blends, controls, proposal, self._first_is_free, reference, moves)
        hessian, linear, rows, sense = self._hessian, self._linear, self._rows, self._sense.copy()
        fill_program(moves, knots, checks, gradients, units, excess, self._tolerances, reference, limits, rows, bounds)
        if on_actions is not None:
            hessian, linear, rows, bounds, sense = self._with(on_actions, proposal)
        # The weights span ten orders of magnitude, which DAQP's default tolerance takes for a singular system.
        solution, _, status, _ = daqp.solve(
            hessian, linear, rows, bounds[1], bounds[0], sense,
            sing_tol=1e-15, eq_reduction=daqp.EQ_REDUCTION_OFF,
        )  # fmt: skip
        if status <= 0 or not solution.dot(solution) < np.inf:
            return None
        return apply_changes(solution, moves, knots, blends, reference, self._negligible, states, controls)

    def _with(self, added: ActionRows, proposal: np.ndarray) -> tuple[np.ndarray, ...]:
        """The program with these rows, and with the first control drawn to what was asked."""
        (count, width), n_changes = self._rows.shape, self._reference.size
        linear = np.zeros(len(self._wider_hessian))
        linear[: len(proposal)] = self._weights * (proposal - added.asked)
        rows = np.zeros((count + len(added.rows), len(linear)))
        rows[:count, :width], rows[count:, :n_changes], rows[count:, width:] = self._rows, added.rows, added.slacks
        bounds = np.hstack([self._bounds, (added.bounds - added.rows @ self._reference.ravel()).clip(-_UNBOUNDED)])
        return self._wider_hessian, linear, rows, bounds, np.r_[self._sense, np.zeros(len(added.rows), np.intc)]


@compiled
def condense(
    slopes: Array, sources: Array, keeps: Array, knots: Array, blends: Array, controls: Array, proposal: Array,
    free: bool, reference: Array, moves: Array,
) -> None:  # fmt: skip
    """How a trajectory moves when the control before knot k is ``reference[k] + change[k]``.

    :param blends: see :func:`blends_of`
    :param free: whether the first control may change
    :param reference: ``(K, m)``, receives the proposal and then the plan's mean between knots, or its ramp's end
    :param moves: ``(H + 1, N, 1 + K m)``, zero at first, receives the map from ``(1, change)`` to each state's move
    """
    n, size, m = slopes.shape[1], moves.shape[1], controls.shape[1]
    start = 0
    for knot in range(len(knots)):
        own, used, weight = 1 + knot * m, 1 + (knot + 1) * m, 1.0 if free or knot else 0.0
        for j in range(m):
            total = 0.0
            for step in range(start, knots[knot]):
                total += controls[step, j]
            planned = total / (knots[knot] - start) if blends[start] == 1 else controls[knots[knot] - 1, j]
            reference[knot, j] = planned if knot else proposal[j]
        for step in range(start, knots[knot]):
            blend, last, earlier = blends[step], max(knot - 1, 0), max(own - m, 1)
            for i in range(n):
                for column in range(used):
                    moves[step + 1, i, column] = 0.0
                for j in range(size):
                    slope = slopes[knot, i, j]
                    for column in range(used):
                        moves[step + 1, i, column] += slope * moves[step, j, column]
                for j in range(m):
                    slope, held = (
                        slopes[knot, i, size + j],
                        blend * reference[knot, j] + (1 - blend) * reference[last, j],
                    )
                    moves[step + 1, i, own + j] += slope * weight * blend
                    moves[step + 1, i, earlier + j] += slope * (1 - blend)
                    moves[step + 1, i, 0] += slope * (held - controls[step, j])
            for i in range(n, size):
                source, keep = sources[i - n], keeps[i - n]
                if source < size:
                    for column in range(used):
                        moves[step + 1, i, column] = (
                            keep * moves[step, i, column] + (1 - keep) * moves[step, source, column]
                        )
                elif source < size + m:
                    j = source - size
                    for column in range(used):
                        moves[step + 1, i, column] = keep * moves[step, i, column]
                    held = blend * reference[knot, j] + (1 - blend) * reference[last, j]
                    moves[step + 1, i, own + j] += (1 - keep) * weight * blend
                    moves[step + 1, i, earlier + j] += (1 - keep) * (1 - blend)
                    moves[step + 1, i, 0] += (1 - keep) * (held - controls[step, j])
                else:
                    j = source - size - m
                    for column in range(used):
                        change = moves[step + 1, j, column] - moves[step, j, column]
                        moves[step + 1, i, column] = keep * moves[step, i, column] + (1 - keep) * change
        start = knots[knot]


@compiled
def fill_program(
    moves: Array, knots: Array, checks: Array, gradients: Array, units: Array, excess: Array, tolerances: Array,
    reference: Array, limits: Array, rows: Array, bounds: Array,
) -> None:  # fmt: skip
    """Write the linearised constraints in DAQP's form: ``bounds`` is (lower, upper), on the changes, then the rows."""
    p, m, n_changes = len(units), reference.shape[1], moves.shape[2] - 1
    for knot in range(len(knots)):
        step = checks[knot]
        for j in range(m):
            for side in range(2):
                bounds[side, knot * m + j] = limits[knots[knot] - 1, side, j] - reference[knot, j]
        for c in range(p):
            row, value = knot * p + c, excess[knot, c] + tolerances[knot]
            for column in range(n_changes):
                rows[row, column] = 0.0
            for i in range(gradients.shape[2]):
                slope = gradients[knot % len(gradients), c, i] / units[c]
                value += slope * moves[step, i, 0]
                for column in range(n_changes if slope else 0):
                    rows[row, column] += slope * moves[step, i, 1 + column]
            bounds[1, n_changes + row] = min(-value, _UNBOUNDED)


@compiled
def apply_changes(
    solution: Array, moves: Array, knots: Array, blends: Array, reference: Array, negligible: float, states: Array,
    controls: Array,
) -> float:  # fmt: skip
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
            if blends[step] < 1:
                controls[step, j] += (1 - blends[step]) * (controls[knots[knot - 1] - 1, j] - controls[step, j])
        for i in range(states.shape[1]):
            move = moves[step + 1, i, 0]
            for column in range((knot + 1) * m):
                move += moves[step + 1, i, 1 + column] * solution[column]
            states[step + 1, i] += move
    return slack
