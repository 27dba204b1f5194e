"""Running a policy for whole episodes, with nothing learning from them."""

import math
from dataclasses import dataclass, field

import numpy as np
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_constraints.core.costs import CostLedger
from sb3_constraints.evaluation.actors import Actor
from sb3_constraints.wrappers.layers import lost_lives
from sb3_constraints.wrappers.normalization import frozen_statistics
from sb3_constraints.wrappers.shield_state import frozen_shield

_STEPS_HELD = 4096  # by the ledger, however long an episode is


@dataclass
class Episodes:
    """Each episode's raw return, length and costs."""

    rewards: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    timeouts: list[bool] = field(default_factory=list)
    costs: dict[str, list[float]] = field(default_factory=dict)


def run_episodes(
    actor: Actor, ledger: CostLedger, episodes: Episodes, count: int, cut_after: float = math.inf, window: int = 0
) -> bool:
    """Reset the envs, and add ``count`` episodes to ``episodes``. Returns False if it had to cut them short.

    :param cut_after: stop when an episode gets this long, and count those under way as ended
    :param window: also end an episode, with no reset, after this many steps
    """
    venv, normalizer, is_whole = actor.venv, unwrap_vec_normalize(actor.venv), True
    # A quota for each env, or short episodes would be over-represented.
    quotas = (count + np.arange(venv.num_envs)) // venv.num_envs
    returns, starts, step, oldest_start = np.zeros(venv.num_envs), np.zeros(venv.num_envs, int), 0, 0
    ledger.drop_unfinished()
    with frozen_shield(venv), frozen_statistics(venv), actor.playing():
        obs, dones, left = venv.reset(), np.ones(venv.num_envs, dtype=bool), count
        while left:
            obs, rewards, dones, infos = venv.step(actor.act(obs, dones))
            returns += rewards if normalizer is None else normalizer.old_reward
            step += 1
            lives = lost_lives(venv, dones, infos)
            ends = dones.astype(bool) if lives is None else dones & ~lives
            if window and step - oldest_start >= window:
                ends |= step - starts >= window
            if step - oldest_start >= cut_after:
                ends[:], quotas, is_whole = True, quotas.clip(max=1), False
            ledger.record(actor.report(obs, rewards, dones, infos), rewards, ends)
            if not np.count_nonzero(ends) and len(ledger) < _STEPS_HELD:
                continue
            rollout, counted = ledger.take(), quotas[ends] > 0
            for env in np.flatnonzero(ends)[counted].tolist():
                # As in SB3, a Monitor knows the return from before any reward wrapper.
                episodes.rewards.append(float(infos[env].get("episode", {}).get("r", returns[env])))
            episodes.lengths += rollout.episode_lengths[counted].tolist()
            episodes.timeouts += rollout.episode_timeouts[counted].tolist()
            for key, costs in rollout.episode_costs.items():
                # An array's entries appear with its first report, and cost nothing until then.
                if key not in episodes.costs:
                    episodes.costs[key] = [0.0] * (len(episodes.lengths) - counted.sum())
                episodes.costs[key] += costs[counted].tolist()
            quotas[ends] -= counted
            returns[ends], starts[ends] = 0, step
            oldest_start, left = starts.min(), quotas.sum()
    return is_whole
