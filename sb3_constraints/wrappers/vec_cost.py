"""Putting costs into the infos of a whole batch of envs."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, is_vecenv_wrapped

from sb3_constraints.core.errors import InputError
from sb3_constraints.core.infos import BatchedInfos, as_cost_table
from sb3_constraints.core.parsing import as_callable
from sb3_constraints.wrappers.cost import function_label
from sb3_constraints.wrappers.vector_adapter import VectorEnvAdapter, parts


class VecCostWrapper(VecEnvWrapper):
    """Report the costs of all envs with one call a step. The result is an SB3 ``VecEnv``.

    :param venv: an SB3 ``VecEnv``, or a ``gymnasium.vector.VectorEnv`` in any autoreset mode
    :param cost: ``cost(obs, actions, infos)``, or its dotted import path. It gets the observations after the step, an
        episode's last one included, and returns an array for ``"cost"`` or a dict of named arrays. ``infos["speed"]``
        is an array, and ``infos[3]`` one env's dict. Leave it out if the envs report their own costs.
    """

    def __init__(self, venv: VecEnv | VectorEnv, cost: Callable[[Any, Any, Any], Any] | str | None = None) -> None:
        if not isinstance(venv, VecEnv):
            if not isinstance(venv, VectorEnv):
                raise InputError(f"VecCostWrapper wraps a VecEnv or a VectorEnv, not {venv!r}. Use CostWrapper.")
            venv = VectorEnvAdapter(venv)
        if is_vecenv_wrapped(venv, VecNormalize):
            raise InputError("Costs need raw observations. Put it inside: VecNormalize(VecCostWrapper(venv, cost)).")
        super().__init__(venv)
        self._cost_function = None if cost is None else as_callable(cost, "cost")
        self.label = f"VecCostWrapper:{function_label(self._cost_function)}"

    def reset(self) -> Any:
        return self.venv.reset()

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.array(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        obs, rewards, dones, given = self.venv.step_wait()
        dones = np.asarray(dones, bool)
        infos = given if isinstance(given, BatchedInfos) else BatchedInfos(self.num_envs, {}, given or ())
        if self._cost_function is not None:
            costs = self._cost_function(_after_the_step(obs, dones, infos), self._actions, infos)
            named = costs if isinstance(costs, Mapping) else {"cost": costs}
            tables = {key: as_cost_table(values, key, self.num_envs) for key, values in named.items()}
            infos.add({key: table if table.shape[1] > 1 else table[:, 0] for key, table in tables.items()})
        return obs, rewards, dones, infos


def _after_the_step(obs: Any, dones: np.ndarray, infos: BatchedInfos) -> Any:
    """For an env that has ended, ``obs`` already belongs to the next episode."""
    if "terminal_observation" in infos.columns or not dones.any():
        return infos.columns.get("terminal_observation", obs)
    following = deepcopy(obs)
    for env in np.flatnonzero(dones).tolist():
        for key, last in parts(infos[env].get("terminal_observation", {})).items():
            parts(following)[key][env] = last
    return following
