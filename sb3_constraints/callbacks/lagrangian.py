"""The callback that counts costs and moves the multipliers."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_constraints.callbacks.deterministic_check import DeterministicCheck
from sb3_constraints.core.constraint import Constraint
from sb3_constraints.core.costs import CostLedger
from sb3_constraints.core.errors import ConstraintWarning, CostError

_STEPS_TO_REPORT_A_COST = 10_000
_LONGEST_FIRST_EPISODE = 100_000


class Rollout(NamedTuple):
    """The steps since the multipliers last moved. Each array is ``(steps, envs)``."""

    charges: dict[str, np.ndarray]
    ends: np.ndarray
    timeouts: np.ndarray

    def last(self, steps: int) -> "Rollout":
        charges = {key: values[-steps:] for key, values in self.charges.items()}
        return Rollout(charges, self.ends[-steps:], self.timeouts[-steps:])


class LagrangianCallback(BaseCallback):
    """Updates each multiplier at rollout end, then has the algorithm reshape that rollout.

    Every Lagrangian algorithm attaches one by itself.

    :param n_envs: the number of envs
    :param reshape: called after each update with the steps behind it
    :param is_due: given the number of steps since the last update, whether this rollout's end brings the next
    """

    def __init__(self, n_envs: int, reshape: Callable[[Rollout], None], is_due: Callable[[int], bool]) -> None:
        super().__init__()
        self.ledgers: dict[str, CostLedger] = {}
        self._n_envs = n_envs
        self._reshape = reshape
        self._is_due = is_due
        self._rewards: list[float] = []
        self._ends: list[bool] = []
        self._timeouts: list[bool] = []
        self._warned: set[str] = set()
        self._check = DeterministicCheck()

    def follow(self, constraints: dict[str, Constraint], cost_is_optional: bool) -> None:
        """Serve these constraints from the next rollout on.

        :param cost_is_optional: no limit was declared, so an env that reports no cost trains unconstrained
        """
        self.constraints = constraints
        self._cost_is_optional = cost_is_optional
        modes = {key: constraint.mode for key, constraint in constraints.items()}
        if modes != {key: ledger.mode for key, ledger in self.ledgers.items()}:
            self.ledgers = {
                key: CostLedger(key, mode, self._n_envs, constraints[key].is_sparse, constraints[key].from_env)
                for key, mode in modes.items()
            }
            self._rewards, self._ends, self._timeouts = [], [], []

    def drop_unfinished_episodes(self) -> None:
        """Call when the envs are reset in mid-episode."""
        for ledger in self.ledgers.values():
            ledger.drop_unfinished()

    def check_deterministic_policy(self) -> bool:
        """Call between rollouts. True if it used the envs, which then need a reset."""
        return not self._ends and self._check.run_if_due(self.model, self.constraints, self.ledgers)

    def _on_training_start(self) -> None:
        self._normalizer = self.model.get_vec_normalize_env()
        self._log()

    def _on_step(self) -> bool:
        step = self.locals
        dones = step["dones"].tolist()
        for ledger in self.ledgers.values():
            ledger.record(step["infos"], dones)
        self._rewards += (step["rewards"] if self._normalizer is None else self._normalizer.old_reward).tolist()
        self._ends += dones
        self._timeouts += [done and info.get("TimeLimit.truncated", False) for done, info in zip(dones, step["infos"])]
        return True

    def _on_rollout_end(self) -> None:
        if not self._is_due(len(self._ends)):
            return
        rewards = np.reshape(self._rewards, (-1, self._n_envs))
        ends, timeouts = (np.array(flags, bool).reshape(rewards.shape) for flags in (self._ends, self._timeouts))
        self._rewards, self._ends, self._timeouts = [], [], []
        charges = {}
        for key, ledger in self.ledgers.items():
            batch = ledger.take_batch()
            if self._has_cost(ledger, finished=False):
                self.constraints[key].is_sparse = ledger.omitted
                self.constraints[key].from_env = ledger.from_env
                self.constraints[key].update(batch, rewards, ends, self.model.gamma)  # type: ignore[attr-defined]
                self._warn(self.constraints[key].new_advice())
                charges[key] = np.reshape(batch.charges, rewards.shape)
        self._reshape(Rollout(charges, ends, timeouts))
        self._log()

    def _on_training_end(self) -> None:
        for key, ledger in self.ledgers.items():
            if ledger.steps and self._has_cost(ledger, finished=True):
                self._warn(self.constraints[key].new_advice(finished=True))
        # The model keeps this callback, and could not be copied if it held SB3's frames.
        self.locals, self.globals = {}, {}

    def _has_cost(self, ledger: CostLedger, finished: bool) -> bool:
        """Whether the env reports this cost. Raises rather than let a limit go unenforced."""
        waiting_for_an_end = ledger.finished_episodes == 0 and ledger.mode != "mean"
        overdue = ledger.steps >= _LONGEST_FIRST_EPISODE * self._n_envs
        if ledger.reported:
            if waiting_for_an_end and (overdue or finished):
                message = (
                    f"No episode has ended, so the limit on {ledger.key!r} has had no effect. Train for longer; "
                    "or, if episodes never end, pass cost_mode='mean' or add gymnasium.wrappers.TimeLimit."
                )
                if overdue:
                    raise CostError(message)
                self._warn(message)
            return True
        if self._cost_is_optional and not ledger.near_misses():
            self._warn("There is no cost_limit and the env reports no info['cost'], so training is unconstrained.")
        elif finished or overdue or (ledger.steps >= _STEPS_TO_REPORT_A_COST and not waiting_for_an_end):
            raise ledger.missing_error()
        return False

    def _warn(self, message: str | None) -> None:
        if message and message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, ConstraintWarning, stacklevel=2)

    def _log(self) -> None:
        for key, constraint in self.constraints.items():
            if self.ledgers[key].reported:
                for name, value in constraint.figures().items():
                    self.logger.record(f"constraint/{key}/{name}", value)
