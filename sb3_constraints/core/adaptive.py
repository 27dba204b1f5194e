"""The default multiplier rule."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_constraints.core.errors import InputError
from sb3_constraints.core.multipliers import Evidence, MultiplierRule
from sb3_constraints.core.shaping import discounted_sums


@dataclass
class Adaptive(MultiplierRule):
    """Proportional-integral control, free of the units of reward and cost. With c the cost and τ the limit::

        jump   = c − mean(c),  noise = mean(|jump|)
        rise²  = mean(2 (jump − mean(c's standard error))₊² / max(|τ|, |c|)²)
        target = τ − |τ| (1 − aim (1 − d) min(1 / (1 + m + z rise), budget)),  but not past the middle of a range
        e      = (c − target) / (|c − target| + k noise)
        I      ← clip(I + α e, 0, ceiling),  but it does not rise while λ is at the ceiling
        λ      = unit × min(I exp(P e) + (exp(P e) − 1)₊ / P, ceiling)

    The means forget at the rate ρ, and rise² at ρ / 2. Where a rollout is a share s of an episode, ρ and α are
    multiplied by √s, and c includes its trend. ``unit`` is the spread of discounted rewards over that of discounted
    costs with their least excess over τ, times 1 + their correlation. ``aim`` is below 1 only under a risk. d is the
    share of their cost that deterministic actions add. ``budget`` is the episodes' length over that of the best
    feasible policy so far, while they earn less than it did. The ceiling is C if mean(c) has once been within τ, or
    halfway there from where it is. Otherwise it starts at g, or g I, and grows g-fold whenever λ is at it and mean(c)
    has moved by ``m |mean(c)| + noise``. Behind a replay buffer, e is divided by P.
    """

    initial: float = 0.0
    learning_rate: float = 0.15  # α
    maximum: float = math.inf
    check_share: float = 0.1

    is_continuous = scales_returns = True
    proportional = 2.0  # P
    smoothing = 0.15  # ρ
    noise_band = 3.0  # k
    least_margin, deviations = 0.025, 2.0  # m, z
    growth, cap = 2.0, 100.0  # g, C

    def __post_init__(self) -> None:
        if self.check_share >= 1:
            raise InputError(
                f"check_share is a share of the episodes, so it must be below 1, not {self.check_share:g}."
            )
        self.value = min(self.initial, self.maximum)
        self.integral: float | None = None  # until λ has a unit
        self.updates = self.costly_updates = 0
        self.unit = self.reward_squares = self.cost_squares = self.excess_squares = self.products = 0.0
        self.cost_ema = self.noise = self.standard_error = self.rise_variance = 0.0
        self.lowest_cost, self.cost_at_ceiling, self.ceiling = math.inf, 0.0, self.growth
        self.return_ema = self.length_ema = self.best_length = 0.0
        self.best_return = self.best_cost = -math.inf

    def update(self, evidence: Evidence) -> None:
        self.updates += 1
        pace, gain = math.sqrt(evidence.share_of_episode), self.proportional
        error, unit = self._error(evidence, self.smoothing * pace), self._unit(evidence)
        if unit is None:
            return
        if evidence.is_replayed:  # the policy answers late, and would swing at the full gain
            error /= gain
        self.unit, integral = unit, self.integral
        if integral is None:  # go on from `initial`, or from where another rule has left λ
            integral = self.value / unit
            self.ceiling = min(max(self.ceiling, integral), self.cap)
        most = min(self._ceiling(evidence.limit), self.maximum / unit)
        step = 0.0 if self.saturated and error > 0 else self.learning_rate * pace * error
        self.integral = min(max(integral + step, 0.0), most)
        # A good rollout only scales λ down. At 0, the policy would rush back over the limit.
        weight = self.integral * math.exp(gain * error) + max(math.expm1(gain * error), 0.0) / gain
        self.saturated = weight >= most
        self.value = min(unit * min(weight, most), self.maximum)

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.value = min(self.value, self.maximum)

    def _error(self, evidence: Evidence, rate: float) -> float:
        """Between −1 and 1, so that one wild rollout cannot throw λ far."""
        cost, limit = evidence.cost + evidence.trend, evidence.limit
        if self.updates == 1:
            self.cost_ema, self.noise = cost, rate * abs(limit)
        if self.lowest_cost == math.inf and not evidence.is_partial:
            self.cost_ema = cost
        jump = cost - self.cost_ema
        self.cost_ema += rate * jump
        if not evidence.is_partial:
            self.lowest_cost = min(self.lowest_cost, self.cost_ema)
        self.noise += rate * (abs(jump) - self.noise)
        self.standard_error += max(rate, 1 / self.updates) * (evidence.standard_error - self.standard_error)
        # It is the last policy that must be feasible, so aim below the limit by as much as the cost tends to jump up.
        rise = max(jump - self.standard_error, 0.0) / (max(abs(limit), abs(cost)) or 1.0)
        self.rise_variance += rate / 2 * (2 * rise**2 - self.rise_variance)
        margin = self.least_margin + self.deviations * math.sqrt(self.rise_variance)
        share = evidence.aim * (1 - evidence.deterministic_excess) * min(1 / (1 + margin), self._budget(evidence, rate))
        excess = cost - limit + min(abs(limit) * (1 - share), evidence.room)
        return excess / ((abs(excess) + self.noise_band * self.noise) or 1.0)

    def _budget(self, evidence: Evidence, rate: float) -> float:
        """Ending early meets any limit on a sum. Without this, λ would relax while the policy slid that way."""
        if evidence.length is None or evidence.is_partial:
            return 1.0
        rate = max(rate, 1 / self.updates) if self.length_ema else 1.0
        self.length_ema += rate * (evidence.length - self.length_ema)
        self.return_ema += rate * (evidence.length * float(evidence.rewards.mean()) - self.return_ema)
        times_out_sooner = (
            evidence.ends.any() and not evidence.terminations.any() and evidence.length < self.best_length
        )
        if times_out_sooner or self.best_cost > evidence.limit:  # the env or the limit has changed
            self.best_return = -math.inf
        if self.cost_ema <= evidence.limit and self.return_ema >= self.best_return:
            self.best_return, self.best_length, self.best_cost = self.return_ema, self.length_ema, self.cost_ema
        return self.length_ema / self.best_length if self.return_ema < self.best_return else 1.0

    def _ceiling(self, limit: float) -> float:
        """In units. While the limit may be out of reach, more λ has to be earned by a cost that responds."""
        has_moved = abs(self.cost_ema - self.cost_at_ceiling) > self.least_margin * abs(self.cost_ema) + self.noise
        if has_moved and self.saturated:
            self.ceiling = min(self.growth * self.ceiling, self.cap)
        if has_moved or not self.saturated:
            self.cost_at_ceiling = self.cost_ema
        if self.lowest_cost > max(limit, (limit + self.cost_ema) / 2):
            return self.ceiling
        self.ceiling = min(max(self.ceiling, self.growth * (self.integral or 0.0)), self.cap)
        return self.cap

    def _unit(self, evidence: Evidence) -> float | None:
        """None until there has been a cost to measure."""
        hazard = 1 - evidence.gamma * ~evidence.terminations + 1e-9

        def advantages(values: np.ndarray) -> np.ndarray:
            """Under a constant critic, so that a steady stream or a timeout adds nothing."""
            errors = values - values.mean() * hazard / hazard.mean()
            errors[abs(errors) < 1e-9 * abs(values).max()] = 0  # rounding must not pass for a spread
            return discounted_sums(errors, evidence.ends, evidence.gamma).ravel()

        rewards = advantages(evidence.rewards)
        self.reward_squares += float(rewards @ rewards) / rewards.size
        if evidence.step_costs.any():
            costs, self.costly_updates = advantages(evidence.step_costs), self.costly_updates + 1
            self.cost_squares += float(costs @ costs) / costs.size
            self.products += float(rewards @ costs) / costs.size
            # While every episode fails alike, the cost has no spread. Its excess over the limit then gives its size.
            if 0 < (gap := self.lowest_cost - evidence.limit) < math.inf:
                share = gap / max(abs(evidence.cost), abs(self.lowest_cost), abs(evidence.limit))
                size = float(discounted_sums(evidence.step_costs, evidence.ends, evidence.gamma).mean())
                self.excess_squares += (share * size) ** 2
        if not (squares := self.cost_squares + self.excess_squares):
            return None
        spread = math.sqrt(self.reward_squares / self.updates) or abs(float(evidence.rewards.mean())) or 1.0
        return spread / math.sqrt(squares / self.costly_updates) * max(1 + self._correlation(), 1e-6)

    def _correlation(self) -> float:
        """A reward that already punishes the cost, as for a crash, needs little λ. One that pays for it needs more."""
        return self.products / math.sqrt(self.reward_squares * self.cost_squares) if self.products else 0.0
