"""One shield for all the envs of a VecEnv."""

from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, is_vecenv_wrapped
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_constraints.core.errors import InputError
from sb3_constraints.core.infos import RESET_STEP
from sb3_constraints.shield.engine import FilterResult, Shield
from sb3_constraints.wrappers.shielded import ALREADY_SHIELDED, NORMALIZED_INSIDE, Shielded, Terminations, venv_has
from sb3_constraints.wrappers.vector_adapter import parts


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
        self._terminations = Terminations()
        self._results: list[FilterResult] = []
        self._seeded = False
        self._resets_at_once = True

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
        ended, unseen = np.flatnonzero(dones).tolist(), []
        # Some simulators spend a step on each reset, and ignore its action.
        resets = [env for env, info in enumerate(infos) if info.get(RESET_STEP)]
        self._resets_at_once &= not resets
        for env in ended:  # `obs` already belongs to the next episode
            last = infos[env].get("terminal_observation")
            if last is None or self._is_a_first_observation(last, obs, env):
                unseen.append(env)
                continue
            for key, part in parts(last).items():
                parts(following)[key][env] = part
        terminated = (done and not info.get("TimeLimit.truncated", False) for done, info in zip(dones.tolist(), infos))
        unsafe = list(map(self._is_unsafe, infos, rewards, terminated))
        violations = self.shield.observe_batch(self._obs, self._executed, following, unsafe, unseen, resets)
        for env in resets:
            self._results[env] = FilterResult(self._executed[env], False, 0.0, True, 0.0, 0.0)
        for env in ended + resets:
            self.shield.reset(env)
        self._obs = deepcopy(obs) if ended else following
        return obs, rewards, dones, [self._report(*step) for step in zip(infos, self._results, violations)]

    def _is_a_first_observation(self, last: Any, obs: Any, env: int) -> bool:
        """Some simulators reset before they report, and give the next episode's first observation as the last."""
        same = all(np.array_equal(parts(obs)[key][env], part) for key, part in parts(last).items())
        return same and self._resets_at_once and not self.shield.violates(last)
