"""rl-zoo's experiment manager, changed so that limits decide what is best and no wrapper's state is lost."""

import copy
import inspect
import shlex
import shutil
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import stable_baselines3
import torch as th
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS, get_latest_run_id
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import JSONOutputFormat
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_constraints.callbacks.constrained_eval import ConstrainedEvalCallback, save_checkpoint, statistics_path
from sb3_constraints.core.errors import InputError
from sb3_constraints.zoo.algorithms import ALGORITHMS, algorithm_class
from sb3_constraints.zoo.checkpoint import Checkpoint, load_normalizer
from sb3_constraints.zoo.config import read_entry, shipped_config
from sb3_constraints.zoo.evaluation import as_table, evaluate, evaluation_envs
from sb3_constraints.zoo.hyperparameters import WRAPPER_KEYS, clean_env_kwargs, clean_hyperparameters, import_env
from sb3_constraints.zoo.interruption import SteadySubprocVecEnv, StopOnSignal
from sb3_constraints.zoo.options import TrainOptions
from sb3_constraints.zoo.runs import BEST_MODEL, PROGRESS_FILE, RUN_FILE, write_record

_EVALUATIONS, _LEAST_STEPS_BETWEEN_EVALUATIONS = 10, 25_000


class ConstrainedManager(ExperimentManager):
    """Sets up and runs one training. Close it afterwards."""

    def __init__(self, options: TrainOptions) -> None:
        _register(options.algo)
        import_env(options.env, options.gym_packages)
        if options.seed < 0:
            options.seed = int(np.random.default_rng().integers(2**32 - 1))
        set_random_seed(options.seed)
        if options.num_threads > 0:
            th.set_num_threads(options.num_threads)
        print(f"========== {options.env} ==========\nSeed: {options.seed}")
        self._wandb = _track(options) if options.track else None
        shared = inspect.signature(ExperimentManager).parameters.keys() & vars(options).keys() - {"env"}
        super().__init__(
            options,  # type: ignore[arg-type]
            env_id=options.env,
            n_eval_episodes=options.eval_episodes,
            uuid_str=f"_{uuid.uuid4()}" if options.uuid else "",
            vec_env_type=options.vec_env,
            show_progress=options.progress,
            **{name: getattr(options, name) for name in shared},
        )
        if self.vec_env_class is SubprocVecEnv:
            self.vec_env_class = SteadySubprocVecEnv
        self._earlier = resumed_checkpoint(self.trained_agent)
        self._folder: Path | None = None
        self._envs: list[VecEnv] = []
        self._stop = StopOnSignal()

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        env_id, algorithm = self.env_name.gym_id, algorithm_class(self.algo)
        if self._earlier and not self.args.conf_file and self._earlier.run["algo"] == self.algo:
            source, written = str(self._earlier.folder), dict(self._earlier.config)
            self.args.eval_env_kwargs = self.args.eval_env_kwargs or self._earlier.flags["eval_env_kwargs"]
        else:
            source = self.args.conf_file or str(shipped_config(self.algo))
            written = read_entry(source, env_id)
        if self.trial_id is not None:
            if not (self.storage and self.study_name):
                raise InputError("--trial-id needs the --storage and the --study-name of its study.")
            written |= self.load_trial(self.storage, self.study_name, self.trial_id)
        written |= self.custom_hyperparams or {}
        if self.n_timesteps > 0:
            written["n_timesteps"] = self.n_timesteps
        self._config = clean_hyperparameters(written, algorithm, env_id)
        # The zoo would drop the config's env_kwargs for those of a flag, and leave them out of the evaluation env.
        env_kwargs = self._config.get("env_kwargs", {}) | clean_env_kwargs(env_id, self.env_kwargs)
        self._config["env_kwargs"] = env_kwargs
        self.args.eval_env_kwargs = clean_env_kwargs(env_id, self.args.eval_env_kwargs or {})
        self.eval_env_kwargs = env_kwargs | self.args.eval_env_kwargs
        print(f"Hyperparameters from {source}:", *(f"{key}: {self._config[key]}" for key in self._config), sep="\n  ")
        if self._wandb:
            self._wandb.config.setdefaults({"saved_hyperparams": self._config})
        return copy.deepcopy(self._config), OrderedDict(sorted(self._config.items()))

    def setup_experiment(self) -> Any:
        prepared = None
        try:
            prepared = super().setup_experiment()
            return prepared
        except AssertionError as error:  # how SB3 and the zoo refuse a value
            raise InputError(f"Cannot set up {self.algo} on {self.env_name.gym_id}: {error!r}") from error
        finally:
            # A folder with no model in it would pass for the latest run.
            if prepared is None and self._folder is not None:
                self.close()
                shutil.rmtree(self._folder)

    def create_log_folder(self) -> None:
        # Runs that start together would otherwise share a folder.
        while self._folder is None:
            try:
                Path(self.save_path).mkdir(parents=True)
                self._folder = Path(self.save_path)
            except FileExistsError:
                number = max(get_latest_run_id(self.log_path, self.env_name), int(self.save_path.rpartition("_")[2]))
                self.save_path = str(Path(self.log_path, f"{self.env_name}_{number + 1}"))
        self.params_path = str(self._folder / self.env_name)
        super().create_log_folder()

    def create_callbacks(self) -> None:
        folder, save_freq, eval_freq = Path(self.save_path), self.save_freq, self.eval_freq
        self.n_eval_envs = evaluation_envs(vars(self.args), self.n_envs, self.n_eval_episodes)
        self.save_freq = self.eval_freq = -1
        super().create_callbacks()
        self.callbacks[:0] = [self._stop, _ProgressLog(folder / PROGRESS_FILE)]
        if save_freq > 0:
            self.callbacks.append(_Checkpoints(folder, max(save_freq // self.n_envs, 1)))
        if eval_freq >= 0 and self.n_eval_episodes > 0 and not self.optimize_hyperparameters:
            steps = eval_freq or max(self.n_timesteps // _EVALUATIONS, _LEAST_STEPS_BETWEEN_EVALUATIONS)
            evaluation = _RunEvalCallback(
                self.create_envs(self.n_eval_envs, eval_env=True),
                n_eval_episodes=self.n_eval_episodes,
                eval_freq=max(steps // self.n_envs, 1),
                log_path=folder,
                best_model_save_path=folder,
                verbose=self.verbose,
            )
            evaluation.stop = self._stop
            self.callbacks.append(evaluation)
            self._carry_over_best_model(folder)

    def _carry_over_best_model(self, folder: Path) -> None:
        """Let the resumed run's best model compete, if it can run on this run's env."""
        earlier = self._earlier
        if earlier is None or earlier.run["algo"] != self.algo:
            return
        if all((earlier.config.get(key) or None) == (self._config.get(key) or None) for key in WRAPPER_KEYS):
            for path in (earlier.folder / BEST_MODEL, statistics_path(earlier.folder / BEST_MODEL)):
                if path.exists():
                    shutil.copy(path, folder)

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        env = super().create_envs(n_envs, eval_env, no_log)
        if eval_env:
            env.seed(self.seed + self.n_envs)  # the zoo would replay the training envs' own start states
        if not no_log:
            self._envs.append(env)
        return env

    def close(self) -> None:
        """Close the run's envs. A trial closes its own."""
        while self._envs:
            self._envs.pop().close()

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        if not self.continue_training:
            return super()._maybe_normalize(env, eval_env)
        model = Path(self.trained_agent)
        path = statistics_path(model)
        if self._earlier is None and not path.exists():
            path = model.parent / self.env_name / "vecnormalize.pkl"  # a run of the plain zoo
        if not self.normalize:
            if path.exists():
                raise InputError(f"{model} was trained on normalised inputs. Add `normalize: true` to the config.")
            return env
        normalizer = load_normalizer(path)
        normalizer.set_venv(env)
        if eval_env:
            normalizer.training = normalizer.norm_reward = False
        return normalizer

    def learn(self, model: Any) -> None:
        """Train, save and evaluate. The zoo's own closes the env first, and a shield in a subprocess with it."""
        self._write_record(model, "running")
        logging = (
            {} if self.log_interval == -1 else {"log_interval": self.log_interval if self.log_interval > 0 else None}
        )
        with self._stop.listening():
            try:
                model.learn(self.n_timesteps, self.callbacks, **logging)
            except Exception:
                with suppress(Exception):  # the first error is the one to show
                    self._write_record(model, "failed")
                    self.save_trained_model(model)
                raise
            self.save_trained_model(model)
        self.close()
        if self._stop.requested:
            self._write_record(model, "interrupted")
            path, left = Path(self.save_path, f"{self.env_name}.zip"), max(self.n_timesteps - model.num_timesteps, 1)
            print(f"Interrupted. Resume with: sb3-constraints train -i {shlex.quote(str(path))} -n {left}")
            raise KeyboardInterrupt
        self._write_record(model, "finished")
        if self.n_eval_episodes > 0:
            evaluation = evaluate(self.save_path, 2 * self.n_eval_episodes, self.seed)
            self._write_record(model, "finished", evaluation | {"model": Path(evaluation["model"]).name})
            print(as_table(evaluation))

    def save_trained_model(self, model: Any) -> None:
        print(f"Saving to {self.save_path}")
        save_checkpoint(model, Path(self.save_path, f"{self.env_name}.zip"))
        if self.save_replay_buffer and hasattr(model, "save_replay_buffer"):
            model.save_replay_buffer(Path(self.save_path, "replay_buffer.pkl"))
        if self.normalize:  # where the zoo's own scripts look for it
            model.get_vec_normalize_env().save(Path(self.params_path, "vecnormalize.pkl"))

    def _write_record(self, model: Any, status: str, evaluation: dict[str, Any] | None = None) -> None:
        record = {
            "algo": self.algo,
            "env": self.env_name.gym_id,
            "name": str(self.env_name),
            "seed": self.seed,
            "resumed_from": self.trained_agent or None,
            "status": status,
            "steps": model.num_timesteps,
            "cost_limit": {key: constraint.limit for key, constraint in model.constraints.items()},
            "cost_mode": {key: constraint.mode for key, constraint in model.constraints.items()},
            "multipliers": model.multipliers,
            "diagnosis": model.diagnosis,
            "evaluation": evaluation,
        }
        write_record(Path(self.save_path, RUN_FILE), record)


def _register(algo: str) -> None:
    """Add an algorithm to the zoo's tables, with its parent's search space less the arguments that it does not take."""
    ALGOS[algo] = algorithm_class(algo)
    names = inspect.signature(ALGOS[algo]).parameters

    def filtered(function: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
        return lambda *args: {name: value for name, value in function(*args).items() if name in names}

    for table in (HYPERPARAMS_SAMPLER, HYPERPARAMS_CONVERTER):
        table.setdefault(algo, filtered(table[ALGORITHMS[algo].tuned_like]))


def _track(options: TrainOptions) -> Any:
    """Start a run on Weights & Biases, which follows the TensorBoard log."""
    import wandb

    name = f"{options.env}__{options.algo}__{options.seed}__{int(time.time())}"
    options.tensorboard_log = f"runs/{name}"
    place = {"project": options.wandb_project_name, "entity": options.wandb_entity, "group": options.wandb_group}
    tags = [*(options.wandb_tags or ()), f"v{stable_baselines3.__version__}"]
    uploads = {"sync_tensorboard": True, "monitor_gym": True, "save_code": True}
    return wandb.init(name=name, tags=tags, config=vars(options), **place, **uploads)


def resumed_checkpoint(path: str) -> Checkpoint | None:
    """The checkpoint that ``-i`` names, unless it names none or a model from elsewhere."""
    return Checkpoint(Path(path)) if path and Path(path).with_name(RUN_FILE).exists() else None


class _RunEvalCallback(ConstrainedEvalCallback):
    stop: StopOnSignal

    def _on_training_end(self) -> None:
        if not self.stop.requested:  # a job that is being stopped may have only seconds left to save
            super()._on_training_end()


class _Checkpoints(BaseCallback):
    def __init__(self, folder: Path, save_freq: int) -> None:
        super().__init__()
        self._folder, self._save_freq = folder, save_freq

    def _on_step(self) -> bool:
        if self.n_calls % self._save_freq == 0:
            save_checkpoint(self.model, self._folder / f"rl_model_{self.num_timesteps}_steps.zip")
        return True


class _ProgressLog(BaseCallback):
    """Adds a file to the outputs of whichever logger the model has."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def _on_training_start(self) -> None:
        self.logger.output_formats.append(JSONOutputFormat(str(self._path)))

    def _on_step(self) -> bool:
        return True
