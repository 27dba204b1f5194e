"""One limited cost: its limit, its multiplier and its record."""

import copy
import math
from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from sb3_constraints.core.costs import EXCESS, CostLedger, Rollout
from sb3_constraints.core.diagnosis import RECENT, WINDOW, Update, diagnose, running_drift
from sb3_constraints.core.errors import CostError, InputError
from sb3_constraints.core.estimate import CostEstimate
from sb3_constraints.core.modes import MODES
from sb3_constraints.core.multipliers import MultiplierRule
from sb3_constraints.core.sides import Side

_TIMEOUTS_KEPT = 4
_RECORD = (
    *("total_cost", "total_episodes", "worst_episode", "returns", "has_bound"),
    *("is_sparse", "source", "cost_range", "longest_episode", "timeouts"),
)


class Constraint:
    """Keeps the mean of what its side measures at most ``limit``. Under a lower limit, both have their signs turned."""

    def __init__(self, side: Side, rule: MultiplierRule) -> None:
        self.side, self.rule = side, rule
        self.key, self.limit, self.mode = side.key, side.threshold, side.limit.mode
        self.history: list[Update] = []
        self.total_cost = 0.0
        self.total_episodes = 0
        self.worst_episode = 0.0
        self.is_sparse = False  # whether the env leaves the key out on some steps
        self.source: list[str] | None = None  # the env and the wrappers that have reported it
        self.cost_range = [0.0, 0.0]  # the lowest and the highest cost of a step
        self.longest_episode = 0
        self.timeouts: list[int] = []  # the lengths of the latest episodes that timed out
        self.estimate = CostEstimate()
        self.returns: list[float] = []  # of an episode: the first, the best running mean, and the present one
        self.has_bound = False  # whether λ has ever been above 0
        self._trouble_streak = 0.0  # in updates, or in episodes where those are longer
        self._reported: list[str] = []

    @property
    def diagnosis(self) -> str:
        diagnosis = diagnose(self.history, self.limit)
        # Doing nothing keeps most limits with room to spare, and earns what an untrained policy does.
        if diagnosis in ("balanced", "slack") and self.has_bound and len(self.history) >= 2 * RECENT and self.returns:
            first, best, present = self.returns
            is_idle = running_drift(self.history, self.limit) <= -abs(self.limit) / 2
            return "gave up" if is_idle and present <= first + (best - first) / 10 else diagnosis
        return diagnosis

    @property
    def deterministic_cost(self) -> float | None:
        """The mean of the latest episodes that were played with deterministic actions."""
        return self.estimate.deterministic_cost

    @property
    def was_reported(self) -> bool:
        """Whether training has seen this cost."""
        return bool(self.source or self.history or self.total_episodes)

    @property
    def time_limit(self) -> int | None:
        """The length at which episodes time out, if that is always the same."""
        return self.timeouts[0] if len(self.timeouts) == _TIMEOUTS_KEPT and len(set(self.timeouts)) == 1 else None

    def has_seen_the_like(self, layers: Collection[str], length: int) -> bool:
        """Whether its record is of an env like this one, with episodes of about this length or more."""
        return self.source is None or (set(self.source) <= set(layers) and length <= 2 * self.longest_episode)

    def may_be_silent(self, layers: Collection[str]) -> bool:
        """Whether the key's absence means a cost of 0: it is sparse, and these layers hold all that has reported it."""
        return self.is_sparse and self.source is not None and set(self.source) <= set(layers)

    def missing_error(self, ledger: CostLedger, layers: Collection[str]) -> CostError:
        """The error for an env that has never reported the key, where its absence cannot be taken for 0."""
        if not self.is_sparse:
            return ledger.missing_error(self.key)
        gone = [name for name in self.source or [] if name not in layers]
        cause = f"this env lacks {', '.join(gone)}" if gone else "the model has no record of what reported it"
        return ledger.missing_error(self.key, f"Training saw it on some steps only, but {cause}. ")

    def note_source(self, ledger: CostLedger, layers: list[str]) -> None:
        """Record how the env with these layers reports the cost."""
        self.is_sparse, self.source = self.key in ledger.omitted, layers
        lowest, highest = ledger.ranges[self.key]
        self.cost_range = [min(self.cost_range[0], lowest), max(self.cost_range[1], highest)]

    def update(self, rollout: Rollout, gamma: float, is_replayed: bool = False) -> None:
        """Move λ once. It holds still when the rollout says nothing about the cost of an episode."""
        episodes = self.side.measure(rollout.episode_costs[self.key])
        self.total_cost += float(rollout.step_costs[self.key].sum())
        self.total_episodes += len(episodes)
        self.worst_episode = float(episodes.max(initial=self.worst_episode))
        self.longest_episode = int(rollout.episode_lengths.max(initial=self.longest_episode))
        self.timeouts = [*self.timeouts, *rollout.episode_lengths[rollout.episode_timeouts].tolist()][-_TIMEOUTS_KEPT:]
        charged = self._charged(rollout.step_costs, rollout.step_costs[self.key])
        evidence = self.estimate.evidence(rollout, self.side, charged, gamma, self.rule.is_continuous)
        if evidence is None:
            return
        evidence.is_replayed = is_replayed
        self.rule.update(evidence)
        earned = self.estimate.length * float(rollout.rewards.mean())
        if self.estimate.length:
            first, best, present = self.returns or [earned] * 3
            present += (earned - present) * evidence.share_of_episode / RECENT * 2
            self.returns = [first, max(best, present), present]
        if not 0 <= self.rule.value < math.inf:
            raise InputError(f"The rule for {self.key!r} gave λ = {self.rule.value}. Keep it finite and at least 0.")
        self.has_bound |= bool(self.rule.value > 0)
        update = Update(
            float(self.rule.value), evidence.cost, evidence.standard_error, bool(self.rule.saturated), earned
        )
        self.history = [*self.history[1 - WINDOW :], update]
        has_trouble = self.diagnosis in ("saturated", "oscillating")
        self._trouble_streak = (self._trouble_streak + evidence.share_of_episode) * has_trouble

    def penalty(self, step_costs: Mapping[str, np.ndarray]) -> np.ndarray:
        """What to take from each step's reward."""
        own = MODES[self.mode].penalised(step_costs[self.key], self.side.bound)
        return self.rule.value * self._charged(step_costs, own)

    def _charged(self, step_costs: Mapping[str, np.ndarray], own: np.ndarray) -> np.ndarray:
        """Under a risk, the excess of the episodes that pass the limit counts too, and the more the rarer they are."""
        if self.side.kind != "risk":
            return own if self.side.sign > 0 else -own
        outside = self.limit + running_drift(self.history, self.limit) if self.history else 1.0
        return self.side.sign * own + math.sqrt(1 + (1 - outside) / self.limit) * step_costs[self.key + EXCESS]

    def is_within(self, factor: float) -> bool:
        """Whether sampled actions have lately passed the limit by no more than this many times its size."""
        return bool(self.history) and running_drift(self.history[-3:], self.limit) <= factor * abs(self.limit)

    @property
    def check_share(self) -> float:
        """The share of episodes to play with deterministic actions: none unless the limit binds and is about met."""
        binds = self.rule.value > 0 or not self.is_within(-0.75)
        return self.rule.check_share if binds and self.is_within(0.1) else 0.0

    def figures(self) -> dict[str, float | str]:
        """What is logged."""
        shown = self.side.shown
        figures: dict[str, float | str] = {
            "limit": shown(self.limit),
            "multiplier": self.rule.value,
            "total_cost": self.total_cost,
            "diagnosis": self.diagnosis,
        }
        if self.history:
            figures |= {"episode_cost": shown(self.history[-1].cost), "drift": running_drift(self.history, self.limit)}
        if self.deterministic_cost is not None:
            figures["deterministic_cost"] = shown(self.deterministic_cost)
        return figures

    def _trouble(self, finished: bool) -> str | None:
        if self._trouble_streak >= WINDOW // 2:
            return self.diagnosis
        if not finished:
            return None
        if (diagnosis := self.diagnosis) != "saturated" and not self._reported:
            if self.history and not self.is_within(0):
                return "unfinished"
            if self.deterministic_cost is not None and self.deterministic_cost > self.limit:
                return "deterministic"
        return diagnosis if diagnosis in ("saturated", "gave up") else None

    def new_advice(self, finished: bool = False) -> str | None:
        """What the user should change, if there is lasting trouble that they have not yet been told of."""
        if (trouble := self._trouble(finished)) is None or trouble in self._reported:
            return None
        self._reported.append(trouble)
        cost, advice = self.limit + running_drift(self.history[-3:], self.limit), self.rule.advice(trouble)
        limit, cost = self.side.shown(self.limit), self.side.shown(cost)
        if self.side.kind == "risk":
            return f"{cost:.1%} of recent episodes break the limit on {self.key!r}, where {limit:.1%} may. {advice}"
        name = "limit" if self.side.kind == "upper" else "lower limit"
        return f"The {name} on {self.key!r} is {limit:g} and the recent episode cost is {cost:.3g}. {advice}"

    def state(self) -> dict[str, Any]:
        """Everything learned so far."""
        return {
            "mode": self.mode,
            "kind": self.side.kind,
            "rule": type(self.rule).__name__.lower(),
            "rule_state": self.rule.state(),
            "estimate": asdict(self.estimate),
            "history": [list(update) for update in self.history],
        } | {name: getattr(self, name) for name in _RECORD}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Carry on from :meth:`state`. Another mode or kind of limit measures another thing, so it starts afresh."""
        if (state["mode"], state["kind"]) != (self.mode, self.side.kind):
            return
        self.history = [Update(*update) for update in state["history"]]
        self.estimate = CostEstimate(**copy.deepcopy(state["estimate"]))
        vars(self).update({name: state[name] for name in _RECORD})
        same_rule = state["rule"] == type(self.rule).__name__.lower()
        self.rule.restore(state["rule_state"] if same_rule else {"value": state["rule_state"]["value"]})
