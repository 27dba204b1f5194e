"""Reports the shield's activity to SB3's logger."""

from operator import itemgetter

from stable_baselines3.common.callbacks import BaseCallback

_KEYS = {
    "intervention_rate": "shield_intervened",
    "infeasible_rate": "shield_feasible",
    "violation_rate": "shield_violation",
    "correction": "shield_correction",
    "margin": "shield_margin",
    "residual": "shield_residual",
}
_read = itemgetter(*_KEYS.values())


class ShieldLoggingCallback(BaseCallback):
    """Logs means over all env steps since the logger last wrote, and the number of violations in this run."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[tuple[float, ...]] = []
        self._total_violations = 0

    def _on_step(self) -> bool:
        self._steps += [_read(info) for info in self.locals["infos"] if "shield_intervened" in info]
        # Off-policy learners write the log in the middle of a rollout, right after an episode ends.
        if self.locals.get("replay_buffer") is not None:
            self._record()
        return True

    def _on_rollout_end(self) -> None:
        self._record()

    def _record(self) -> None:
        if not self._steps:
            return
        sums = dict(zip(_KEYS, map(sum, zip(*self._steps))))
        sums["infeasible_rate"] = len(self._steps) - sums["infeasible_rate"]
        # The logger averages what it is given until it next writes. Every record here covers equally many steps.
        for name, total in sums.items():
            self.logger.record_mean(f"shield/{name}", total / len(self._steps))
        self._total_violations += int(sums["violation_rate"])
        self.logger.record("shield/violations", self._total_violations)
        self._steps = []
