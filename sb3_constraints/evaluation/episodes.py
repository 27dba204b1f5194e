"""Running a policy for whole episodes, with nothing learning from them."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_constraints.core.costs import CostLedger
from sb3_constraints.core.errors import CostError
from sb3_constraints.wrappers.shield_state import frozen_shield

MAX_EPISODE_STEPS = 100_000


class Episodes(NamedTuple):
    rewards: list[float]
    lengths: list[int]
    costs: dict[str, list[float]]


def run_episodes(
    model: Any,
    venv: VecEnv,
    n_episodes: int,
    deterministic: bool,
    modes: Mapping[str, str],
    cut_after: int | None = None,
) -> Episodes:
    """Reset the envs and collect each episode's raw return, length and costs.

    :param modes: the cost mode of each ``info`` key
    :param cut_after: stop when an episode gets this long, and count those under way as ended. Given only for an env
        that is known to report the costs.
    """
    normalizer = unwrap_vec_normalize(venv)
    masked = "action_masks" in inspect.signature(model.predict).parameters and venv.has_attr("action_masks")
    predictor = model._predictor(venv.num_envs) if hasattr(model, "_predictor") else model
    ledger = CostLedger(modes, venv.num_envs)
    ledger.reported = {key for key, each in getattr(model, "constraints", {}).items() if each.is_sparse}
    # A quota for each env, or short episodes would be over-represented.
    quotas = (n_episodes + np.arange(venv.num_envs)) // venv.num_envs
    returns, steps = np.zeros(venv.num_envs), np.zeros(venv.num_envs, dtype=int)
    episodes = Episodes([], [], {key: [] for key in modes})
    with frozen_shield(venv), _frozen_statistics(normalizer):
        obs, state, dones = venv.reset(), None, np.ones(venv.num_envs, dtype=bool)
        while quotas.any():
            masks = {"action_masks": np.stack(venv.env_method("action_masks"))} if masked else {}
            actions, state = predictor.predict(
                obs, state=state, episode_start=dones, deterministic=deterministic, **masks
            )
            obs, rewards, dones, infos = venv.step(actions)
            returns += rewards if normalizer is None else normalizer.old_reward
            steps += 1
            if steps.max() >= (cut_after or MAX_EPISODE_STEPS + 1):
                if cut_after is None:
                    raise CostError(f"An episode passed {MAX_EPISODE_STEPS} steps. Wrap the env in a TimeLimit.")
                dones, quotas = np.ones_like(dones), quotas.clip(max=1)
            ledger.record(infos, rewards, dones)
            if not dones.any():
                continue
            finished = ledger.take().episode_costs
            for position, index in enumerate(np.flatnonzero(dones)):
                if quotas[index]:
                    quotas[index] -= 1
                    # As in SB3, a Monitor knows the return from before any reward wrapper.
                    episodes.rewards.append(float(infos[index].get("episode", {}).get("r", returns[index])))
                    episodes.lengths.append(int(steps[index]))
                    for key, costs in finished.items():
                        episodes.costs[key].append(float(costs[position]))
                returns[index] = steps[index] = 0
    for key in modes:
        if key not in ledger.reported and cut_after is None:
            raise ledger.missing_error(key)
    return episodes


@contextmanager
def _frozen_statistics(normalizer: VecNormalize | None) -> Iterator[None]:
    if normalizer is None:
        yield
        return
    training, normalizer.training = normalizer.training, False
    try:
        yield
    finally:
        normalizer.training = training
