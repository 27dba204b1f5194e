"""Building a config's env. Training, evaluation and ``enjoy`` all get it from here."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import get_wrapper_class
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecNormalize

from sb3_constraints.core.parsing import as_callable
from sb3_constraints.deployment.snapshot import load_normalizer
from sb3_constraints.wrappers.cost import CostWrapper
from sb3_constraints.zoo.hyperparameters import evaluated, import_env


def build_env(
    env_id: str,
    config: Mapping[str, Any],
    n_envs: int,
    seed: int,
    env_kwargs: Mapping[str, Any] | None = None,
    vec_env_class: Any = DummyVecEnv,
    monitor_dir: str | None = None,
    normalize: Callable[[VecEnv], VecEnv] | None = None,
    outermost: type[gym.Wrapper] | None = None,
) -> VecEnv:
    """Wrapped in the zoo's order: Monitor, ``env_wrapper``, ``vec_env_wrapper``, ``normalize``, ``frame_stack``.

    :param env_kwargs: added to the config's
    :param outermost: one more wrapper around each env
    """
    spec, wrappers = gym.spec(env_id), list(config.get("env_wrapper", []))
    if wrappers and _adapts_six_values(wrappers[0]):
        # Gymnasium's checker, TimeLimit and Monitor all take five values, so this one has to go inside them.
        spec, wrappers = replace(spec, entry_point=partial(_adapted, import_env(env_id))), wrappers[1:]
    if outermost:
        wrappers.append(f"{outermost.__module__}.{outermost.__name__}")
    has_goals = ExperimentManager.is_robotics_env(env_id) or "parking-v0" in env_id  # the zoo's own test
    monitor_kwargs = config.get("monitor_kwargs") or {"info_keywords": ("is_success",) * has_goals}
    env = make_vec_env(
        spec.make,
        n_envs,
        seed,
        monitor_dir=monitor_dir,
        wrapper_class=get_wrapper_class({"env_wrapper": wrappers}),
        env_kwargs={**config.get("env_kwargs", {}), **(env_kwargs or {})},
        vec_env_cls=vec_env_class,
        monitor_kwargs=evaluated("monitor_kwargs", monitor_kwargs),
    )
    for wrap in (get_wrapper_class(dict(config), "vec_env_wrapper"), normalize):
        env = wrap(env) if wrap else env  # type: ignore[arg-type, assignment]
    return VecFrameStack(env, config["frame_stack"]) if "frame_stack" in config else env


def with_statistics(path: Path, env: VecEnv) -> VecNormalize:
    """The env inside a saved ``VecNormalize``."""
    normalizer = load_normalizer(path)
    normalizer.set_venv(env)
    return normalizer


def _adapts_six_values(wrapper: Any) -> bool:
    path, arguments = next(iter(wrapper.items())) if isinstance(wrapper, dict) else (wrapper, {})
    return as_callable(path, "env_wrapper") is CostWrapper and arguments.get("cost") is None


def _adapted(creator: Callable[..., gym.Env], **kwargs: Any) -> gym.Env:
    return CostWrapper(creator(**kwargs))
