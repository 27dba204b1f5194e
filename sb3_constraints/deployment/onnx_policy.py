"""A policy as one ONNX graph, from raw observations to the action that goes to the env."""

import io
import warnings
from typing import Any

import numpy as np
import onnxruntime
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_constraints.core.errors import InputError

Arrays = dict[str, np.ndarray]
_MEMORY = ("lstm_h", "lstm_c")
_CHECKED_OBSERVATIONS = 64


def to_onnx(model: Any, normalizer: VecNormalize | None) -> bytes:
    """The deterministic policy's graph. Raises unless onnxruntime gives the actions that ``model.predict`` does."""
    graph = _Graph(model.policy, normalizer).eval()
    example, file = graph.random_inputs(2), io.BytesIO()
    outputs = ["action", *(f"next_{name}" for name in _MEMORY if name in example)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer's doubts are settled by the comparison below
        th.onnx.export(
            graph,
            tuple(map(th.as_tensor, example.values())),
            file,  # type: ignore[arg-type]
            input_names=list(example),
            output_names=outputs,
            dynamic_axes={name: {int("lstm" in name): "batch"} for name in (*example, *outputs)},
            opset_version=17,
            dynamo=False,
        )
    inputs = graph.random_inputs(_CHECKED_OBSERVATIONS)
    session = onnxruntime.InferenceSession(file.getvalue())
    actions = session.run(["action"], {entry.name: inputs[entry.name] for entry in session.get_inputs()})[0]
    expected = graph.predict_with(model, inputs)
    if actions.shape != expected.shape or not np.allclose(actions, expected, atol=1e-4 * np.abs(expected).max()):
        raise InputError("The ONNX graph does not give this policy's actions, so nothing was written. Deploy its zip.")
    return file.getvalue()


class _Graph(th.nn.Module):
    def __init__(self, policy: Any, normalizer: VecNormalize | None) -> None:
        super().__init__()
        self.policy, self.normalizer = policy, normalizer
        space = policy.observation_space
        self.is_dict = isinstance(space, spaces.Dict)
        self.parts: dict[str, Any] = dict(space.spaces) if self.is_dict else {"": space}
        self.statistics: dict[str, RunningMeanStd] = {}
        if normalizer is not None and normalizer.norm_obs:
            self.statistics = normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {"": normalizer.obs_rms}
        if any(statistics.mean.shape != self.parts[key].shape for key, statistics in self.statistics.items()):
            raise InputError("Images that VecNormalize scales cannot be exported. Train with norm_obs off.")

    def forward(self, *inputs: th.Tensor) -> tuple[th.Tensor, ...]:
        policy, extras = self.policy, inputs[len(self.parts) :]
        parts = {key: self._normalized(key, part) for key, part in zip(self.parts, inputs)}
        obs, memory = parts if self.is_dict else parts[""], ()
        if isinstance(policy, RecurrentActorCriticPolicy):
            no_starts = th.zeros_like(extras[0][0, :, 0])
            action, memory = policy._predict(obs, extras, no_starts, deterministic=True)  # type: ignore[arg-type,assignment]
        elif isinstance(policy, MaskableActorCriticPolicy):
            action = policy._predict(obs, deterministic=True, action_masks=extras[0])  # type: ignore[arg-type]
        else:
            action = policy._predict(obs, deterministic=True)
        space = policy.action_space
        action = action.reshape(-1, *space.shape)
        if isinstance(space, spaces.Box):
            low, high = th.tensor(space.low, dtype=action.dtype), th.tensor(space.high, dtype=action.dtype)
            action = low + (action + 1) / 2 * (high - low) if policy.squash_output else action.clamp(low, high)
        return action, *memory

    def _normalized(self, key: str, part: th.Tensor) -> th.Tensor:
        if self.normalizer is None or key not in self.statistics:
            return part
        statistics, clip = self.statistics[key], self.normalizer.clip_obs
        # In float64, like VecNormalize: a nearly constant entry would lose its digits otherwise.
        centred = part.double() - th.tensor(statistics.mean)
        return (centred / th.tensor(np.sqrt(statistics.var + self.normalizer.epsilon))).float().clamp(-clip, clip)

    def random_inputs(self, count: int) -> Arrays:
        """A batch of inputs by name, like those seen in training where the statistics tell."""
        rng, policy, inputs = np.random.default_rng(count), self.policy, {}
        for key, space in self.parts.items():
            if key in self.statistics:
                statistics = self.statistics[key]
                values = rng.normal(statistics.mean, np.sqrt(statistics.var), (count, *space.shape))
            elif isinstance(space, spaces.Box) and space.dtype.kind == "f":
                values = rng.normal(size=(count, *space.shape)).clip(space.low, space.high)
            else:
                values = np.array([space.sample() for _ in range(count)])
            inputs[f"obs.{key}" if self.is_dict else "obs"] = values.astype(space.dtype)
        if isinstance(policy, RecurrentActorCriticPolicy):
            layers, _, width = policy.lstm_hidden_state_shape
            inputs |= {name: rng.uniform(-1, 1, (layers, count, width)).astype(np.float32) for name in _MEMORY}
        elif isinstance(policy, MaskableActorCriticPolicy):
            inputs["action_masks"] = rng.random((count, policy.action_net.state_dict()["bias"].numel())) < 0.7
        return inputs

    def predict_with(self, model: Any, inputs: Arrays) -> np.ndarray:
        """What SB3 itself makes of these inputs."""
        parts = dict(zip(self.parts, inputs.values()))
        obs: Any = parts if self.is_dict else parts[""]
        extras: dict[str, Any] = {name: inputs[name] for name in inputs if name == "action_masks"}
        if _MEMORY[0] in inputs:
            extras = {
                "state": tuple(inputs[name] for name in _MEMORY),
                "episode_start": np.zeros(inputs["lstm_h"].shape[1]),
            }
        obs = obs if self.normalizer is None else self.normalizer.normalize_obs(obs)
        return model.predict(obs, deterministic=True, **extras)[0]
