"""Stepping a DummyVecEnv, which by itself spends longer on deep copies than a small env does on its step."""

from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

_IMMUTABLE = frozenset({float, bool, int, str, type(None), np.float64, np.float32, np.int64, np.bool_})


def _copy(info: Any) -> Any:
    if type(info) is not dict:
        return deepcopy(info)
    if _IMMUTABLE.issuperset(map(type, info.values())):
        return info.copy()
    return {key: value if type(value) in _IMMUTABLE else deepcopy(value) for key, value in info.items()}


def step_envs(venv: VecEnv, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]:
    """What ``venv.step(actions)`` does and returns."""
    if type(venv) is not DummyVecEnv or not vars(venv).keys().isdisjoint(("step", "step_async", "step_wait")):
        return venv.step(actions)
    venv.actions = actions
    for index, env in enumerate(venv.envs):
        obs, venv.buf_rews[index], terminated, truncated, info = env.step(actions[index])
        venv.buf_infos[index] = info
        venv.buf_dones[index] = done = terminated or truncated
        info["TimeLimit.truncated"] = truncated and not terminated
        if done:
            info["terminal_observation"] = obs
            obs, venv.reset_infos[index] = env.reset()
        for key, stored in venv.buf_obs.items():
            stored[index] = obs if key is None else obs[key]
    copies: dict[Any, Any] = {key: stored.copy() for key, stored in venv.buf_obs.items()}
    infos = list(map(_copy, venv.buf_infos))
    return copies.get(None, copies), venv.buf_rews.copy(), venv.buf_dones.copy(), infos
