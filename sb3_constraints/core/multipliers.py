"""The rules that move a multiplier λ, which is in reward per unit of cost."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from sb3_constraints.core.shaping import discounted_sums

import os, json

X = json.loads(os.environ.get("X", "{}"))


@dataclass
class Evidence:
    """What one batch shows about one constraint. The arrays are ``(steps, envs)`` and in the user's units."""

    cost: float  # mean over the batch's episodes
    limit: float
    rewards: np.ndarray
    charges: np.ndarray
    ends: np.ndarray
    gamma: float


@dataclass
class Fixed:
    """λ stays at ``initial``."""

    name: ClassVar[str] = "fixed"
    initial: float = 1.0
    value: float = field(init=False)
    saturated: bool = field(init=False, default=True)

    def __post_init__(self) -> None:
        self.value = self.initial

    def update(self, evidence: Evidence) -> None:
        pass

    def restore(self, state: dict[str, Any]) -> None:
        pass


@dataclass
class Ascent:
    """The plain rule: ``λ ← clip(λ + learning_rate * (cost − limit), 0, maximum)``."""

    name: ClassVar[str] = "ascent"
    initial: float = 0.0
    learning_rate: float = 0.01
    maximum: float = 100.0
    value: float = field(init=False)

    def __post_init__(self) -> None:
        self.value = min(self.initial, self.maximum)

    @property
    def saturated(self) -> bool:
        return self.value >= self.maximum

    def update(self, evidence: Evidence) -> None:
        value = max(self.value + self.learning_rate * (evidence.cost - evidence.limit), 0.0)
        # Rounding in the running sum must not cost an extra update on the way to the cap.
        self.value = self.maximum if value >= self.maximum * (1 - 1e-12) else value

    def restore(self, state: dict[str, Any]) -> None:
        self.value = min(state["value"], self.maximum)


@dataclass
class Adaptive:
    """Proportional-integral control of log λ, free of the units of reward and cost."""

    name: ClassVar[str] = "adaptive"
    initial: float = 0.0
    learning_rate: float = X.get("ki", 0.15)
    maximum: float = math.inf
    value: float = field(init=False)
    saturated: bool = field(init=False, default=False)
    updates: int = field(init=False, default=0)
    integral: float = field(init=False, default=0.0)
    reward_variance: float = field(init=False, default=0.0)
    cost_variance: float = field(init=False, default=0.0)
    level: float = field(init=False, default=0.0)
    fresh: float = field(init=False, default=0.0)
    wander: float = field(init=False, default=0.0)

    def __post_init__(self) -> None:
        self.value = min(self.initial, self.maximum)

    def update(self, evidence: Evidence) -> None:
        self.updates += 1
        cost, limit = evidence.cost, evidence.limit

        def variance(values: np.ndarray) -> float:
            return float(discounted_sums(values, evidence.ends, evidence.gamma).var())

        self.reward_variance += (variance(evidence.rewards) - self.reward_variance) / self.updates
        self.cost_variance += (variance(evidence.charges) - self.cost_variance) / self.updates
        if self.updates == 1:
            self.level = self.fresh = cost
        size = max(abs(limit), abs(self.level), abs(cost) / 3)
        if size == 0 or self.cost_variance == 0:
            size = size or 1.0
        surprise = (cost - self.fresh) / size
        self.wander += 0.1 * (surprise**2 - self.wander)
        previous = self.fresh
        self.fresh += X.get("f", 0.5) * (cost - self.fresh)
        self.level += 0.2 * (cost - self.level)
        target = limit - abs(limit) * min(
            X.get("mmax", 0.5), X.get("m0", 0.05) + X.get("k", 1.5) * math.sqrt(self.wander)
        )
        size = max(abs(target), abs(self.level), abs(cost) / 3) or 1.0
        unit = X.get("u0", 0.2) * math.sqrt((self.reward_variance or 1.0) / (self.cost_variance or 1.0))
        top = math.log1p(min(self.maximum / unit, X.get("cap", 250)))
        if self.updates == 1:
            self.integral = math.log1p(self.value / unit)
        error = (cost - target) / size
        trend = (self.fresh - previous) / size
        push = error
        if error * trend < 0:
            push = math.copysign(max(abs(error) - X.get("T", 5) * abs(trend), 0), error)
        self.integral = min(max(self.integral + self.learning_rate * push, 0.0), top)
        pressure = min(
            max(self.integral + X.get("kp", 1.0) * (self.fresh - target) / size + X.get("kd", 0) * trend, 0.0), top
        )
        self.saturated = pressure >= top
        self.value = min(unit * math.expm1(pressure), self.maximum)

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update(
            {name: value for name, value in state.items() if name not in ("initial", "learning_rate", "maximum")}
        )


Rule = Adaptive | Ascent | Fixed
RULES: dict[str, type[Rule]] = {"adaptive": Adaptive, "ascent": Ascent, "fixed": Fixed}
