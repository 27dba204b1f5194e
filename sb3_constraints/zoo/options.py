"""The options of ``train`` and ``enjoy``. They have rl-zoo's names, and each is a flag of the command line."""
# ruff: noqa: RUF009

import os
from dataclasses import dataclass, field
from typing import Any

from sb3_constraints.zoo.algorithms import ALGORITHMS, DEFAULT_ALGORITHM

# The zoo's files that `sb3-constraints zoo` runs. Its own `train` and `enjoy` would lose the limits and the shield.
SCRIPTS = {
    "record_video": "record_video.py",
    "push_to_hub": "push_to_hub.py",
    "plot_train": "plots/plot_train.py",
    "all_plots": "plots/all_plots.py",
    "plot_from_file": "plots/plot_from_file.py",
}


def _option(default: Any, meaning: str, choices: tuple[str, ...] | None = None) -> Any:
    return field(default=default, metadata={"help": meaning, "choices": choices})


@dataclass
class _Options:
    env: str = _option("", "the env's id")
    algo: str = _option(DEFAULT_ALGORITHM, ", ".join(ALGORITHMS))
    gym_packages: list[str] | None = _option(None, "modules to import, which register your env")
    env_kwargs: dict[str, Any] | None = _option(None, "added to the config's env_kwargs")
    num_threads: int = _option(-1, "torch's threads")
    device: str = _option("auto", "torch's device for training")
    verbose: int = _option(1, "0 prints less")
    progress: bool = _option(False, "show a progress bar")

    def __post_init__(self) -> None:
        # The zoo takes paths as text.
        vars(self).update({name: os.fspath(path) for name, path in vars(self).items() if isinstance(path, os.PathLike)})


@dataclass
class TrainOptions(_Options):
    conf_file: str | None = _option(None, "your config, in place of the shipped one")
    hyperparams: dict[str, Any] | None = _option(None, "override keys of the config, as in cost_limit:10")
    n_timesteps: int = _option(-1, "override the config's n_timesteps")
    log_folder: str = _option("logs", "where runs go")
    trained_agent: str = _option("", "start a new run from this model's zip, with its run's env and config")
    resume: str = _option("", "carry on with this run, at its step count and with its schedules")
    seed: int = _option(-1, "random if negative")
    vec_env: str = _option("dummy", "subproc gives each env a process", ("dummy", "subproc"))
    save_freq: int = _option(-1, "keep a numbered checkpoint every so many steps")
    save_replay_buffer: bool = _option(False, "keep an off-policy model's buffer")
    truncate_last_trajectory: bool | None = _option(True, "on resuming with HER, end the buffer's unfinished episodes")
    # The zoo's 5 episodes are too few to judge a limit.
    eval_episodes: int = _option(25, "for each kind of action; 0 turns evaluation off")
    eval_freq: int = _option(0, "steps between evaluations; 0 for a tenth of the run, -1 for only the final one")
    n_eval_envs: int = _option(0, "0 follows the config's n_envs")
    eval_env_kwargs: dict[str, Any] | None = _option(None, "added to env_kwargs, for evaluation only")
    tensorboard_log: str = _option("", "TensorBoard's folder")
    log_interval: int = _option(-1, "as for SB3's learn; -2 turns its logging off")
    uuid: bool = _option(False, "end the run's name with a unique id")
    optimize_hyperparameters: bool = _option(False, "tune with Optuna, under the limits")
    n_trials: int = _option(500, "trials of this process")
    max_total_trials: int | None = _option(None, "trials of all processes together, in place of n_trials")
    n_jobs: int = _option(1, "trials at a time")
    sampler: str = _option("tpe", "Optuna's sampler", ("random", "tpe", "auto"))
    pruner: str = _option("median", "Optuna's pruner", ("halving", "median", "none"))
    n_startup_trials: int = _option(10, "random trials before the sampler takes over")
    n_evaluations: int | None = _option(None, "of each trial; one for every 100,000 steps if omitted")
    storage: str | None = _option(None, "the study's database URL or .log file")
    study_name: str | None = _option(None, "the study's name in that storage")
    trial_id: int | None = _option(None, "train with this trial's hyperparameters")
    optimization_log_path: str | None = _option(None, "a folder for each trial's best model and evaluations")
    no_optim_plots: bool = _option(False, "show no plots after a search")
    track: bool = _option(False, "log to Weights & Biases")
    wandb_project_name: str = _option("sb3", "its project")
    wandb_entity: str | None = _option(None, "its team")
    wandb_group: str | None = _option(None, "its group")
    wandb_tags: list[str] | None = _option(None, "its tags")


@dataclass
class EnjoyOptions(_Options):
    folder: str = _option("logs", "where the runs are")
    exp_id: int = _option(0, "which run; 0 for the latest")
    load_best: bool = _option(False, "the best feasible model, in place of the final one")
    load_checkpoint: int | None = _option(None, "the checkpoint at this step")
    load_last_checkpoint: bool = _option(False, "the last numbered checkpoint")
    n_timesteps: int = _option(1000, "how long to play")
    n_envs: int = _option(1, "envs side by side")
    seed: int = _option(0, "another seed gives other episodes")
    video: str = _option("", "write this .mp4, which marks violations and corrections, and open no window")
    no_render: bool = _option(False, "open no window")
    stochastic: bool = _option(False, "sample the actions")
    deterministic: bool = _option(False, "do not sample them on Atari and MiniGrid either")
    reward_log: str = _option("", "a folder for Monitor's files")
    norm_reward: bool = _option(False, "no effect: returns are the env's own")
    custom_objects: bool = _option(False, "no effect: it is for the zoo's old models")
