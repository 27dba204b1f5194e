"""Watching a saved policy."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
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
from sb3_constraints.wrappers.layers import lost_lives
from sb3_constraints.wrappers.shield_state import frozen_shield
from sb3_constraints.zoo.checkpoint import Checkpoint
from sb3_constraints.zoo.hyperparameters import check_size, clean_env_kwargs, import_env
from sb3_constraints.zoo.options import EnjoyOptions
from sb3_constraints.zoo.verdicts import limit_text
from sb3_constraints.zoo.video import KeepFrame, Video


def enjoy(**options: Any) -> None:
    """Play a model with its own statistics and shield, and print each episode's return and costs.

    :param options: the fields of :class:`~sb3_constraints.zoo.options.EnjoyOptions`
    """
    args = EnjoyOptions(**options)
    check_size("n_envs", args.n_envs)
    checkpoint = find_checkpoint(args)
    print(f"Loading {checkpoint.path}")
    creator = import_env(args.env, [*(args.gym_packages or ()), *(checkpoint.flags["gym_packages"] or ())])
    render_mode = _render_mode(args, creator)
    if args.num_threads > 0:
        th.set_num_threads(args.num_threads)
    model, limits, is_atari = checkpoint.model, checkpoint.run["limits"], ExperimentManager.is_atari(args.env)
    samples_by_default = is_atari or ExperimentManager.is_minigrid(args.env)
    deterministic = not (args.stochastic or (samples_by_default and not args.deterministic))
    is_shielded = model.shield_state is not None
    modes = {key: limit["mode"] for key, limit in limits.items()}
    ledger, summary = CostLedger(({VIOLATION: "sum"} if is_shielded else {}) | modes, args.n_envs), _Summary(is_atari)
    env = checkpoint.make_env(
        args.n_envs,
        args.seed,
        ({"render_mode": render_mode} if render_mode else {}) | clean_env_kwargs(args.env, args.env_kwargs or {}),
        monitor_dir=args.reward_log or None,
        outermost=KeepFrame if render_mode == "rgb_array" else None,
    )
    actor = make_actor(model, env, deterministic)
    set_random_seed(args.seed)
    with closing(env), frozen_shield(env), actor.playing(), ExitStack() as stack, suppress(KeyboardInterrupt):
        if args.video:
            fps: Any = env.metadata.get("render_fps") or 20
            video = stack.enter_context(closing(Video(Path(args.video), fps, modes, is_shielded)))
        obs, dones = env.reset(), np.ones(args.n_envs, dtype=bool)
        for _ in trange(args.n_timesteps, disable=not args.progress):
            obs, rewards, dones, infos = env.step(actor.act(obs, dones))
            if render_mode == "human":
                env.render("human")
            ledger.record(infos, rewards, dones, lives := lost_lives(env, dones, infos))
            played = ledger.take()
            if args.video:
                step_costs = {key: costs[0, 0] for key, costs in played.step_costs.items()}
                video.add(infos[0], step_costs, dones[0] and not (lives is not None and lives[0]))
            for key, costs in played.episode_costs.items():
                for cost in costs:
                    print(f"Episode {key}: {cost:.4g}" + (f" ({limit_text(limits[key])})" if key in limits else ""))
            for index in np.flatnonzero(dones) if args.verbose else ():
                summary.add(infos[index])
    for line in summary.lines():
        print(line)
    if args.video:
        print(f"Wrote {args.video}")


def find_checkpoint(args: EnjoyOptions) -> Checkpoint:
    """The model that the zoo's flags name."""
    if not args.env:
        raise InputError("Name the env with --env, such as --env ObstacleNav-v0.")
    which: Any = (args.load_best, args.load_checkpoint, args.load_last_checkpoint)
    try:
        _, path, _ = get_model_path(args.exp_id, args.folder, args.algo, EnvironmentName(args.env), *which)
    except (AssertionError, ValueError) as error:
        raise InputError(f"{error}. Check -f, --algo, --env and --exp-id.") from error
    return Checkpoint(path)


def _render_mode(args: EnjoyOptions, creator: Any) -> str | None:
    wanted = "rgb_array" if args.video else None if args.no_render else "human"
    # A function that builds an env does not say what the env can do.
    if wanted is None or wanted in getattr(creator, "metadata", {"render_modes": [wanted]}).get("render_modes", []):
        return wanted
    shown = "the video holds only the timeline" if args.video else "its episodes are only printed"
    print(f"{args.env} has no render mode {wanted!r}, so {shown}.")
    return None


class _Summary:
    """The lines that the zoo's own ``enjoy`` prints."""

    def __init__(self, is_atari: bool) -> None:
        self._names = ("Atari Episode Score", "Atari Episode") if is_atari else ("Episode Reward", "Episode")
        self._episodes: list[tuple[float, int]] = []
        self._successes: list[bool] = []

    def add(self, info: dict[str, Any]) -> None:
        """Take the ``info`` of a last step. That of a lost life has no episode."""
        if episode := info.get("episode"):
            print(f"{self._names[0]}: {episode['r']:.2f}\n{self._names[1]} Length {episode['l']}")
            self._episodes.append((episode["r"], episode["l"]))
        if info.get("is_success") is not None:
            self._successes.append(info["is_success"])

    def lines(self) -> Iterator[str]:
        if self._successes:
            yield f"Success rate: {100 * np.mean(self._successes):.2f}%"
        if self._episodes:
            yield f"{len(self._episodes)} Episodes"
        for name, values in zip(("reward", "episode length"), zip(*self._episodes)):
            yield f"Mean {name}: {np.mean(values):.2f} +/- {np.std(values):.2f}"
