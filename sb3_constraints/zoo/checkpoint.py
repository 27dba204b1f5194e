"""A saved policy, with the env, statistics and shield that belong to it."""

from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_constraints.callbacks.constrained_eval import WITHOUT_HER, statistics_path
from sb3_constraints.core.errors import InputError
from sb3_constraints.wrappers.shield_state import get_shield_state, set_shield_state
from sb3_constraints.wrappers.training_setup import RECORD, TrainingSetup, setup_of
from sb3_constraints.zoo.algorithms import algorithm_class
from sb3_constraints.zoo.envs import build_env, with_statistics
from sb3_constraints.zoo.hyperparameters import import_env
from sb3_constraints.zoo.interruption import SteadySubprocVecEnv
from sb3_constraints.zoo.migration import trust_silence, upgrade_config
from sb3_constraints.zoo.runs import kept_model, read_run, read_zoo_record
from sb3_constraints.zoo.verdicts import fingerprint

_CONFIG = {"policy": object, "n_timesteps": int, "env_kwargs": dict}
_FLAGS = {
    **dict.fromkeys(("algo", "env", "vec_env"), str),
    **dict.fromkeys(("save_freq", "eval_freq", "eval_episodes", "n_eval_envs", "seed"), int),
    **{"gym_packages": (list, type(None)), "eval_env_kwargs": dict, "save_replay_buffer": bool},
}


class Checkpoint:
    """One model of a run.

    :param path: the model's zip, or the run's folder: its best model or, if it has none, its latest one
    """

    def __init__(self, path: str | Path) -> None:
        path = Path(path)
        if not path.exists():
            raise InputError(f"{path} does not exist. Name a run's folder, or a model zip in it.")
        self.folder = path if path.is_dir() else path.parent
        self.run = read_run(self.folder)
        self.path = kept_model(self.folder, self.run) if path.is_dir() else path
        if not self.path.exists():
            raise InputError(f"The run {self.folder} has no best or final model. Name a checkpoint's zip.")
        self.fingerprint = fingerprint(self.path, self.run)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The hyperparameters that the run used."""
        config = read_zoo_record(self.folder / self.run["name"] / "config.yml", _CONFIG)
        return upgrade_config(config, self.folder) if self.run["format"] == 1 else config

    @cached_property
    def flags(self) -> dict[str, Any]:
        """The options that the run used."""
        return read_zoo_record(self.folder / self.run["name"] / "args.yml", _FLAGS)

    @cached_property
    def model(self) -> Any:
        """The model as it is deployed. It has no env, and carries its statistics and its shield."""
        # One that was carried over from an earlier run may have had other limits.
        limits = {"cost_limit": self.run["limits"], "cost_mode": "sum", "multiplier_kwargs": None}
        options = limits if self.config.get("cost_limit") is not None else {}
        if "HerReplayBuffer" in str(self.config.get("replay_buffer_class")):
            options |= WITHOUT_HER
        # It does not learn, so an off-policy model needs no room for a replay buffer.
        model = algorithm_class(self.run["algo"]).load(self.path, device="cpu", seed=None, buffer_size=1, **options)
        if fingerprint(self.path, self.run) != self.fingerprint:
            raise InputError(f"Training replaced {self.path} while it was being read. Try again.")
        setup = setup_of(model)
        if not setup.is_known:
            setup = self._setup_from_config(setup)
            trust_silence(model, setup.layers)
        if setup.shield_state is not None and "ResidualShieldWrapper" in setup.wrappers:
            # Envs that each learned a shield are deployed with one, pooled from them all. That is the one to check.
            with closing(self._build_env(1, 0)) as single:
                set_shield_state(single, setup.shield_state)
                setup.shield_state = get_shield_state(single)
        getattr(model, RECORD)["setup"] = setup.to_record()
        return model

    def _setup_from_config(self, saved: TrainingSetup) -> TrainingSetup:
        """A zip of format 1 does not say what it was trained on, and its statistics are in a file beside it."""
        statistics = partial(with_statistics, statistics_path(self.path))
        with closing(self._build_env(1, 0, normalize=statistics if self.config.get("normalize") else None)) as env:
            setup = TrainingSetup.of_env(env)
        if setup.env_statistics is not None:
            raise InputError(f"{self.path} was saved without the statistics of its NormalizeObservation. Train again.")
        return replace(setup, shield_state=saved.shield_state)

    def make_env(self, n_envs: int, seed: int, env_kwargs: dict[str, Any] | None = None, **options: Any) -> VecEnv:
        """The run's env, wrapped as in training, with this model's statistics and shield state.

        :param options: those of :func:`build_env`
        """
        setup = setup_of(self.model)
        env = setup.restore(self._build_env(n_envs, seed, env_kwargs=env_kwargs, **options))
        if (normalizer := unwrap_vec_normalize(env)) is not None:
            normalizer.training = normalizer.norm_reward = False
        return env

    def _build_env(self, n_envs: int, seed: int, **options: Any) -> VecEnv:
        import_env(self.run["env"], self.flags["gym_packages"])
        kind = SteadySubprocVecEnv if self.flags["vec_env"] == "subproc" and n_envs > 1 else DummyVecEnv
        return build_env(self.run["env"], self.config, n_envs, seed, vec_env_class=kind, **options)
