"""What an evaluation has measured, and what follows from it."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sb3_constraints.core.modes import MODES
from sb3_constraints.core.sides import Side
from sb3_constraints.core.statistics import mean_upper_bound

VERDICTS = ("feasible", "feasible, unconfirmed", "infeasible")  # from the best to the worst
LONG_RECORD = 1000  # training episodes
ANY_VIOLATION = "no violation is allowed"  # the basis where the shield's violations count without a limit of the user's


class Bound(NamedTuple):
    """An upper confidence bound on a mean cost, and how the worst episode behind it is known."""

    value: float
    basis: str


def bound_on_mean(episode_costs: list[float], side: Side, trained: Any, confidence: float) -> Bound:
    """Of what the side measures. A sample can miss a rare episode of any size, so the worst one must be known.

    :param trained: the model's constraint on this cost, if its record is of this env
    """
    costs, limit, shown = side.measure(np.array(episode_costs)).tolist(), side.limit, side.shown
    has_record = trained is not None and (trained.mode, trained.side.kind) == (limit.mode, side.kind)
    # A record starts from 0, which says nothing of a cost that has never been above it.
    has_worst = has_record and (trained.worst_episode > 0 or side.sign < 0)
    seen = max(*costs, trained.worst_episode if has_record and trained.worst_episode else -math.inf)
    declared = None if side.worst is None else side.sign * side.worst
    if side.kind == "risk":
        worst, basis = 1.0, "exact for the share of episodes"
    elif MODES[limit.mode].is_probability:
        worst, basis = (1.0, "a probability is at most 1") if side.sign > 0 else (0.0, "a probability is at least 0")
    elif declared is not None and seen > declared + 1e-6 * abs(declared):
        worst, beyond = math.inf, "more" if side.sign > 0 else "less"
        basis = f"unknown: an episode cost {shown(seen):.4g}, {beyond} than the declared worst of {side.worst:g}"
    elif declared is not None:
        worst, basis = max(declared, seen), f"the declared worst episode, {side.worst:g}"
    elif has_worst and trained.total_episodes >= LONG_RECORD:
        worst = max(seen, trained.worst_episode)
        basis = f"the worst of {trained.total_episodes + len(costs)} episodes with training's, {shown(worst) + 0:.4g}"
    else:
        worst, basis = math.inf, "unknown: declare the worst episode with Limit(worst=)"
    return Bound(mean_upper_bound(costs, worst, confidence), basis)


@dataclass(frozen=True)
class Evaluation:
    """The episodes of one evaluation. The dicts are by ``info`` key, and a cost is what that key's mode limits.

    ``cost_limit`` is infinite where there is only a lower limit. Under a risk, ``cost_upper_bound`` bounds the share
    of episodes outside the limit, and otherwise their mean cost.
    """

    episode_rewards: list[float]
    episode_lengths: list[int]
    episode_costs: dict[str, list[float]]
    cost_limit: dict[str, float]
    cost_upper_bound: dict[str, float]
    bound_basis: dict[str, str]
    notes: list[str] = field(default_factory=list)  # what else a reader of the verdict must know
    lower_limit: dict[str, float] = field(default_factory=dict)  # these three hold only the keys that have one
    cost_lower_bound: dict[str, float] = field(default_factory=dict)
    risk: dict[str, float] = field(default_factory=dict)

    @property
    def mean_reward(self) -> float:
        return float(np.mean(self.episode_rewards))

    @property
    def std_reward(self) -> float:
        return float(np.std(self.episode_rewards))

    @property
    def mean_cost(self) -> dict[str, float]:
        return {key: float(np.mean(costs)) for key, costs in self.episode_costs.items()}

    @property
    def share_above_limit(self) -> dict[str, float]:
        """The share of episodes that cost more than the limit, or less than a lower one."""
        return {
            key: float(np.mean(np.clip(costs, self.lower_limit.get(key, -math.inf), self.cost_limit[key]) != costs))
            for key, costs in self.episode_costs.items()
        }

    @property
    def excess(self) -> dict[str, float]:
        """By how much each limit is passed, as a share of it unless it is 0. At most 0 where the limit is met."""
        figures = self.mean_cost | {key: share for key, share in self.share_above_limit.items() if key in self.risk}
        return {key: self._excess(key, figure, figure) for key, figure in figures.items()}

    def _excess(self, key: str, low: float, high: float) -> float:
        ends = [(1, high, self.risk.get(key, self.cost_limit[key]))]
        if key in self.lower_limit and key not in self.risk:
            ends.append((-1, low, self.lower_limit[key]))
        return max(sign * (figure - end) / (abs(end) or 1.0) for sign, figure, end in ends if math.isfinite(end))

    @property
    def feasible(self) -> bool:
        """Whether every limit is met."""
        return all(excess <= 0 for excess in self.excess.values())

    @property
    def confirmed(self) -> bool:
        """Whether it is feasible, and the confidence bounds are within each limit too."""
        return self.feasible and all(
            self._excess(key, self.cost_lower_bound.get(key, -math.inf), self.cost_upper_bound[key]) <= 0
            for key, basis in self.bound_basis.items()
            if basis != ANY_VIOLATION
        )

    @property
    def verdict(self) -> str:
        return VERDICTS[0 if self.confirmed else 1 if self.feasible else 2]

    def to_dict(self) -> dict[str, Any]:
        """JSON values. A limit or a bound that is infinite becomes None."""
        costs = {
            key: {
                "mean": self.mean_cost[key],
                "upper_bound": _finite(bound),
                "lower_bound": _finite(self.cost_lower_bound.get(key, math.inf)),
                "limit": _finite(self.cost_limit[key]),
                "lower": self.lower_limit.get(key),
                "risk": self.risk.get(key),
                "met": self.excess[key] <= 0,
                "share_above_limit": self.share_above_limit[key],
                "bound_basis": self.bound_basis[key],
            }
            for key, bound in self.cost_upper_bound.items()
        }
        figures = {
            "episodes": len(self.episode_rewards),
            "mean_reward": self.mean_reward,
            "std_reward": self.std_reward,
        }
        return {"verdict": self.verdict, **figures, "costs": costs, "notes": self.notes}

    def __repr__(self) -> str:
        count = len(self.episode_rewards)
        lines = [f"return {self.mean_reward:.5g} ± {self.std_reward:.3g} in {count} episodes: {self.verdict}"]
        return "\n  ".join([*lines, *map(self._describe, self.episode_costs), *self.notes])

    def _describe(self, key: str) -> str:
        lower, upper, basis = self.lower_limit.get(key), self.cost_limit[key], self.bound_basis[key]
        if lower is None:
            limit = f"limit {upper:g}, above it"
        else:
            limit = (
                f"lower limit {lower:g}, below it" if math.isinf(upper) else f"range {lower:g} to {upper:g}, outside it"
            )
        share = self.share_above_limit[key]
        start = f"{key} {self.mean_cost[key]:.4g}, {limit} in"
        if key in self.risk:
            allowed = f"where {100 * self.risk[key]:g}% may be"
            return f"{start} {share:.1%} of episodes, {allowed}; upper bound {self.cost_upper_bound[key]:.1%}"
        bounds = {"lower": self.cost_lower_bound.get(key, math.inf), "upper": self.cost_upper_bound[key]}
        known = ", ".join(f"{end} bound {bound:.4g}" for end, bound in bounds.items() if math.isfinite(bound))
        unknown = basis if basis == ANY_VIOLATION else f"{'upper' if lower is None else 'confidence'} bound {basis}"
        return f"{start} {share:.0%} of episodes; " + (f"{known} ({basis})" if known else unknown)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
