"""Reports the shield's activity to SB3's logger."""

from stable_baselines3.common.callbacks import BaseCallback


class ShieldLoggingCallback(BaseCallback):
    """Logs means over all env steps since the logger last wrote, and the number of violations in this run."""

    def __init__(self) -> None:
        super().__init__()
        self._steps = 0
        self._intervened = self._feasible = self._correction = self._margin = self._residual = self._violated = 0.0
        self._total_violations = 0

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "shield_intervened" in info:
                self._steps += 1
                self._intervened += info["shield_intervened"]
                self._feasible += info["shield_feasible"]
                self._correction += info["shield_correction"]
                self._margin += info["shield_margin"]
                self._residual += info["shield_residual"]
                self._violated += info["shield_violation"]
        # Off-policy learners write the log in the middle of a rollout, right after an episode ends.
        if self.locals.get("replay_buffer") is not None:
            self._record()
        return True

    def _on_rollout_end(self) -> None:
        self._record()

    def _record(self) -> None:
        if not self._steps:
            return
        logger, steps = self.logger, self._steps
        sums = {
            "intervention_rate": self._intervened,
            "infeasible_rate": steps - self._feasible,
            "violation_rate": self._violated,
            "correction": self._correction,
            "margin": self._margin,
            "residual": self._residual,
        }
        # The logger averages what it is given until it next writes. Every record here covers equally many steps.
        for name, total in sums.items():
            logger.record_mean(f"shield/{name}", total / steps)
        self._total_violations += int(self._violated)
        logger.record("shield/violations", self._total_violations)
        self._steps = 0
        self._intervened = self._feasible = self._correction = self._margin = self._residual = self._violated = 0.0
