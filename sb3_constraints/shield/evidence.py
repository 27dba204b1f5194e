"""Whether a model has earned the right to overrule a policy.

Behind a controller, actions and hidden states go together, and a model from few steps may take one's effect for the
other's. So a policy that has never violated is overruled only by a model that is sharp on new steps, or well fed.
"""

import numpy as np

from sb3_constraints.shield import tuning
from sb3_constraints.shield.model.dynamics import Dynamics
from sb3_constraints.shield.model.regression import Summary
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


def is_exploring(summary: Summary, constraint: SafeSet) -> bool:
    """Whether the policy's actions vary freely, and it owes its clean record to distance and not to skill."""
    values = constraint.values(summary.anchors[:, : len(summary.step)].copy())
    return bool(summary.excitation.max() >= tuning.WELL_EXCITED and (values.max(axis=0) < -values.std(axis=0)).all())
