"""Measuring, during training, the cost of the policy as it is usually deployed: without exploration."""

from typing import Any

from sb3_constraints.core.costs import CostLedger
from sb3_constraints.evaluation.actors import ModelActor
from sb3_constraints.evaluation.episodes import Episodes, run_episodes

_FEWEST_EPISODES = 8
_LONGEST_EPISODE = 5  # times the mean in training; without exploration a policy can loop for ever


class DeterministicCheck:
    """Now and then in the second half of a run, plays a few deterministic episodes on the training env."""

    def __init__(self) -> None:
        self._episodes_at_last_check = 0

    def run_if_due(self, model: Any) -> bool:
        """Tell the constraints what such episodes cost. True if it ran, after which the envs need a reset."""
        constraints, ledger = model.constraints, model.constraints.ledger
        if not constraints or len(ledger):
            return False
        # SB3's own measure of progress still holds the previous run's value until a first rollout has ended.
        first_half = 2 * model.num_timesteps < model._num_timesteps_at_start + model._total_timesteps
        if first_half or ledger.episodes < self._episodes_at_last_check:
            self._episodes_at_last_check = ledger.episodes
        share = max(constraint.check_share for constraint in constraints.values())
        earned = share * (ledger.episodes - self._episodes_at_last_check)
        if earned < max(_FEWEST_EPISODES, model.n_envs):
            return False
        self._episodes_at_last_check = ledger.episodes
        cut_after = _LONGEST_EPISODE * ledger.steps // ledger.episodes
        n_episodes = int(min(earned, 4 * max(_FEWEST_EPISODES, model.n_envs)))
        episodes, own_ledger = Episodes(), CostLedger(constraints.modes, model.n_envs)
        run_episodes(ModelActor(model, model.env, True), own_ledger, episodes, n_episodes, cut_after)
        for key, constraint in constraints.items():
            constraint.record_deterministic(episodes.costs[key], episodes.lengths)
        return True
