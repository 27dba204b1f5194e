"""A saved policy, with the env, statistics and shield that belong to it."""

import pickle
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecNormalize

from sb3_constraints.callbacks.constrained_eval import statistics_path
from sb3_constraints.core.errors import InputError
from sb3_constraints.wrappers.shield_state import get_shield_state, set_shield_state
from sb3_constraints.zoo.algorithms import algorithm_class
from sb3_constraints.zoo.hyperparameters import WRAPPER_KEYS, import_env
from sb3_constraints.zoo.interruption import SteadySubprocVecEnv
from sb3_constraints.zoo.runs import BEST_MODEL, read_run


class Checkpoint:
    """One model of a run.

    :param path: the model's zip, or the run's folder: its best model or, if it has none, its final one
    """

    def __init__(self, path: str | Path) -> None:
        path = Path(path)
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist. Name a run's folder, or a model zip in it.")
        self.folder = path if path.is_dir() else path.parent
        self.run = read_run(self.folder)
        if path.is_dir():
            path = self.folder / (BEST_MODEL if (self.folder / BEST_MODEL).exists() else f"{self.run['name']}.zip")
        if not path.exists():
            raise FileNotFoundError(f"The run {self.folder} has no best or final model. Name a checkpoint's zip.")
        self.path = path

    def _zoo_record(self, name: str) -> dict[str, Any]:
        # The zoo writes Python objects into these files.
        return dict(yaml.unsafe_load((self.folder / self.run["name"] / name).read_bytes()))

    @cached_property
    def config(self) -> dict[str, Any]:
        """The hyperparameters that the run used."""
        return self._zoo_record("config.yml")

    @cached_property
    def flags(self) -> dict[str, Any]:
        """The flags that the run used."""
        return self._zoo_record("args.yml")

    @cached_property
    def model(self) -> Any:
        """The model, with no env, under the run's limits: one carried over from an earlier run may have had others."""
        limits = {"cost_limit": self.run["cost_limit"], "cost_mode": self.run["cost_mode"], "multiplier_kwargs": None}
        # It does not learn, so an off-policy model needs no room for a replay buffer.
        return algorithm_class(self.run["algo"]).load(self.path, device="cpu", seed=None, buffer_size=1, **limits)

    def normalizer(self) -> VecNormalize | None:
        """The statistics as they were when this model was saved."""
        return load_normalizer(statistics_path(self.path)) if self.config.get("normalize") else None

    def make_env(
        self,
        n_envs: int,
        seed: int,
        env_kwargs: dict[str, Any] | None = None,
        should_render: bool = False,
        log_dir: str | None = None,
    ) -> VecEnv:
        """The run's env, wrapped as in training, with this model's statistics and shield state."""
        from rl_zoo3.utils import create_test_env

        import_env(self.run["env"], self.flags["gym_packages"])

        def shielded(count: int, state: bytes | None, **options: Any) -> VecEnv:
            env = create_test_env(
                self.run["env"],
                count,
                seed=seed,
                hyperparams={key: self.config[key] for key in WRAPPER_KEYS if self.config.get(key)},
                env_kwargs=self.config.get("env_kwargs", {}) | (env_kwargs or {}),
                vec_env_cls=SteadySubprocVecEnv if self.flags["vec_env"] == "subproc" and count > 1 else DummyVecEnv,
                **options,
            )
            if state is not None:
                set_shield_state(env, state)
            return env

        state, normalizer = self.model.shield_state, self.normalizer()
        if state is not None and n_envs > 1:
            # Envs that each learned a shield are deployed with one, pooled from them all. That is the one to check.
            single = shielded(1, state, should_render=False)
            state = get_shield_state(single)
            single.close()
        env = shielded(n_envs, state, should_render=should_render, log_dir=log_dir)
        if normalizer is not None:
            normalizer.set_venv(env)
            normalizer.training = normalizer.norm_reward = False
            env = normalizer
        return VecFrameStack(env, self.config["frame_stack"]) if "frame_stack" in self.config else env


def load_normalizer(path: Path) -> VecNormalize:
    """A saved ``VecNormalize``, not yet attached to an env."""
    if not path.exists():
        raise FileNotFoundError(f"The config normalises, but the model's statistics {path} are missing. Restore them.")
    try:
        return pickle.loads(path.read_bytes())
    except (pickle.UnpicklingError, EOFError) as error:
        raise InputError(f"{path} is damaged. Restore it, or use another checkpoint.") from error
