"""``sb3-constraints train``."""

import argparse
from pathlib import Path
from typing import Any

from sb3_constraints.cli.manager import resumed_checkpoint
from sb3_constraints.cli.tuning import TuningManager, register_search_space
from sb3_constraints.cli.zoo import read_common_flags, run_script
from sb3_constraints.core.errors import InputError
from sb3_constraints.zoo.algorithms import ALGORITHMS
from sb3_constraints.zoo.hyperparameters import import_env

# The zoo's 5 episodes are too few to judge a limit. The manager works out the two that are 0.
_DEFAULTS = ["--eval-episodes", "25", "--eval-freq", "0", "--n-eval-envs", "0"]
_KEPT_ON_RESUME = ("algo", "env", "vec_env", "save_freq", "eval_freq", "eval_episodes", "n_eval_envs")


def train(zoo_flags: list[str], zoo_help: bool) -> int:
    """Run the zoo's training script with our manager."""
    flags = [*_DEFAULTS, *_flags_of_resumed_run(zoo_flags), *zoo_flags, *(["--help"] if zoo_help else [])]
    common = read_common_flags(flags)
    algo = common.algo
    if not zoo_help:
        import_env(common.env, common.gym_packages)
    register_search_space(algo)
    managers: list[TuningManager] = []

    def make_manager(*args: Any, **kwargs: Any) -> TuningManager:
        managers.append(TuningManager(*args, **kwargs))
        return managers[0]

    try:
        run_script("train", ["--algo", algo, *flags], ExperimentManager=make_manager, ALGOS=ALGORITHMS)
    finally:
        for manager in managers:
            manager.close_envs()
    return managers[0].exit_status


def _flags_of_resumed_run(flags: list[str]) -> list[str]:
    parser = argparse.ArgumentParser("sb3-constraints train", add_help=False, allow_abbrev=False)
    parser.add_argument("-i", "--trained-agent", default="")
    path = parser.parse_known_args(flags)[0].trained_agent
    if path and not (path.endswith(".zip") and Path(path).is_file()):
        raise InputError(f"-i takes a model's zip, such as logs/<algo>/<env>_1/<env>.zip, and {path} is not one.")
    if (earlier := resumed_checkpoint(path)) is None:
        return []
    packages, log_folder = earlier.flags["gym_packages"], earlier.folder.absolute().parents[1]
    return [
        *(["--gym-packages", *packages] if packages else []),
        *(f"--{name.replace('_', '-')}={earlier.flags[name]}" for name in _KEPT_ON_RESUME),
        *(["--save-replay-buffer"] if earlier.flags["save_replay_buffer"] else []),
        *(["--log-folder", str(log_folder)] if earlier.folder.absolute().parent.name == earlier.run["algo"] else []),
    ]
