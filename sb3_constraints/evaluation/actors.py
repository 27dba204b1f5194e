"""One way to ask any kind of policy for its actions: an SB3 model, a function or a ``Controller``."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_constraints.core.errors import InputError
from sb3_constraints.core.infos import Infos, as_reported
from sb3_constraints.wrappers.shield_state import has_shield
from sb3_constraints.wrappers.shielded import Terminations, needs_masks, venv_has


class Actor:
    """Plays a function from one observation to one action."""

    def __init__(self, policy: Any, venv: VecEnv, deterministic: bool) -> None:
        self.policy, self.venv, self.deterministic = policy, venv, deterministic

    @contextmanager
    def playing(self) -> Iterator[None]:
        """Around each stretch of episodes."""
        yield

    def act(self, obs: Any, starts: np.ndarray) -> np.ndarray:
        """An action for each env. ``starts`` marks those at an episode's first step."""
        return self._stacked([self.policy(_of_env(obs, env)) for env in range(self.venv.num_envs)])

    def report(self, obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: Infos) -> Infos:
        """The step's infos, with any costs that only the policy knows of."""
        return infos

    def _stacked(self, actions: list[Any]) -> np.ndarray:
        return np.reshape(actions, (len(actions), *(self.venv.action_space.shape or ())))

    def _masks(self) -> np.ndarray:
        return np.stack(self.venv.env_method("action_masks"))


class ModelActor(Actor):
    """Plays anything with SB3's ``predict``."""

    @contextmanager
    def playing(self) -> Iterator[None]:
        model, self._state, self._steps = self.policy, None, 0
        self._masked = needs_masks(model, self.venv)
        # With gSDE, only SB3's rollout loops draw new noise. What training has drawn is put back afterwards.
        explores = getattr(model, "use_sde", False) and not self.deterministic
        self._noisy: Any = getattr(model, "actor", model.policy) if explores else None
        distribution = getattr(self._noisy, "action_dist", None)
        before = dict(vars(distribution)) if explores else {}
        try:
            yield
        finally:
            for name, value in before.items():
                setattr(distribution, name, value)

    def act(self, obs: Any, starts: np.ndarray) -> np.ndarray:
        if self._noisy is not None:
            period = self.policy.sde_sample_freq
            if self._steps % period == 0 if period > 0 else starts[0]:
                self._noisy.reset_noise(self.venv.num_envs)
            self._steps += 1
        masks = {"action_masks": self._masks()} if self._masked else {}
        actions, self._state = self.policy.predict(
            obs, state=self._state, episode_start=starts, deterministic=self.deterministic, **masks
        )
        return actions


class ControllerActor(Actor):
    """Plays a ``Controller``, which brings its own statistics and shield."""

    def __init__(self, policy: Any, venv: VecEnv, deterministic: bool) -> None:
        if venv.num_envs > 1 or unwrap_vec_normalize(venv) is not None or (policy.shield and has_shield(venv)):
            raise InputError(
                "A Controller runs one system on raw observations. Pass one env, with no normaliser or shield."
            )
        super().__init__(policy, venv, deterministic)
        self._masked, self._terminations = venv_has(venv, "action_masks"), Terminations()

    def act(self, obs: Any, starts: np.ndarray) -> np.ndarray:
        if starts[0]:
            self.policy.reset()
        return self._stacked(
            [self.policy.act(_of_env(obs, 0), action_masks=self._masks()[0] if self._masked else None)]
        )

    def report(self, obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: Infos) -> Infos:
        if (shield := self.policy.shield) is None:
            return infos
        info, result = infos[0], self.policy.last_result
        labels = {
            "cost": bool(np.any(as_reported(info.get("cost", 0), "cost") > 0)),
            "termination": self._terminations.is_failure(
                info, rewards[0], dones[0] and not info.get("TimeLimit.truncated")
            ),
        }
        violates = shield.action_violates or shield.violates(info.get("terminal_observation", _of_env(obs, 0)))
        figures = {f"shield_{name}": getattr(result, name) for name in result._fields if name != "action"}
        return [{**info, **figures, "shield_violation": float(violates or labels.get(shield.boundary_source, False))}]


def is_controller(policy: Any) -> bool:
    return hasattr(policy, "act") and hasattr(policy, "last_result")


def make_actor(policy: Any, venv: VecEnv, deterministic: bool) -> Actor:
    """The actor that suits this policy."""
    if not (is_controller(policy) or hasattr(policy, "predict") or callable(policy)):
        raise InputError(
            f"The policy must be an SB3 model, a Controller or a function of one observation, not {policy!r}."
        )
    kind = ControllerActor if is_controller(policy) else ModelActor if hasattr(policy, "predict") else Actor
    return kind(policy, venv, deterministic)


def _of_env(obs: Any, env: int) -> Any:
    if isinstance(obs, dict):
        return {key: part[env] for key, part in obs.items()}
    return tuple(part[env] for part in obs) if isinstance(obs, tuple) else obs[env]
