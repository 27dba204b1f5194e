"""Working beside ``VecNormalize``."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from gymnasium.wrappers import NormalizeObservation
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_constraints.core.errors import InputError
from sb3_constraints.wrappers.layers import any_wrapper


def reward_scale(normalizer: VecNormalize | None) -> float:
    """What it divides rewards by. Penalties are divided likewise, so that λ stays in the user's units."""
    if normalizer is None or not normalizer.norm_reward:
        return 1.0
    return float(np.sqrt(normalizer.ret_rms.var + normalizer.epsilon))


def moments(normalizer: VecNormalize | None) -> dict[str, Any]:
    """The running statistics of each part of the observation that it scales. A plain Box is the part ``""``."""
    if normalizer is None or not normalizer.norm_obs:
        return {}
    return normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {"": normalizer.obs_rms}


def is_blank(normalizer: VecNormalize) -> bool:
    """Whether it scales observations by the statistics that it was made with."""
    return any(part.count < 1 and not part.mean.any() for part in moments(normalizer).values())


def same_statistics(first: VecNormalize | None, second: VecNormalize | None) -> bool:
    """Whether two with the same parts scale observations alike."""
    pairs = zip(moments(first).values(), moments(second).values())
    return all(np.array_equal(one.mean, other.mean) and np.array_equal(one.var, other.var) for one, other in pairs)


def copy_statistics(source: VecNormalize, target: VecNormalize) -> None:
    """Make ``target`` scale as ``source`` does. Whether it goes on learning, and scales rewards, stays its own."""
    before, now = ({key: part.mean.shape for key, part in moments(each).items()} for each in (source, target))
    if before != now:
        raise InputError(
            f"In training, VecNormalize scaled observations of the shapes {list(before.values())}, and this one scales "
            f"{list(now.values())}. Give it the same norm_obs and norm_obs_keys and the same place, or leave it out."
        )
    target.ret_rms, target.epsilon, target.clip_obs = deepcopy(source.ret_rms), source.epsilon, source.clip_obs
    if not same_statistics(source, target):
        target.obs_rms = deepcopy(source.obs_rms)


@contextmanager
def frozen_statistics(venv: VecEnv) -> Iterator[None]:
    """Neither ``VecNormalize`` nor Gymnasium's ``NormalizeObservation`` learns inside the block."""
    with ExitStack() as undo:
        if (normalizer := unwrap_vec_normalize(venv)) is not None:
            undo.callback(setattr, normalizer, "training", normalizer.training)
            normalizer.training = False
        if learning := np.flatnonzero(any_wrapper(venv, partial(_swap_learning, False))).tolist():
            undo.callback(any_wrapper, venv, partial(_swap_learning, True), learning)
        yield


def _swap_learning(learns: bool, wrapper: Any) -> bool:
    if not isinstance(wrapper, NormalizeObservation) or wrapper.update_running_mean == learns:
        return False
    wrapper.update_running_mean = learns
    return True
