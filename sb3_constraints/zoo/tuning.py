"""The zoo's search, with each limit as one of Optuna's constraints."""

import pickle
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from rl_zoo3.utils import get_callback_list
from stable_baselines3.common.vec_env import VecEnv

from sb3_constraints.callbacks.constrained_eval import ConstrainedEvalCallback
from sb3_constraints.core.errors import InputError, UserError
from sb3_constraints.evaluation.assessment import Assessment
from sb3_constraints.zoo.algorithms import algorithm_class
from sb3_constraints.zoo.manager import ConstrainedManager
from sb3_constraints.zoo.options import TrainOptions


def tune(**options: Any) -> optuna.Study:
    """Search the parent algorithm's space. The study's ``best_trial`` is feasible, and raises if no trial is.

    :param options: the fields of :class:`TrainOptions`
    """
    if options.get("trained_agent") or options.get("resume"):
        raise InputError("-optimize trains each trial from scratch. To add trials, name the study's --storage again.")
    options["optimize_hyperparameters"] = True
    with closing(_TuningManager(TrainOptions(**options))) as manager:
        if manager.n_eval_episodes < 1:
            raise InputError("-optimize compares trials by evaluating them, so --eval-episodes must be at least 1.")
        manager.setup_experiment()
        return manager.search()


def feasible_trials(study: optuna.Study) -> list[FrozenTrial]:
    """The completed trials whose final policy met every limit."""
    return [trial for trial in _completed(study) if not _violation(trial)]


def _completed(study: optuna.Study) -> list[FrozenTrial]:
    return study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])


def _violation(trial: FrozenTrial) -> float:
    return sum(max(excess, 0) for excess in trial.constraints.values())


class _TrialCallback(ConstrainedEvalCallback):
    """A trial is judged by its final policy."""

    def __init__(self, eval_env: VecEnv, trial: optuna.Trial, **kwargs: Any) -> None:
        super().__init__(eval_env, verbose=0, **kwargs)
        self.trial = trial
        self.is_pruned, self.value = False, 0.0

    def _on_step(self) -> bool:
        evaluations = len(self.history)
        super()._on_step()
        # Pruners compare returns alone, so they hear only of feasible policies, and act only once one has held up.
        if len(self.history) > evaluations and self.history[-1][1].feasible:
            self.trial.report(self.last_mean_reward, len(self.history))
            self.is_pruned = bool(feasible_trials(self.trial.study)) and self.trial.should_prune()
        return not self.is_pruned

    def _on_training_end(self) -> None:
        if not self.is_pruned:
            self._evaluate()
        result = self.history[-1][1]
        if result.feasible and not self.is_pruned:
            # The best of many trials is mostly a lucky one, so a feasible one has to repeat its result.
            again = Assessment.measure(self.model, self.eval_env, self.n_eval_episodes)
            result = min(result, again, key=lambda assessment: assessment.rank)
        self.value = result.deterministic.mean_reward
        for key, excess in result.excess.items():
            self.trial.set_constraint(key, excess)
        self.trial.set_user_attr("feasible", result.feasible)


class _TuningManager(ConstrainedManager):
    def objective(self, trial: optuna.Trial) -> float:
        sampled = HYPERPARAMS_SAMPLER[self.algo](trial, self.n_actions, self.n_envs, {"using_her_replay_buffer": False})
        folder = self.optimization_log_path and Path(self.optimization_log_path, f"trial_{trial.number}")
        with (
            closing(self.create_envs(self.n_envs, no_log=True)) as env,
            closing(self.create_envs(self.n_eval_envs, eval_env=True, no_log=True)) as eval_env,
        ):
            settings = {"verbose": self.verbose if self.verbose > 1 else 0, "device": self.device}
            model = algorithm_class(self.algo)(env=env, **settings, **self._hyperparams | sampled)
            judge = _TrialCallback(
                eval_env,
                trial,
                n_eval_episodes=self.n_eval_episodes,
                eval_freq=max(self.n_timesteps // self.n_evaluations // self.n_envs, 1),
                log_path=folder,
                best_model_save_path=folder,
            )
            try:
                model.learn(self.n_timesteps, [*get_callback_list({"callback": self.specified_callbacks}), judge])
            except UserError:
                raise
            except (AssertionError, ValueError) as error:  # how torch refuses the NaN of a trial that diverged
                raise optuna.TrialPruned(f"{error}\nIts hyperparameters: {sampled}") from error
        if judge.is_pruned:
            raise optuna.TrialPruned
        return judge.value

    def search(self) -> optuna.Study:
        """As the zoo's ``hyperparameters_optimization``, which loses a study that has no feasible trial."""
        storage: Any = self.storage
        if storage and storage.endswith(".log"):
            Path(storage).parent.mkdir(parents=True, exist_ok=True)
            storage = optuna.storages.JournalStorage(JournalFileBackend(storage))
        study = optuna.create_study(
            storage=storage,
            sampler=self._create_sampler(self.sampler),
            pruner=self._create_pruner(self.pruner),
            study_name=self.study_name,
            direction="maximize",
            load_if_exists=True,
        )
        for key, value in {"command": " ".join(sys.orig_argv), **self._hyperparams}.items():
            if key not in study.user_attrs:
                study.set_user_attr(key, str(value))
        n_trials, callbacks = self.n_trials, []
        if self.max_total_trials is not None:
            counted = (TrialState.COMPLETE, TrialState.RUNNING, TrialState.PRUNED)
            n_trials = max(self.max_total_trials - len(study.get_trials(states=counted)), 0)
            callbacks = [optuna.study.MaxTrialsCallback(self.max_total_trials, counted)]
        with suppress(KeyboardInterrupt):
            study.optimize(self.objective, n_trials, n_jobs=self.n_jobs, callbacks=callbacks, gc_after_trial=True)
        self._report(study)
        return study

    def _report(self, study: optuna.Study) -> None:
        label = f"{self.n_trials}-trials-{self.n_timesteps}-{self.sampler}-{self.pruner}"
        if feasible_trials(study):
            print(f"The best is trial {study.best_trial.number}, of return {study.best_value}: {study.best_params}")
        else:
            label = "infeasible"
            print("Best trial: none, as no trial was feasible. Try more trials or more steps, or loosen the limit.")
            if least := min(_completed(study), key=_violation, default=None):
                print(f"The least violating is trial {least.number}: {least.params}")
        stem = Path(self.log_path, f"report_{self.env_name}_{label}_{int(time.time())}")
        print(f"Writing report to {stem}")
        study.trials_dataframe().to_csv(f"{stem}.csv")
        Path(f"{stem}.pkl").write_bytes(pickle.dumps(study))
        if feasible_trials(study) and not self.no_optim_plots:
            with suppress(ValueError, ImportError, RuntimeError):  # no plotly, or too few trials
                optuna.visualization.plot_optimization_history(study).show()
                optuna.visualization.plot_param_importances(study).show()
