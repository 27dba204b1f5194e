"""All of a model's constraints: it records their costs, moves their multipliers and takes off their penalties."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sb3_constraints.core.constraint import Constraint
from sb3_constraints.core.costs import CostLedger, Rollout, channels, measured, sign_doubt
from sb3_constraints.core.errors import ConstraintWarning, CostError, InputError, check_choice
from sb3_constraints.core.infos import Infos, array_key
from sb3_constraints.core.limits import CostLimit, CostModes, Limit, by_entry, parse_limits
from sb3_constraints.core.rules import make_rule
from sb3_constraints.core.shaping import discounted_sums
from sb3_constraints.core.sides import LOWER, sides_of

_STEPS_TO_REPORT_A_COST = 10_000
_LONG_FIRST_EPISODE, _LONGEST_FIRST_EPISODE = 100_000, 1_000_000
VIOLATION = "shield_violation"


class ConstraintSet(Mapping[str, Constraint]):
    """A constraint for each limited ``info`` key, for each entry of an array, and for each end of a range."""

    def __init__(self) -> None:
        self.limits: dict[str, Limit] = {}
        self._watched: dict[str, Limit] = {}  # those, and one that waits for the env to report its cost
        self.ledger = CostLedger({}, 0)
        self._constraints: dict[str, Constraint] = {}
        self.saved_states: dict[str, Any] = {}  # from :meth:`state`, for the first constraints that are made
        self.sizes: dict[str, int] = {}  # of the costs that are arrays
        self._settings: tuple[Any, ...] = ()
        self._warned: set[str] = set()
        self._shielded = self._awaits_cost = False
        self.layers: list[str] = []  # of the env, to tell where a sparse cost comes from
        self.has_time_limit = False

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
        if (settings := (cost_limit, cost_mode, multiplier, options, self._shielded)) == self._settings:
            return
        declared, states = parse_limits(cost_limit, cost_mode), self.state()
        self.sizes = next((state["sizes"] for state in states.values()), {}) | self.sizes
        sizes = {key: size for key, size in self.sizes.items() if key in declared}
        limits = by_entry(declared, sizes)
        _check_options(options or {}, declared)

        def make(limits: dict[str, Limit], like: str = "") -> dict[str, Constraint]:
            made = {}
            for name, side in sides_of(limits).items():
                names = [like or name, side.key, array_key(side.key)]
                made[name] = Constraint(side, make_rule(multiplier, _options_for(options or {}, names)))
                # A lower limit has another name in a range. Each takes only the state of its own kind.
                for earlier in states.keys() & {side.key, side.key + LOWER}:
                    made[name].restore(states[earlier])
            return made

        constraints, watched = make(limits), limits
        self._cost_is_optional = cost_limit is None and not any(each.was_reported for each in constraints.values())
        # Until the env reports a cost, a model with no declared limit keeps its shield's violations at 0.
        self._awaits_cost = (
            self._cost_is_optional and self._shielded and not sizes and "cost" not in self.ledger.reported
        )
        if self._awaits_cost:
            limits = {VIOLATION: limits["cost"]}
            constraints, watched = make(limits, like="cost"), watched | limits
        self.limits, self._watched, self._constraints = limits, watched, constraints
        self._settings = copy.deepcopy(settings)
        modes, risks = measured(watched)
        if modes.items() <= self.ledger.modes.items() and risks.keys() <= self.ledger.risks.keys():
            self.ledger.risks |= risks  # a new ledger would lose the episodes under way
        else:
            self.ledger = CostLedger.of(watched, self.ledger.n_envs, sizes)

    @property
    def channels(self) -> dict[str, str]:
        """The step costs that the penalty needs, and what each measures."""
        return channels(*measured(self.limits))

    def start(self, n_envs: int, shielded: bool) -> None:
        """Begin on envs that have yet to show that they report the costs. Call :meth:`configure` next."""
        self.ledger, self._shielded, self._settings = CostLedger({}, n_envs), shielded, ()

    def record(self, infos: Infos, rewards: np.ndarray, dones: np.ndarray, lost_lives: Any = None) -> None:
        """Take in one step of every env."""
        self.ledger.record(infos, rewards, dones, lost_lives)
        has_split = self.ledger.sizes and not self.ledger.sizes.items() <= self.sizes.items()
        if has_split or (self._awaits_cost and "cost" in self.ledger.reported):
            self.expand(self.ledger.sizes)

    def expand(self, sizes: Mapping[str, int]) -> None:
        """Configure again, now that these costs are known to be arrays."""
        settings, self._settings, self.sizes = self._settings, (), {**self.sizes, **sizes}
        self.configure(*settings[:-1])

    def update(self, gamma: float, is_replayed: bool = False) -> Rollout:
        """Move each multiplier by the steps that the ledger has recorded since the last update, and return those."""
        rollout, reported = self.ledger.take(), self._reported_keys(finished=False)
        for constraint in self.values():
            if constraint.key in reported:
                constraint.update(rollout, gamma, is_replayed)
                self._advise(constraint)
        # What a policy does without exploration says little while it has yet to learn the task.
        is_ready = all(constraint.is_within(2) for constraint in self.values())
        self.ledger.check_share = max((each.check_share for each in self.values() if is_ready), default=0.0)
        self.ledger.longest_check = 2 * max((constraint.longest_episode for constraint in self.values()), default=0)
        return rollout

    def penalty(self, step_costs: Mapping[str, np.ndarray]) -> Any:
        """What all constraints together take from each step's reward, in the user's units."""
        return sum(constraint.penalty(step_costs) for constraint in self.values())

    def penalise_advantages(self, buffer: Any, rollout: Rollout, reward_scale: float) -> None:
        """Make a rollout buffer's GAE that of reward − λ × cost. GAE is linear in the rewards, so it can be done after.

        :param reward_scale: what the buffer's rewards have been divided by
        """
        # Steps before the buffer's own are left from a rollout that a callback cut short.
        own = slice(-buffer.buffer_size, None)
        penalty = self.penalty(rollout.step_costs) + np.zeros(rollout.ends.shape)
        shift = discounted_sums(penalty[own], rollout.ends[own], buffer.gamma * buffer.gae_lambda) / reward_scale
        buffer.advantages -= shift
        buffer.returns -= shift
        # The env did not get these steps' actions, so they teach neither the policy nor the critic.
        ignored = rollout.reset_steps[own] | rollout.deterministic[own]
        buffer.advantages[ignored], buffer.returns[ignored] = 0, buffer.values[ignored]

    def finish(self) -> None:
        """At the end of a run, tell of any limit that it has not kept."""
        reported = self._reported_keys(finished=True) if self.ledger.steps else ()
        for constraint in self.values():
            if constraint.key in reported:
                self._advise(constraint, finished=True)

    def state(self) -> dict[str, Any]:
        """Everything learned so far, by key."""
        sizes = {"sizes": self.sizes}
        return {name: constraint.state() | sizes for name, constraint in self.items()} or self.saved_states

    def _reported_keys(self, finished: bool) -> list[str]:
        """The limited costs that the env reports. Raises rather than let a limit go unenforced."""
        ledger, reported = self.ledger, []
        for key, limit in self._watched.items():
            waits_for_an_end = ledger.episodes == 0 and limit.needs_episode_ends
            if waits_for_an_end and key in ledger.reported:
                self._check_that_episodes_end(key, finished)
            is_overdue = ledger.steps >= (
                _LONG_FIRST_EPISODE * ledger.n_envs if waits_for_an_end else _STEPS_TO_REPORT_A_COST
            )
            if key in ledger.reported:
                reported.append(key)
                for constraint in self.values():
                    if constraint.key == key:
                        constraint.note_source(ledger, self.layers)
                if finished or is_overdue:
                    self._warn(sign_doubt(key, limit, *self[key].cost_range))
            elif key in self and self[key].may_be_silent(self.layers):
                reported.append(key)
            elif self._cost_is_optional and key == "cost" and not ledger.similar_keys(key):
                if not self._awaits_cost:
                    self._warn(
                        "There is no cost_limit and the env reports no info['cost'], so training is unconstrained. "
                        "To limit costs under other keys, name them: cost_limit={key: limit}."
                    )
            elif finished or is_overdue:
                raise self[key].missing_error(ledger, self.layers) if key in self else ledger.missing_error(key)
        return reported

    def _check_that_episodes_end(self, key: str, finished: bool) -> None:
        steps = self.ledger.steps / self.ledger.n_envs
        message = (
            f"No episode has ended, so the limit on {key!r} has had no effect. Train for longer; "
            "or, if episodes never end, pass cost_mode='mean' with no risk, or add gymnasium.wrappers.TimeLimit."
        )
        if not self.has_time_limit and steps >= (_LONG_FIRST_EPISODE if finished else _LONGEST_FIRST_EPISODE):
            raise CostError(message)
        if finished or steps >= _LONG_FIRST_EPISODE:
            self._warn(message)

    def _advise(self, constraint: Constraint, finished: bool = False) -> None:
        advice = constraint.new_advice(finished)
        if advice and self._shielded and constraint.diagnosis == "saturated" and "shield_correction" not in self:
            advice += " If the shield corrects most actions, λ cannot change them: limit 'shield_correction' too."
        self._warn(advice)

    def _warn(self, message: str | None) -> None:
        if message and message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, ConstraintWarning, stacklevel=2)


def _check_options(options: Mapping[str, Any], keys: Mapping[str, Any]) -> None:
    """Each of ``multiplier_kwargs`` is one value for all constraints, or a mapping from their names to values."""
    if not isinstance(options, Mapping):
        raise InputError(f"multiplier_kwargs must be a dict such as {{'initial': 1.0}}, not {options!r}.")
    for option, given in options.items():
        for name in given if isinstance(given, Mapping) else ():
            if not {name, key := str(name).removesuffix(LOWER), array_key(key)} & keys.keys():
                check_choice(f"key in multiplier_kwargs[{option!r}]", name, keys)


def _options_for(options: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Of a mapping, the first of these names that it has counts."""
    chosen = {}
    for option, given in options.items():
        if values := [given[name] for name in names if name in given] if isinstance(given, Mapping) else [given]:
            chosen[option] = values[0]
    return chosen
