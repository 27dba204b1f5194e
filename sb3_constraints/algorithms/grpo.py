"""Group-relative policy optimisation with cost limits."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_constraints.algorithms.mixin import LagrangianMixin
from sb3_constraints.algorithms.tuned.ppo import TunedPPOMixin
from sb3_constraints.algorithms.tuned.rollout import Step, play
from sb3_constraints.core.costs import Rollout
from sb3_constraints.core.errors import CostError, InputError
from sb3_constraints.core.groups import group_advantages
from sb3_constraints.core.limits import CostLimit, CostModes
from sb3_constraints.core.multipliers import MultiplierRule

_UNCOUNTED = -1  # in place of an episode's number, on the steps of an env that waits for the others to finish


class _GroupRelativePPO(TunedPPOMixin, PPO):
    """PPO's clipped update on groups of complete episodes, with the critic left out."""

    _restart_episodes: Callable[[], None]  # from the mixin
    group_size: int
    n_groups: int
    max_episode_steps: int

    def collect_rollouts(  # type: ignore[override]
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        self.policy.set_training_mode(False)
        callback.on_rollout_start()
        self._steps: list[tuple[Any, ...]] = []
        seeds = np.random.randint(2**31 - 1, size=self.n_groups)
        starts: dict[int, np.ndarray] = {}
        n_episodes = self.n_groups * self.group_size
        for first in range(0, n_episodes, env.num_envs):
            episodes = np.arange(first, first + env.num_envs)
            groups = (episodes // self.group_size % self.n_groups).tolist()
            # VecEnv.seed would give each env a different seed.
            env.unwrapped._seeds = seeds[groups].tolist()
            self._restart_episodes()
            raw = self._last_obs if self._vec_normalize_env is None else self._vec_normalize_env.get_original_obs()
            flat = np.hstack([part.reshape(env.num_envs, -1) for part in _by_key(raw).values()])
            if not all(np.allclose(starts.setdefault(group, start), start) for group, start in zip(groups, flat)):
                raise InputError(
                    "The same seed gave different start states, so episodes cannot be compared in groups. In the "
                    "env's reset, call super().reset(seed=seed) and draw from self.np_random."
                )
            if not self._run_episodes(env, callback, np.where(episodes < n_episodes, episodes, _UNCOUNTED)):
                return False
        callback.on_rollout_end()
        return True

    def _run_episodes(self, env: VecEnv, callback: BaseCallback, episodes: np.ndarray) -> bool:
        """Step until every env has finished the episode with its number in ``episodes``."""
        playing = episodes != _UNCOUNTED

        def keep(step: Step) -> None:
            rewards = step.rewards if self._vec_normalize_env is None else self._vec_normalize_env.old_reward
            numbers = np.where(playing, episodes, _UNCOUNTED)
            self._steps.append((_by_key(step.obs), step.actions, step.log_probs, rewards, numbers))
            if ended := step.dones.nonzero()[0].tolist():
                self._update_info_buffer([step.infos[index] for index in ended], step.dones[ended])

        if not play(self, env, callback, self.rollout_buffer, self.max_episode_steps, keep, playing):
            return False
        if playing.any():
            raise CostError(
                f"An episode had not ended after {self.max_episode_steps} steps, and only complete episodes can be "
                "compared. Add gymnasium.wrappers.TimeLimit, raise max_episode_steps, or use LagrangianPPO."
            )
        return True

    def _fill_buffer(self, penalty: np.ndarray, deterministic: np.ndarray) -> None:
        """Score the collected episodes with G − λv, and keep the steps of the groups whose scores differ."""
        observations, *columns = zip(*self._steps)
        actions, log_probs, rewards, episodes = map(np.concatenate, columns)
        counted = np.flatnonzero(episodes != _UNCOUNTED)
        shaped = rewards - penalty[-len(self._steps) :].ravel()
        scores = np.bincount(episodes[counted], shaped[counted]).reshape(self.n_groups, self.group_size)
        # An episode without exploration is no sample of the policy. It stands at its group's mean, and is left out.
        drawn = np.bincount(episodes[counted], deterministic[-len(self._steps) :].ravel()[counted]) == 0
        means = np.ma.masked_array(scores, ~drawn).mean(axis=1, keepdims=True).filled(0)
        advantages = group_advantages(np.where(drawn.reshape(scores.shape), scores, means))
        counted = counted[drawn[episodes[counted]]]
        kept = counted[np.take(advantages.any(axis=1), episodes[counted] // self.group_size)]
        buffer = self.rollout_buffer
        buffer.buffer_size, buffer.n_envs = len(kept), 1
        buffer.reset()
        for key, stored in _by_key(buffer.observations).items():
            stored[:] = np.concatenate([obs[key] for obs in observations])[kept].reshape(stored.shape)
        buffer.actions[:] = actions[kept].reshape(buffer.actions.shape)
        buffer.log_probs[:, 0] = log_probs[kept]
        buffer.advantages[:, 0] = advantages.ravel()[episodes[kept]]
        buffer.pos, buffer.full = len(kept), True
        self._steps = []

    def train(self) -> None:
        self.logger.record("train/code_path", self.code_path)
        if self.rollout_buffer.buffer_size:
            super().train()
            for critic_figure in ("train/value_loss", "train/explained_variance"):
                self.logger.name_to_value.pop(critic_figure, None)
                self.logger.name_to_excluded.pop(critic_figure, None)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_steps"]


class LagrangianGRPO(LagrangianMixin, _GroupRelativePPO):
    """A critic-free learner for limits on how an episode ends. It takes LagrangianPPO's limit arguments, and these.

    :param group_size: episodes that share a start state
    :param n_groups: groups per update
    :param max_episode_steps: an episode longer than this is an error
    """

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-3,
        group_size: int = 8,
        n_groups: int = 8,
        max_episode_steps: int = 10_000,
        batch_size: int = 256,
        n_epochs: int = 10,
        clip_range: float | Schedule = 0.2,
        ent_coef: float = 0.0,
        max_grad_norm: float = 0.5,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        fast: bool = True,
        _init_setup_model: bool = True,
        *,
        cost_limit: CostLimit = None,
        cost_mode: CostModes = "sum",
        multiplier: str | type[MultiplierRule] = "adaptive",
        multiplier_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if group_size < 2 or n_groups < 1:
            raise InputError("Episodes are compared in groups: group_size must be at least 2, and n_groups at least 1.")
        self.group_size, self.n_groups, self.max_episode_steps = group_size, n_groups, max_episode_steps
        policy_kwargs = dict(policy_kwargs or {})
        widths = policy_kwargs.get("net_arch", [64, 64])
        # SB3's policy must have a value head. It gets no hidden layers and no gradient, and nothing reads it.
        policy_kwargs["net_arch"] = {"pi": widths["pi"] if isinstance(widths, dict) else widths, "vf": []}
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            n_steps=batch_size,
            batch_size=batch_size,
            n_epochs=n_epochs,
            gamma=1.0,
            clip_range=clip_range,
            normalize_advantage=False,
            ent_coef=ent_coef,
            vf_coef=0.0,
            max_grad_norm=max_grad_norm,
            target_kl=target_kl,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            fast=fast,
            _init_setup_model=_init_setup_model,
            cost_limit=cost_limit,
            cost_mode=cost_mode,
            multiplier=multiplier,
            multiplier_kwargs=multiplier_kwargs,
        )

    def _reshape(self, rollout: Rollout) -> None:
        penalty = self.constraints.penalty(rollout.step_costs) + np.zeros(rollout.ends.shape)
        self._fill_buffer(penalty, rollout.deterministic)


def _by_key(obs: Any) -> dict[str, np.ndarray]:
    return obs if isinstance(obs, dict) else {"": obs}
