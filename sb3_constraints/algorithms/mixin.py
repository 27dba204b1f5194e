"""What every Lagrangian algorithm shares: its arguments, its constraints and its callback."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_constraints.algorithms.saving import SavingMixin
from sb3_constraints.callbacks.lagrangian import LagrangianCallback, Rollout
from sb3_constraints.callbacks.shield_logging import ShieldLoggingCallback
from sb3_constraints.core.constraint import Constraint, make_constraints
from sb3_constraints.core.errors import CostError, check_choice
from sb3_constraints.core.limits import CostLimit, CostMode, parse_limits
from sb3_constraints.wrappers.shield_state import has_shield

# How SB3, Gymnasium's wrappers and Gymnasium's checker each refuse a six-value step.
_SIX_VALUE_SYMPTOMS = ("too many values to unpack (expected 5", "number of elements returned: 6")


class LagrangianMixin(SavingMixin):
    """Adds cost limits to an SB3 algorithm. All other arguments are the parent's.

    :param cost_limit: a limit on ``info["cost"]``, or a dict of limits by ``info`` key; 0 on ``"cost"`` if omitted
    :param cost_mode: what is limited per episode: ``"sum"``, ``"mean"``, ``"terminal"`` or ``"probability"``,
        or a dict of these by key
    :param multiplier: the rule that moves λ: ``"adaptive"``, ``"ascent"`` or ``"fixed"``
    :param multiplier_kwargs: ``initial``, ``learning_rate`` and ``maximum``; each a number, or a dict by key
    """

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str,
        *args: Any,
        cost_limit: CostLimit = None,
        cost_mode: CostMode = "sum",
        multiplier: str = "adaptive",
        multiplier_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        for name in kwargs:
            if not name.startswith("_"):
                check_choice(f"{type(self).__name__} argument", name, self.argument_names())
        self.cost_limit = cost_limit
        self.cost_mode = cost_mode
        self.multiplier = multiplier
        self.multiplier_kwargs = multiplier_kwargs
        self.constraints: dict[str, Constraint] = {}
        self._applied_settings: tuple[Any, ...] = ()
        self._lagrangian_callback: LagrangianCallback | None = None
        super().__init__(policy, env, *args, **kwargs)

    @classmethod
    def argument_names(cls) -> list[str]:
        """The keyword arguments that the constructor takes."""
        names = []
        for parent in cls.__mro__:
            if "__init__" in vars(parent):
                parameters = inspect.signature(vars(parent)["__init__"]).parameters.values()
                names += [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
                if all(p.kind is not p.VAR_KEYWORD for p in parameters):
                    break
        return [name for name in dict.fromkeys(names) if name != "self" and not name.startswith("_")]

    @property
    def multipliers(self) -> dict[str, float]:
        """λ of each constraint, in reward per unit of cost."""
        return {key: constraint.rule.value for key, constraint in self.constraints.items()}

    @property
    def diagnosis(self) -> dict[str, str]:
        """Per constraint: ``balanced``, ``slack``, ``saturated``, ``oscillating``, or ``settling`` before any holds."""
        return {key: constraint.diagnosis for key, constraint in self.constraints.items()}

    def _reshape(self, rollout: Rollout) -> None:
        """Apply the new multipliers to the steps just collected."""

    def _update_is_due(self, steps: int) -> bool:
        """Whether to move the multipliers at this rollout's end, ``steps`` after they last moved."""
        return True

    def _penalty(self, charges: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        """What all constraints together take from each step's reward, in the user's units."""
        return sum((self.constraints[key].penalty(charge) for key, charge in charges.items()), np.zeros(shape))

    def _reward_scale(self) -> float:
        """What VecNormalize divides rewards by. Penalties are divided likewise, so λ stays in the user's units."""
        normalizer = self.get_vec_normalize_env()
        if normalizer is None or not normalizer.norm_reward:
            return 1.0
        return float(np.sqrt(normalizer.ret_rms.var + normalizer.epsilon))

    def _restart_episodes(self) -> None:
        """Reset the envs between two rollouts."""
        env: Any = self.env
        self._last_obs, self._last_episode_starts = env.reset(), np.ones(env.num_envs, dtype=bool)
        if self._vec_normalize_env is not None:
            self._last_original_obs = self._vec_normalize_env.get_original_obs()
        if self._lagrangian_callback is not None:
            self._lagrangian_callback.drop_unfinished_episodes()

    def _apply_settings(self) -> None:
        """Bring the constraints in line with the four settings, which ``load`` or the user may have changed."""
        settings = (self.cost_limit, self.cost_mode, self.multiplier, self.multiplier_kwargs)
        if settings == self._applied_settings:
            return
        limits = parse_limits(self.cost_limit, self.cost_mode)
        constraints = make_constraints(limits, self.multiplier, self.multiplier_kwargs or {})
        states = self._constraint_states()
        for key in constraints.keys() & states.keys():
            constraints[key].restore(states[key])
        self.constraints, self._applied_settings = constraints, copy.deepcopy(settings)
        if self._lagrangian_callback is not None:
            self._lagrangian_callback.follow(constraints, cost_is_optional=self.cost_limit is None)

    def _setup_model(self) -> None:
        self._apply_settings()
        super()._setup_model()  # type: ignore[safe-super]

    def _setup_learn(
        self, total_timesteps: int, callback: MaybeCallback = None, reset_num_timesteps: bool = True, *args: Any
    ) -> tuple[int, BaseCallback]:
        self._apply_settings()
        if self._lagrangian_callback is None:
            self._lagrangian_callback = LagrangianCallback(self.n_envs, self._reshape, self._update_is_due)
            self._lagrangian_callback.follow(self.constraints, cost_is_optional=self.cost_limit is None)
        elif reset_num_timesteps or self._last_obs is None:
            self._lagrangian_callback.drop_unfinished_episodes()
        # Ours goes first, so that the user's callbacks see the new λ and the reshaped rollout.
        callbacks: list[BaseCallback] = [self._lagrangian_callback]
        if self.env is not None and has_shield(self.env):
            callbacks.append(ShieldLoggingCallback())
        if isinstance(callback, list):
            callbacks += callback
        elif callback is not None:
            callbacks.append(callback if isinstance(callback, BaseCallback) else ConvertCallback(callback))
        combined = callbacks if len(callbacks) > 1 else callbacks[0]
        return super()._setup_learn(total_timesteps, combined, reset_num_timesteps, *args)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout overshoots the total. A linear schedule would then give a negative learning rate, and an
        # update that PPO's clipping does not restrain would spoil the very policy that is returned.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> Any:
        self._apply_settings()
        if self._lagrangian_callback is not None and self._lagrangian_callback.check_deterministic_policy():
            self._restart_episodes()
        try:
            return super().collect_rollouts(*args, **kwargs)  # type: ignore[misc]
        except (ValueError, gym.error.Error) as error:
            if any(symptom in str(error) for symptom in _SIX_VALUE_SYMPTOMS):
                raise CostError(
                    "The env's step seems to return six values, with the cost third. Wrap it in CostWrapper(env) "
                    "before any other wrapper."
                ) from error
            raise

    def set_env(self, env: GymEnv, force_reset: bool = True, require_shield: bool = True) -> None:
        super().set_env(env, force_reset, require_shield)
        self._lagrangian_callback = None  # the new env has yet to show that it reports the costs

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "constraints", "_applied_settings", "_lagrangian_callback"]
