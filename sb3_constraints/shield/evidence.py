"""Whether a model has earned the right to overrule a policy.

Behind a controller, actions and hidden states go together, and a model from few steps may take one's effect for the
other's. So a policy that has never violated is overruled only by a model that is sharp on new steps, or well fed.
Sharpness lasts through a change of the plant only if it was shown on actions that were not the controller's answer.
"""

import numpy as np

from sb3_constraints.shield import tuning
from sb3_constraints.shield.model.dynamics import Dynamics
from sb3_constraints.shield.model.memory import centre_and_spread
from sb3_constraints.shield.model.regression import Summary, ridge
from sb3_constraints.shield.safe_set.constraints import SafeSet

_STEPS = 3  # enough for a force to have moved a position


class Sharpness:
    """Tells errors that, a few steps ahead, are negligible in every h beside what actions were seen to do to it."""

    def __init__(self, dynamics: Dynamics, summary: Summary, constraint: SafeSet) -> None:
        history, n = dynamics.history, dynamics.history.n
        gradients = constraint.linearize(summary.anchors[:, :n].copy(), summary.spread[:n])[1]
        transition, influence = np.hsplit(history.linear_map(summary.slopes), [history.size])
        varied = summary.excitation * (summary.excitation > tuning.SHARP_EXCITATION)
        errors, effects = [history.injection()], [influence * varied]
        while len(errors) < _STEPS:
            errors.append(transition @ errors[-1])
            effects.append(transition @ effects[-1] + effects[0])
        self._exposure = sum(np.square(gradients @ error[:n]).sum(axis=0) for error in errors).T  # type: ignore[union-attr]
        self._allowed = tuning.SHARP**2 * np.square(gradients @ effects[-1][:n]).sum(axis=(0, 2))

    def holds_for(self, errors: np.ndarray) -> bool:
        """Whether these one-step errors, ``(n,)`` or one row for each env, are all negligible."""
        return bool((np.square(errors) @ self._exposure <= self._allowed).all())


def is_far_inside(summary: Summary, constraint: SafeSet) -> bool:
    """Whether the policy owes its clean record to distance and not to skill."""
    values = constraint.values(summary.anchors[:, : len(summary.step)].copy())
    return bool((values.max(axis=0) < -values.std(axis=0)).all())


def least_excitation(observations: np.ndarray, controls: np.ndarray) -> float:
    """The spread of the controls, in their least varied direction, that this step and the last do not explain.

    A controller's answer to hidden states is explained by the last step, or moves its actuators together. NaN if there
    are too few steps to tell.
    """
    inputs = np.hstack([observations[1:], observations[:-1], controls[:-1]])
    if len(inputs) < 2 * inputs.shape[1]:
        return np.nan
    centre, _, inverse_spread = centre_and_spread(inputs)
    inputs, targets = (inputs - centre) * inverse_spread, controls[1:] - controls[1:].mean(axis=0)
    left = targets - inputs @ ridge(inputs, targets, tuning.RIDGE)
    directions = np.linalg.eigh(left.T @ left)[1].T
    has_fixed_sum = len(directions) > 1 and np.ptp(controls.sum(axis=1)) < tuning.EXACT  # as Discrete choices have
    # By the median, since a few large moves, as at a change of target, show little. 1.48 makes it a Gaussian's σ.
    return 1.48 * float(np.median(np.abs(left @ directions[int(has_fixed_sum)])))
