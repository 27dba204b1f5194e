"""rl-zoo's experiment manager, changed so that limits decide what is best and no wrapper's state is lost."""

import copy
import inspect
import shlex
import shutil
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import stable_baselines3
import torch as th
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS, get_latest_run_id
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecNormalize

from sb3_constraints.callbacks.constrained_eval import statistics_path
from sb3_constraints.core.errors import InputError
from sb3_constraints.wrappers.layers import layer_names
from sb3_constraints.zoo.algorithms import ALGORITHMS, algorithm_class
from sb3_constraints.zoo.callbacks import (
    NumberedCheckpoints,
    ProgressLog,
    RollingCheckpoint,
    RunEvalCallback,
    StopOnRequest,
)
from sb3_constraints.zoo.checkpoint import Checkpoint
from sb3_constraints.zoo.config import read_entry, shipped_config
from sb3_constraints.zoo.envs import build_env, with_statistics
from sb3_constraints.zoo.evaluation import as_table, evaluate, evaluation_envs
from sb3_constraints.zoo.hyperparameters import (
    WRAPPER_KEYS,
    check_size,
    clean_env_kwargs,
    clean_hyperparameters,
    import_env,
)
from sb3_constraints.zoo.interruption import SteadySubprocVecEnv, on_signal
from sb3_constraints.zoo.migration import trust_silence, zip_record
from sb3_constraints.zoo.options import TrainOptions
from sb3_constraints.zoo.run_writer import RunWriter
from sb3_constraints.zoo.runs import BEST_MODEL, PROGRESS_FILE, STEPS, read_progress
from sb3_constraints.zoo.verdicts import VERDICT_FOLDER

_EVALUATIONS, _LEAST_STEPS_BETWEEN_EVALUATIONS = 10, 25_000


class ConstrainedManager(ExperimentManager):
    """Sets up and runs one training. Close it afterwards.

    :param earlier: the model that ``options.trained_agent`` names, if it belongs to a run
    :param stop: setting it ends training at the next step
    """

    def __init__(
        self, options: TrainOptions, earlier: Checkpoint | None = None, stop: threading.Event | None = None
    ) -> None:
        check_size("episodes", options.eval_episodes)
        check_size("n_envs", options.n_eval_envs)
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
        self.options, self._earlier, self._stop = options, earlier, stop or threading.Event()
        self._folder: Path | None = None
        self._envs: list[VecEnv] = []

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        env_id, algorithm = self.env_name.gym_id, algorithm_class(self.algo)
        if self._earlier and not self.options.conf_file and self._earlier.run["algo"] == self.algo:
            source, written = str(self._earlier.folder), dict(self._earlier.config)
            self.options.eval_env_kwargs = self.options.eval_env_kwargs or self._earlier.flags["eval_env_kwargs"]
        else:
            source = self.options.conf_file or str(shipped_config(self.algo))
            written = read_entry(source, env_id)
        if self.trial_id is not None:
            if not (self.storage and self.study_name):
                raise InputError("--trial-id needs the --storage and the --study-name of its study.")
            written |= self.load_trial(self.storage, self.study_name, self.trial_id)
        written |= self.custom_hyperparams or {}
        if self.n_timesteps > 0:
            written["n_timesteps"] = self.n_timesteps
        self._config = clean_hyperparameters(written, algorithm, env_id)
        # The zoo would drop the config's env_kwargs for those of a flag.
        self._config["env_kwargs"] = self._config.get("env_kwargs", {}) | clean_env_kwargs(env_id, self.env_kwargs)
        self.eval_env_kwargs = self.options.eval_env_kwargs = clean_env_kwargs(
            env_id, self.options.eval_env_kwargs or {}
        )
        print(f"Hyperparameters from {source}:", *(f"{key}: {self._config[key]}" for key in self._config), sep="\n  ")
        if self._wandb:
            self._wandb.config.setdefaults({"saved_hyperparams": self._config})
        return copy.deepcopy(self._config), OrderedDict(sorted(self._config.items()))

    def setup_experiment(self) -> Any:
        prepared = None
        try:
            result: Any = super().setup_experiment()
            if result and result[0].get_vec_normalize_env() and not self.normalize:
                raise self._statistics_dropped()
            if result and self._earlier and not self.options.conf_file:
                trust_silence(result[0], layer_names(result[0].env))
            prepared = result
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
        self.n_eval_envs = evaluation_envs(vars(self.options), self.n_envs, self.n_eval_episodes)
        if self.optimize_hyperparameters:
            return
        self.save_freq = self.eval_freq = -1
        super().create_callbacks()
        if save_freq > 0:
            self.callbacks.append(NumberedCheckpoints(folder, max(save_freq // self.n_envs, 1)))
        if eval_freq >= 0 and self.n_eval_episodes > 0:
            steps = eval_freq or max(self.n_timesteps // _EVALUATIONS, _LEAST_STEPS_BETWEEN_EVALUATIONS)
            evaluation = RunEvalCallback(
                self._stop,
                self.create_envs(self.n_eval_envs, eval_env=True),
                n_eval_episodes=self.n_eval_episodes,
                eval_freq=max(steps // self.n_envs, 1),
                log_path=folder,
                best_model_save_path=folder,
                verbose=self.verbose,
            )
            self.callbacks.append(evaluation)
            self._carry_over_best_model(folder)

    def _carry_over_best_model(self, folder: Path) -> None:
        """Let the earlier run's best model compete, if it can run on this env. On the same one, its verdicts hold."""
        earlier = self._earlier
        if earlier is None or earlier.run["algo"] != self.algo:
            return
        changed = {
            key
            for key in (*WRAPPER_KEYS, "env_kwargs")
            if (earlier.config.get(key) or None) != (self._config.get(key) or None)
        }
        if (best := earlier.folder / BEST_MODEL).exists() and changed.isdisjoint(WRAPPER_KEYS):
            if zip_record(best).get("format") == 1:  # only its own run can make it whole
                Checkpoint(best).model.save(folder / BEST_MODEL, exclude=["buffer_size"])
            else:
                shutil.copy(best, folder)
            if statistics_path(best).exists():
                shutil.copy(statistics_path(best), folder)
        if not changed and earlier.run["env"] == self.env_name.gym_id and (earlier.folder / VERDICT_FOLDER).exists():
            shutil.copytree(earlier.folder / VERDICT_FOLDER, folder / VERDICT_FOLDER)

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        env = build_env(
            self.env_name.gym_id,
            self._config,
            n_envs,
            self.seed + self.n_envs * eval_env,  # the zoo would replay the training envs' own start states
            self.eval_env_kwargs if eval_env else None,
            self.vec_env_class,
            None if eval_env or no_log else self.save_path,
            partial(self._normalized, eval_env=eval_env),
        )
        if not no_log:
            self._envs.append(env)
        return env

    def close(self) -> None:
        """Close the run's envs. A trial closes its own."""
        while self._envs:
            self._envs.pop().close()

    def _normalized(self, env: VecEnv, eval_env: bool) -> VecEnv:
        """A zip of ours brings its own statistics. One of format 1, or of the plain zoo, has them in a file."""
        model, path = Path(self.trained_agent), None
        if self.continue_training and zip_record(model).get("format", 1) == 1:
            path = statistics_path(model)
            if self._earlier is None and not path.exists():
                path = model.parent / self.env_name / "vecnormalize.pkl"
        if not self.normalize:
            if path and path.exists():
                raise self._statistics_dropped()
            return env
        normalizer = with_statistics(path, env) if path else VecNormalize(env, **self.normalize_kwargs)
        if eval_env:
            normalizer.training = normalizer.norm_reward = False
        return normalizer

    def _statistics_dropped(self) -> InputError:
        return InputError(
            f"{self.trained_agent} was trained on normalised inputs. Add `normalize: true` to the config."
        )

    def learn(self, model: Any) -> None:
        """Train, save and evaluate. The zoo's own closes the env first, and a shield in a subprocess with it."""
        folder, resume = Path(self.save_path), f"sb3-constraints train --resume {shlex.quote(self.save_path)}"
        writer = RunWriter(model, folder, str(self.env_name), self.options, self._carried_on())
        with on_signal(self._stop.set):
            try:
                self._train(model, writer, resume)
            except KeyboardInterrupt:
                if self._stop.is_set():  # a second signal
                    writer.record("interrupted")
                    raise
                self._stop.set()
            except Exception as error:
                with suppress(Exception):  # the first error is the one to show
                    writer.save("failed", f"Training failed: {error!r}")
                raise
            is_stopped = self._stop.is_set()
            writer.save("interrupted" if is_stopped else "finished")
        self.close()
        if is_stopped:
            print(f"Interrupted. Resume with: {resume}")
            raise KeyboardInterrupt
        if self.n_eval_episodes > 0:
            try:
                evaluation = evaluate(folder, 2 * self.n_eval_episodes, self.seed)
            except Exception as error:
                writer.record("finished", f"The final evaluation failed: {error!r}")
                raise
            writer.record("finished", evaluation=evaluation | {"model": Path(evaluation["model"]).name})
            print(as_table(evaluation))

    def _train(self, model: Any, writer: RunWriter, resume: str) -> None:
        rows = []
        options: dict[str, Any] = {"reset_num_timesteps": not self.options.resume}
        if self.options.resume and self._earlier:
            rows = list(read_progress(self._earlier.folder, self._earlier.run))
        else:
            model.num_timesteps = 0  # as `learn` is about to, for the first checkpoint
        if self.log_interval != -1:
            options["log_interval"] = self.log_interval if self.log_interval > 0 else None
        log = ProgressLog(writer.folder / PROGRESS_FILE, [row for row in rows if row[STEPS] <= model.num_timesteps])
        rolling = RollingCheckpoint(writer.save_rolling)
        rolling.save_if_due()
        print(f"If this run is stopped, carry on with: {resume}", flush=True)
        callbacks = [*self.callbacks, StopOnRequest(self._stop), rolling, log]
        model.learn(max(self.n_timesteps - model.num_timesteps, 0), callbacks, **options)

    def _carried_on(self) -> Checkpoint | None:
        """The earlier model, if this run takes its run's place, and is not a branch from the middle of it."""
        earlier = self._earlier
        if not (earlier and self.options.resume and earlier.folder.parent.samefile(self.log_path)):
            return None
        return earlier if Path(self.options.resume).is_dir() or earlier.path.stem == earlier.run["name"] else None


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
