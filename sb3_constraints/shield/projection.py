"""The quadratic program that moves a linearised plan into the safe set."""

import daqp
import numpy as np

from sb3_constraints.shield.lookahead import Lookahead
from sb3_constraints.shield.spaces import ActionCodec

_PLAN_WEIGHT = 1e-4
_SLACK_WEIGHTS = (1e6, 1e4)  # at the first knot, and at the others
_UNBOUNDED = 1e30
_EQUALITY = 5  # DAQP's code


class Projection:
    """Solves, for changes y_k of the control before each knot and a slack s_k at each,

        minimise  ‖y_1‖² + ε Σ ‖y_k‖² + ρ Σ s_k²   subject to   excess_k + slopes_k y ≤ s_k,   controls in range

    With ρ large and ε small, it changes the first control as little as it can, and violates least if it must.

    :param lookahead: the planner's settings
    :param actions: the action space
    :param weights: the weight of each control entry in the norm
    """

    def __init__(self, lookahead: Lookahead, actions: ActionCodec, weights: np.ndarray) -> None:
        n_knots, p = lookahead.standoff.shape
        self._n_changes, self._n_rows = n_knots * actions.size, n_knots * p
        n_variables = self._n_changes + n_knots
        slack_weights = np.r_[_SLACK_WEIGHTS[0], np.full(n_knots - 1, _SLACK_WEIGHTS[1])]
        self._hessian = np.diag(np.r_[weights, np.tile(_PLAN_WEIGHT * weights, n_knots - 1), slack_weights])
        self._linear = np.zeros(n_variables)
        self._low, self._high = (lookahead.feedback.limits[lookahead.knots - 1, side].ravel() for side in (0, 1))
        self._rows = np.hstack([np.zeros((self._n_rows, self._n_changes)), -np.eye(n_knots).repeat(p, axis=0)])
        if actions.is_discrete:  # the shares of the choices keep their sum
            sums = np.hstack([np.eye(n_knots).repeat(actions.size, axis=1), np.zeros((n_knots, n_knots))])
            self._rows = np.vstack([self._rows, sums])
        # DAQP takes the first bounds as bounds on the variables.
        self._upper = np.zeros(self._n_changes + len(self._rows))
        self._lower = np.zeros_like(self._upper)
        self._lower[self._n_changes :][: self._n_rows] = -_UNBOUNDED
        self._sense = np.zeros(len(self._upper), dtype=np.intc)
        self._sense[self._n_changes + self._n_rows :] = _EQUALITY

    def solve(self, reference: np.ndarray, slopes: np.ndarray, excess: np.ndarray) -> np.ndarray | None:
        """The changes and then the slacks, or None if the solver fails.

        :param reference: ``(K m,)``, the controls that the changes are added to
        :param slopes: ``(K p, K m)``
        :param excess: ``(K p,)``
        """
        changes = self._n_changes
        self._rows[: self._n_rows, :changes] = slopes
        np.subtract(self._high, reference, out=self._upper[:changes])
        np.subtract(self._low, reference, out=self._lower[:changes])
        np.negative(excess, out=self._upper[changes : changes + self._n_rows])
        solution, _, status, _ = daqp.solve(
            self._hessian,
            self._linear,
            self._rows,
            self._upper,
            self._lower,
            self._sense.copy(),
            sing_tol=1e-15,
            eq_reduction=-1,
        )
        return solution if status > 0 else None
