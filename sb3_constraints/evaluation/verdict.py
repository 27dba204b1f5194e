"""Measuring a policy's return and costs."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_constraints.core.errors import InputError
from sb3_constraints.core.limits import CostLimit, CostModes, Limit, parse_limits
from sb3_constraints.core.modes import MODES
from sb3_constraints.core.statistics import mean_upper_bound
from sb3_constraints.evaluation.episodes import run_episodes


@dataclass(frozen=True)
class Evaluation:
    """The episodes of one evaluation. The dicts are by ``info`` key, and a cost is what that key's mode limits."""

    episode_rewards: list[float]
    episode_lengths: list[int]
    episode_costs: dict[str, list[float]]
    cost_limit: dict[str, float]
    cost_upper_bound: dict[str, float]

    @property
    def mean_reward(self) -> float:
        return float(np.mean(self.episode_rewards))

    @property
    def std_reward(self) -> float:
        return float(np.std(self.episode_rewards))

    @property
    def mean_cost(self) -> dict[str, float]:
        return {key: float(np.mean(costs)) for key, costs in self.episode_costs.items()}

    @property
    def feasible(self) -> bool:
        """Whether every mean cost is within its limit."""
        return all(cost <= self.cost_limit[key] for key, cost in self.mean_cost.items())

    @property
    def confirmed(self) -> bool:
        """Whether every upper confidence bound is within its limit too."""
        return all(bound <= self.cost_limit[key] for key, bound in self.cost_upper_bound.items())

    @property
    def verdict(self) -> str:
        return "infeasible" if not self.feasible else "feasible" if self.confirmed else "feasible, unconfirmed"

    def __repr__(self) -> str:
        costs = "".join(
            f", {key} {cost:.4g} (upper bound {self.cost_upper_bound[key]:.4g}, limit {self.cost_limit[key]:g})"
            for key, cost in self.mean_cost.items()
        )
        return f"return {self.mean_reward:.5g} ± {self.std_reward:.3g}{costs}: {self.verdict}"


def evaluate_constrained_policy(
    model: Any,
    env: gym.Env | VecEnv,
    n_eval_episodes: int = 50,
    deterministic: bool = True,
    *,
    cost_limit: CostLimit = None,
    cost_mode: CostModes | None = None,
    confidence: float = 0.95,
) -> Evaluation:
    """Run whole episodes and judge their costs. Neither the shield's model nor VecNormalize learns from them.

    :param model: any SB3 model, or anything with its ``predict``
    :param env: the env, wrapped as it was in training
    :param n_eval_episodes: how many episodes, shared evenly among vectorised envs
    :param deterministic: use the policy's most likely action rather than a sample
    :param cost_limit: as for ``LagrangianPPO``; the model's own if omitted
    :param cost_mode: as for ``LagrangianPPO``; the model's own if omitted
    :param confidence: the level of each cost's upper bound
    """
    if n_eval_episodes < 1 or not 0 < confidence < 1:
        raise InputError("n_eval_episodes must be at least 1, and confidence between 0 and 1.")
    trained = getattr(model, "constraints", {})
    if cost_limit is None:
        cost_limit = getattr(model, "cost_limit", None)
    limits = parse_limits(cost_limit, cost_mode or "sum")
    if cost_mode is None:
        limits |= {key: Limit(limits[key].upper, trained[key].mode) for key in limits.keys() & trained.keys()}
    venv = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])
    normalizer, trained_normalizer = unwrap_vec_normalize(venv), getattr(model, "_vec_normalize_env", None)
    if normalizer is None and trained_normalizer is not None and trained_normalizer.norm_obs:
        raise InputError("The model was trained on normalised observations. Evaluate it on a VecNormalize env too.")

    modes = {key: limit.mode for key, limit in limits.items()}
    rewards, lengths, costs = run_episodes(model, venv, n_eval_episodes, deterministic, modes)

    bounds = {}
    for key, limit in limits.items():
        same_measure = key in trained and trained[key].mode == limit.mode
        worst = 1.0 if MODES[limit.mode].is_probability else trained[key].worst_episode if same_measure else 0.0
        bounds[key] = mean_upper_bound(costs[key], worst, confidence)
    return Evaluation(rewards, lengths, costs, {key: limit.upper for key, limit in limits.items()}, bounds)
