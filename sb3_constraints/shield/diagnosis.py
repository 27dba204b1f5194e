"""Notices when the shield is not protecting, and names the likely cause."""

from sb3_constraints.shield import tuning
from sb3_constraints.shield.learner import Learner
from sb3_constraints.shield.model.residual import Residuals
from sb3_constraints.shield.planning.planner import UNKNOWN, Decision


def why_idle(learner: Learner, training: bool) -> str:
    """Why a shield passes every action, and the remedy."""
    summary, boundary = learner.dynamics.summary, learner.boundary
    if boundary is not None and not boundary.is_fitted and (summary or learner.is_proven):
        if boundary.unsafe.count:
            return "the observation does not tell unsafe steps from safe ones. Give it a constraint"
        return "it has seen no violation to learn its boundary from. Give it a constraint"
    if summary is None and not training:
        return "`training` was turned off before it had a model. Load or `fit` one"
    if summary is None:
        return "its actions have not varied enough to learn from. Add noise to them, or `fit` it on a log"
    if summary.evidence.max() < tuning.SIGNIFICANT:
        return "actions have had no visible effect on the observation. Check what it holds, or vary the actions more"
    if boundary is not None and learner.is_proven:
        return (
            "its model does not see the terminations coming, as with a crash. Give it a constraint, or use a cost limit"
        )
    return (
        "the policy has never violated, and the model is too rough to overrule it safely. It starts at the first "
        "violation. To start it now, `fit` it on a log with random noise in the actions"
    )


class Watch:
    """Counts, over each stretch of steps, how often the shield could not vouch for an action."""

    def __init__(self) -> None:
        self.trouble: str | None = None
        self.doubt = 0.0  # running share of infeasible steps
        self._steps = self._decisions = self._infeasible = self._uncovered = 0

    def record(self, decisions: list[Decision], residuals: Residuals, is_learned: bool) -> bool:
        """Add one step of all envs. Returns whether that ended a stretch, and so renewed ``trouble``."""
        self._steps += 1
        self._decisions += len(decisions)
        for decision in decisions:
            self._infeasible += not decision.feasible
            self.doubt += tuning.DOUBT_RATE * ((not decision.feasible) - self.doubt) * (decision is not UNKNOWN)
            self._uncovered += not decision.covered
        if self._decisions < tuning.PATIENCE or self._steps < tuning.PATIENCE / 10:
            return False
        share, self.trouble = self._infeasible / self._decisions, None
        if share > tuning.TROUBLE:
            if self._uncovered > self._infeasible / 2:
                cause = "its data never covered these states or actions. Leave `training` on, or `fit` it on wider data"
            elif is_learned:
                cause = "the learned boundary shuts out too much. Give it a constraint"
            elif residuals.sizes().mean() > tuning.POOR_RESIDUAL:
                cause = "its model predicts poorly, as with contacts or heavy noise. Give it more sensors, or a `model`"
            else:
                cause = "the limits are too tight for the actuators. Widen them, or lower `headroom`"
            self.trouble = f"The shield could not vouch for {share:.0%} of its latest steps, probably because {cause}."
        self._steps = self._decisions = self._infeasible = self._uncovered = 0
        return True
