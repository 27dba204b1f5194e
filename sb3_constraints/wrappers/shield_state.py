"""Finds the shield in a VecEnv, and moves its state in and out.

Every training run imports this module, so it loads the shield's engine only when there is a shield to build.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_constraints.core.errors import InputError
from sb3_constraints.shield.storage import ShieldStateError, pack, unpack

if TYPE_CHECKING:
    from sb3_constraints.shield.engine import Shield


def _shared_shield(venv: VecEnv) -> "Shield | None":
    """The shield of a ``VecResidualShield`` in this stack."""
    while isinstance(venv, VecEnvWrapper):
        if any(base.__name__ == "VecResidualShield" for base in type(venv).__mro__):
            return venv.shield
        venv = venv.venv
    return None


def _has_wrappers(venv: VecEnv) -> bool:
    try:
        return venv.has_attr("shield_sees_masks")
    except NotImplementedError:  # a custom VecEnv with no Gymnasium envs inside
        return False


def has_shield(venv: VecEnv) -> bool:
    """Whether there is a ``VecResidualShield`` in the stack, or a ``ResidualShieldWrapper`` around each env."""
    return _shared_shield(venv) is not None or _has_wrappers(venv)


def get_shield_state(venv: VecEnv) -> bytes | None:
    """The settings and learned state of the shield, or of each env's own. None if there is no shield."""
    if (shield := _shared_shield(venv)) is not None:
        return shield.get_state()
    if not _has_wrappers(venv):
        return None
    return pack([snapshot for state in venv.env_method("get_shield_state") for snapshot in unpack(state)])


def set_shield_state(venv: VecEnv, state: bytes) -> None:
    """Restore what :func:`get_shield_state` returned, into either form of shield and any number of envs.

    The spaces and the constraint must be the saved ones. Where there are fewer shields than were saved, each pools
    the data of several.
    """
    if (shield := _shared_shield(venv)) is not None:
        shield.set_state(state)
        return
    if not _has_wrappers(venv):
        raise ShieldStateError("This env has no shield to restore. Use wrap_with_shield to give it the saved one.")
    snapshots = unpack(state)
    for env in range(venv.num_envs):
        share = snapshots[env % len(snapshots) :: venv.num_envs]
        (error,) = venv.env_method("try_shield_state", pack(share), indices=env)
        if error is not None:
            raise error


def shield_from_state(state: bytes, constraint: Any = None, **options: Any) -> "Shield":
    """A shield with no env, from :func:`get_shield_state`. The arguments are as for :func:`wrap_with_shield`."""
    from sb3_constraints.shield.engine import Shield

    return Shield.from_state(state, constraint, **options)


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
    shield = _shared_shield(venv)
    was_training = shield is not None and shield.training
    if shield is not None:
        shield.training = False
    each_was_training = venv.env_method("swap_shield_training", False) if _has_wrappers(venv) else []
    try:
        yield
    finally:
        if shield is not None:
            shield.training = was_training
        for env, training in enumerate(each_was_training):
            venv.env_method("swap_shield_training", training, indices=env)


def check_shield_sees_masks(venv: VecEnv) -> None:
    """Raise a ValueError if the policy gets action masks that a shield cannot see, and so might disobey."""
    if not _has_wrappers(venv) or not venv.has_attr("action_masks"):
        return
    # A wrapper cannot look outwards, but the outermost one lists the whole stack when it is printed.
    outer_layers = [stack.partition("ResidualShieldWrapper")[0] for stack in venv.env_method("__str__")]
    if not all(venv.get_attr("shield_sees_masks")) or any("<ActionMasker<" in layers for layers in outer_layers):
        raise InputError(
            "The action masks come from a wrapper outside the shield, so the shield could pick a masked action. "
            "Swap them, as in ResidualShieldWrapper(ActionMasker(env, mask_fn), ...), or use VecResidualShield."
        )
