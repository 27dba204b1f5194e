"""From each step's ``info`` to each episode's cost."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sb3_constraints.core.errors import CostError

COST_MODES = ("sum", "mean", "terminal", "probability")
STAND_IN = "shield_stand_in"  # marks an info whose "cost" the shield filled in, for want of the env's own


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


@dataclass
class CostBatch:
    """One constraint's costs over a stretch of steps.

    ``charges`` has an entry per step and env: the part of the cost that the mode counts at that step.
    ``episodes`` has the cost of each episode that ended in the stretch, its earlier steps included, and
    ``lengths`` has its number of steps.
    """

    charges: list[float] = field(default_factory=list)
    episodes: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)


class CostLedger:
    """Follows one ``info`` key across vectorised envs. A step that lacks the key costs 0.

    :param is_sparse: the env is known to report the key on some steps only, so its absence is no error
    :param from_env: the env's own cost was limited before, so the shield's stand-in for it counts as missing
    """

    def __init__(self, key: str, mode: str, n_envs: int, is_sparse: bool = False, from_env: bool = False) -> None:
        self.key = key
        self.mode = mode
        self.reported = is_sparse
        self.omitted = False
        self.from_env = from_env
        self.steps = 0
        self.finished_episodes = 0
        self.batch = CostBatch()
        self._other_keys: dict[Any, None] = {}
        self._totals = [0.0] * n_envs
        self._lengths = [0] * n_envs

    def record(self, infos: Sequence[Mapping[str, Any]], dones: Sequence[bool]) -> None:
        """Add one step of every env to the batch."""
        key, mode, totals, lengths = self.key, self.mode, self._totals, self._lengths
        self.steps += len(infos)
        for env, info in enumerate(infos):
            stand_in = key == "cost" and STAND_IN in info
            if key in info and not (stand_in and self.from_env):
                self.reported = True
                self.from_env |= not stand_in
                charge = as_cost(info[key], key)
            else:
                charge, self.omitted = 0.0, True
                if not self.reported:
                    self._other_keys.update(dict.fromkeys(other for other in info if other != key))
            if mode == "terminal" and not dones[env]:
                charge = 0.0
            elif mode == "probability":
                charge = float(charge > 0 and totals[env] == 0)
            self.batch.charges.append(charge)
            totals[env] += charge
            lengths[env] += 1
            if dones[env]:
                self.batch.episodes.append(totals[env] / lengths[env] if mode == "mean" else totals[env])
                self.batch.lengths.append(lengths[env])
                self.finished_episodes += 1
                totals[env], lengths[env] = 0.0, 0

    def take_batch(self) -> CostBatch:
        """Hand over the batch and start another. Unfinished episodes carry on."""
        batch, self.batch = self.batch, CostBatch()
        return batch

    def drop_unfinished(self) -> None:
        """Forget the episodes under way, because the envs were reset."""
        self._totals = [0.0] * len(self._totals)
        self._lengths = [0] * len(self._lengths)

    def near_misses(self) -> list[str]:
        """Reported keys that may have been meant as this one."""
        wanted = self.key.lower()
        return [key for key in self._other_keys if wanted in str(key).lower()]

    def missing_error(self) -> CostError:
        """The error for a key that the env has never reported."""
        seen = ", ".join(map(repr, self._other_keys)) or "none"
        if similar := self.near_misses():
            remedy = f"If {similar[0]!r} is the cost, pass cost_limit={{{similar[0]!r}: <limit>}}"
        else:
            remedy = "Report it from step() (0.0 on a safe step), or add it with CostWrapper(env, cost_function)"
        return CostError(
            f"info[{self.key!r}] never appeared in {self.steps} steps. Keys seen: {seen}. {remedy}. "
            "To go without a limit, pass cost_limit={}."
        )
