"""A model's policy as one ONNX graph, from raw observations to the action that goes to the env."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from torch.distributions import Distribution

from sb3_constraints.core.errors import InputError
from sb3_constraints.deployment.model_policy import LSTM_MEMORY, ModelPolicy
from sb3_constraints.deployment.policy import Arrays, OnnxPolicy, require

_OPSET = 18  # the oldest that torch writes without a conversion
_CHECKED_OBSERVATIONS = 64
_REMEDY = "so nothing was written. Deploy the model's zip with Controller.from_model."


def export(source: ModelPolicy) -> OnnxPolicy:
    """The same policy as a graph. Raises unless onnxruntime gives the outputs that SB3's ``predict`` does."""
    require("onnxscript", "onnxruntime")
    example = _random_inputs(source, 2)
    try:
        with _tracing():
            program: Any = th.onnx.export(
                _Graph(source).eval(),
                tuple(map(th.as_tensor, example.values())),
                input_names=list(example),
                output_names=list(source.run(example)),
                dynamic_shapes=(tuple({_batch_axis(name): th.export.Dim("batch")} for name in example),),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except th.onnx.OnnxExporterError as error:
        raise InputError(f"torch cannot turn this policy into an ONNX graph, {_REMEDY}") from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    exported = OnnxPolicy(program.model_proto.SerializeToString())
    for count in (1, _CHECKED_OBSERVATIONS):
        inputs = _random_inputs(source, count)
        outputs = exported.run(inputs)
        for name, expected in source.run(inputs).items():
            tolerance = 1e-4 * max(np.abs(expected).max(), 1e-2)
            if outputs[name].shape != expected.shape or not np.allclose(outputs[name], expected, atol=tolerance):
                raise InputError(f"The ONNX graph does not give this policy's actions, {_REMEDY}")
    return exported


@contextmanager
def _tracing() -> Iterator[None]:
    """No checks of distributions' arguments, whose branches cannot be traced, and none of the exporter's chatter."""
    logger = logging.getLogger("torch.onnx")
    level, validates = logger.level, Distribution._validate_args
    logger.setLevel(logging.ERROR)
    Distribution.set_default_validate_args(False)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # its doubts are settled by comparing the outputs
            yield
    finally:
        logger.setLevel(level)
        Distribution.set_default_validate_args(validates)


class _Graph(th.nn.Module):
    """:meth:`ModelPolicy.run` in torch."""

    def __init__(self, source: ModelPolicy) -> None:
        super().__init__()
        self.source, self.policy = source, source.policy

    def forward(self, *tensors: th.Tensor) -> tuple[th.Tensor, ...]:
        source, policy = self.source, self.policy
        inputs, parts, frames = dict(zip(source.blank_inputs, tensors)), {}, []
        for part in source.parts:
            value = inputs[part.name("obs")]
            if part.mean is not None:
                # In float64, like VecNormalize: a nearly constant entry would lose its digits otherwise.
                value = (value.double() - th.tensor(part.mean)) / th.tensor(part.std)
                value = value.float().clamp(-source.clip, source.clip)
            if source.frame_stack > 1:
                stack, size = inputs[part.name("frames")], value.shape[part.axis]
                kept = stack.narrow(part.axis, size, stack.shape[part.axis] - size)
                frames.append(value := th.cat([kept, value.to(stack.dtype)], part.axis))
            parts[part.key] = value
        obs: Any = parts.get(None, parts)
        memory = ()
        if LSTM_MEMORY[0] in inputs:
            # RecurrentPPO's own forward pass branches on its inputs' values, which cannot be traced.
            features = BaseModel.extract_features(policy, obs, policy.pi_features_extractor)
            latent, memory = policy.lstm_actor(features[None], tuple(inputs[name] for name in LSTM_MEMORY))
            action = policy._get_action_dist_from_latent(policy.mlp_extractor.forward_actor(latent[0])).mode()
        elif "action_masks" in inputs:
            action = policy._predict(obs, deterministic=True, action_masks=inputs["action_masks"])
        else:
            action = policy._predict(obs, deterministic=True)
        space = policy.action_space
        action = action.reshape(-1, *space.shape)
        if isinstance(space, spaces.Box):
            dtype = np.promote_types(space.dtype, np.float32)
            low, high = th.tensor(space.low.astype(dtype)), th.tensor(space.high.astype(dtype))
            action = action.to(low.dtype)
            action = (
                low + (action + 1) / 2 * (high - low) if policy.squash_output else action.maximum(low).minimum(high)
            )
        return action, *memory, *frames


def _batch_axis(name: str) -> int:
    return int(name in LSTM_MEMORY)


def _random_inputs(source: ModelPolicy, count: int) -> Arrays:
    """A batch of inputs by name, like those seen in training where the statistics tell."""
    rng, inputs = np.random.default_rng(count), {}
    for name, blank in source.blank_inputs.items():
        shape = blank.repeat(count, _batch_axis(name)).shape
        inputs[name] = rng.random(shape) < 0.7 if name == "action_masks" else rng.uniform(-1, 1, shape)
    for part in source.parts:
        name, space = part.name("obs"), part.space
        if part.mean is not None and part.std is not None:
            inputs[name] = rng.normal(part.mean, part.std, inputs[name].shape)
        elif isinstance(space, spaces.Box) and space.dtype.kind == "f":
            inputs[name] = _first_frame(rng.normal(size=(count, *space.shape)).clip(space.low, space.high), part.shape)
        else:
            inputs[name] = _first_frame(np.array([space.sample() for _ in range(count)]), part.shape)
    return {name: values.astype(source.blank_inputs[name].dtype) for name, values in inputs.items()}


def _first_frame(stacks: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return stacks[tuple(map(slice, (None, *shape)))]
