"""What the default is compared with: two baselines that share its scaling of the critic, and itself less a part."""

import math
from dataclasses import replace

from sb3_constraints import MultiplierRule
from sb3_constraints.core.adaptive import Adaptive
from sb3_constraints.core.multipliers import Fixed


class Penalty(Fixed):
    scales_returns = True


class PID(MultiplierRule):
    """Stooke et al.'s rule (arXiv 2007.03964), on cost − limit, with the gains 0.1, 0.01 and 0.01."""

    scales_returns = True

    def __init__(self):
        self.value = self.integral = self.error = 0.0
        self.costs = [0.0]

    def update(self, evidence):
        error = evidence.cost - evidence.limit
        self.integral = max(self.integral + 0.01 * error, 0.0)
        self.error += 0.05 * (error - self.error)
        cost = self.costs[-1] + 0.05 * (evidence.cost - self.costs[-1])
        self.value = max(0.1 * self.error + self.integral + 0.01 * max(cost - self.costs[0], 0.0), 0.0)
        self.costs = [*self.costs[-9:], cost]


class NoProportional(Adaptive):
    def update(self, evidence):
        super().update(evidence)
        if self.integral is not None:
            self.value = self.unit * self.integral


class NoNoiseScale(Adaptive):
    """The error is relative to the limit."""

    def _error(self, evidence, rate):
        self.noise = abs(evidence.limit) / self.noise_band
        return super()._error(evidence, rate)


class NoMargin(Adaptive):
    least_margin = deviations = 0.0


class NoCeiling(Adaptive):
    def _ceiling(self, limit):
        return self.cap


class NoExcessInUnit(Adaptive):
    def _unit(self, evidence):
        return super()._unit(replace(evidence, limit=math.inf))


class NoCorrelation(Adaptive):
    def _correlation(self):
        return 0.0


class NoGuard(Adaptive):
    def _budget(self, evidence, rate):
        return 1.0


class NoTrend(Adaptive):
    def update(self, evidence):
        super().update(replace(evidence, trend=0.0))


class NoChecks(Adaptive):
    def __init__(self):
        super().__init__(check_share=0.0)


class NoCriticScale(Adaptive):
    scales_returns = False
