"""Replay buffers that keep each transition's costs, and shape every sample with the present multipliers."""

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3_constraints.core.constraint_set import VIOLATION, ConstraintSet
from sb3_constraints.core.errors import InputError
from sb3_constraints.core.files import check_format
from sb3_constraints.core.infos import array_key
from sb3_constraints.wrappers.normalization import reward_scale

FORMAT_VERSION = 2


class CostReplayBuffer(ReplayBuffer):
    """SB3's buffer, plus ``constraint_costs``: the unshaped costs, beside its rewards. See :func:`with_costs`."""

    constraints: ConstraintSet
    constraint_costs: dict[str, Any]
    n_steps, gamma = 1, 1.0
    void: np.ndarray | None = None  # marks rows that hold no true transition, and are never sampled

    def stored_costs(self) -> dict[str, np.ndarray]:
        """The cost arrays by key, which are made here if the buffer is still empty."""
        stored, watched = self.constraint_costs, self.constraints.ledger.channels
        if watched != stored["modes"]:
            limited = self.constraints.channels
            # An array that the env had yet to report was stored as one cost of 0.
            zero = {key for key, costs in stored["costs"].items() if not costs.any()}
            lacking = [
                key
                for key, _ in limited.items() - stored["modes"].items()
                if (key == array_key(key) or array_key(key) not in zero)
            ]
            if self.size() and lacking:
                raise InputError(
                    f"The replay buffer holds the costs {stored['modes']}, but the limits need {limited}. "
                    "Use a buffer saved with the same keys and modes, or empty it with model.replay_buffer.reset()."
                )
            costs = {key: stored["costs"].get(key, np.zeros_like(self.rewards)) for key in watched}
            stored = self.constraint_costs = stored | {"modes": dict(watched), "costs": costs}
        return stored["costs"]

    def add_costs(self, step_costs: Mapping[str, np.ndarray], reset_steps: np.ndarray | None) -> None:
        """Store the costs of the transitions that ``add`` is about to, and which of those are none."""
        for key, costs in self.stored_costs().items():
            costs[self.pos] = step_costs[key]
        if reset_steps is not None or self.void is not None:
            self._mark_void(self.pos, False if reset_steps is None else reset_steps)

    def cut_episodes(self) -> None:
        """The envs were reset in mid-episode, so nothing follows from the latest transitions."""
        cut = self.dones[self.pos - 1] == 0
        self.timeouts[self.pos - 1, cut] = 1
        if self.optimize_memory_usage:  # their next observations are about to be overwritten
            self._mark_void(self.pos - 1, cut)

    def _mark_void(self, row: int, envs: Any) -> None:
        if self.void is None:
            self.void = np.zeros(self.rewards.shape, bool)
        self.void[row] = envs

    def _usable(self, rows: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These draws, with others of them in the place of the void ones."""
        if self.void is not None and len(usable := np.flatnonzero(~self.void[rows, envs])):
            return np.resize(rows[usable], len(rows)), np.resize(envs[usable], len(rows))
        return rows, envs

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        samples = [_each(self.to_torch, part) for part in self.arrays_at(batch_inds, env) if part is not None]
        return (DictReplayBufferSamples if isinstance(self.observations, dict) else ReplayBufferSamples)(*samples)

    def arrays_at(self, rows: np.ndarray, env: VecNormalize | None) -> tuple[Any, ...]:
        """The fields of SB3's samples as arrays, from a random env of each row. SB3 keeps those draws to itself."""
        envs = np.random.randint(0, self.n_envs, size=len(rows)) if self.n_envs > 1 else np.zeros_like(rows)
        rows, envs = self._usable(rows, envs)
        # Positions in arrays whose rows and envs are one axis, which NumPy indexes several times as fast.
        first = last = rows * self.n_envs + envs
        steps, discounts = first[:, None], None
        if self.n_steps > 1:
            steps = (steps + self.n_envs * np.arange(self.n_steps)) % self.rewards.size
        # The penalty comes after VecNormalize's clipping, which would otherwise cap it.
        penalty = self.constraints.penalty({key: costs.take(steps) for key, costs in self.stored_costs().items()})
        rewards = self._normalize_reward(self.rewards.take(steps), env) - penalty / reward_scale(env)
        rewards = rewards.astype(np.float32, copy=False)
        if self.n_steps > 1:
            is_latest = steps // self.n_envs == (self.pos - 1) % self.buffer_size
            stops = (self.dones.take(steps) + self.timeouts.take(steps) > 0) | is_latest
            stops[:, -1] = True
            ahead, powers = stops.argmax(axis=1)[:, None], np.arange(self.n_steps, dtype=np.float32)
            rewards = (rewards * self.gamma**powers * (powers <= ahead)).sum(axis=1, keepdims=True)
            last, discounts = np.take_along_axis(steps, ahead, 1)[:, 0], self.gamma ** (powers[ahead] + 1)
        if self.optimize_memory_usage:
            next_observations = _take(self.observations, (last + self.n_envs) % self.rewards.size)
        else:
            next_observations = _take(self.next_observations, last)
        return (
            self._normalize_obs(_take(self.observations, first), env),
            _take(self.actions, first),
            self._normalize_obs(next_observations, env),
            (self.dones.take(last) * (1 - self.timeouts.take(last)))[:, None],
            rewards,
            discounts,
        )

    def as_sb3s(self) -> ReplayBuffer:
        """The same arrays under SB3's own class, which is how they are saved."""
        plain = object.__new__(next(parent for parent, ours in CLASSES.items() if ours is type(self)))
        vars(plain).update({name: part for name, part in vars(self).items() if name != "constraints"})
        return plain


class CostDictReplayBuffer(CostReplayBuffer, DictReplayBuffer):  # type: ignore[misc]
    """The same for Dict observations."""


class CostNStepReplayBuffer(CostReplayBuffer, NStepReplayBuffer):
    """The same for n-step returns."""


class CostHerReplayBuffer(HerReplayBuffer, CostReplayBuffer):  # type: ignore[misc]
    """The same for hindsight replay. A step keeps its cost under any goal."""

    def _get_real_samples(self, rows: np.ndarray, envs: np.ndarray, env: VecNormalize | None = None) -> Any:  # type: ignore[override]
        return self._shaped(super()._get_real_samples, rows, envs, env)

    def _get_virtual_samples(self, rows: np.ndarray, envs: np.ndarray, env: VecNormalize | None = None) -> Any:  # type: ignore[override]
        return self._shaped(super()._get_virtual_samples, rows, envs, env)

    def _shaped(self, sample: Any, rows: np.ndarray, envs: np.ndarray, env: VecNormalize | None) -> Any:
        samples = sample(*(at := self._usable(rows, envs)), env)
        penalty = self.constraints.penalty({key: costs[at][:, None] for key, costs in self.stored_costs().items()})
        return samples._replace(
            rewards=samples.rewards - self.to_torch(np.asarray(penalty / reward_scale(env), np.float32))
        )

    def cut_episodes(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # its advice is for a buffer that has just been loaded
            self.truncate_last_trajectory()


CLASSES: dict[type[ReplayBuffer], type[CostReplayBuffer]] = {
    ReplayBuffer: CostReplayBuffer,
    DictReplayBuffer: CostDictReplayBuffer,
    NStepReplayBuffer: CostNStepReplayBuffer,
    HerReplayBuffer: CostHerReplayBuffer,
}


def check_shapeable(buffer_class: type) -> None:
    """Raise for a buffer whose samples the costs cannot be matched to."""
    if buffer_class not in (*CLASSES, *CLASSES.values()):
        raise InputError(
            f"{buffer_class.__name__} builds its samples in its own way, so they cannot be shaped with costs. "
            "Leave replay_buffer_class out, or pass HerReplayBuffer; for n-step returns, pass n_steps."
        )


def with_costs(buffer: Any, constraints: ConstraintSet) -> CostReplayBuffer:
    """A buffer on the same arrays that serves these constraints."""
    check_shapeable(type(buffer))
    shaped = object.__new__(CLASSES.get(type(buffer), type(buffer)))
    shaped.constraint_costs = {"format": FORMAT_VERSION, "modes": {}, "costs": {}}
    vars(shaped).update(vars(buffer), constraints=constraints)
    check_format(shaped.constraint_costs["format"], FORMAT_VERSION, "This replay buffer")
    stored = shaped.constraint_costs
    # In format 1, a shield's violations stood under "cost" where the env had none of its own.
    stood_in = list(stored["modes"]) == ["cost"] and list(constraints) == [VIOLATION]
    if stored["format"] == 1 and stood_in and np.isin(stored["costs"]["cost"], (0, 1)).all():
        stored = {name: {VIOLATION: stored[name]["cost"]} for name in ("modes", "costs")}
    shaped.constraint_costs = stored | {"format": FORMAT_VERSION}
    entries = Counter(array_key(name) for name in stored["modes"] if name != array_key(name))
    if sizes := {
        key: size for key, size in entries.items() if key in constraints.limits and key not in stored["modes"]
    }:
        constraints.expand(sizes)
    shaped.stored_costs()
    return shaped


def _each(function: Any, parts: Any) -> Any:
    return {key: function(part) for key, part in parts.items()} if isinstance(parts, dict) else function(parts)


def _take(stored: Any, positions: np.ndarray) -> Any:
    return _each(lambda part: part.reshape(-1, *part.shape[2:]).take(positions, 0), stored)
