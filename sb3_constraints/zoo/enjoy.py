"""Watching a saved policy."""

from contextlib import closing, suppress
from typing import Any

import numpy as np
import torch as th
from huggingface_sb3 import EnvironmentName
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import get_model_path
from stable_baselines3.common.utils import set_random_seed
from tqdm import trange

from sb3_constraints.core.constraint_set import VIOLATION
from sb3_constraints.core.costs import CostLedger
from sb3_constraints.core.errors import InputError
from sb3_constraints.evaluation.actors import make_actor
from sb3_constraints.wrappers.shield_state import frozen_shield
from sb3_constraints.zoo.checkpoint import Checkpoint
from sb3_constraints.zoo.hyperparameters import check_size, clean_env_kwargs, import_env
from sb3_constraints.zoo.options import EnjoyOptions


def enjoy(**options: Any) -> None:
    """Play a model with its own statistics and shield, and print each episode's return and costs.

    :param options: the fields of :class:`EnjoyOptions`
    """
    args = EnjoyOptions(**options)
    check_size("n_envs", args.n_envs)
    which: Any = (args.load_best, args.load_checkpoint, args.load_last_checkpoint)
    if not args.env:
        raise InputError("Name the env with --env, such as --env ObstacleNav-v0.")
    try:
        _, path, _ = get_model_path(args.exp_id, args.folder, args.algo, EnvironmentName(args.env), *which)
    except (AssertionError, ValueError) as error:
        raise InputError(f"{error}. Check -f, --algo, --env and --exp-id.") from error
    print(f"Loading {path}")
    checkpoint = Checkpoint(path)
    creator = import_env(args.env, [*(args.gym_packages or ()), *(checkpoint.flags["gym_packages"] or ())])
    has_window = "human" in getattr(creator, "metadata", {"render_modes": ["human"]}).get("render_modes", [])
    if not (has_window or args.no_render):
        print(f"{args.env} has no window to show, so only its episodes are printed.")
    render = has_window and not args.no_render
    if args.num_threads > 0:
        th.set_num_threads(args.num_threads)
    model, run = checkpoint.model, checkpoint.run
    samples_by_default = ExperimentManager.is_atari(args.env) or ExperimentManager.is_minigrid(args.env)
    deterministic = not (args.stochastic or (samples_by_default and not args.deterministic))
    env_kwargs = ({"render_mode": "human"} if render else {}) | clean_env_kwargs(args.env, args.env_kwargs or {})
    env = checkpoint.make_env(args.n_envs, args.seed, env_kwargs, args.reward_log or None)
    actor = make_actor(model, env, deterministic)
    modes, limits = run["cost_mode"], run["cost_limit"]
    if model.shield_state is not None:
        modes = modes | {VIOLATION: modes.get(VIOLATION, "sum")}
    ledger, episodes = CostLedger(modes, args.n_envs), []
    set_random_seed(args.seed)
    with closing(env), frozen_shield(env), actor.playing(), suppress(KeyboardInterrupt):
        obs, dones = env.reset(), np.ones(args.n_envs, dtype=bool)
        for _ in trange(args.n_timesteps, disable=not args.progress):
            obs, rewards, dones, infos = env.step(actor.act(obs, dones))
            if render:
                env.render("human")
            ledger.record(infos, rewards, dones)
            for key, costs in ledger.take().episode_costs.items():
                for cost in costs:
                    print(f"Episode {key}: {cost:.4g}" + (f" (limit {limits[key]:g})" if key in limits else ""))
            for episode in (info["episode"] for info in infos if "episode" in info and args.verbose):
                print(f"Episode Reward: {episode['r']:.2f}\nEpisode Length {episode['l']}")
                episodes.append((episode["r"], episode["l"]))
    if episodes:
        print(f"{len(episodes)} Episodes")
        for name, values in zip(("reward", "episode length"), zip(*episodes)):
            print(f"Mean {name}: {np.mean(values):.2f} +/- {np.std(values):.2f}")
