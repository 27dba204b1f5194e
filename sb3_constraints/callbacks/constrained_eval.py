"""Keeping the best policy that meets its limits."""

import os
import pickle
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, EventCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_constraints.callbacks.logger import record_for_key
from sb3_constraints.core.errors import ConstraintWarning, InputError
from sb3_constraints.core.files import atomic_write
from sb3_constraints.core.limits import CostLimit, CostModes, Limit
from sb3_constraints.evaluation.assessment import Assessment
from sb3_constraints.evaluation.evaluate import limits_of
from sb3_constraints.wrappers.layers import as_vec_env, layer_names
from sb3_constraints.wrappers.shield_state import get_shield_state, has_shield
from sb3_constraints.wrappers.training_setup import setup_of

_BELOW_ANY_RETURN = -1e30
# Arguments of `load` for a model that is only played. SB3 cannot build HER's buffer without an env.
WITHOUT_HER: dict[str, Any] = {"replay_buffer_class": None, "replay_buffer_kwargs": {}}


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
    When a limit changes, the best model is judged again.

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
        self.eval_env = as_vec_env(eval_env)
        self.callback_on_new_best = callback_on_new_best
        self.n_eval_episodes = n_eval_episodes
        self.eval_freq = eval_freq
        self.log_path = None if log_path is None else Path(log_path, "evaluations.npz")
        self.best_model_path = None if best_model_save_path is None else Path(best_model_save_path, "best_model.zip")
        self.cost_limit, self.cost_mode = cost_limit, cost_mode
        self.best: Assessment | None = None
        self._limits_of_best: dict[str, Limit] = {}
        self.history: list[tuple[int, Assessment]] = []

    @property
    def best_mean_reward(self) -> float:
        """The return of the best feasible policy, which SB3's stopping callbacks read.

        While none is feasible it is below any return, and rises as the violation falls, which is an improvement too.
        """
        if self.best is None:
            return -np.inf
        return (
            self.best.deterministic.mean_reward if self.best.feasible else _BELOW_ANY_RETURN * (1 - self.best.rank[0])
        )

    @property
    def last_mean_reward(self) -> float:
        """The latest deterministic return, feasible or not."""
        return self.history[-1][1].deterministic.mean_reward if self.history else -np.inf

    def _init_callback(self) -> None:
        if has_shield(self.training_env) and not has_shield(self.eval_env):
            raise InputError("The training env has a shield and eval_env has none. Wrap the two alike.")
        self._match_eval_env(self.model)  # now, so that a mismatch costs no training
        if gone := setup_of(self.model).lacking(layer_names(self.eval_env)):
            raise InputError(f"The training env has {', '.join(gone)} and eval_env has not. Wrap the two alike.")
        if self.callback_on_new_best is not None:
            self.callback_on_new_best.parent = self
            self.callback_on_new_best.init_callback(self.model)

    def _on_training_start(self) -> None:
        super()._on_training_start()
        if self.best is None and self.model._n_updates:
            self._judge_best_again()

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
                f"or loosen the limit.\n  deterministic: {self.best.deterministic}\n  sampled: {self.best.sampled}",
                ConstraintWarning,
                stacklevel=2,
            )

    def _evaluate(self) -> bool:
        if self.best is not None and self._limits() != self._limits_of_best:
            self._judge_best_again()
        result = self._assess(self.model)
        self.history.append((self.num_timesteps, result))
        self._log(result)
        keep_training = True
        if self._beats_best(result):
            self.best, self._limits_of_best = result, self._limits()
            if self.best_model_path is not None:
                save_checkpoint(self.model, self.best_model_path)
            if self.verbose:
                print("New best feasible policy." if result.feasible else "Not feasible, but the least violating yet.")
            if result.feasible and self.callback_on_new_best is not None:
                keep_training = self.callback_on_new_best.on_step()
        return self._on_event() and keep_training

    def _limits(self) -> dict[str, Limit]:
        return limits_of(self.model, self.cost_limit, self.cost_mode)

    def _judge_best_again(self) -> None:
        """Evaluate the saved best model afresh, since the limits or the env may have changed."""
        self.best, path = None, self.best_model_path
        if path is None or not path.exists():
            return
        swapped = WITHOUT_HER if isinstance(getattr(self.model, "replay_buffer", None), HerReplayBuffer) else {}
        with self._own_random_numbers():
            model: Any = type(self.model).load(path, device=self.model.device, seed=None, **swapped)
        # A plain SB3 model's zip, and ours of format 1, have these in files beside them.
        if not (setup := setup_of(model)).is_known:
            if self.model.get_vec_normalize_env() is not None:
                setup.normalizer, setup.lacks_statistics = pickle.loads(statistics_path(path).read_bytes()), False
            setup.shield_state = _shield_path(path).read_bytes() if _shield_path(path).exists() else setup.shield_state
            self.eval_env = setup.restore(self.eval_env)
        if limits_of(model, None, None) != limits_of(self.model, None, None):
            for setting in ("cost_limit", "cost_mode", "multiplier", "multiplier_kwargs", "seed", *swapped):
                setattr(model, setting, getattr(self.model, setting))
            model.save(path)  # or a later evaluation of the file would go by the earlier limits
        self.best, self._limits_of_best = self._assess(model), self._limits()
        if self.verbose:
            print(f"The best model so far, {path}: {self.best.deterministic}")

    def _match_eval_env(self, model: Any) -> None:
        self.eval_env = setup_of(model).restore(self.eval_env, require_shield=False)

    def _own_random_numbers(self) -> Any:
        """Sampling actions here must not change the random numbers that training draws."""
        return th.random.fork_rng(devices=[self.model.device] if self.model.device.type == "cuda" else [])

    def _assess(self, model: Any) -> Assessment:
        self._match_eval_env(model)

        def measure() -> Assessment:
            limits = {"cost_limit": self.cost_limit, "cost_mode": self.cost_mode, "require_shield": False}
            return Assessment.measure(model, self.eval_env, self.n_eval_episodes, **limits)

        with self._own_random_numbers():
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
                record_for_key(self.logger, prefix + "/mean_cost/{}", key, cost)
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
