"""Training one run."""

from contextlib import closing
from pathlib import Path
from typing import Any

from sb3_constraints.core.errors import InputError
from sb3_constraints.zoo.manager import ConstrainedManager, resumed_checkpoint
from sb3_constraints.zoo.options import TrainOptions

_KEPT_ON_RESUME = (
    *("algo", "env", "gym_packages", "vec_env"),
    *("save_freq", "save_replay_buffer", "eval_freq", "eval_episodes", "n_eval_envs"),
)


def train(**options: Any) -> Path:
    """Train, save and evaluate, and return the run's folder. On Ctrl-C, it saves and raises ``KeyboardInterrupt``.

    :param options: the fields of :class:`TrainOptions`
    """
    inherited = _options_of_resumed_run(options.get("trained_agent", ""))
    with closing(ConstrainedManager(TrainOptions(**inherited | options))) as manager:
        model, _ = manager.setup_experiment()
        manager.learn(model)
        return Path(manager.save_path)


def _options_of_resumed_run(path: str) -> dict[str, Any]:
    if path and not (path.endswith(".zip") and Path(path).is_file()):
        raise InputError(f"-i takes a model's zip, such as logs/<algo>/<env>_1/<env>.zip, and {path} is not one.")
    if (earlier := resumed_checkpoint(path)) is None:
        return {}
    kept, parent = {name: earlier.flags[name] for name in _KEPT_ON_RESUME}, earlier.folder.absolute().parent
    return kept | ({"log_folder": str(parent.parent)} if parent.name == earlier.run["algo"] else {})
