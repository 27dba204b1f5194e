"""Keeping a run's latest model and its record on disk, so that the record never claims more than was saved."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from sb3_constraints.callbacks.constrained_eval import save_checkpoint, statistics_path
from sb3_constraints.core.errors import InputError
from sb3_constraints.core.files import atomic_write
from sb3_constraints.zoo.checkpoint import Checkpoint
from sb3_constraints.zoo.options import TrainOptions
from sb3_constraints.zoo.records import RUN, read_record, write_record
from sb3_constraints.zoo.runs import RUN_FILE

_REPLAY_BUFFER = "replay_buffer.pkl"  # the zoo's name, under which it loads it again


class RunWriter:
    """Writes ``<name>.zip``, what belongs to it, and ``run.json``.

    :param carries_on: the latest model of the run that this one takes over from
    """

    def __init__(
        self, model: Any, folder: Path, name: str, options: TrainOptions, carries_on: Checkpoint | None
    ) -> None:
        self.model, self.folder, self.name, self.options, self.carries_on = model, folder, name, options, carries_on

    def save(self, status: str, error: str | None = None) -> None:
        """Write the model, and then a record that says whether that worked."""
        try:
            self._save_model(keep_buffer=self.options.save_replay_buffer or status != "finished")
        except Exception as failure:
            errors = [error, f"Saving at step {self.model.num_timesteps} failed: {failure!r}"]
            with suppress(OSError):
                self.record("running" if status == "running" else "failed", " ".join(filter(None, errors)))
            raise
        self.record(status, error)
        if self.carries_on:
            self._take_over(self.carries_on)
            self.carries_on = None

    def save_rolling(self) -> None:
        """The same during training, which goes on after a failure: the disk may have room again by the next one."""
        try:
            self.save("running")
        except OSError as error:
            warnings.warn(f"The checkpoint in {self.folder} could not be saved: {error}", stacklevel=1)

    def record(self, status: str, error: str | None = None, evaluation: dict[str, Any] | None = None) -> None:
        """Write ``run.json`` alone."""
        limits = self.model.constraints.limits
        record = {
            "algo": self.options.algo,
            "env": self.options.env,
            "name": self.name,
            "seed": self.options.seed,
            "resumed_from": self.options.trained_agent or None,
            "status": status,
            "error": error,
            "steps": self.model.num_timesteps,
            "limits": {key: limit.to_dict() for key, limit in limits.items()},
            "cost_limit": {key: limit.upper for key, limit in limits.items()},
            "cost_mode": {key: limit.mode for key, limit in limits.items()},
            "multipliers": self.model.multipliers,
            "diagnosis": self.model.diagnosis,
            "evaluation": evaluation,
        }
        write_record(self.folder / RUN_FILE, record)

    def _save_model(self, keep_buffer: bool) -> None:
        model, path = self.model, self.folder / f"{self.name}.zip"
        if not all(weights.isfinite().all() for weights in model.policy.parameters()):
            raise InputError("Training has diverged, so the last checkpoint was kept. Lower the learning rate.")
        save_checkpoint(model, path)
        if statistics_path(path).exists():  # a copy where the zoo's own scripts look for it
            with atomic_write(self.folder / self.name / "vecnormalize.pkl") as file:
                file.write(statistics_path(path).read_bytes())
        if not keep_buffer:
            (self.folder / _REPLAY_BUFFER).unlink(missing_ok=True)
        elif hasattr(model, "save_replay_buffer") and model.replay_buffer.size():
            with atomic_write(self.folder / _REPLAY_BUFFER) as file:
                model.save_replay_buffer(file)

    def _take_over(self, earlier: Checkpoint) -> None:
        """Point the earlier run here, so that repeating one resume command always goes on from the latest model."""
        record = read_record(earlier.folder / RUN_FILE, RUN)
        write_record(earlier.folder / RUN_FILE, record | {"continued_in": self.folder.name})
        if not earlier.flags["save_replay_buffer"] and (self.folder / _REPLAY_BUFFER).exists():
            (earlier.folder / _REPLAY_BUFFER).unlink(missing_ok=True)
