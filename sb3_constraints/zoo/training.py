"""Training one run, from scratch or from a saved model."""

import threading
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any

from sb3_constraints.core.errors import InputError
from sb3_constraints.zoo.checkpoint import Checkpoint
from sb3_constraints.zoo.manager import ConstrainedManager
from sb3_constraints.zoo.options import TrainOptions
from sb3_constraints.zoo.runs import RUN_FILE, read_run

_KEPT_FROM_TRAINED_AGENT = (
    *("algo", "env", "gym_packages", "vec_env"),
    *("save_freq", "save_replay_buffer", "eval_freq", "eval_episodes", "n_eval_envs"),
)
# What these did is in the earlier run's config, or concerns its own start alone.
_SPENT = ("conf_file", "hyperparams", "env_kwargs", "n_timesteps", "trial_id", "trained_agent", "resume", "log_folder")


def train(stop: threading.Event | None = None, **options: Any) -> Path:
    """Train, save and evaluate, and return the run's folder. On Ctrl-C, it saves and raises ``KeyboardInterrupt``.

    :param stop: setting it, from any thread, does what Ctrl-C does
    :param options: the fields of :class:`TrainOptions`
    """
    if options.get("resume"):
        if options.get("trained_agent"):
            raise InputError("--resume carries a run on, and -i starts a new one from a model. Give one of them.")
        options["trained_agent"] = str(_latest_model(Path(options["resume"])))
    path = str(options.get("trained_agent") or "")
    if path and not (path.endswith(".zip") and Path(path).is_file()):
        raise InputError(f"-i takes a model's zip, such as logs/<algo>/<env>_1/<env>.zip, and {path} is not one.")
    earlier = Checkpoint(path) if path and Path(path).with_name(RUN_FILE).exists() else None
    if earlier and options.get("resume") and _is_complete(earlier, options):
        print(f"{earlier.folder} has finished. To train it further, pass a larger total with -n.")
        return earlier.folder
    inherited = _inherited(earlier, bool(options.get("resume"))) if earlier else {}
    with closing(ConstrainedManager(TrainOptions(**inherited | options), earlier, stop)) as manager:
        model, _ = manager.setup_experiment()
        manager.learn(model)
        return Path(manager.save_path)


def _latest_model(path: Path) -> Path:
    """A zip stands for itself, and a run's folder for the last model of whichever run has carried it on."""
    if not path.is_dir():
        return Checkpoint(path).path
    run = read_run(path)
    if "continued_in" in run and (path.parent / run["continued_in"] / RUN_FILE).exists():
        return _latest_model(path.parent / run["continued_in"])
    # A run of format 1 that was killed has only its best model and its numbered checkpoints.
    models = sorted(path.glob("*.zip"), key=lambda model: (model.stem == run["name"], model.stat().st_mtime))
    return models[-1] if models else Checkpoint(path).path


def _is_complete(earlier: Checkpoint, options: dict[str, Any]) -> bool:
    run = earlier.run
    is_final = run["status"] == "finished" and earlier.path.stem == run["name"]
    is_judged = bool(run["evaluation"]) or not earlier.flags["eval_episodes"]
    has_changes = any(options.get(name) for name in ("conf_file", "hyperparams", "env_kwargs"))
    return is_final and is_judged and not has_changes and options.get("n_timesteps", 0) <= run["steps"]


def _inherited(earlier: Checkpoint, carries_on: bool) -> dict[str, Any]:
    names = (
        [each.name for each in fields(TrainOptions) if each.name not in _SPENT]
        if carries_on
        else _KEPT_FROM_TRAINED_AGENT
    )
    kept, parent = (
        {name: earlier.flags[name] for name in names if name in earlier.flags},
        earlier.folder.absolute().parent,
    )
    return kept | ({"log_folder": str(parent.parent)} if parent.name == earlier.run["algo"] else {})
