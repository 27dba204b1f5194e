"""From each step's ``info`` to each episode's cost."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_constraints.core.errors import CostError
from sb3_constraints.core.modes import MODES
from sb3_constraints.core.shaping import accumulate


def as_cost(value: Any, key: str) -> float:
    """A Python, NumPy, boolean or one-element cost as a finite float."""
    if type(value) is float and math.isfinite(value):
        return value
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or array.size != 1:
        raise CostError(
            f"The cost {key!r} must be one number, but the env gave {value!r}. "
            "Report several costs under separate info keys."
        )
    cost = float(array.item())
    if not math.isfinite(cost):
        raise CostError(f"The cost {key!r} is {cost}. Make the env or the cost function return a finite number.")
    return cost


class Rollout(NamedTuple):
    """A stretch of steps, as ``(steps, envs)`` arrays in the user's units, and the episodes that ended in it."""

    step_costs: dict[str, np.ndarray]  # the part of the cost that the key's mode counts at each step
    rewards: np.ndarray
    ends: np.ndarray
    timeouts: np.ndarray
    episode_costs: dict[str, np.ndarray]  # in the order of ``np.nonzero(ends)``, earlier steps included
    episode_lengths: np.ndarray


class CostLedger:
    """Follows ``info`` keys across vectorised envs. A step that lacks a key costs 0.

    :param modes: the name of each key's cost mode
    """

    def __init__(self, modes: Mapping[str, str], n_envs: int) -> None:
        self.modes, self.n_envs = dict(modes), n_envs
        self.steps = self.episodes = 0  # over all envs; episodes count once they have been taken
        self.reported: set[str] = set()
        self.omitted: set[str] = set()
        self._other_keys: dict[Any, None] = {}
        self._starts = np.zeros(n_envs, int)  # how many steps each env had made when its episode began
        self._totals = {key: np.zeros(n_envs) for key in modes}
        self._new: dict[str, list[Any]] = {key: [] for key in modes}  # costs that their mode has yet to count
        self._counted: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {key: [] for key in modes}
        self._rewards: list[np.ndarray] = []
        self._ends: list[np.ndarray] = []
        self._timeouts: list[bool] = []  # these two have an entry for each end
        self._lengths: list[int] = []

    def __len__(self) -> int:
        """The steps of each env that have yet to be taken."""
        return len(self._ends)

    def record(self, infos: Sequence[Mapping[str, Any]], rewards: np.ndarray, ends: np.ndarray) -> None:
        """Add one step of every env. The arithmetic waits until it can be done on many steps at once."""
        for key, costs in self._new.items():
            costs.append([as_cost(info[key], key) if key in info else math.nan for info in infos])
            if key not in self.reported:
                if np.isnan(costs[-1]).all():
                    self._other_keys.update(dict.fromkeys(infos[0]))
                else:
                    self.reported.add(key)
        self.steps += self.n_envs
        self._rewards.append(rewards.copy())
        self._ends.append(ends := ends.astype(bool))
        if np.count_nonzero(ends):
            self._timeouts += [infos[env].get("TimeLimit.truncated", False) for env in np.flatnonzero(ends)]
            self._lengths += (self.steps // self.n_envs - self._starts[ends]).tolist()
            self._starts[ends] = self.steps // self.n_envs

    def latest_step_costs(self) -> dict[str, np.ndarray]:
        """What each mode counts at the step recorded last."""
        self._count()
        return {key: counted[-1][0][-1] for key, counted in self._counted.items()}

    def _count(self) -> None:
        for key, new in self._new.items():
            if new:
                costs, ends, so_far = np.array(new), np.array(self._ends[-len(new) :]), self._totals[key]
                if (missing := np.isnan(costs)).any():
                    costs[missing] = 0.0
                    self.omitted.add(key)
                step_costs = MODES[self.modes[key]].step_costs(costs, ends, so_far)
                totals = accumulate(np.add, step_costs, ends, so_far)
                self._counted[key].append((step_costs, totals[ends]))
                self._totals[key] = totals[-1] * ~ends[-1]
                new.clear()

    def take(self) -> Rollout:
        """Hand over the steps recorded since the last call. Unfinished episodes carry on."""
        self._count()
        rewards, ends = np.array(self._rewards, float), np.array(self._ends)
        timeouts, lengths = np.zeros_like(ends), np.array(self._lengths, int)
        timeouts[ends] = self._timeouts
        step_costs, episode_costs = {}, {}
        for key, counted in self._counted.items():
            step_costs[key], totals = map(np.concatenate, zip(*counted))
            episode_costs[key] = MODES[self.modes[key]].episode_costs(totals, lengths)
            counted.clear()
        self._rewards, self._ends, self._timeouts, self._lengths = [], [], [], []
        self.episodes += len(lengths)
        return Rollout(step_costs, rewards, ends, timeouts, episode_costs, lengths)

    def drop_unfinished(self) -> None:
        """Forget the episodes under way, because the envs were reset."""
        self._count()
        self._starts[:] = self.steps // self.n_envs
        for so_far in self._totals.values():
            so_far[:] = 0

    def similar_keys(self, key: str) -> list[str]:
        """Reported keys that may have been meant as this one."""
        return [other for other in self._other_keys if key.lower() in str(other).lower()]

    def missing_error(self, key: str) -> CostError:
        """The error for a key that the env has never reported."""
        seen = ", ".join(map(repr, self._other_keys)) or "none"
        if similar := self.similar_keys(key):
            remedy = f"If {similar[0]!r} is the cost, pass cost_limit={{{similar[0]!r}: <limit>}}"
        else:
            remedy = "Report it from step() (0.0 on a safe step), or add it with CostWrapper(env, cost_function)"
        return CostError(
            f"info[{key!r}] never appeared in {self.steps} steps. Keys seen: {seen}. {remedy}. "
            "To go without a limit, pass cost_limit={}."
        )
