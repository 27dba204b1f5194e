"""Asking about the wrappers of a VecEnv's envs, in this process or in workers."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.common import TimeLimit
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_constraints.core.infos import BatchedInfos, Infos
from sb3_constraints.wrappers.action_repeat import ActionRepeat
from sb3_constraints.wrappers.cost import CostWrapper
from sb3_constraints.wrappers.vec_cost import VecCostWrapper
from sb3_constraints.wrappers.vector_adapter import VectorEnvAdapter

_NAMES = "sb3_constraints_layers"


def as_vec_env(env: Any, monitor: bool = False) -> VecEnv:
    """Any kind of env as a VecEnv."""
    if isinstance(env, VecEnv):
        return env
    if isinstance(env, VectorEnv):
        return VectorEnvAdapter(env)
    return DummyVecEnv([lambda: Monitor(env) if monitor and not is_wrapped(env, Monitor) else env])


def vec_layers(venv: VecEnv) -> Iterator[Any]:
    """The VecEnv wrappers from the outside in, and then what they wrap."""
    yield venv
    while isinstance(venv, VecEnvWrapper):
        yield (venv := venv.venv)


def is_reachable(venv: VecEnv) -> bool:
    """False if the envs are in workers that have been closed, have died or were interrupted in mid-step."""
    *_, base = vec_layers(venv)
    if isinstance(base, VectorEnvAdapter):
        *_, base = base.layers()
    if not isinstance(base, SubprocVecEnv | AsyncVectorEnv):
        return True
    return not (base.closed or getattr(base, "waiting", False)) and all(each.is_alive() for each in base.processes)


class _Test:
    def __init__(self, test: Callable[[Any], bool]) -> None:
        self.test = test

    def __instancecheck__(self, wrapper: Any) -> bool:
        return self.test(wrapper)


def any_wrapper(venv: VecEnv, test: Callable[[Any], bool], indices: Any = None) -> list[bool]:
    """For each env, whether one of its Gymnasium wrappers passes the test, which runs in the env's own process.

    ``env_is_wrapped`` is the one call that visits every layer. A batched simulator has no such wrappers.
    """
    *_, base = vec_layers(venv)
    try:
        return list(base.env_is_wrapped(_Test(test), indices))
    except (AttributeError, NotImplementedError, TypeError):
        return [False]


def layer_names(venv: VecEnv) -> list[str]:
    """The class names of the first env and of all that wraps it, innermost first."""
    *wrappers, base = vec_layers(venv)
    if isinstance(base, VectorEnvAdapter):
        *vector_wrappers, base = base.layers()
        wrappers += vector_wrappers
    names = [wrapper.label if isinstance(wrapper, VecCostWrapper) else type(wrapper).__name__ for wrapper in wrappers]
    if isinstance(base, DummyVecEnv | SyncVectorEnv):
        names += _names(base.envs[0])
    elif isinstance(base, SubprocVecEnv) and any(any_wrapper(base, _publish_names, 0)):
        names += base.get_attr(_NAMES, 0)[0]
    elif isinstance(base, SubprocVecEnv | AsyncVectorEnv):
        # Nothing of ours can run on a bare env or in Gymnasium's workers, and a class that fails to pickle would end
        # the worker. That leaves "<Monitor<PendulumEnv<Pendulum-v1>>>", or "<Cart instance>".
        texts = base.call("__str__") if isinstance(base, AsyncVectorEnv) else base.env_method("__str__", indices=0)
        names += re.findall(r"<([^<> ]+)(?=<| instance>)", texts[0])
    else:
        names.append(type(base).__name__)
    return names[::-1]


def _names(env: gym.Env) -> list[str]:
    name = env.label if isinstance(env, CostWrapper) else type(env).__name__
    return [name, *_names(env.env)] if isinstance(env, gym.Wrapper) else [name]


def _publish_names(outermost: Any) -> bool:
    """A test can only answer yes or no, so it leaves the names where ``get_attr`` finds them."""
    setattr(outermost, _NAMES, _names(outermost))
    return True


def transforms(venv: VecEnv, names: list[str]) -> list[str]:
    """Those of these layers that change what a policy sees or what its actions do."""
    return [name for name in names if any(any_wrapper(venv, partial(_transforms, name), 0))]


def _transforms(name: str, wrapper: Any) -> bool:
    return type(wrapper).__name__ == name and isinstance(
        wrapper, gym.ObservationWrapper | gym.ActionWrapper | ActionRepeat
    )


def has_time_limit(venv: VecEnv) -> bool:
    """Whether episodes are sure to end."""
    return all(any_wrapper(venv, _is_time_limit))


def _is_time_limit(wrapper: Any) -> bool:
    return isinstance(wrapper, TimeLimit)


def lost_lives(venv: VecEnv, dones: np.ndarray, infos: Infos) -> np.ndarray | None:
    """The ``dones`` that only a wrapper has signalled, while the game inside goes on, as on a lost life in Atari."""
    if (type(infos) is BatchedInfos and not infos.rows) or not np.count_nonzero(dones):
        return None
    unlogged = [env for env in np.flatnonzero(dones).tolist() if "episode" not in infos[env]]
    if not unlogged or not any(going_on := any_wrapper(venv, _is_in_mid_episode, unlogged)):
        return None
    return np.isin(np.arange(len(dones)), np.compress(going_on, unlogged))


def _is_in_mid_episode(wrapper: Any) -> bool:
    return isinstance(wrapper, Monitor) and bool(wrapper.rewards)
