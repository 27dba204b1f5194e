"""What every Lagrangian algorithm shares: its arguments, its constraints and its callback."""

import inspect
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_constraints.algorithms.deterministic_episodes import DeterministicEpisodes
from sb3_constraints.algorithms.saving import SavingMixin
from sb3_constraints.callbacks.lagrangian import LagrangianCallback
from sb3_constraints.callbacks.shield_logging import ShieldLoggingCallback
from sb3_constraints.core.constraint_set import ConstraintSet
from sb3_constraints.core.costs import Rollout
from sb3_constraints.core.errors import ConstraintWarning, InputError, check_choice
from sb3_constraints.core.limits import CostLimit, CostModes
from sb3_constraints.core.multipliers import MultiplierRule
from sb3_constraints.wrappers.layers import as_vec_env, has_time_limit, layer_names
from sb3_constraints.wrappers.shield_state import has_shield
from sb3_constraints.wrappers.step_watch import StepWatch
from sb3_constraints.wrappers.training_setup import RECORD, setup_of, working_layers

_STEPS_WATCHED = 500  # on a new env, for costs that a wrapper loses


class LagrangianMixin(SavingMixin):
    """Adds cost limits to an SB3 algorithm. All other arguments are the parent's.

    :param cost_limit: a limit on ``info["cost"]``, or a dict of limits by ``info`` key; 0 on ``"cost"`` if omitted
    :param cost_mode: an episode's cost: ``"sum"``, ``"mean"``, ``"max"``, ``"terminal"`` or ``"probability"``,
        or a dict of these by key
    :param multiplier: the rule that moves λ: ``"adaptive"``, ``"ascent"``, ``"fixed"`` or a ``MultiplierRule`` class
    :param multiplier_kwargs: ``initial``, ``learning_rate`` and ``maximum``; each a number, or a dict by key
    """

    _env_was_borrowed = False  # an evaluation has played on it, so the episodes under way are gone

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Python's own error would not say what was meant.
        known = inspect.signature(cls.__init__).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in known.values()):
            for name in kwargs:
                check_choice(f"{cls.__name__} argument", name, list(known)[1:])
        return super().__new__(cls)

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str,
        *args: Any,
        cost_limit: CostLimit = None,
        cost_mode: CostModes = "sum",
        multiplier: str | type[MultiplierRule] = "adaptive",
        multiplier_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.cost_limit = cost_limit
        self.cost_mode = cost_mode
        self.multiplier = multiplier
        self.multiplier_kwargs = multiplier_kwargs
        self.constraints = ConstraintSet()
        super().__init__(policy, as_vec_env(env) if isinstance(env, VectorEnv) else env, *args, **kwargs)

    @property
    def multipliers(self) -> dict[str, float]:
        """λ of each constraint, in reward per unit of cost."""
        return {key: constraint.rule.value for key, constraint in self.constraints.items()}

    @property
    def diagnosis(self) -> dict[str, str]:
        """Per constraint: ``balanced``, ``slack``, ``saturated``, ``oscillating``, ``gave up`` or ``settling``."""
        return {key: constraint.diagnosis for key, constraint in self.constraints.items()}

    def _reshape(self, rollout: Rollout) -> None:
        """Apply the new multipliers to the steps just collected."""

    def _update_is_due(self) -> bool:
        """Whether to move the multipliers at this rollout's end."""
        return True

    def _restart_episodes(self) -> None:
        """Reset the envs between two rollouts."""
        env: Any = self.env
        self._last_obs, self._last_episode_starts = env.reset(), np.ones(env.num_envs, dtype=bool)
        if self._vec_normalize_env is not None:
            self._last_original_obs = self._vec_normalize_env.get_original_obs()
        self.constraints.ledger.drop_unfinished()
        self._env_was_borrowed = False

    def _apply_settings(self) -> None:
        """``load`` or the user may have changed them."""
        self.constraints.configure(self.cost_limit, self.cost_mode, self.multiplier, self.multiplier_kwargs)

    def _setup_model(self) -> None:
        self.constraints.saved_states = getattr(self, RECORD, {}).get("constraints", {})
        self._start_on_env()
        super()._setup_model()  # type: ignore[safe-super]

    def _start_on_env(self) -> None:
        shielded = self.shield_state is not None if self.env is None else has_shield(self.env)
        self._claim_env()
        self.constraints.start(self.n_envs, shielded)
        self._apply_settings()
        self._watch = StepWatch(_STEPS_WATCHED)
        self._checked_env: DeterministicEpisodes | None = None

    def _setup_learn(
        self, total_timesteps: int, callback: MaybeCallback = None, reset_num_timesteps: bool = True, *args: Any
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise InputError("This model has no env to learn on. Pass one to `load`, or call `set_env`.")
        self._claim_env()
        trained_on = setup_of(self)
        self._apply_settings()
        if reset_num_timesteps or self._last_obs is None:
            self.constraints.ledger.drop_unfinished()
            self._env_was_borrowed = False
        # Ours goes first, so that the user's callbacks see the new λ and the reshaped rollout.
        callbacks: list[BaseCallback] = [LagrangianCallback()]
        if has_shield(self.env):
            callbacks.append(ShieldLoggingCallback())
        if isinstance(callback, list):
            callbacks += callback
        elif callback is not None:
            callbacks.append(callback if isinstance(callback, BaseCallback) else ConvertCallback(callback))
        combined = callbacks if len(callbacks) > 1 else callbacks[0]
        prepared = super()._setup_learn(total_timesteps, combined, reset_num_timesteps, *args)
        self._remember()
        if gone := trained_on.lacking(layers := layer_names(self.env)):
            message = f"This model has trained behind {', '.join(gone)}, which this env lacks."
            warnings.warn(message, ConstraintWarning, stacklevel=2)
        self.constraints.layers = working_layers(layers)
        self.constraints.has_time_limit = has_time_limit(self.env)
        return prepared

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout overshoots the total. A linear schedule would then give a negative learning rate, and an
        # update that PPO's clipping does not restrain would spoil the very policy that is returned.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def collect_rollouts(self, env: VecEnv, *args: Any, **kwargs: Any) -> Any:
        self._apply_settings()
        if self._env_was_borrowed:
            self._restart_episodes()
        ledger = self.constraints.ledger
        with self._watch.over(env, ledger.modes) if self._watch.steps_left > 0 else nullcontext():
            if ledger.check_share or ledger.deterministic is not None:
                if self._checked_env is None or self._checked_env.venv is not env:
                    self._checked_env = DeterministicEpisodes(env, self)
                env = self._checked_env
            return super().collect_rollouts(env, *args, **kwargs)  # type: ignore[misc]

    def set_env(self, env: GymEnv, force_reset: bool = True, require_shield: bool = True) -> None:
        super().set_env(env, force_reset, require_shield)
        self._start_on_env()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_checked_env", "_watch"]


def passed_on(arguments: dict[str, Any]) -> dict[str, Any]:
    """A constructor's ``locals()``, as the keyword arguments for its parent."""
    return {name: value for name, value in arguments.items() if name not in ("self", "__class__")}
