"""SAC and TQC with cost limits."""

from collections.abc import Mapping
from typing import Any

import torch as th
from sb3_contrib import TQC
from sb3_contrib.tqc.policies import TQCPolicy
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.sac.policies import SACPolicy

from sb3_constraints.algorithms.mixin import passed_on
from sb3_constraints.algorithms.off_policy import OffPolicyLagrangianMixin
from sb3_constraints.algorithms.tuned.sac import TunedSACMixin, TunedTQCMixin
from sb3_constraints.core.limits import CostLimit, CostModes
from sb3_constraints.core.multipliers import MultiplierRule


class LagrangianSAC(OffPolicyLagrangianMixin, TunedSACMixin, SAC):
    """SAC that keeps the mean episode cost within ``cost_limit``. The added arguments are LagrangianPPO's."""

    def __init__(
        self,
        policy: str | type[SACPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 0.0003,
        buffer_size: int = 1000000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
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


class LagrangianTQC(OffPolicyLagrangianMixin, TunedTQCMixin, TQC):
    """TQC that keeps the mean episode cost within ``cost_limit``. The added arguments are LagrangianPPO's."""

    def __init__(
        self,
        policy: str | type[TQCPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 0.0003,
        buffer_size: int = 1000000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        top_quantiles_to_drop_per_net: int = 2,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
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
