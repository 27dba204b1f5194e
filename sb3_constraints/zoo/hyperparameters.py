"""Turning hyperparameters as people type them into what the zoo needs, and refusing those that are wrong."""

import inspect
import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from importlib import import_module
from numbers import Real
from typing import Any

import gymnasium as gym
import yaml
from gymnasium.envs.registration import load_env_creator
from rl_zoo3.callbacks import ParallelTrainCallback
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

from sb3_constraints.core.constraint_set import ConstraintSet
from sb3_constraints.core.errors import InputError, check_choice
from sb3_constraints.core.limits import plain_limits
from sb3_constraints.core.parsing import as_callable

WRAPPER_KEYS = ("env_wrapper", "vec_env_wrapper")
_COUNTS = ("n_timesteps", "n_envs", "frame_stack")
_ZOO_KEYS = (*WRAPPER_KEYS, *_COUNTS, "callback", "normalize", "env_kwargs", "monitor_kwargs")
_FLAGS = {"env": "--env", "seed": "--seed", "device": "--device", "verbose": "--verbose", "tensorboard_log": "-tb"}
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")
# Past these, setting up would take minutes or all the memory, so the number is most likely a slip.
SIZE_LIMITS = {
    "n_envs": 4096,
    "frame_stack": 1024,
    "n_steps × n_envs": 10_000_000,
    "batch_size": 10_000_000,
    "buffer_size": 100_000_000,
    "episodes": 1_000_000,
    "runs": 10_000,
}
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*(_\d+)*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


def check_size(what: str, size: int) -> None:
    """Raise if this is more than ``SIZE_LIMITS`` allows."""
    if size > SIZE_LIMITS[what]:
        raise InputError(f"{what} may be at most {SIZE_LIMITS[what]:,}, not {size:,}. Lower it.")


def import_env(env_id: str, packages: Iterable[str] | None = None) -> Any:
    """Import the modules that register an env, and return the class or function that builds it."""
    if not env_id:
        raise InputError("Name the env with --env, such as --env ObstacleNav-v0.")
    for module in packages or ():
        import_module(module)
    if env_id not in gym.registry:
        hint = "".join(f" Did you mean {nearest!r}?" for nearest in get_close_matches(env_id, gym.registry, n=1))
        raise InputError(f"Unknown env {env_id!r}.{hint} If it is your own, name its module with --gym-packages.")
    entry_point = gym.registry[env_id].entry_point
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def clean_env_kwargs(env_id: str, kwargs: Any) -> dict[str, Any]:
    """The env's arguments, converted and checked."""
    return _clean_arguments(env_id, import_env(env_id), kwargs, extra=("max_episode_steps", "disable_env_checker"))


def clean_hyperparameters(written: Mapping[str, Any], algorithm: Any, env_id: str) -> dict[str, Any]:
    """A checked copy in which text such as ``1e-3``, ``"256"`` and ``"false"`` has become what it spells."""
    parameters = {name: p for parent in algorithm.__mro__[::-1] for name, p in _parameters(parent.__init__).items()}
    arguments = [name for name in _parameters(algorithm) if name not in _FLAGS]
    noise_keys = ["noise_type", "noise_std"] if "action_noise" in arguments else []
    cleaned: dict[str, Any] = {}
    for key, value in written.items():
        _check_recordable(key, value)
        if key in _FLAGS:
            raise InputError(f"{key!r} cannot be set in a config. Use the flag {_FLAGS[key]}.")
        check_choice(f"{algorithm.__name__} config key", key, [*arguments, *_ZOO_KEYS, *noise_keys])
        if key in (*WRAPPER_KEYS, "callback"):
            items = value if isinstance(value, list) else [] if value is None else [value]
            cleaned[key] = [_clean_component(key, item) for item in items]
        elif key == "env_kwargs":
            cleaned[key] = clean_env_kwargs(env_id, value)
        else:
            value = _spelled(plain_limits(value) if key == "cost_limit" else value)
            cleaned[key] = int(value) if isinstance(value, float) and value.is_integer() else value
            _check_type(key, cleaned[key], parameters.get(key))
    for key, example in (("policy", "MlpPolicy"), ("n_timesteps", "1e6")):
        if cleaned.get(key) is None:
            raise InputError(f"The config has no {key!r}. Add a line such as `{key}: {example}`.")
    for key in cleaned.keys() & SIZE_LIMITS.keys():
        check_size(key, cleaned[key] or 0)
    steps = cleaned.get("n_steps", parameters["n_steps"].default if "n_steps" in arguments else 1)
    check_size("n_steps × n_envs", steps * cleaned.get("n_envs", 1))
    name = cleaned["policy"] = _dotted(cleaned["policy"])  # the zoo takes only text
    if not isinstance(name, str) or "." not in name:
        check_choice("policy", name, algorithm.policy_aliases)
    policy = as_callable(algorithm.policy_aliases.get(name, name), "policy")
    _clean_arguments(policy.__name__, policy, evaluated("policy_kwargs", cleaned.get("policy_kwargs") or {}))
    if (normalize := evaluated("normalize", cleaned.get("normalize"))) not in (None, False, True):
        _clean_arguments("normalize", VecNormalize, normalize)
        cleaned["normalize"] = normalize or True  # to the zoo's training, an empty mapping means on
    ConstraintSet.check_settings(
        cleaned.get("cost_limit"),
        cleaned.get("cost_mode", "sum"),
        cleaned.get("multiplier", "adaptive"),
        cleaned.get("multiplier_kwargs"),
    )
    return cleaned


def evaluated(key: str, value: Any) -> Any:
    """What the zoo makes of a key that may be Python text, such as ``dict(activation_fn=nn.ReLU)``."""
    if not isinstance(value, str):
        return value
    try:
        return eval(value, dict(vars(import_module("rl_zoo3.exp_manager"))))  # slow to import, so only now
    except (SyntaxError, NameError, AttributeError) as error:
        raise InputError(f"The config's {key} must be a mapping or Python text such as dict(...): {error}") from error


def _spelled(value: Any) -> Any:
    if type(value) is dict:
        return {key: _spelled(item) for key, item in value.items()}
    if type(value) is list:
        return [_spelled(item) for item in value]
    if not isinstance(value, str):
        return value
    if _NUMBER.fullmatch(value.strip()):
        return int(float(value)) if "." not in value and float(value).is_integer() else float(value)
    return _WORDS.get(value.strip().lower(), value)


def _check_type(key: str, value: Any, parameter: inspect.Parameter | None) -> None:
    default = 1 if key in _COUNTS else parameter and parameter.default
    if key in _SCHEDULES and isinstance(value, str):
        is_right, wanted = bool(re.fullmatch(f"lin_{_NUMBER.pattern}", value)), "a number or a schedule like lin_3e-4"
    elif isinstance(default, bool):
        is_right, wanted = value in (True, False), "true or false"
    elif key in (*_COUNTS, "n_steps", "n_epochs", "buffer_size"):
        is_right, wanted = type(value) is int and value > 0, "a whole number of at least 1"
    elif isinstance(default, int) and key != "train_freq":
        is_right, wanted = type(value) is int, "a whole number"
    elif isinstance(default, float) or (key == "target_kl" and value is not None):
        is_right, wanted = isinstance(value, Real), "a number"
    else:
        return
    if not is_right:
        raise InputError(f"The config's {key} must be {wanted}, not {value!r}.")


def _check_recordable(key: str, value: Any) -> None:
    """The zoo keeps a run's config as YAML, from which every later command rebuilds the env."""
    try:
        yaml.unsafe_load(yaml.dump(value))
    except (yaml.YAMLError, TypeError) as error:
        raise InputError(
            f"The config's {key} cannot be kept with the run. Define its functions and classes in a module, "
            "and import them in the config."
        ) from error


def _clean_component(key: str, item: Any) -> Any:
    """One wrapper, callback or policy: its dotted path, or ``{path: arguments}``."""
    if isinstance(item, dict) and len(item) != 1:
        raise InputError(f"In {key}, {list(item)} stand side by side. Indent the arguments further than their class.")
    path, arguments = next(iter(item.items())) if isinstance(item, dict) else (item, None)
    component = type(path) if isinstance(path, BaseCallback) else as_callable(path, key)
    if isinstance(component, type) and issubclass(component, ParallelTrainCallback):
        raise InputError("ParallelTrainCallback trains a plain copy of the model, which ignores the limits. Remove it.")
    path = _dotted(path) if key == "callback" else path
    for right_key, kind in zip(WRAPPER_KEYS, (gym.Wrapper, VecEnvWrapper)):
        if key != right_key and isinstance(component, type) and issubclass(component, kind):
            raise InputError(f"{path} belongs under {right_key}, not under {key}.")
    return path if arguments is None else {path: _clean_arguments(str(path), component, arguments)}


def _dotted(value: Any) -> Any:
    return f"{value.__module__}.{value.__qualname__}" if isinstance(value, type) else value


def _clean_arguments(name: str, function: Any, arguments: Any, extra: tuple[str, ...] = ()) -> dict[str, Any]:
    if not isinstance(arguments, Mapping):
        raise InputError(f"The arguments of {name} must be `key: value` pairs, not {arguments!r}.")
    parameters = _parameters(function)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in arguments:
            check_choice(f"{name} argument", key, [*parameters, *extra])
    # A parameter that asks for text keeps it, even if it spells a number.
    text = [key for key, p in parameters.items() if isinstance(p.default, str) or p.annotation in (str, "str")]
    return {key: value if key in text else _spelled(value) for key, value in arguments.items()}


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters
