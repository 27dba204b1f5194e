"""The rollout loop of the tuned on-policy learners."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_constraints.algorithms.tuned.policy import clip_actions
from sb3_constraints.algorithms.tuned.stepping import step_envs
from sb3_constraints.core.shaping import discounted_sums


class Step(NamedTuple):
    """One step of all envs."""

    obs: Any
    actions: np.ndarray
    values: np.ndarray
    log_probs: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    infos: Sequence[dict[str, Any]]
    action_masks: np.ndarray | None


def play(
    self: Any,
    env: VecEnv,
    callback: BaseCallback,
    rollout_buffer: RolloutBuffer,
    n_rollout_steps: int,
    keep: Callable[[Step], None],
    playing: np.ndarray | None = None,
    use_masking: bool = False,
) -> bool:
    """Step the envs and give each step to ``keep``. False if the callback stopped training.

    Callbacks read the local variables, so they have the names that they have in SB3's loop. ``self`` is the model.

    :param playing: the envs whose present episode counts. Each is struck off as it ends, and the last ends the loop.
    """
    is_box, on_cpu = isinstance(self.action_space, spaces.Box), self.device.type == "cpu"
    for n_steps in range(n_rollout_steps):  # noqa: B007
        action_masks = get_action_masks(env) if use_masking else None
        actions, value_array, log_prob_array = self._acting_policy().act(self._last_obs, action_masks)
        clipped_actions = clip_actions(actions, self.action_space) if is_box else actions
        new_obs, rewards, dones, infos = step_envs(env, clipped_actions)
        self.num_timesteps += env.num_envs
        if playing is not None:
            dones = dones & playing

        obs = self._last_obs
        obs_tensor = th.from_numpy(obs) if on_cpu and type(obs) is np.ndarray else obs_as_tensor(obs, self.device)
        values, log_probs = th.from_numpy(value_array), th.from_numpy(log_prob_array)
        callback.update_locals(locals())
        if not callback.on_step():
            return False

        keep(Step(self._last_obs, actions, value_array, log_prob_array, rewards, dones, infos, action_masks))
        self._last_obs, self._last_episode_starts = new_obs, dones
        if playing is not None:
            playing &= ~dones
            if not playing.any():
                break
    return True


def add_step(buffer: Any, step: Step, episode_starts: np.ndarray) -> None:
    """``buffer.add``, without its copy of each array on the way in."""
    row = buffer.pos
    if isinstance(step.obs, dict):
        for key, stored in buffer.observations.items():
            stored[row] = step.obs[key].reshape(stored.shape[1:])
    else:
        buffer.observations[row] = step.obs if step.obs.ndim > 1 else step.obs[:, None]
    if step.action_masks is not None:
        buffer.action_masks[row] = step.action_masks.reshape(buffer.n_envs, -1)
    buffer.actions[row] = step.actions if step.actions.ndim == 2 else step.actions.reshape(buffer.n_envs, -1)
    buffer.rewards[row] = step.rewards
    buffer.episode_starts[row] = episode_starts
    buffer.values[row] = step.values.ravel()
    buffer.log_probs[row] = step.log_probs
    buffer.pos += 1
    buffer.full = buffer.pos == buffer.buffer_size


def compute_advantages(buffer: RolloutBuffer, last_values: np.ndarray, dones: np.ndarray) -> None:
    """``buffer.compute_returns_and_advantage``, in whole-array operations."""
    ends = np.vstack([buffer.episode_starts[1:], dones])
    next_values = np.vstack([buffer.values[1:], last_values.ravel()])
    errors = buffer.rewards + buffer.gamma * next_values * (1 - ends) - buffer.values
    buffer.advantages[:] = discounted_sums(errors, ends, buffer.gamma * buffer.gae_lambda)
    buffer.returns = buffer.advantages + buffer.values
