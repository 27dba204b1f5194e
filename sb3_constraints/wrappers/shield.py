"""The shield around one Gymnasium env."""

from copy import deepcopy
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from sb3_constraints.core.errors import CostError, InputError
from sb3_constraints.shield.engine import Shield
from sb3_constraints.wrappers.shielded import ALREADY_SHIELDED, NORMALIZED_INSIDE, Shielded, Terminations


class ResidualShieldWrapper(Shielded, gym.Wrapper, RecordConstructorArgs):
    """Learns the env's dynamics, and corrects any action that is predicted to lead out of the safe set.

    :param env: an env with Box or Discrete actions. A constraint on the state needs Box, Dict or Tuple observations
    :param constraint: one or a list of: ``Bounds`` or a mapping, ``ActionRate``, ``ActionSum``, and functions
        ``h(obs)`` or ``h(obs, action)`` (≤ 0 is safe) or their dotted paths. Omitted or ``"cost"``, the boundary is
        learned from ``info["cost"]``; ``"termination"`` learns it from terminations
    :param options: see :class:`~sb3_constraints.shield.options.ShieldOptions`
    """

    def __init__(self, env: gym.Env, constraint: Any = None, **options: Any) -> None:
        if not isinstance(env, gym.Env):
            raise TypeError(
                f"ResidualShieldWrapper wraps one gymnasium.Env, not {env!r}. For a VecEnv, use VecResidualShield."
            )
        if env.has_wrapper_attr("read_shield"):
            raise InputError(ALREADY_SHIELDED)
        if env.has_wrapper_attr("obs_rms"):
            raise InputError(NORMALIZED_INSIDE)
        RecordConstructorArgs.__init__(self, constraint=constraint, _disable_deepcopy=True, **options)
        gym.Wrapper.__init__(self, env)
        self.shield = Shield(env.observation_space, env.action_space, constraint, n_envs=1, **options)
        self._has_masks = self.shield.actions.is_discrete and env.has_wrapper_attr("action_masks")
        self._obs: Any = None
        self._terminations = Terminations()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        # A seed asks for a repeatable episode. Otherwise what is known of a lasting shift carries over.
        self.shield.reset(residual=seed is not None)
        self._obs = _copy(obs)
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._obs is None:
            raise gym.error.ResetNeeded("Call reset() on the shielded env before step().")
        mask = self.env.get_wrapper_attr("action_masks")() if self._has_masks else None
        result = self.shield.filter(self._obs, action, mask)
        # An env may change its action in place, and the model must learn from what it was given.
        outcome = self.env.step(result.action.copy() if isinstance(result.action, np.ndarray) else result.action)
        if len(outcome) != 5:
            raise CostError(f"The env's step returns {len(outcome)} values. Put CostWrapper(env) inside the shield.")
        obs, reward, terminated, truncated, info = outcome
        violation = self.shield.observe(self._obs, result.action, obs, self._is_unsafe(info, reward, terminated))
        self._obs = _copy(obs)
        return obs, reward, terminated, truncated, self._report(info, result, violation)


def _copy(obs: Any) -> Any:
    """Some envs return the same array at every step."""
    return obs.copy() if isinstance(obs, np.ndarray) else deepcopy(obs)
