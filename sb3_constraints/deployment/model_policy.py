"""A copy of a model's policy, with the normalisation and the frame stack that fed it."""

import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize

from sb3_constraints.core.errors import InputError
from sb3_constraints.deployment.policy import Arrays

Shape = tuple[int, ...]
LSTM_MEMORY = ("lstm_h", "lstm_c")


class Part(NamedTuple):
    """The observation, or one key of a Dict, on its way from the env to the policy."""

    key: str | None
    space: Any  # as the policy sees it
    shape: Shape  # of one frame
    axis: int  # along which frames are stacked, counting the batch's
    mean: np.ndarray | None  # None if it is not normalised
    std: np.ndarray | None

    def name(self, kind: str) -> str:
        """The name of this part's input ``obs`` or ``frames``."""
        return kind if self.key is None else f"{kind}.{self.key}"


class ModelPolicy:
    """A :class:`~sb3_constraints.deployment.policy.Policy` that runs SB3's own ``predict``, on the CPU.

    :param frame_stack: how many frames a VecFrameStack outside the normaliser holds
    :param frame_shape: the shape of one of them, by key for a Dict
    """

    def __init__(
        self,
        policy: Any,
        normalizer: VecNormalize | None,
        frame_stack: int = 1,
        frame_shape: Any = None,
    ) -> None:
        # Not deepcopy, which refuses the tensors that a policy keeps from its last update.
        th.save(policy, file := io.BytesIO(), pickle_module=cloudpickle)
        self.policy = th.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
        self.policy.set_training_mode(False)
        self.frame_stack, self.clip = frame_stack, normalizer.clip_obs if normalizer else np.inf
        space = self.policy.observation_space
        frames = frame_shape if isinstance(frame_shape, Mapping) else {None: frame_shape}
        self.parts = [
            _part(key, part, normalizer, frame_stack, frames.get(key))
            for key, part in (space.spaces.items() if isinstance(space, spaces.Dict) else [(None, space)])
        ]
        self.blank_inputs = {part.name("obs"): np.zeros((1, *part.shape), part.space.dtype) for part in self.parts}
        if isinstance(policy, MaskableActorCriticPolicy):
            self.blank_inputs["action_masks"] = np.zeros((1, policy.action_net.state_dict()["bias"].numel()), bool)
        if isinstance(policy, RecurrentActorCriticPolicy):
            self.blank_inputs |= {name: np.zeros(policy.lstm_hidden_state_shape, np.float32) for name in LSTM_MEMORY}
        for part in self.parts if frame_stack > 1 else []:
            self.blank_inputs[part.name("frames")] = np.zeros((1, *part.space.shape), part.space.dtype)

    def run(self, inputs: Arrays) -> Arrays:
        obs, outputs = {}, {}
        for part in self.parts:
            value = inputs[part.name("obs")]
            if part.mean is not None:
                value = ((value - part.mean) / part.std).clip(-self.clip, self.clip).astype(np.float32)
            if self.frame_stack > 1:
                _, kept = np.split(inputs[part.name("frames")], [value.shape[part.axis]], part.axis)
                value = outputs[part.name("next_frames")] = np.concatenate([kept, value.astype(kept.dtype)], part.axis)
            obs[part.key] = value
        extras: dict[str, Any] = {"action_masks": inputs["action_masks"]} if "action_masks" in inputs else {}
        if LSTM_MEMORY[0] in inputs:
            extras["state"] = tuple(inputs[name] for name in LSTM_MEMORY)
        action, state = self.policy.predict(obs.get(None, obs), deterministic=True, **extras)
        return {"action": action, **{f"next_{name}": part for name, part in zip(LSTM_MEMORY, state or ())}, **outputs}


def _part(key: str | None, space: Any, normalizer: VecNormalize | None, stack: int, frame: Shape | None) -> Part:
    shape, axis = _one_frame(space, stack, frame) if stack > 1 else (space.shape, 0)
    statistics: Any = normalizer.obs_rms if normalizer is not None and normalizer.norm_obs else None
    if isinstance(statistics, dict) and key is not None:
        statistics = statistics.get(key)
    if normalizer is None or statistics is None:
        return Part(key, space, shape, axis + 1, None, None)
    if isinstance(statistics, dict) or statistics.mean.shape != shape:
        raise InputError(
            f"The normaliser's statistics do not fit the policy's observations, which come from {space}. "
            "Use the statistics that were saved with this model."
        )
    return Part(key, space, shape, axis + 1, statistics.mean.copy(), np.sqrt(statistics.var + normalizer.epsilon))


def _one_frame(space: Any, stack: int, frame: Shape | None) -> tuple[Shape, int]:
    """The shape of a frame as the policy sees it, and the axis along which ``stack`` of them fill ``space``."""
    frame = tuple(frame or ())
    # SB3 moves an image's channels to the front after stacking.
    for shape in [frame, (*frame[2:], *frame[:2])] if is_image_space(space) else [frame]:
        for axis in range(len(shape)):
            if (*shape[:axis], shape[axis] * stack, *shape[axis + 1 :]) == space.shape:
                return shape, axis
    raise InputError(
        f"{stack} frames of shape {frame} do not make up the policy's observation, which is {space}. "
        "Put VecFrameStack outside all wrappers that change the observation."
    )
