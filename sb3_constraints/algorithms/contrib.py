"""sb3-contrib's algorithms with cost limits. The added arguments are LagrangianPPO's."""

from collections.abc import Mapping
from typing import Any

import torch as th
from sb3_contrib import TRPO, MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_constraints.algorithms.mixin import passed_on
from sb3_constraints.algorithms.on_policy import OnPolicyLagrangianMixin
from sb3_constraints.algorithms.tuned.ppo import TunedMaskableMixin
from sb3_constraints.core.limits import CostLimit, CostModes
from sb3_constraints.core.multipliers import MultiplierRule
from sb3_constraints.wrappers.shield_state import check_shield_sees_masks


class LagrangianTRPO(OnPolicyLagrangianMixin, TRPO):
    """TRPO that keeps the mean episode cost within ``cost_limit``."""

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 0.001,
        n_steps: int = 2048,
        batch_size: int = 128,
        gamma: float = 0.99,
        cg_max_steps: int = 15,
        cg_damping: float = 0.1,
        line_search_shrinking_factor: float = 0.8,
        line_search_max_iter: int = 10,
        n_critic_updates: int = 10,
        gae_lambda: float = 0.95,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = True,
        target_kl: float = 0.01,
        sub_sampling_factor: int = 1,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        cost_limit: CostLimit = None,
        cost_mode: CostModes = "sum",
        multiplier: str | type[MultiplierRule] = "adaptive",
        multiplier_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(**passed_on(locals()))


class LagrangianRecurrentPPO(OnPolicyLagrangianMixin, RecurrentPPO):
    """PPO with an LSTM policy that keeps the mean episode cost within ``cost_limit``."""

    def __init__(
        self,
        policy: str | type[RecurrentActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 0.0003,
        n_steps: int = 128,
        batch_size: int | None = 128,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        cost_limit: CostLimit = None,
        cost_mode: CostModes = "sum",
        multiplier: str | type[MultiplierRule] = "adaptive",
        multiplier_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(**passed_on(locals()))


class LagrangianMaskablePPO(OnPolicyLagrangianMixin, TunedMaskableMixin, MaskablePPO):
    """PPO with action masks that keeps the mean episode cost within ``cost_limit``."""

    def __init__(
        self,
        policy: str | type[MaskableActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 0.0003,
        n_steps: int = 2048,
        batch_size: int | None = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        cost_limit: CostLimit = None,
        cost_mode: CostModes = "sum",
        multiplier: str | type[MultiplierRule] = "adaptive",
        multiplier_kwargs: Mapping[str, Any] | None = None,
        fast: bool = True,
    ) -> None:
        super().__init__(**passed_on(locals()))

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        if self.env is not None:
            check_shield_sees_masks(self.env)
        return super()._setup_learn(*args, **kwargs)
