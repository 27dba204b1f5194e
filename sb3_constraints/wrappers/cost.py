"""Putting costs into ``info``."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium.utils import RecordConstructorArgs

from sb3_constraints.core.errors import CostError
from sb3_constraints.core.infos import as_reported
from sb3_constraints.core.parsing import as_callable

CostFunction = Callable[..., Any]
_EXTRAS = ("reward", "terminated", "truncated", "previous_obs")
SIX_VALUES = (
    "The env's step returns six values, with the cost third. Wrap it in CostWrapper(env) before any other wrapper."
)


class CostWrapper(gym.Wrapper, RecordConstructorArgs):
    """Report each step's cost in ``info``, as floats or arrays of them.

    :param env: the env to wrap
    :param cost: ``cost(obs, action, info)``, or its dotted import path. It gets the observation after the step, and
        returns a number or an array for ``info["cost"]``, or a dict of named ones. It may also name ``reward``,
        ``terminated``, ``truncated`` and ``previous_obs`` as keyword parameters. Leave it out to adapt an env whose
        ``step`` returns ``(obs, reward, cost, terminated, truncated, info)``.
    """

    def __init__(self, env: gym.Env, cost: CostFunction | str | None = None) -> None:
        RecordConstructorArgs.__init__(self, cost=cost, _disable_deepcopy=True)
        gym.Wrapper.__init__(self, env)
        self._cost_function = None if cost is None else as_callable(cost, "cost")
        self.label = f"CostWrapper:{function_label(self._cost_function)}"
        self.reported_keys: set[str] = set()
        parameters: Mapping[str, inspect.Parameter] = {}
        with suppress(TypeError, ValueError):  # no function, or a compiled one with no signature
            parameters = inspect.signature(self._cost_function).parameters  # type: ignore[arg-type]
        self._extras = [
            name
            for at, (name, each) in enumerate(parameters.items())
            if name in _EXTRAS and (at > 2 or each.kind is each.KEYWORD_ONLY)
        ]
        self._previous_obs: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._remember(obs)
        return obs, info

    def _remember(self, obs: Any) -> None:
        if "previous_obs" in self._extras:
            self._previous_obs = deepcopy(obs)  # an env may return the same array at every step

    def __str__(self) -> str:
        return f"<{self.label}{self.env}>"

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result: tuple[Any, ...] = self.env.step(action)
        if self._cost_function is None:
            if len(result) != 6:
                raise CostError(
                    f"CostWrapper has no cost function, and the env's step returns {len(result)} values, not six. "
                    "Pass one: CostWrapper(env, lambda obs, action, info: ...)."
                )
            obs, reward, cost, terminated, truncated, info = result
        else:
            if len(result) == 6:
                raise CostError(
                    "The env's step returns six values. Adapt it first, so that its own cost is kept: "
                    "CostWrapper(CostWrapper(env), cost), with a cost function that returns a dict of other keys."
                )
            obs, reward, terminated, truncated, info = result
            if self._extras:
                extras = dict(zip(_EXTRAS, (reward, terminated, truncated, self._previous_obs)))
                cost = self._cost_function(obs, action, info, **{name: extras[name] for name in self._extras})
                self._remember(obs)
            else:
                cost = self._cost_function(obs, action, info)
        info = dict(info)
        if type(cost) is not float and isinstance(cost, Mapping):
            info.update({key: as_reported(value, key) for key, value in cost.items()})
            self.reported_keys.update(cost)
        else:
            info["cost"] = as_reported(cost, "cost")
        return obs, reward, terminated, truncated, info


def cost_keys(env: gym.Env) -> Iterator[str]:
    """The named costs that the env's ``CostWrapper``s have reported so far."""
    while isinstance(env, gym.Wrapper):
        yield from env.reported_keys if isinstance(env, CostWrapper) else ()
        env = env.env


def function_label(function: Any) -> str:
    """Tells one cost function from another in any later program: its name or, for a lambda, the keys that it spells."""
    name = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>":
        constants = [part for each in function.__code__.co_consts for part in (each if type(each) is tuple else [each])]
        name = "_".join(["lambda", *sorted({part for part in constants if isinstance(part, str)})])
    return re.sub(r"\W", "_", name)
