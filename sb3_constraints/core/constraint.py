"""One limited cost: its limit, its multiplier and its record."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from sb3_constraints.core.costs import CostBatch
from sb3_constraints.core.diagnosis import RECENT, WINDOW, Update, diagnose, running_drift
from sb3_constraints.core.errors import InputError, check_choice
from sb3_constraints.core.limits import Limit
from sb3_constraints.core.multipliers import RULES, Adaptive, Evidence, Rule
from sb3_constraints.core.parsing import as_number

_RECORD = ("total_cost", "total_episodes", "worst_episode", "deterministic_cost", "is_sparse", "from_env", "violations")


class Constraint:
    """Keeps the mean episode cost under ``info[key]`` within ``limit``."""

    def __init__(self, key: str, limit: Limit, rule: Rule) -> None:
        self.key = key
        self.limit, self.mode = limit
        self.rule = rule
        self.history: list[Update] = []
        self.total_cost = 0.0
        self.total_episodes = 0
        self.worst_episode = 0.0
        self.from_env = False  # whether the env reports the cost, rather than a shield in its place
        self.is_sparse = False  # whether the env leaves the key out on some steps
        self.deterministic_cost: float | None = None
        self.violations: list[list[float]] = []  # the latest ones, if it minds near misses
        self._trouble_streak = 0
        self._reported: list[str] = []

    @property
    def diagnosis(self) -> str:
        return diagnose(self.history, self.limit)

    def update(self, batch: CostBatch, rewards: np.ndarray, ends: np.ndarray, gamma: float) -> None:
        """Move λ once. It holds still when the batch says nothing about the cost of an episode."""
        charges = np.reshape(batch.charges, rewards.shape)
        self.total_cost += float(charges.sum())
        self._count(batch.episodes)
        if not batch.episodes and self.mode != "mean":
            return
        cost = float(np.mean(batch.episodes or charges))
        length = float(np.mean(batch.lengths)) if self.mode == "sum" else None
        self.rule.update(Evidence(cost, self.limit, length, rewards, charges, ends, gamma))
        error = float(np.std(batch.episodes) / np.sqrt(len(batch.episodes))) if batch.episodes else 0.0
        self.history = [*self.history[1 - WINDOW :], Update(self.rule.value, cost, error, self.rule.saturated)]
        self._trouble_streak = self._trouble_streak + 1 if self.diagnosis in ("saturated", "oscillating") else 0

    @property
    def needs_a_fresh_critic(self) -> bool:
        """Whether the learner's critic, which has learned an earlier λ, is holding the policy back.

        Within the limit, its memory of higher costs errs on the safe side. And if all episodes cost the same, its lag
        is the only thing that makes the policy try another way.
        """
        if not self.history or not self.rule.value:
            return False
        last = self.history[-1]
        return last.cost > self.limit and last.standard_error > 1e-9 * abs(last.cost)

    @property
    def minds_near_misses(self) -> bool:
        """Whether the limit binds, and is of a kind that makes violations too rare to learn from."""
        return self.rule.value > 0 and (self.limit == 0 or self.mode == "probability")

    @property
    def check_share(self) -> float:
        """Deterministic episodes wanted per training episode: none while the cost is far inside the limit."""
        if not isinstance(self.rule, Adaptive) or not self.history or self.limit == 0:
            return 0.0
        near = self.rule.value > 0 or running_drift(self.history, self.limit) > -0.75 * abs(self.limit)
        return self.rule.check_share if near else 0.0

    def record_deterministic(self, costs: list[float], lengths: list[int]) -> None:
        """Take in episodes that were played on the training env with deterministic actions."""
        self.deterministic_cost = float(np.mean(costs))
        self.total_cost += float(np.dot(costs, lengths) if self.mode == "mean" else np.sum(costs))
        self._count(costs)
        if isinstance(self.rule, Adaptive) and self.limit:
            self.rule.allow_for_deterministic(costs, self.limit)

    def _count(self, episodes: list[float]) -> None:
        self.total_episodes += len(episodes)
        self.worst_episode = max([self.worst_episode, *episodes])

    def penalty(self, charges: np.ndarray) -> np.ndarray:
        """What to take from each step's reward."""
        # A mean is within its limit when the steps' excesses sum to zero, however long the episode.
        return self.rule.value * (charges - self.limit if self.mode == "mean" else charges)

    def figures(self) -> dict[str, float | str]:
        """What is logged."""
        figures: dict[str, float | str] = {
            "limit": self.limit,
            "multiplier": self.rule.value,
            "total_cost": self.total_cost,
            "diagnosis": self.diagnosis,
        }
        if self.history:
            figures |= {"episode_cost": self.history[-1].cost, "drift": running_drift(self.history, self.limit)}
        if self.deterministic_cost is not None:
            figures["deterministic_cost"] = self.deterministic_cost
        return figures

    def new_advice(self, finished: bool = False) -> str | None:
        """What the user should change, if there is lasting trouble that they have not yet been told of."""
        if self._trouble_streak >= RECENT // 2:
            trouble = self.diagnosis
        elif finished and not self._reported and self.history and running_drift(self.history[-3:], self.limit) > 0:
            trouble = "unfinished"
        elif finished and not self._reported and (self.deterministic_cost or -np.inf) > self.limit:
            trouble = "deterministic"
        else:
            return None
        if trouble in self._reported:
            return None
        self._reported.append(trouble)
        advice = _FIXED_ADVICE if self.rule.name == "fixed" else _ADVICE[trouble]
        cost = self.limit + running_drift(self.history[-3:], self.limit)
        return f"The limit on {self.key!r} is {self.limit:g} and the recent episode cost is {cost:.3g}. {advice}"

    def state(self) -> dict[str, Any]:
        """Everything learned so far, as JSON values."""
        return {
            "mode": self.mode,
            "rule": self.rule.name,
            "rule_state": asdict(self.rule),
            "history": [list(update) for update in self.history],
        } | {name: getattr(self, name) for name in _RECORD}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Carry on from :meth:`state`. Another mode measures another thing, so it starts afresh."""
        if state["mode"] != self.mode:
            return
        self.history = [Update(*update) for update in state["history"]]
        vars(self).update({name: state[name] for name in _RECORD if name in state})
        rule_state = state["rule_state"]
        self.rule.restore(rule_state if state["rule"] == self.rule.name else {"value": rule_state["value"]})


_ADVICE = {
    "saturated": "The multiplier is saturated: it stays at its cap and the cost stays too high, so the limit looks "
    "out of reach. Raise cost_limit, check that the cost can be avoided, or raise the `maximum` in "
    "multiplier_kwargs if you use one.",
    "oscillating": "The multiplier is oscillating, and the cost with it. Lower the `learning_rate` in "
    "multiplier_kwargs, or collect more episodes per update with a larger n_steps.",
    "deterministic": "With deterministic actions, the last check was above the limit. Confirm with "
    "evaluate_constrained_policy, then train for longer or deploy with deterministic=False.",
    "unfinished": "Training ended above the limit. Train for longer, then check with evaluate_constrained_policy.",
}
_FIXED_ADVICE = "The fixed multiplier is too small. Raise `initial` in multiplier_kwargs, or use multiplier='adaptive'."


def make_constraints(limits: Mapping[str, Limit], rule: str, options: Mapping[str, Any]) -> dict[str, Constraint]:
    """One constraint per limit. An option is a number, or a mapping from ``info`` key to number."""
    check_choice("multiplier", rule, RULES)
    if not isinstance(options, Mapping):
        raise InputError(f"multiplier_kwargs must be a dict such as {{'initial': 1.0}}, not {options!r}.")
    settings: dict[str, dict[str, Any]] = {key: {} for key in limits}
    for name, given in options.items():
        check_choice(f"{rule} multiplier option", name, [option.name for option in fields(RULES[rule]) if option.init])
        for key, value in (given if isinstance(given, Mapping) else dict.fromkeys(limits, given)).items():
            check_choice(f"key in multiplier_kwargs[{name!r}]", key, limits)
            settings[key][name] = as_number(value, f"multiplier_kwargs[{name!r}]")
            if settings[key][name] < 0:
                raise InputError(f"multiplier_kwargs[{name!r}] must not be negative, but it is {value!r}.")
    return {key: Constraint(key, limit, RULES[rule](**settings[key])) for key, limit in limits.items()}
