"""What the rollouts so far say about the cost of an episode."""

import math
from dataclasses import dataclass, field

import numpy as np

from sb3_constraints.core.costs import Rollout
from sb3_constraints.core.modes import MODES
from sb3_constraints.core.multipliers import Evidence
from sb3_constraints.core.sides import Side

_LONGEST_WINDOW = 1024  # rollouts
_LEAST_CHECKS, _CHECK_DECAY = 16, 0.9  # beyond that many, older checks count less after each update
_RISK_AIM = 0.6  # it takes thousands of episodes to tell a small share from one that is a little larger
_JUMP_RATE, _REACH = 0.15, 2.0  # the rate at which jumps are forgotten, and how many of them the next may add up to


@dataclass
class CostEstimate:
    """Turns each rollout into a rule's evidence. Its fields are JSON values."""

    length: float = 0.0  # these two are means over the latest episodes with sampled actions
    sampled_cost: float = 0.0
    window: list[list[float]] = field(default_factory=list)  # the cost and the steps of each recent rollout
    ended: list[list[float]] = field(default_factory=list)  # or the cost and the number of its episodes
    # Of the deterministic episodes: their number, and the sums of their cost, its gap to sampled_cost and that squared.
    checks: list[float] = field(default_factory=lambda: [0.0] * 4)
    # Under a risk: running means of the cost, of a rollout's squared jump from that, and of chance's part in it.
    jumps: list[float] = field(default_factory=list)

    @property
    def deterministic_cost(self) -> float | None:
        return self.checks[1] / self.checks[0] if self.checks[0] else None

    def evidence(
        self, rollout: Rollout, side: Side, step_costs: np.ndarray, gamma: float, is_continuous: bool
    ) -> Evidence | None:
        """None if the rollout says nothing.

        :param step_costs: what λ is charged for
        :param is_continuous: where episodes outlast a rollout, let an episode's worth of steps stand in for one
        """
        mode, limit, is_check = MODES[side.limit.mode], side.threshold, rollout.episode_deterministic
        measures = side.measure(rollout.episode_costs[side.key])
        episodes, checks = measures[~is_check], measures[is_check]
        if episodes.size:
            self.length, self.sampled_cost = float(rollout.episode_lengths[~is_check].mean()), float(episodes.mean())
        if checks.size:
            gaps, kept = checks - self.sampled_cost, _CHECK_DECAY if self.checks[0] > _LEAST_CHECKS else 1.0
            self.checks = (kept * np.array(self.checks) + [checks.size, checks.sum(), gaps.sum(), gaps @ gaps]).tolist()

        length = self.length or max(rollout.age * mode.needs_episode_ends, len(step_costs))
        # Only whole episodes show whether they pass a limit.
        share, error = 1.0 if side.kind == "risk" else min(len(step_costs) / length, 1.0), 0.0
        trend = 0.0
        if is_continuous and side.kind != "risk" and (share < 1 or not episodes.size):
            size = min(math.ceil(1 / share), _LONGEST_WINDOW)
            if self.length and mode.needs_episode_ends and not mode.grows_with_length:
                cost = self._of_episodes(size, episodes)
            elif (estimate := self._of_steps(size, rollout, step_costs, mode.grows_with_length)) is None:
                return None
            else:
                cost, trend = mode.episode_costs(estimate * length, np.array(length)).tolist()
        elif episodes.size:
            cost, error = self.sampled_cost, float(episodes.std() / math.sqrt(episodes.size))
            if side.kind == "risk":
                trend = self._share_at_risk(rollout.episode_costs[side.key][~is_check], side)
        elif side.limit.needs_episode_ends:
            return None
        else:
            cost = float(step_costs.mean())
        return Evidence(
            cost=cost,
            trend=trend,
            limit=limit,
            standard_error=error,
            deterministic_excess=self._deterministic_excess(limit),
            length=length if mode.grows_with_length and side.sign > 0 else None,
            room=side.room,
            aim=_RISK_AIM if side.kind == "risk" else 1.0,
            share_of_episode=share,
            gamma=gamma,
            rewards=rollout.rewards,
            step_costs=step_costs,
            ends=rollout.ends,
            is_partial=mode.needs_episode_ends and not self.length,
            terminations=rollout.ends & ~rollout.timeouts,
        )

    def _share_at_risk(self, costs: np.ndarray, side: Side) -> float:
        """The share of episodes that are inside the limit, but that the policy's next changes may carry out of it.

        Where all episodes cost about the same, the share outside says nothing until it jumps from none to all.
        """
        mean, rate = float(costs.mean()), _JUMP_RATE
        ema, squared, chance = self.jumps or [mean, 0.0, 0.0]
        variance = float(costs.var(ddof=1)) / costs.size if costs.size > 1 else (mean - ema) ** 2
        self.jumps = [
            ema + rate * (mean - ema),
            squared + rate * ((mean - ema) ** 2 - squared),
            chance + rate * (variance - chance),
        ]
        if (excess := self.jumps[1] - self.jumps[2]) <= 0:
            return 0.0
        from scipy.special import ndtr  # only here, to spare other runs its memory

        lower, upper = side.limit.range
        room = np.minimum(costs - lower, upper - costs)
        # A cost exactly on the limit comes in whole steps, as a count does, and a small change does not move it.
        return float(ndtr(-room[room > 0] / (_REACH * math.sqrt(excess))).sum() / costs.size)

    def _of_episodes(self, size: int, episodes: np.ndarray) -> float:
        """Where an episode's cost comes in a lump: the mean of those that ended in the last ``size`` rollouts."""
        self.ended = [*self.ended, [float(episodes.sum()), episodes.size]][-size:]
        total, count = np.sum(self.ended, axis=0)
        return float(total / count) if count else self.sampled_cost

    def _of_steps(self, size: int, rollout: Rollout, step_costs: np.ndarray, grows: bool) -> np.ndarray | None:
        """A step's mean cost in the last ``size`` rollouts, which cover each part of an episode once, and its trend."""
        drawn = ~(rollout.deterministic | rollout.reset_steps)
        self.window = [*self.window, [float(step_costs[drawn].sum()), int(drawn.sum())]][-size - 1 :]
        paid, steps = np.sum(self.window[-size:], axis=0)
        if not steps:
            return None
        # A first episode is likely to go on for as long again, at its present rate.
        return np.array([paid / steps, self._change(size, paid / steps) if self.length else step_costs.mean() * grows])

    def _change(self, size: int, mean: float) -> float:
        """Of a step's cost since the window's middle: half of that since the same part of the episode before."""
        (paid_before, steps_before), (paid, steps) = self.window[0], self.window[-1]
        if len(self.window) <= size or not steps_before * steps:
            return 0.0
        return min(max((paid / steps - paid_before / steps_before) * (size - 1) / (2 * size), -abs(mean)), abs(mean))

    def _deterministic_excess(self, limit: float) -> float:
        if (count := self.checks[0]) < 2:
            return 0.0
        cost, gap, squared = (total / count for total in self.checks[1:])
        clear = gap - math.sqrt(max(squared - gap**2, 0) / (count - 1))
        return min(max(clear, 0) / (max(abs(cost), abs(limit)) or 1.0), 1.0)
