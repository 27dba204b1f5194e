"""From each step's ``info`` to each episode's cost."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sb3_constraints.core.errors import CostError
from sb3_constraints.core.infos import RESET_STEP, ArrayCostError, Infos, array_key, read_costs, read_flags
from sb3_constraints.core.limits import Limit, by_entry
from sb3_constraints.core.modes import MODES
from sb3_constraints.core.shaping import accumulate

EXCESS = ".excess"


class Rollout(NamedTuple):
    """A stretch of steps, as ``(steps, envs)`` arrays in the user's units, and the episodes that ended in it."""

    step_costs: dict[str, np.ndarray]  # the part of the cost that the key's mode counts at each step
    rewards: np.ndarray
    ends: np.ndarray  # as the learner saw them, so a lost life is one
    timeouts: np.ndarray
    reset_steps: np.ndarray  # see RESET_STEP
    deterministic: np.ndarray  # the env got the policy's likeliest action, and not the one that the learner drew
    episode_costs: dict[str, np.ndarray]  # in the order of ending; each includes its steps before this stretch
    episode_lengths: np.ndarray
    episode_timeouts: np.ndarray
    episode_deterministic: np.ndarray  # at its start, at least
    age: int  # the steps so far of the oldest episode under way


class CostLedger:
    """Follows ``info`` keys across vectorised envs. A step that lacks a key costs 0.

    A key that turns out to hold an array gives way to ``key[0]``, ``key[1]`` and so on.

    :param modes: the name of each key's cost mode
    :param sizes: of the arrays that are already known
    :param risks: the limits on single episodes. What each step adds to the excess over one is under ``<key>.excess``
    """

    def __init__(
        self,
        modes: Mapping[str, str],
        n_envs: int,
        sizes: Mapping[str, int] | None = None,
        risks: Mapping[str, Limit] | None = None,
    ) -> None:
        self.sizes = dict(sizes or {})
        self.modes, self.risks, self.n_envs = by_entry(modes, self.sizes), by_entry(risks or {}, self.sizes), n_envs
        modes = self.modes
        self.steps = self.episodes = 0  # over all envs; episodes count once they have been taken
        self.reported: set[str] = set()
        self.omitted: set[str] = set()
        self.ranges = dict.fromkeys(modes, (0.0, 0.0))  # the lowest and the highest cost of a step, 0 included
        self.resetting: np.ndarray | None = None  # the envs, if any, whose last step was a RESET_STEP
        self.deterministic: np.ndarray | None = None  # the envs, if any, whose episode is played without exploration
        self.check_share, self.longest_check = 0.0, 0  # of such episodes
        self._checks_due, self._is_check = 0.0, np.zeros(n_envs, bool)  # of each episode under way
        self._other_keys: dict[Any, None] = {}
        self._just_ended: np.ndarray | None = None
        self._starts = np.zeros(n_envs, int)  # how many steps each env had made when its episode began
        self._totals = {key: np.zeros(n_envs) for key in modes}
        self._are_new = {key: np.ones(n_envs, bool) for key in modes}  # whether the next step to count is a first
        self._ages = np.zeros(n_envs)  # the steps that have been counted of each episode under way
        self._new: dict[str, list[Any]] = {key: [] for key in modes}  # costs that their mode has yet to count
        self._clear()

    @classmethod
    def of(cls, limits: Mapping[str, Limit], n_envs: int, sizes: Mapping[str, int] | None = None) -> "CostLedger":
        """A ledger of all that these limits need."""
        modes, risks = measured(limits)
        return cls(modes, n_envs, sizes, risks)

    def _clear(self) -> None:
        self._counted: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {key: [] for key in self.modes}
        self._excesses: dict[str, list[np.ndarray]] = {key: [] for key in self.risks}
        self._rewards: list[np.ndarray] = []
        self._ends: list[np.ndarray] = []
        self._lengths: list[int] = []
        self._were_checks: list[bool] = []
        self._rare: dict[str, dict[int, np.ndarray]] = {
            "timeouts": {},
            "lost_lives": {},
            "reset_steps": {},
            "deterministic": {},
        }

    def __len__(self) -> int:
        """The steps of each env that have yet to be taken."""
        return len(self._ends)

    def record(self, infos: Infos, rewards: np.ndarray, dones: np.ndarray, lost_lives: Any = None) -> None:
        """Add one step of every env. The arithmetic waits until it can be done on many steps at once.

        :param lost_lives: marks those of the ``dones`` after which the game, and so the episode, goes on
        """
        for key, costs in self._read(infos).items():
            self._new[key].append(costs)
            if key not in self.reported:
                if math.isnan(np.fmax.reduce(costs)):
                    self._other_keys.update(dict.fromkeys(infos[0]))
                else:
                    self.reported.add(key)
        step, ends, self.resetting = len(self._ends), dones.astype(bool), None
        self.steps += self.n_envs
        if self.deterministic is not None:
            self._rare["deterministic"][step] = self.deterministic
            # Without exploration a policy can loop for ever.
            going_on = self.deterministic & ~ends & (self.steps // self.n_envs - self._starts < self.longest_check)
            self.deterministic = going_on if going_on.any() else None
        if self._just_ended is not None:
            if (resetting := self._flags(infos, RESET_STEP, self._just_ended)).any():
                self._rare["reset_steps"][step] = self.resetting = resetting
                self._starts += resetting
                for costs in self._new.values():
                    costs[-1] = np.where(resetting, 0.0, costs[-1])
            self._just_ended = None
        if np.count_nonzero(ends):
            self._rare["timeouts"][step] = self._flags(infos, "TimeLimit.truncated", ends)
            if lost_lives is not None:
                self._rare["lost_lives"][step] = lost_lives
                ends &= ~lost_lives
            self._lengths += (self.steps // self.n_envs - self._starts[ends]).tolist()
            self._starts[ends], self._just_ended = self.steps // self.n_envs, ends
            self._choose_checks(ends)
        self._rewards.append(rewards.copy())
        self._ends.append(ends)

    def _read(self, infos: Infos) -> dict[str, Any]:
        for key, size in self.sizes.items():
            try:
                read_costs(infos, key, MODES["sum"])
            except ArrayCostError as error:
                if error.size != size:
                    raise CostError(
                        f"The cost {key!r} had {size} entries, and now has {error.size}. Report it with the same "
                        "shape at every step, and as in training."
                    ) from None
        try:
            return {key: read_costs(infos, key, MODES[mode]) for key, mode in self.modes.items()}
        except ArrayCostError as error:
            if error.key in self.reported:
                raise
            self._split(error.key, error.size)
            return self._read(infos)

    def _split(self, key: str, size: int) -> None:
        self.sizes[key] = size
        own = set(self.modes) - {key}  # entries with a limit of their own
        tables: list[dict[str, Any]] = [self.modes, self.risks, self.ranges, self._totals, self._are_new]
        tables += [self._new, self._counted, self._excesses]
        for table in tables:
            entries = by_entry({key: table.pop(key)}, self.sizes) if key in table else {}
            table.update({name: copy.copy(part) for name, part in entries.items() if name not in own})
        if key in self.omitted:
            self.omitted.update(set(self.modes) - own)

    @property
    def channels(self) -> dict[str, str]:
        """What each of the step costs measures."""
        return channels(self.modes, self.risks)

    def _choose_checks(self, starting: np.ndarray) -> None:
        self._were_checks += self._is_check[starting].tolist()
        self._is_check[starting] = False
        self._checks_due += self.check_share * np.count_nonzero(starting)
        if count := int(self._checks_due):
            self._checks_due -= count
            chosen = starting & (np.cumsum(starting) <= count)
            self._is_check |= chosen
            self.deterministic = chosen if self.deterministic is None else chosen | self.deterministic

    @staticmethod
    def _flags(infos: Infos, key: str, where: np.ndarray) -> np.ndarray:
        flags = where.copy()
        flags[where] = read_flags(infos, key, where)
        return flags

    def latest_step_costs(self) -> dict[str, np.ndarray]:
        """What each mode counts at the step recorded last."""
        self._count()
        excesses = {key + EXCESS: added[-1][-1] for key, added in self._excesses.items()}
        return {key: counted[-1][0][-1] for key, counted in self._counted.items()} | excesses

    def _count(self) -> None:
        ages = None
        for key, new in self._new.items():
            if new:
                costs, ends, so_far = np.array(new), _stacked(self._ends[-len(new) :]), self._totals[key]
                if (missing := np.isnan(costs)).any():
                    costs[missing] = 0.0
                    self.omitted.add(key)
                lowest, highest = self.ranges[key]
                self.ranges[key] = float(costs.min(initial=lowest)), float(costs.max(initial=highest))
                starts, self._are_new[key] = np.concatenate([self._are_new[key][None], ends[:-1]]), ends[-1]
                step_costs = MODES[self.modes[key]].step_costs(costs, starts, ends, so_far)
                totals = accumulate(np.add, step_costs, starts, so_far)
                self._counted[key].append((step_costs, totals[ends]))
                self._totals[key] = totals[-1] * ~ends[-1]
                if key in self.risks:
                    if ages is None:
                        ages = accumulate(np.add, np.ones(costs.shape), starts, self._ages)
                        self._ages = ages[-1]
                    self._excesses[key].append(_added_excess(self.risks[key], step_costs, totals, ages))
                new.clear()

    def take(self) -> Rollout:
        """Hand over the steps recorded since the last call. Unfinished episodes carry on."""
        self._count()
        rewards, ends, lengths = (
            _stacked(self._rewards).astype(float),
            _stacked(self._ends),
            np.array(self._lengths, int),
        )
        timeouts, lost_lives, reset_steps, deterministic = marks = np.zeros((len(self._rare), *ends.shape), bool)
        for mark, rows in zip(marks, self._rare.values()):
            for step, row in rows.items():
                mark[step] = row
        step_costs, episode_costs = {}, {}
        for key, counted in self._counted.items():
            step_costs[key], totals = map(np.concatenate, zip(*counted))
            episode_costs[key] = MODES[self.modes[key]].episode_costs(totals, lengths)
        were_checks = np.array(self._were_checks, bool)
        step_costs |= {key + EXCESS: np.concatenate(added) for key, added in self._excesses.items()}
        self._clear()
        self.episodes += len(lengths)
        dones = ends | lost_lives
        steps = step_costs, rewards, dones, timeouts, reset_steps, deterministic
        age = self.steps // self.n_envs - int(self._starts.min())
        return Rollout(*steps, episode_costs, lengths, timeouts[ends], were_checks, age)

    def drop_unfinished(self) -> None:
        """Forget the episodes under way, because the envs were reset."""
        self._count()
        self._starts[:] = self.steps // self.n_envs
        self._is_check[:] = False if self.deterministic is None else self.deterministic
        for key in self.modes:
            self._totals[key][:], self._are_new[key][:] = 0, True

    def similar_keys(self, key: str) -> list[str]:
        """Reported keys that may have been meant as this one."""
        return [other for other in self._other_keys if key.lower() in str(other).lower()]

    def missing_error(self, key: str, hint: str = "") -> CostError:
        """The error for a key that the env has never reported."""
        key = key if array_key(key) in self._other_keys else array_key(key)
        seen = ", ".join(map(repr, self._other_keys)) or "none"
        if similar := self.similar_keys(key):
            remedy = f"If {similar[0]!r} is the cost, pass cost_limit={{{similar[0]!r}: <limit>}}"
        else:
            remedy = "Report it from step() (0.0 on a safe step), or add it with CostWrapper(env, cost_function)"
        if "shield_violation" in self._other_keys:
            remedy += ". To limit the shield's violations, pass cost_limit={'shield_violation': <limit>}"
        return CostError(
            f"info[{key!r}] never appeared in {self.steps} steps. {hint}Keys seen: {seen}. {remedy}. "
            "To go without a limit, pass cost_limit={}."
        )


def _stacked(rows: list[np.ndarray]) -> np.ndarray:
    """Several times as fast as ``np.array`` on many short rows."""
    return np.concatenate(rows).reshape(len(rows), -1)


def measured(limits: Mapping[str, Limit]) -> tuple[dict[str, str], dict[str, Limit]]:
    """A ledger's ``modes`` and ``risks`` for these limits."""
    risks = {key: limit for key, limit in limits.items() if limit.risk is not None}
    return {key: limit.mode for key, limit in limits.items()}, risks


def channels(modes: Mapping[str, str], risks: Mapping[str, Limit]) -> dict[str, str]:
    """What each of a ledger's step costs measures."""
    return {**modes, **{key + EXCESS: f"outside {limit.range}" for key, limit in risks.items()}}


def _added_excess(limit: Limit, step_costs: np.ndarray, totals: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """What each step adds to its episode's excess over the limit, in the units of step costs."""
    measure = MODES[limit.mode].episode_costs

    def excess(totals: np.ndarray, ages: np.ndarray) -> np.ndarray:
        return limit.excess(measure(totals, ages)) / measure(np.ones(ages.shape), ages)

    return excess(totals, ages) - excess(totals - step_costs, np.maximum(ages - 1, 1e-9))


def sign_doubt(key: str, limit: Limit, lowest: float, highest: float) -> str | None:
    """What to say of a limit that a cost in this range could not break."""
    if limit.lower is None and lowest < highest <= 0 < limit.range[1]:
        return (
            f"The cost {key!r} has been negative and never positive, so its limit of {limit.upper:g} cannot bind. "
            "If it is a penalty that the env reports as a negative number, flip its sign."
        )
    return None
