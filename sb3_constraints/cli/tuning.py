"""``train -optimize``: the zoo's search, with each limit as one of Optuna's constraints."""

import inspect
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import optuna
from rl_zoo3 import exp_manager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3.common.vec_env import VecEnv

from sb3_constraints.callbacks.constrained_eval import Assessment, ConstrainedEvalCallback
from sb3_constraints.cli.manager import ConstrainedManager
from sb3_constraints.core.errors import InputError
from sb3_constraints.zoo.algorithms import ALGORITHMS, algorithm_class


def register_search_space(algo: str) -> None:
    """Give an algorithm its parent's search space, less the arguments that it does not take."""
    names = inspect.signature(algorithm_class(algo)).parameters

    def filtered(function: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
        return lambda *args: {name: value for name, value in function(*args).items() if name in names}

    for table in (HYPERPARAMS_SAMPLER, HYPERPARAMS_CONVERTER):
        table.setdefault(algo, filtered(table[ALGORITHMS[algo].tuned_like]))


class TrialCallback(ConstrainedEvalCallback):
    """Stands in for the zoo's ``TrialEvalCallback``. A trial is judged by its final policy."""

    def __init__(self, eval_env: VecEnv, trial: optuna.Trial, deterministic: bool, **kwargs: Any) -> None:
        super().__init__(eval_env, verbose=0, **kwargs)
        self.trial = trial
        self.is_pruned = False
        self._is_final = False

    def _needs_repeating(self, result: Assessment) -> bool:
        return self._is_final

    def _on_step(self) -> bool:
        evaluations = len(self.history)
        super()._on_step()
        # Pruners compare returns alone, so they hear only of feasible policies, and act only once one has held up.
        if len(self.history) > evaluations and self.history[-1][1].feasible:
            self.trial.report(self.last_mean_reward, len(self.history))
            self.is_pruned = any(map(_is_feasible, _completed(self.trial.study))) and self.trial.should_prune()
        return not self.is_pruned

    def _on_training_end(self) -> None:
        if not self.is_pruned:
            self._is_final = True
            self._evaluate()
        result = self.history[-1][1]
        for key, excess in result.excess.items():
            self.trial.set_constraint(key, excess)
        self.trial.set_user_attr("feasible", result.feasible)


class TuningManager(ConstrainedManager):
    """Runs one training or one search."""

    _study: optuna.Study

    def objective(self, trial: optuna.Trial) -> float:
        self._study = trial.study
        return super().objective(trial)

    def hyperparameters_optimization(self) -> None:
        if self.n_eval_episodes < 1:
            raise InputError("-optimize compares trials by evaluating them, so --eval-episodes must be at least 1.")
        try:
            with patch.object(exp_manager, "TrialEvalCallback", TrialCallback):
                super().hyperparameters_optimization()
        except ValueError as error:
            # With no best trial to name, the zoo would stop before it saves the study.
            if "are completed yet" not in str(error):
                raise
            self.exit_status = 1
            print("None: no trial was feasible. Try more trials or more steps, or raise the limit.")
            if hasattr(self, "_study"):
                self._save_infeasible_study()

    def _save_infeasible_study(self) -> None:
        stem = Path(self.log_path, f"report_{self.env_name}_infeasible_{int(time.time())}")
        self._study.trials_dataframe().to_csv(f"{stem}.csv")
        Path(f"{stem}.pkl").write_bytes(pickle.dumps(self._study))
        if trials := _completed(self._study):
            least = min(trials, key=lambda trial: sum(max(excess, 0) for excess in trial.constraints.values()))
            print(f"The least violating is trial {least.number}: {least.params}")
        print(f"Writing report to {stem}")


def _completed(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    return study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])


def _is_feasible(trial: optuna.trial.FrozenTrial) -> bool:
    return all(excess <= 0 for excess in trial.constraints.values())
