"""Every kind of limit as one or two means that must stay under a threshold."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sb3_constraints.core.limits import Limit

LOWER = ".lower"


class Side(NamedTuple):
    """An upper limit on the mean, a lower one with its sign turned, or a limit on the share of episodes outside."""

    key: str
    limit: Limit
    sign: int  # 1 if less of the cost helps, −1 if more does, and 0 for the risk of leaving a range

    @property
    def bound(self) -> float:
        return self.limit.range[self.sign >= 0]

    @property
    def threshold(self) -> float:
        return self.sign * self.bound if self.limit.risk is None else self.limit.risk

    @property
    def worst(self) -> float | None:
        """The declared worst episode on this side, with the user's sign."""
        return self.limit.worst[self.sign >= 0] if isinstance(self.limit.worst, tuple) else self.limit.worst

    @property
    def kind(self) -> str:
        return "risk" if self.limit.risk is not None else "upper" if self.sign > 0 else "lower"

    @property
    def room(self) -> float:
        """How far inside the threshold it makes sense to aim: no further than the middle of a range."""
        return (self.limit.range[1] - self.limit.range[0]) / 2 if self.limit.risk is None else math.inf

    def measure(self, episode_costs: np.ndarray) -> np.ndarray:
        """What must be at most ``threshold`` on average."""
        if self.limit.risk is None:
            return self.sign * episode_costs
        return (self.limit.excess(episode_costs) > 0).astype(float)

    def shown(self, measure: float) -> float:
        """With the user's sign."""
        return -measure if self.kind == "lower" else measure


def sides_of(limits: Mapping[str, Limit]) -> dict[str, Side]:
    """By the name of their multiplier, which is the ``info`` key, and ``<key>.lower`` for a range's second."""
    sides = {}
    for key, limit in limits.items():
        sign = (limit.upper is not None) - (limit.lower is not None)
        if sign or limit.risk is not None:
            sides[key] = Side(key, limit, sign)
        else:
            sides |= {key: Side(key, limit, 1), key + LOWER: Side(key, limit, -1)}
    return sides
