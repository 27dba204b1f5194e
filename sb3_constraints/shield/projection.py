"""The quadratic program that moves a linearised plan into the safe set."""

import daqp
import numpy as np

from sb3_constraints.shield import kernels
from sb3_constraints.shield.lookahead import Lookahead
from sb3_constraints.shield.spaces import ActionCodec

# How far inside the boundary to aim, in Lookahead.units, to absorb the error of linearising.
FIRST_TOLERANCE, _LAST_TOLERANCE = 2e-4, 0.02
_PLAN_WEIGHT = 1e-4
_FIRST_SLACK_WEIGHT, _LATER_SLACK_WEIGHT = 1e6, 1e4
_NEGLIGIBLE = 2e-3  # a change of the first control that only the plan's small weight has caused
_UNBOUNDED = 1e30
_EQUALITY = 5  # DAQP's code


class Projection:
    """Solves, for a change y_k of the control before each knot and a slack s_k at each,

        minimise  ‖y_1‖² + ε Σ ‖y_k‖² + ρ Σ s_k²   subject to   excess_k + slopes_k y ≤ s_k,   controls in range

    With ρ large and ε small, it changes the first control as little as it can, and violates least if it must.
    A Discrete first action stays as it is, and later controls are shares of the choices.

    :param lookahead: the planner's settings
    :param actions: the action space
    :param weights: the weight of each control entry in the norm
    """

    def __init__(self, lookahead: Lookahead, actions: ActionCodec, weights: np.ndarray) -> None:
        self._lookahead, self._first_is_free = lookahead, not actions.is_discrete
        (n_knots, p), m, horizon = lookahead.standoff.shape, actions.size, lookahead.knots[-1]
        self._tolerances = np.interp(lookahead.knots, (1, max(horizon, 2)), (FIRST_TOLERANCE, _LAST_TOLERANCE))
        self._negligible = np.inf if actions.is_discrete else _NEGLIGIBLE * (horizon > 1)
        self._reference = np.zeros((n_knots, m))
        self._moves = np.zeros((horizon + 1, len(lookahead.spread), n_knots * m + 1))

        later_weights = np.tile(_PLAN_WEIGHT * weights, n_knots - 1)
        slack_weights = np.r_[_FIRST_SLACK_WEIGHT, np.full(n_knots - 1, _LATER_SLACK_WEIGHT)]
        self._hessian = np.diag(np.r_[weights, later_weights, slack_weights])
        self._linear = np.zeros(len(self._hessian))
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
    ) -> float | None:
        """Replace a plan by the solution. Returns the largest slack, or None if the solver fails.

        :param states: the plan's states, ``(H + 1, n)``
        :param controls: the plan's controls, ``(H, m)``
        :param proposal: the first control to stay near
        :param slopes: the model's Jacobian before each knot
        :param excess: ``(K, p)``, from :func:`kernels.assess`
        :param gradients: of h at the knots
        """
        lookahead, moves, reference, bounds = self._lookahead, self._moves, self._reference, self._bounds
        knots, units, limits = lookahead.knots, lookahead.units, lookahead.feedback.limits
        kernels.condense(slopes, knots, controls, proposal, self._first_is_free, reference, moves)
        kernels.fill_program(
            moves, knots, gradients, units, excess, self._tolerances, reference, limits, self._rows, bounds
        )
        # The weights span ten orders of magnitude, which DAQP's default tolerance takes for a singular system.
        solution, _, status, _ = daqp.solve(
            self._hessian, self._linear, self._rows, bounds[1], bounds[0], self._sense.copy(),
            sing_tol=1e-15, eq_reduction=daqp.EQ_REDUCTION_OFF,
        )  # fmt: skip
        if status <= 0 or not solution.dot(solution) < np.inf:
            return None
        return kernels.apply_changes(solution, moves, knots, reference, self._negligible, states, controls)
