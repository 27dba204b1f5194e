"""Keeping the best policy that meets its limits."""

import copy
import os
import pickle
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, EventCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_constraints.core.errors import ConstraintWarning, InputError
from sb3_constraints.core.files import atomic_write
from sb3_constraints.core.limits import CostLimit, CostModes
from sb3_constraints.evaluation.verdict import Evaluation, evaluate_constrained_policy
from sb3_constraints.wrappers.shield_state import get_shield_state, has_shield, set_shield_state


@dataclass(frozen=True)
class Assessment:
    """One policy, evaluated with deterministic and with sampled actions."""

    deterministic: Evaluation
    sampled: Evaluation

    @classmethod
    def measure(cls, model: Any, env: VecEnv, n_episodes: int, **options: Any) -> "Assessment":
        """Run ``n_episodes`` of each kind. The options are those of ``evaluate_constrained_policy``."""
        return cls(*(evaluate_constrained_policy(model, env, n_episodes, kind, **options) for kind in (True, False)))

    @property
    def feasible(self) -> bool:
        """Whether both kinds of action meet every limit."""
        return self.deterministic.feasible and self.sampled.feasible

    @property
    def excess(self) -> dict[str, float]:
        """By how much the worse mean cost passes each limit, as a share of the limit unless that is 0."""
        return {
            key: (max(self.deterministic.mean_cost[key], self.sampled.mean_cost[key]) - limit) / (abs(limit) or 1.0)
            for key, limit in self.sampled.cost_limit.items()
        }

    @property
    def rank(self) -> tuple[float, float]:
        """Higher is better: the least violation first, and then the highest deterministic return."""
        return -sum(max(excess, 0.0) for excess in self.excess.values()), self.deterministic.mean_reward


def statistics_path(model_path: Path) -> Path:
    """Where :func:`save_checkpoint` puts the ``VecNormalize`` that belongs to a model's zip."""
    return model_path.with_name(f"{model_path.stem}_vecnormalize.pkl")


def _shield_path(model_path: Path) -> Path:
    return model_path.with_name(f"{model_path.stem}_shield.npz")


def save_checkpoint(model: BaseAlgorithm, path: Path) -> None:
    """Save the model with its normalisation statistics and shield. No file is replaced until all are written."""
    with ExitStack() as files:
        if (normalizer := model.get_vec_normalize_env()) is not None:
            pickle.dump(normalizer, files.enter_context(atomic_write(statistics_path(path))))
        # A Lagrangian model's zip holds its shield, but a plain SB3 model's does not.
        if not hasattr(type(model), "shield_state") and model.env and (state := get_shield_state(model.env)):
            files.enter_context(atomic_write(_shield_path(path))).write(state)
        model.save(files.enter_context(atomic_write(path)))  # type: ignore[arg-type]


class ConstrainedEvalCallback(EventCallback):
    """Evaluates during training and at its end, and keeps the feasible policy with the highest return.

    A policy is feasible if it meets every limit with deterministic and with sampled actions. While none is, the
    least violating one is kept. When training resumes, the ``best_model.zip`` that is already there competes too.

    :param eval_env: a second env, wrapped as the training env is. It is given that env's statistics and shield state
    :param callback_on_new_best: called for each new best policy that is feasible
    :param callback_after_eval: called after every evaluation
    :param n_eval_episodes: episodes for each kind of action
    :param eval_freq: evaluate every so many steps of the vectorised env
    :param log_path: the folder for ``evaluations.npz``
    :param best_model_save_path: the folder for ``best_model.zip`` and ``best_model_vecnormalize.pkl``
    :param cost_limit: as for ``LagrangianPPO``; the model's own if omitted
    :param cost_mode: as for ``LagrangianPPO``; the model's own if omitted
    :param verbose: 1 prints each evaluation
    """

    def __init__(
        self,
        eval_env: gym.Env | VecEnv,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        n_eval_episodes: int = 25,
        eval_freq: int = 10_000,
        log_path: str | os.PathLike[str] | None = None,
        best_model_save_path: str | os.PathLike[str] | None = None,
        *,
        cost_limit: CostLimit = None,
        cost_mode: CostModes | None = None,
        verbose: int = 1,
    ) -> None:
        super().__init__(callback_after_eval, verbose)
        self.eval_env = eval_env if isinstance(eval_env, VecEnv) else DummyVecEnv([lambda: eval_env])
        self.callback_on_new_best = callback_on_new_best
        self.n_eval_episodes = n_eval_episodes
        self.eval_freq = eval_freq
        self.log_path = None if log_path is None else Path(log_path, "evaluations.npz")
        self.best_model_path = None if best_model_save_path is None else Path(best_model_save_path, "best_model.zip")
        self.cost_limit, self.cost_mode = cost_limit, cost_mode
        self.best: Assessment | None = None
        self.history: list[tuple[int, Assessment]] = []

    @property
    def best_mean_reward(self) -> float:
        """The return of the best feasible policy, which SB3's stopping callbacks read; −inf while there is none."""
        return self.best.deterministic.mean_reward if self.best and self.best.feasible else -np.inf

    @property
    def last_mean_reward(self) -> float:
        """The latest deterministic return, feasible or not."""
        return self.history[-1][1].deterministic.mean_reward if self.history else -np.inf

    def _init_callback(self) -> None:
        for wrapper, is_in in (("a shield", has_shield), ("VecNormalize", unwrap_vec_normalize)):
            if is_in(self.training_env) and not is_in(self.eval_env):
                raise InputError(f"The training env has {wrapper} and eval_env has none. Wrap the two alike.")
        if self.callback_on_new_best is not None:
            self.callback_on_new_best.parent = self
            self.callback_on_new_best.init_callback(self.model)

    def _on_training_start(self) -> None:
        super()._on_training_start()
        path = self.best_model_path
        if self.best is None and self.model._n_updates and path is not None and path.exists():
            self.best = self._assess_saved(path)
            if self.verbose:
                print(f"The best model so far, {path}: {self.best.deterministic}")

    def _on_step(self) -> bool:
        return self._evaluate() if self.eval_freq > 0 and self.n_calls % self.eval_freq == 0 else True

    def _on_training_end(self) -> None:
        if self.eval_freq <= 0:
            return
        # The last update comes after the last step, and its policy is often the best.
        self._evaluate()
        if self.best is not None and not self.best.feasible:
            warnings.warn(
                "No evaluated policy was feasible, so the best model is the least violating one. Train for longer, "
                f"or raise the limit.\n  deterministic: {self.best.deterministic}\n  sampled: {self.best.sampled}",
                ConstraintWarning,
                stacklevel=2,
            )

    def _evaluate(self) -> bool:
        normalizer, shield = self.model.get_vec_normalize_env(), get_shield_state(self.training_env)
        result = self._assess(self.model, normalizer, shield)
        self.history.append((self.num_timesteps, result))
        self._log(result)
        keep_training = True
        if self._beats_best(result):
            self.best = result
            if self.best_model_path is not None:
                save_checkpoint(self.model, self.best_model_path)
            if self.verbose:
                print("New best feasible policy." if result.feasible else "Not feasible, but the least violating yet.")
            if result.feasible and self.callback_on_new_best is not None:
                keep_training = self.callback_on_new_best.on_step()
        return self._on_event() and keep_training

    def _assess_saved(self, path: Path) -> Assessment:
        """Evaluate an earlier run's model afresh, since the limits or the env may have changed."""
        model: Any = type(self.model).load(path, device=self.model.device, seed=None)
        normalizer = pickle.loads(statistics_path(path).read_bytes()) if self.model.get_vec_normalize_env() else None
        shield = _shield_path(path).read_bytes() if _shield_path(path).exists() else None
        for setting in ("cost_limit", "constraints"):
            if hasattr(self.model, setting):
                setattr(model, setting, getattr(self.model, setting))
        return self._assess(model, normalizer, getattr(model, "shield_state", shield))

    def _assess(self, model: Any, normalizer: Any, shield_state: bytes | None) -> Assessment:
        eval_normalizer = unwrap_vec_normalize(self.eval_env)
        if eval_normalizer is not None and normalizer is not None and normalizer.norm_obs:
            eval_normalizer.obs_rms = copy.deepcopy(normalizer.obs_rms)
        if shield_state is not None and has_shield(self.eval_env):
            set_shield_state(self.eval_env, shield_state)

        def measure() -> Assessment:
            limits = {"cost_limit": self.cost_limit, "cost_mode": self.cost_mode}
            return Assessment.measure(model, self.eval_env, self.n_eval_episodes, **limits)

        # Sampling actions here must not change the random numbers that training draws.
        with th.random.fork_rng(devices=[]):
            result = measure()
            # The best of many noisy evaluations is mostly a lucky one, so a would-be best has to repeat its result.
            if result.feasible and self._beats_best(result):
                return min(result, measure(), key=lambda assessment: assessment.rank)
        return result

    def _beats_best(self, result: Assessment) -> bool:
        return self.best is None or result.rank > self.best.rank

    def _log(self, result: Assessment) -> None:
        for prefix, evaluation in (("eval", result.deterministic), ("eval_sampled", result.sampled)):
            self.logger.record(f"{prefix}/mean_reward", evaluation.mean_reward)
            self.logger.record(f"{prefix}/mean_ep_length", float(np.mean(evaluation.episode_lengths)))
            for key, cost in evaluation.mean_cost.items():
                self.logger.record(f"{prefix}/mean_cost/{key}", cost)
        self.logger.record("eval/feasible", float(result.feasible))
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)
        if self.verbose:
            print(f"Step {self.num_timesteps}\n  deterministic: {result.deterministic}\n  sampled: {result.sampled}")
        if self.log_path is not None:
            steps, results = zip(*self.history)
            with atomic_write(self.log_path) as file:
                np.savez(
                    file,
                    timesteps=steps,
                    results=[each.deterministic.episode_rewards for each in results],
                    ep_lengths=[each.deterministic.episode_lengths for each in results],
                    feasible=[each.feasible for each in results],
                )
