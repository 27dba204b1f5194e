"""Finds the shield in a VecEnv, and moves its state in and out.

Every training run imports this module, so it loads the shield's engine only when there is a shield to build.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from sb3_constraints.core.errors import InputError
from sb3_constraints.shield.storage import ShieldStateError, pack, unpack
from sb3_constraints.wrappers.layers import any_wrapper, vec_layers
from sb3_constraints.wrappers.shielded import Shielded, venv_has

if TYPE_CHECKING:
    from sb3_constraints.shield.engine import Shield


def _shields(venv: VecEnv) -> list[Callable[..., Any]]:
    """For each shield wrapper in the stack, a function that calls a method of :class:`Shielded` on it by name."""
    if layer := next((layer for layer in vec_layers(venv) if isinstance(layer, Shielded)), None):
        return [lambda method, *arguments: getattr(layer, method)(*arguments)]

    def call(env: int, method: str, *arguments: Any) -> Any:
        return venv.env_method(method, *arguments, indices=env)[0]

    return [partial(call, env) for env in range(venv.num_envs)] if venv_has(venv, "read_shield") else []


def has_shield(venv: VecEnv) -> bool:
    """Whether there is a ``VecResidualShield`` in the stack, or a ``ResidualShieldWrapper`` around each env."""
    return bool(_shields(venv))


def boundary_source(venv: VecEnv) -> str | None:
    """``"cost"`` or ``"termination"`` if the shield learns its boundary. None if that is given, or with no shield."""
    return next((call("read_shield", "boundary_source") for call in _shields(venv)), None)


def shield_problem(venv: VecEnv) -> str | None:
    """A sentence on why the shield is not protecting. None if it is, or if there is no shield."""
    return next(filter(None, (call("read_shield", "problem") for call in _shields(venv))), None)


def get_shield_state(venv: VecEnv) -> bytes | None:
    """The settings and learned state of the shield, or of each env's own. None if there is no shield."""
    states = [call("get_shield_state") for call in _shields(venv)]
    if len(states) < 2:
        return states[0] if states else None
    return pack([snapshot for state in states for snapshot in unpack(state)])


def set_shield_state(venv: VecEnv, state: bytes) -> None:
    """Restore what :func:`get_shield_state` returned, into either form of shield and any number of envs.

    The spaces and the constraint must be the saved ones. Where there are fewer shields than were saved, each pools
    the data of several.
    """
    if not (shields := _shields(venv)):
        raise ShieldStateError("This env has no shield to restore. Use wrap_with_shield to give it the saved one.")
    snapshots = unpack(state)
    for index, call in enumerate(shields):
        if error := call("try_shield_state", pack(snapshots[index % len(snapshots) :: len(shields)])):
            raise error


def copy_shield(venv: VecEnv) -> "Shield | None":
    """A shield for one system, with this stack's own functions and all its envs' data. None if there is no shield."""
    if (state := get_shield_state(venv)) is None:
        return None
    from sb3_constraints.shield.engine import Shield

    return Shield.from_state(state, **pickle.loads(_shields(venv)[0]("pickle_shield_arguments")))


def wrap_with_shield(env: gym.Env | VecEnv, state: bytes, constraint: Any = None, **options: Any) -> Any:
    """Put the saved shield around a fresh env or VecEnv.

    :param env: the env, with no shield and no ``VecNormalize`` yet
    :param state: from :func:`get_shield_state`
    :param constraint: the same constraint again, if it was a function with no import path, such as a lambda
    :param options: options to use in place of the saved ones; ``model`` or ``fallback`` if it was such a function
    """
    from sb3_constraints.shield.settings import check_spaces, rebuild_arguments
    from sb3_constraints.wrappers.shield import ResidualShieldWrapper
    from sb3_constraints.wrappers.vec_shield import VecResidualShield

    settings = unpack(state)[0].settings
    check_spaces(settings, env.observation_space, env.action_space)
    arguments = rebuild_arguments(settings, constraint, options)
    del arguments["observation_space"], arguments["action_space"]
    wrapped = (
        VecResidualShield(env, **arguments) if isinstance(env, VecEnv) else ResidualShieldWrapper(env, **arguments)
    )
    wrapped.shield.set_state(state)
    return wrapped


@contextmanager
def frozen_shield(venv: VecEnv) -> Iterator[None]:
    """Turn off the slow model fit inside the block. Residual tracking stays live. Does nothing without a shield."""
    before = [(call, call("swap_shield_training", False)) for call in _shields(venv)]
    try:
        yield
    finally:
        for call, training in before:
            call("swap_shield_training", training)


def _masks_around_a_shield(wrapper: gym.Wrapper) -> bool:
    return hasattr(wrapper, "action_masks") and wrapper.has_wrapper_attr("read_shield")


def check_shield_sees_masks(venv: VecEnv) -> None:
    """Raise a ValueError if the policy gets action masks that a shield cannot see, and so might disobey."""
    if venv_has(venv, "read_shield") and any(any_wrapper(venv, _masks_around_a_shield)):
        raise InputError(
            "The action masks come from a wrapper outside the shield, so the shield could pick a masked action. "
            "Swap them, as in ResidualShieldWrapper(ActionMasker(env, mask_fn), ...), or use VecResidualShield."
        )
