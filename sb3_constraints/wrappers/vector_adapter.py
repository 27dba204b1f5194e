"""A Gymnasium vector env, envpool's included, as an SB3 VecEnv."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_constraints.core.errors import InputError
from sb3_constraints.core.infos import RESET_STEP, BatchedInfos


class VectorEnvAdapter(VecEnv):
    """SB3 expects an episode's last step to return the next one's first observation.

    So an env that ends is reset at once wherever it can be. A simulator that cannot reset single envs spends the next
    step on that, and the step is marked for the learner, the cost ledger and the shield to leave out.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.env: Any = env
        *wrappers, base = self.layers()
        if not hasattr(env, "single_observation_space"):
            raise InputError(f"{env!r} has no single_observation_space. Pass its Stable-Baselines3 adapter instead.")
        if any(isinstance(wrapper, gym.wrappers.vector.NormalizeObservation) for wrapper in wrappers):
            raise InputError("Costs need raw observations. Remove NormalizeObservation, and put VecNormalize outside.")
        self._base, self._is_of_envs = base, isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        mode = AutoresetMode(getattr(base, "autoreset_mode", env.metadata.get("autoreset_mode", "NextStep")))
        self._resets_in_step = mode is AutoresetMode.SAME_STEP
        is_envpool = hasattr(base, "all_env_ids")
        self._resets_on_request = mode is AutoresetMode.DISABLED or (not wrappers and (self._is_of_envs or is_envpool))
        self._returns, self._lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, int)
        self._resetting = np.zeros(env.num_envs, bool)
        self._kinds: dict[str, set[bool]] = {}
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        if isinstance(base, AsyncVectorEnv) and self.has_attr("read_shield"):
            raise InputError(
                "The shields in an AsyncVectorEnv cannot be saved. Put VecResidualShield around it instead."
            )

    def layers(self) -> Iterator[Any]:
        """The vector wrappers from the outside in, and then what they wrap."""
        yield (layer := self.env)
        while isinstance(layer, VectorWrapper):
            yield (layer := layer.env)

    def reset(self) -> Any:
        given = {"seed": list(self._seeds) if self._is_of_envs else self._seeds[0], "options": self._options[0] or None}
        obs, _ = self.env.reset(**given)
        self._reset_seeds()
        self._reset_options()
        self._returns[:], self._lengths[:], self._resetting[:] = 0, 0, False
        if any(len(part) != self.num_envs for part in parts(obs).values()):
            raise InputError(f"Each step must return all {self.num_envs} envs. In envpool, leave batch_size out.")
        return deepcopy(obs)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        obs, rewards, terminated, truncated, info = self.env.step(self._actions)
        obs, rewards = deepcopy(obs), np.array(rewards, np.float32)  # a simulator may reuse its arrays
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        dones, columns = terminated | truncated, dict(info)
        self._returns += rewards
        self._lengths += ~self._resetting
        added = {"TimeLimit.truncated": truncated & ~terminated, RESET_STEP: self._resetting}
        if dones.any():
            last = deepcopy(obs)
            if self._resets_in_step:
                if (final := columns.pop("final_obs", None)) is not None:
                    is_stacked = isinstance(final, Mapping) or final.dtype != object
                    for key, part in parts(last).items():
                        part[dones] = (
                            parts(final)[key][dones] if is_stacked else [parts(one)[key] for one in final[dones]]
                        )
                if (final := columns.pop("final_info", None)) is not None:
                    self._note_kinds(final)
                    columns = _overlaid(columns, final, dones)
            elif self._resets_on_request:
                for key, first in parts(self.env.reset(options={"reset_mask": dones.copy()})[0]).items():
                    parts(obs)[key][dones] = first[dones] if len(first) == self.num_envs else first
            episode = {"r": self._returns.copy(), "l": self._lengths.copy()}
            added |= {
                "terminal_observation": last,
                "_terminal_observation": dones,
                "episode": episode,
                "_episode": dones,
            }
            self._returns[dones], self._lengths[dones] = 0, 0
        self._resetting = dones & (not (self._resets_in_step or self._resets_on_request))
        self._note_kinds(info)
        infos = BatchedInfos(self.num_envs, columns | added)
        infos.cast = dict(self._kinds)
        return obs, rewards, dones, infos

    def _note_kinds(self, info: Mapping[str, Any]) -> None:
        """Gymnasium casts each entry to the type of the first env's, so 0 and 0.7 become 0 and 0."""
        for key, column in info.items() if self._is_of_envs else ():
            if isinstance(column, np.ndarray):
                self._kinds.setdefault(key, set()).add(column.dtype.kind == "f")

    def close(self) -> None:
        self.env.close()

    def get_images(self) -> Any:
        return self.env.render()

    def has_attr(self, attr_name: str) -> bool:
        return self._is_of_envs and all(self._base.call("has_wrapper_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if self.has_attr(attr_name):
            return self.env_method("get_wrapper_attr", attr_name, indices=indices)
        return [getattr(self.env, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.env_method("set_wrapper_attr", attr_name, value, indices=indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if isinstance(self._base, SyncVectorEnv):
            envs = [self._base.envs[index] for index in self._get_indices(indices)]
            return [env.get_wrapper_attr(method_name)(*args, **kwargs) for env in envs]
        if not self._is_of_envs:
            raise NotImplementedError(f"{self.env!r} is one batched simulator, with no envs to call {method_name} on.")
        results = self._base.call(method_name, *args, **kwargs)  # workers cannot be called singly
        return [results[index] for index in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        envs = self._base.envs if isinstance(self._base, SyncVectorEnv) else None
        return [envs is not None and is_wrapped(envs[index], wrapper_class) for index in self._get_indices(indices)]


def parts(obs: Any) -> Mapping[Any, Any]:
    """The arrays of an observation, by key or position."""
    return obs if isinstance(obs, Mapping) else dict(enumerate(obs)) if isinstance(obs, tuple) else {"": obs}


def _overlaid(columns: Mapping[str, Any], final: Mapping[str, Any], dones: np.ndarray) -> dict[str, Any]:
    """For the envs that ended, the info of their last step in the place of that of their reset."""
    merged: dict[str, Any] = {}
    for key in (key for key in {**columns, **final} if not str(key).startswith("_")):
        going_on, ended = columns.get(key, final.get(key)), final.get(key, columns.get(key))
        if isinstance(ended, Mapping):
            merged[key] = _overlaid(columns.get(key, {}), final.get(key, {}), dones)
        else:
            merged[key] = np.where(dones.reshape(-1, *[1] * (np.ndim(ended) - 1)), ended, going_on)
        merged[f"_{key}"] = np.where(dones, final.get(f"_{key}", key in final), columns.get(f"_{key}", key in columns))
    return merged
