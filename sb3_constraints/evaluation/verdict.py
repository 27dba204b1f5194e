"""What an evaluation has measured, and what follows from it."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sb3_constraints.core.limits import Limit
from sb3_constraints.core.modes import MODES
from sb3_constraints.core.statistics import mean_upper_bound

VERDICTS = ("feasible", "feasible, unconfirmed", "infeasible")  # from the best to the worst
LONG_RECORD = 1000  # training episodes
ANY_VIOLATION = "no violation is allowed"  # the basis where the shield's violations count without a limit of the user's


class Bound(NamedTuple):
    """An upper confidence bound on a mean cost, and how the worst episode behind it is known."""

    value: float
    basis: str


def bound_on_mean(costs: list[float], limit: Limit, trained: Any, confidence: float) -> Bound:
    """A sample can miss a rare episode of any size, so the bound is infinite unless the worst one is known.

    :param trained: the model's constraint on this cost, if its record is of this env
    """
    has_record = trained is not None and trained.mode == limit.mode
    seen = max(*costs, trained.worst_episode if has_record and trained.worst_episode else -math.inf)
    if MODES[limit.mode].is_probability:
        worst, basis = 1.0, "a probability is at most 1"
    elif limit.worst is not None and seen > limit.worst + 1e-6 * abs(limit.worst):
        worst, basis = math.inf, f"unknown: an episode cost {seen:.4g}, more than the declared worst of {limit.worst:g}"
    elif limit.worst is not None:
        worst, basis = max(limit.worst, seen), f"the declared worst episode, {limit.worst:g}"
    elif has_record and trained.total_episodes >= LONG_RECORD and trained.worst_episode > 0:
        worst, basis = seen, f"the worst of {trained.total_episodes + len(costs)} episodes with training's, {seen:.4g}"
    else:
        worst, basis = math.inf, "unknown: declare the worst episode with Limit(worst=)"
    return Bound(mean_upper_bound(costs, worst, confidence), basis)


@dataclass(frozen=True)
class Evaluation:
    """The episodes of one evaluation. The dicts are by ``info`` key, and a cost is what that key's mode limits."""

    episode_rewards: list[float]
    episode_lengths: list[int]
    episode_costs: dict[str, list[float]]
    cost_limit: dict[str, float]
    cost_upper_bound: dict[str, float]
    bound_basis: dict[str, str]
    notes: list[str] = field(default_factory=list)  # what else a reader of the verdict must know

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
        """The share of episodes that cost more than the limit, which bounds only their mean."""
        return {
            key: float(np.mean(np.greater(costs, self.cost_limit[key]))) for key, costs in self.episode_costs.items()
        }

    @property
    def feasible(self) -> bool:
        """Whether every mean cost is within its limit."""
        return all(cost <= self.cost_limit[key] for key, cost in self.mean_cost.items())

    @property
    def confirmed(self) -> bool:
        """Whether it is feasible, and the upper bound is within each limit too."""
        keys = [key for key, basis in self.bound_basis.items() if basis != ANY_VIOLATION]
        return self.feasible and all(self.cost_upper_bound[key] <= self.cost_limit[key] for key in keys)

    @property
    def verdict(self) -> str:
        return VERDICTS[0 if self.confirmed else 1 if self.feasible else 2]

    def to_dict(self) -> dict[str, Any]:
        """JSON values. An upper bound that is infinite becomes None."""
        costs = {
            key: {
                "mean": self.mean_cost[key],
                "upper_bound": bound if math.isfinite(bound) else None,
                "limit": self.cost_limit[key],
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
        for key, cost in self.mean_cost.items():
            bound, basis = self.cost_upper_bound[key], self.bound_basis[key]
            lines.append(
                f"{key} {cost:.4g}, limit {self.cost_limit[key]:g}, above it in {self.share_above_limit[key]:.0%} of "
                f"episodes; {'' if basis == ANY_VIOLATION else 'upper bound '}"
                + (f"{bound:.4g} ({basis})" if math.isfinite(bound) else basis)
            )
        return "\n  ".join(lines + self.notes)
