"""All of a model's constraints: it records their costs, moves their multipliers and takes off their penalties."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from sb3_constraints.core.constraint import Constraint
from sb3_constraints.core.costs import CostLedger, Rollout
from sb3_constraints.core.errors import ConstraintWarning, CostError, InputError, check_choice
from sb3_constraints.core.limits import CostLimit, CostModes, Limit, parse_limits
from sb3_constraints.core.linear_critic import FEWEST_STEPS, LinearCritic
from sb3_constraints.core.modes import MODES
from sb3_constraints.core.multipliers import make_rule
from sb3_constraints.core.near_misses import near_miss_costs, remember
from sb3_constraints.core.shaping import discounted_sums

_STEPS_TO_REPORT_A_COST = 10_000
_LONGEST_FIRST_EPISODE = 100_000


class ConstraintSet(Mapping[str, Constraint]):
    """A constraint for each limited ``info`` key."""

    def __init__(self) -> None:
        self.limits: dict[str, Limit] = {}
        self.ledger = CostLedger({}, 0)
        self._constraints: dict[str, Constraint] = {}
        self.saved_states: dict[str, Any] = {}  # from :meth:`state`, for the first constraints that are made
        self._settings: tuple[Any, ...] = ()
        self._warned: set[str] = set()

    def __getitem__(self, key: str) -> Constraint:
        return self._constraints[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._constraints)

    def __len__(self) -> int:
        return len(self._constraints)

    @classmethod
    def check_settings(cls, *settings: Any) -> None:
        """Raise what :meth:`configure` would."""
        cls().configure(*settings)

    def configure(
        self, cost_limit: CostLimit, cost_mode: CostModes, multiplier: Any, options: Mapping[str, Any] | None
    ) -> None:
        """Follow a model's four settings. What has been learned about a key carries over."""
        if (settings := (cost_limit, cost_mode, multiplier, options)) == self._settings:
            return
        limits, states = parse_limits(cost_limit, cost_mode), self.state()
        by_key = _options_by_key(options or {}, limits)
        constraints = {key: Constraint(key, limits[key], make_rule(multiplier, by_key[key])) for key in limits}
        for key in constraints.keys() & states.keys():
            constraints[key].restore(states[key])
        self.limits, self._constraints, self._settings = limits, constraints, copy.deepcopy(settings)
        self._cost_is_optional = cost_limit is None
        if self.modes != self.ledger.modes:
            self.start(self.ledger.n_envs)

    @property
    def modes(self) -> dict[str, str]:
        return {key: limit.mode for key, limit in self.limits.items()}

    def start(self, n_envs: int) -> None:
        """Begin on envs that have yet to show that they report the costs."""
        self.ledger = CostLedger(self.modes, n_envs)
        self.ledger.reported = {key for key in self if self[key].is_sparse}

    def update(self, gamma: float) -> Rollout:
        """Move each multiplier by the steps that the ledger has recorded since the last update, and return those."""
        rollout = self.ledger.take()
        for key, constraint in self.items():
            if self._has_cost(key, finished=False):
                constraint.is_sparse = key in self.ledger.omitted
                constraint.update(rollout, gamma)
                self._warn(constraint.new_advice())
        return rollout

    def penalty(self, step_costs: Mapping[str, np.ndarray]) -> Any:
        """What all constraints together take from each step's reward, in the user's units."""
        return sum(self[key].penalty(costs) for key, costs in step_costs.items())

    def penalise_advantages(
        self, buffer: Any, rollout: Rollout, reward_scale: float, observations: Callable[[], np.ndarray | None]
    ) -> None:
        """Make a rollout buffer's GAE that of reward − λ × cost. GAE is linear in the rewards, so it can be done after.

        :param reward_scale: what the buffer's rewards have been divided by
        :param observations: gives the buffer's, as ``(steps, envs, size)``, for rules that correct the advantages
        """
        # Steps before the buffer's own are left from a rollout that a callback cut short.
        own = slice(-buffer.buffer_size, None)
        ends, step_costs = rollout.ends[own], {key: costs[own] for key, costs in rollout.step_costs.items()}

        def advantage_of(penalty: np.ndarray) -> np.ndarray:
            return discounted_sums(penalty, ends, buffer.gamma * buffer.gae_lambda) / reward_scale

        shift = advantage_of(self.penalty(step_costs) + np.zeros(ends.shape))
        buffer.advantages -= shift
        buffer.returns -= shift

        lags = any(constraint.needs_a_fresh_critic for constraint in self.values())
        wary = [constraint for constraint in self.values() if constraint.minds_near_misses]
        if ends.size < FEWEST_STEPS or not (lags or wary) or (flat := observations()) is None:
            return
        critic = LinearCritic(flat)
        if lags:
            timeouts = rollout.timeouts[own]
            buffer.advantages -= critic.advantage_error(
                buffer.advantages, ends, timeouts, buffer.gamma, buffer.gae_lambda
            )
        # A rollout with few violations or none says little about the boundary, and the policy would drift over it.
        for constraint in wary:
            costs = step_costs[constraint.key]
            constraint.violations = remember(constraint.violations, flat, costs)
            if constraint.violations and np.count_nonzero(costs) <= constraint.limit * ends.sum():
                penalty = constraint.rule.value * near_miss_costs(constraint.violations, flat)
                buffer.advantages -= critic.surprise(advantage_of(penalty))

    def finish(self) -> None:
        """At the end of a run, tell of any limit that it has not kept."""
        for key, constraint in self.items():
            if self.ledger.steps and self._has_cost(key, finished=True):
                self._warn(constraint.new_advice(finished=True))

    def state(self) -> dict[str, Any]:
        """Everything learned so far, by key."""
        return {key: constraint.state() for key, constraint in self.items()} or self.saved_states

    def _has_cost(self, key: str, finished: bool) -> bool:
        """Whether the env reports this cost. Raises rather than let a limit go unenforced."""
        ledger = self.ledger
        waiting_for_an_end = ledger.episodes == 0 and MODES[self[key].mode].needs_episode_ends
        overdue = ledger.steps >= _LONGEST_FIRST_EPISODE * ledger.n_envs
        if key in ledger.reported:
            if waiting_for_an_end and (overdue or finished):
                message = (
                    f"No episode has ended, so the limit on {key!r} has had no effect. Train for longer; "
                    "or, if episodes never end, pass cost_mode='mean' or add gymnasium.wrappers.TimeLimit."
                )
                if overdue:
                    raise CostError(message)
                self._warn(message)
            return True
        if self._cost_is_optional and not ledger.similar_keys(key):
            self._warn("There is no cost_limit and the env reports no info['cost'], so training is unconstrained.")
        elif finished or overdue or (ledger.steps >= _STEPS_TO_REPORT_A_COST and not waiting_for_an_end):
            raise ledger.missing_error(key)
        return False

    def _warn(self, message: str | None) -> None:
        if message and message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, ConstraintWarning, stacklevel=2)


def _options_by_key(options: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each of ``multiplier_kwargs`` is one value for all constraints, or a mapping from ``info`` key to value."""
    if not isinstance(options, Mapping):
        raise InputError(f"multiplier_kwargs must be a dict such as {{'initial': 1.0}}, not {options!r}.")
    by_key: dict[str, dict[str, Any]] = {key: {} for key in keys}
    for name, given in options.items():
        for key, value in (given if isinstance(given, Mapping) else dict.fromkeys(keys, given)).items():
            check_choice(f"key in multiplier_kwargs[{name!r}]", key, keys)
            by_key[key][name] = value
    return by_key
