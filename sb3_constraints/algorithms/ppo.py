"""PPO with cost limits."""

from collections.abc import Mapping
from typing import Any

import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_constraints.algorithms.mixin import passed_on
from sb3_constraints.algorithms.on_policy import OnPolicyLagrangianMixin
from sb3_constraints.algorithms.tuned.ppo import TunedPPOMixin
from sb3_constraints.core.limits import CostLimit, CostModes
from sb3_constraints.core.multipliers import MultiplierRule


class LagrangianPPO(OnPolicyLagrangianMixin, TunedPPOMixin, PPO):
    """PPO that keeps the mean episode cost within ``cost_limit``. It takes all of PPO's arguments, and these.

    :param cost_limit: a limit on ``info["cost"]``, or a dict of limits by ``info`` key; 0 on ``"cost"`` if omitted
    :param cost_mode: an episode's cost: ``"sum"``, ``"mean"``, ``"max"``, ``"terminal"`` or ``"probability"``,
        or a dict of these by key
    :param multiplier: the rule that moves λ: ``"adaptive"``, ``"ascent"``, ``"fixed"`` or a ``MultiplierRule`` class
    :param multiplier_kwargs: ``initial``, ``learning_rate`` and ``maximum``; each a number, or a dict by key
    :param fast: pass False to run SB3's own torch code even where the tuned path applies
    """

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 0.0003,
        n_steps: int = 2048,
        batch_size: int = 64,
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
