"""From observations to a network's input, as SB3's preprocessing and its flattening extractors make it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_constraints.algorithms.tuned.stock import NotStock, require_type
from sb3_constraints.core.errors import InputError

Encoder = Callable[[Any], np.ndarray]
_NUMBERS = (np.ndarray, np.generic, int)


def read_encoder(policy: Any, *extractors: Any) -> Encoder:
    """A function from a batch of ``policy``'s observations to rows. :class:`NotStock` unless ``extractors`` flatten."""
    space = policy.observation_space
    is_dict = isinstance(space, spaces.Dict)
    for extractor in extractors:
        require_type(extractor, CombinedExtractor if is_dict else FlattenExtractor)
        if is_dict and list(extractor.extractors) != list(space.spaces):
            raise NotStock("its features extractor was changed")
        for layer in extractor.extractors.values() if is_dict else [extractor.flatten]:
            require_type(layer, nn.Flatten)
    if not is_dict:
        return _encoder(space, policy.normalize_images)
    parts = [(key, _encoder(part, policy.normalize_images)) for key, part in space.spaces.items()]
    return lambda obs: np.concatenate([encode(obs[key]) for key, encode in parts], 1, dtype=np.float32)


def _encoder(space: Any, normalize_images: bool) -> Encoder:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _one_hot(space)
    width = math.prod(space.shape)
    if normalize_images and is_image_space(space):
        return lambda obs: obs.reshape(-1, width) / np.float32(255)
    return lambda obs: obs if obs.ndim == 2 else obs.reshape(-1, width)


def _one_hot(space: spaces.Discrete | spaces.MultiDiscrete) -> Encoder:
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    entries = np.repeat(np.arange(len(sizes)), sizes)
    values = np.concatenate([np.arange(size) for size in sizes])

    def encode(obs: np.ndarray) -> np.ndarray:
        flags = obs.reshape(-1, len(sizes)).take(entries, 1) == values
        if np.count_nonzero(flags) != obs.size:
            raise InputError(f"The observation {obs} does not count from 0 within {space}. Correct the env's space.")
        return flags

    return encode


def as_batch(observation: Any, space: Any) -> tuple[Any, bool] | None:
    """What ``predict`` was given as a batch, and whether it was one already. None leaves an unusual form to SB3."""
    if isinstance(observation, _NUMBERS):
        observation = np.asarray(observation)
        if observation.shape == space.shape:
            return observation[None], False
        return (observation, True) if observation.shape[1:] == space.shape else None
    if isinstance(observation, dict) and isinstance(space, spaces.Dict) and observation.keys() == space.spaces.keys():
        parts: list[Any] = [as_batch(observation[key], part) for key, part in space.spaces.items()]
        if all(parts) and len({was_batch for _, was_batch in parts}) == 1:
            return {key: batch for key, (batch, _) in zip(space.spaces, parts)}, parts[0][1]
    return None
