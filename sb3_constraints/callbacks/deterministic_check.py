"""Measuring, during training, the cost of the policy as it is usually deployed: without exploration."""

from collections.abc import Mapping
from typing import Any

from sb3_constraints.core.constraint import Constraint
from sb3_constraints.core.costs import CostLedger
from sb3_constraints.evaluation.episodes import run_episodes

_FEWEST_EPISODES = 8
_LONGEST_EPISODE = 5  # times the mean in training; without exploration a policy can loop for ever


class DeterministicCheck:
    """Now and then in the second half of a run, plays a few deterministic episodes on the training env."""

    def __init__(self) -> None:
        self._episodes_at_last_check = 0

    def run_if_due(self, model: Any, constraints: Mapping[str, Constraint], ledgers: Mapping[str, CostLedger]) -> bool:
        """Tell the constraints what such episodes cost. True if it ran, after which the envs need a reset."""
        if not ledgers:
            return False
        ledger = next(iter(ledgers.values()))
        # SB3's own measure of progress still holds the previous run's value until a first rollout has ended.
        first_half = 2 * model.num_timesteps < model._num_timesteps_at_start + model._total_timesteps
        if first_half or ledger.finished_episodes < self._episodes_at_last_check:
            self._episodes_at_last_check = ledger.finished_episodes
        share = max(constraint.check_share for constraint in constraints.values())
        earned = share * (ledger.finished_episodes - self._episodes_at_last_check)
        if earned < max(_FEWEST_EPISODES, model.n_envs):
            return False
        self._episodes_at_last_check = ledger.finished_episodes
        modes = {key: constraint.mode for key, constraint in constraints.items()}
        cut_after = _LONGEST_EPISODE * ledger.steps // ledger.finished_episodes
        n_episodes = int(min(earned, 4 * max(_FEWEST_EPISODES, model.n_envs)))
        episodes = run_episodes(model, model.env, n_episodes, True, modes, cut_after)
        for key, constraint in constraints.items():
            constraint.record_deterministic(episodes.costs[key], episodes.lengths)
        return True
