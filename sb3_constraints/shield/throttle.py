"""Narrows the action range while large actions keep causing violations that the model cannot foresee.

At a contact an actuator's gain changes many times over, so the model's error grows with the action and no margin on
the state makes up for it. Smaller actions do.
"""

import numpy as np

from sb3_constraints.shield import tuning
from sb3_constraints.shield.model.dynamics import Dynamics, Feedback
from sb3_constraints.shield.model.forecast import NO_ENTRIES
from sb3_constraints.shield.model.regression import Summary
from sb3_constraints.shield.safe_set.constraints import SafeSet

NARROWING = (
    "The shield is narrowing the action range, because violations that its model had ruled out keep coming, as at "
    "impacts. To keep the whole range, constrain the state so that it stays away from them, or use a cost limit."
)


class Throttle:
    """``share`` of the action range is allowed. Misses lower it, and it creeps back up while there are none."""

    def __init__(self, share: float = 1.0, misses: float = 0.0) -> None:
        self.share, self.misses = share, misses

    def record(self, steps: int, missed: bool) -> bool:
        """Add one step of this many envs. Returns whether misses are frequent enough to call for :meth:`narrow`."""
        self.share = min(self.share * (1 + tuning.THROTTLE_RECOVERY) ** steps, 1.0)
        self.misses = max(self.misses - tuning.TOLERATED_MISSES * steps, 0.0) + missed
        return missed and (self.share < 1 or self.misses > tuning.MISSES_AT_ONCE)

    def narrow(self) -> None:
        self.share = max(self.share * tuning.THROTTLE_STEP, tuning.LEAST_THROTTLE)


def is_safe_at_rest(dynamics: Dynamics, summary: Summary, constraint: SafeSet) -> bool:
    """Whether the model stays safe with no action, from most safe states. If not, it needs its range."""
    history, steps = dynamics.history, tuning.USEFUL_HORIZON
    n, m = history.n, len(history.neutral)
    starts = summary.anchors[constraint.values(summary.anchors[:, :n].copy()).max(axis=1) <= 0]
    if not len(starts):
        return False
    states, controls = np.repeat(starts[:, None], steps + 1, axis=1), np.tile(history.neutral, (len(starts), steps, 1))
    limits = np.tile(history.neutral, (steps, 2, 1))
    feedback = Feedback(np.zeros((m, history.size)), limits, False, np.full(m, np.inf), NO_ENTRIES)
    dynamics.roll_out(np.zeros((len(starts), len(history.actuators) + 1, n)), feedback, states, controls)
    ends = np.nan_to_num(states[:, -1, :n], nan=1e30).clip(-1e30, 1e30)
    return bool((constraint.values(ends).max(axis=1) <= 0).mean() >= tuning.SAFE_AT_REST)
