"""Playing some of training's episodes as the policy is usually deployed: without exploration."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_constraints.algorithms.tuned.stepping import step_envs
from sb3_constraints.wrappers.shielded import needs_masks


class DeterministicEpisodes(VecEnvWrapper):
    """Given to the rollout loop. In the envs that the ledger names, it plays the policy's likeliest action."""

    def __init__(self, venv: VecEnv, model: Any) -> None:
        super().__init__(venv)
        self._model = model
        self.played: np.ndarray | None = None  # the last step's actions, unless they were the drawn ones
        self._is_masked = needs_masks(model, venv)

    def reset(self) -> Any:
        return self.venv.reset()

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        model, actions, self.played = self._model, self._actions, None
        if (envs := model.constraints.ledger.deterministic) is not None:
            extras: dict[str, Any] = {}
            if self._is_masked:
                extras["action_masks"] = np.stack(self.venv.env_method("action_masks"))
            if memory := getattr(model, "_last_lstm_states", None):
                extras = {
                    "state": tuple(part.cpu().numpy() for part in memory.pi),
                    "episode_start": model._last_episode_starts,
                }
            actions = self.played = actions.copy()
            actions[envs] = model.predict(model._last_obs, deterministic=True, **extras)[0].reshape(actions.shape)[envs]
        return step_envs(self.venv, actions)
