"""One shield for all the envs of a VecEnv."""

from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, is_vecenv_wrapped
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_constraints.core.errors import InputError
from sb3_constraints.shield.engine import FilterResult, Shield
from sb3_constraints.wrappers.shielded import ALREADY_SHIELDED, NORMALIZED_INSIDE, Shielded, venv_has


class VecResidualShield(Shielded, VecEnvWrapper):
    """:class:`ResidualShieldWrapper` for a VecEnv: one model learns from all envs, and each has its own residual.

    :param venv: the envs, with raw observations: ``VecNormalize`` goes outside the shield
    :param constraint: as for :class:`ResidualShieldWrapper`
    :param options: see :class:`~sb3_constraints.shield.options.ShieldOptions`
    """

    def __init__(self, venv: VecEnv, constraint: Any = None, **options: Any) -> None:
        if not isinstance(venv, VecEnv):
            raise TypeError(f"VecResidualShield wraps an SB3 VecEnv, not {venv!r}. Use ResidualShieldWrapper.")
        if is_vecenv_wrapped(venv, VecNormalize) or venv_has(venv, "obs_rms"):
            raise InputError(NORMALIZED_INSIDE)
        if is_vecenv_wrapped(venv, VecResidualShield) or venv_has(venv, "read_shield"):
            raise InputError(ALREADY_SHIELDED)
        super().__init__(venv)
        self.shield = Shield(venv.observation_space, venv.action_space, constraint, n_envs=venv.num_envs, **options)
        self._has_masks = self.shield.actions.is_discrete and venv_has(venv, "action_masks")
        self._obs: Any = None
        self._results: list[FilterResult] = []
        self._seeded = False

    def seed(self, seed: int | None = None) -> Any:
        self._seeded = True
        return super().seed(seed)

    def reset(self) -> VecEnvObs:
        obs = self.venv.reset()
        for env in range(self.num_envs):
            self.shield.reset(env, residual=self._seeded)
        self._obs, self._seeded = deepcopy(obs), False
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        if self._obs is None:
            raise RuntimeError("Call reset() on the shielded VecEnv before step().")
        masks = self.venv.env_method("action_masks") if self._has_masks else None
        self._results = self.shield.filter_batch(self._obs, actions, masks)
        executed = np.array(actions)
        if any(result.intervened for result in self._results):
            dtype = self.action_space.dtype if self.shield.actions.is_discrete else None
            executed = np.array([np.reshape(result.action, executed.shape[1:]) for result in self._results], dtype)
        self._executed = executed
        self.venv.step_async(executed.copy())

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        infos = list(infos)  # a lazy sequence would build each dict twice
        following: Any = deepcopy(obs)
        ended = dones.tolist()
        unsafe = []
        for env, info in enumerate(infos):
            unsafe.append(self._is_unsafe(info, ended[env] and not info.get("TimeLimit.truncated", False)))
            if ended[env]:  # `obs` already belongs to the next episode
                self.shield.reset(env)
                if isinstance(following, dict):
                    for key, part in following.items():
                        part[env] = info["terminal_observation"][key]
                else:
                    following[env] = info["terminal_observation"]
        violations = self.shield.observe_batch(self._obs, self._executed, following, unsafe)
        self._obs = deepcopy(obs) if any(ended) else following
        return obs, rewards, dones, [self._report(*step) for step in zip(infos, self._results, violations)]
