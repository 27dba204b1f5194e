"""The callbacks that keep a run's folder up to date."""

import json
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import JSONOutputFormat

from sb3_constraints.callbacks.constrained_eval import ConstrainedEvalCallback, save_checkpoint

_LEAST_SECONDS_BETWEEN_SAVES, _MOST_SHARE_OF_TIME = 5.0, 0.01


class RollingCheckpoint(BaseCallback):
    """Saves between rollouts as often as a small share of the time allows."""

    def __init__(self, save: Callable[[], None]) -> None:
        super().__init__()
        self._save, self._due = save, 0.0

    def _on_rollout_start(self) -> None:
        self.save_if_due()

    def save_if_due(self) -> None:
        if (start := time.monotonic()) >= self._due:
            self._save()
            self._due = start + max(_LEAST_SECONDS_BETWEEN_SAVES, (time.monotonic() - start) / _MOST_SHARE_OF_TIME)

    def _on_step(self) -> bool:
        return True


class NumberedCheckpoints(BaseCallback):
    """Keeps a model every ``save_freq`` steps of the vectorised env."""

    def __init__(self, folder: Path, save_freq: int) -> None:
        super().__init__()
        self._folder, self._save_freq = folder, save_freq

    def _on_step(self) -> bool:
        if self.num_timesteps // self.training_env.num_envs % self._save_freq == 0:
            save_checkpoint(self.model, self._folder / f"rl_model_{self.num_timesteps}_steps.zip")
        return True


class ProgressLog(BaseCallback):
    """Adds a file to the outputs of whichever logger the model has. It begins with the rows of ``earlier``."""

    def __init__(self, path: Path, earlier: Iterable[dict[str, Any]]) -> None:
        super().__init__()
        self._output = JSONOutputFormat(str(path))
        self._output.file.writelines(f"{json.dumps(row)}\n" for row in earlier)
        self._output.file.flush()

    def _on_training_start(self) -> None:
        self.logger.output_formats.append(self._output)

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self.logger.output_formats.remove(self._output)
        self._output.close()


class StopOnRequest(BaseCallback):
    """Ends training at the step after the event is set."""

    def __init__(self, stop: threading.Event) -> None:
        super().__init__()
        self._stop = stop

    def _on_step(self) -> bool:
        return not self._stop.is_set()


class RunEvalCallback(ConstrainedEvalCallback):
    """Leaves out the last evaluation of a job that is being stopped, which may have only seconds left to save."""

    def __init__(self, stop: threading.Event, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stop = stop

    def _on_training_end(self) -> None:
        if not self._stop.is_set():
            super()._on_training_end()
