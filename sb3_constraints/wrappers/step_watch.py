"""Noticing costs that a wrapper loses by skipping frames, and a ``step`` that returns six values.

From outside, a wrapper that steps its env four times looks like one that steps it once. So the calls of ``step`` are
followed with Python's profiling hook, which changes no object and causes no extra step.
"""

import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.wrappers.common import TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_constraints.core.errors import CostError, UserError
from sb3_constraints.core.infos import read_costs
from sb3_constraints.core.modes import MODES
from sb3_constraints.wrappers.cost import SIX_VALUES
from sb3_constraints.wrappers.layers import any_wrapper, is_reachable, vec_layers

_ONE_STEP_WRAPPERS = (
    *(gym.Wrapper, gym.ObservationWrapper, gym.ActionWrapper, gym.RewardWrapper, Monitor),
    *(TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.RecordEpisodeStatistics),
    *(wrappers.NormalizeReward, wrappers.FrameStackObservation, wrappers.TimeAwareObservation, wrappers.RecordVideo),
)
_ONE_STEP = {wrapper.step for wrapper in _ONE_STEP_WRAPPERS}
_TRUSTED_MODULES = ("sb3_constraints.", "stable_baselines3.common.vec_env.", "rl_zoo3.gym_patches")


def _may_skip(layer: Any) -> bool:
    if not isinstance(layer, gym.Wrapper | VecEnvWrapper):
        return False
    step = type(layer).step_wait if isinstance(layer, VecEnvWrapper) else type(layer).step
    return step not in _ONE_STEP and not getattr(step, "__module__", "").startswith(_TRUSTED_MODULES)


class _Hook:
    """Compares the costs that each wrapper returns with those that its env returned to it."""

    def __init__(self, modes: Mapping[str, str], steps: float) -> None:
        self.modes, self.steps_left = modes, steps
        self.lost: set[str] = set()
        self.saw_skip = self.saw_sum = False
        self.last_size = 0
        self._calls: list[tuple[FrameType, Any, list[Any] | None]] = []

    def install(self) -> None:
        self._earlier: Any = sys.getprofile()
        sys.setprofile(self._on_event)

    def remove(self) -> None:
        if sys.getprofile() == self._on_event:
            sys.setprofile(self._earlier if callable(self._earlier) else None)
            getattr(self._earlier, "enable", lambda: None)()  # how cProfile is put back

    @property
    def is_undecided(self) -> bool:
        """Frames are skipped, and their costs have not yet shown whether they are added up."""
        return self.saw_skip and not (self.saw_sum or self.lost)

    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        if (name := frame.f_code.co_name) not in {"step", "step_wait"}:
            return
        if event == "call":
            layer = frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
            is_new = not self._calls or self._calls[-1][1] is not layer  # and not a call of super().step
            if is_new and isinstance(layer, gym.Env if name == "step" else VecEnv):
                self._calls.append((frame, layer, [] if _may_skip(layer) else None))
        elif event == "return" and self._calls and self._calls[-1][0] is frame:
            _, layer, inner = self._calls.pop()
            if isinstance(result, tuple):
                self._returned(layer, inner or [], result)

    def _returned(self, layer: Any, inner: list[Any], result: tuple[Any, ...]) -> None:
        self.last_size = len(result)
        if len(inner) > 1 and self.modes:
            self._compare(np.nan_to_num(inner), np.nan_to_num(self._costs(layer, result)))
        if self._calls:
            _, caller, siblings = self._calls[-1]
            if siblings is not None and layer is (caller.venv if isinstance(caller, VecEnvWrapper) else caller.env):
                siblings.append(self._costs(layer, result))
        else:
            self.steps_left -= 1
            if self.steps_left <= 0 and not self.is_undecided:
                self.remove()

    def _costs(self, layer: Any, result: tuple[Any, ...]) -> list[Any]:
        """``(keys, envs)``. What is not a cost yet, at this depth, counts as none."""
        infos = result[-1] if isinstance(layer, VecEnv) else result[-1:]
        try:
            return [read_costs(infos, key, MODES[mode]) for key, mode in self.modes.items()]
        except (CostError, TypeError):
            return [[0.0] * len(infos)] * len(self.modes)

    def _compare(self, inner: np.ndarray, outer: np.ndarray) -> None:
        self.saw_skip = True
        for (key, mode), by_env, reported in zip(self.modes.items(), inner.transpose(1, 2, 0).tolist(), outer.tolist()):
            for frames, cost in zip(by_env, reported):
                rights = (sum(frames), MODES[mode].combine(frames))
                if cost not in (0, *frames):
                    self.saw_sum = True
                elif not any(math.isclose(MODES[mode].combine([cost]), right) for right in rights):
                    self.lost.add(key)


_worker_hooks: list[_Hook] = []


def _start_in_worker(modes: Mapping[str, str], main_process: int, wrapper: Any) -> bool:
    if (may_skip := _may_skip(wrapper)) and os.getpid() != main_process:
        _worker_hooks.append(_Hook(modes, math.inf))
        _worker_hooks[-1].install()
    return may_skip


def _ask_worker(question: str, wrapper: Any) -> bool:
    return bool(_worker_hooks and getattr(_worker_hooks[-1], question))


def _stop_in_worker(wrapper: Any) -> bool:
    if (may_skip := _may_skip(wrapper)) and _worker_hooks:
        _worker_hooks.pop().remove()
    return may_skip


class StepWatch:
    """Watches an env's first ``steps`` steps, or just the first if all of its wrappers are known to step once."""

    def __init__(self, steps: float = math.inf) -> None:
        self.steps_left = steps

    @contextmanager
    def over(self, venv: VecEnv, modes: Mapping[str, str]) -> Iterator[None]:
        """Raise a CostError at the end of the block if these costs were lost in it."""
        in_envs = any(any_wrapper(venv, partial(_start_in_worker, dict(modes), os.getpid())))
        hook = _Hook(modes, self.steps_left if in_envs or any(map(_may_skip, vec_layers(venv))) else 1)
        hook.install()
        lost = undecided = False
        try:
            yield
            lost, undecided = (
                in_envs and any(any_wrapper(venv, partial(_ask_worker, name))) for name in ("lost", "is_undecided")
            )
        except (ValueError, gym.error.Error) as error:
            if hook.last_size == 6 and not isinstance(error, UserError):
                raise CostError(SIX_VALUES) from error
            raise
        finally:
            hook.remove()
            if in_envs and is_reachable(venv):
                any_wrapper(venv, _stop_in_worker)
        if lost or hook.lost:
            raise CostError(
                "A wrapper takes several steps of its env for each action, and loses their costs under "
                f"{sorted(hook.lost or modes)}. Use sb3_constraints.ActionRepeat(env, n), or add the costs up in it."
            )
        self.steps_left = max(hook.steps_left, undecided or hook.is_undecided)
