"""One run of a sweep, in a process of its own, so that runs share no random state and a crash takes only one.

The process trains while its standard input is open. So it saves and ends when the sweep is stopped, or is killed.
"""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from sb3_constraints.core.files import atomic_write
from sb3_constraints.zoo.runs import RUN_FILE, read_run_with_curves

_JOB_FILE, _INTERRUPTED = "job.yml", 130
_SECONDS_BETWEEN_LOOKS, _SECONDS_TO_SAVE = 0.2, 60


def train_one(job: str, folder: Path, working_folder: str, lease: Path) -> dict[str, Any]:
    """Train, or carry on with, the run in this folder, and return its result.

    :param job: YAML, with ``train``'s arguments under ``options``
    :param lease: a file whose removal stops the run. It reaches the workers of a cluster, as a signal does not
    """
    if not lease.exists():
        raise CancelledError
    if not (folder / _JOB_FILE).exists() or (folder / _JOB_FILE).read_bytes() != job.encode():
        with atomic_write(folder / _JOB_FILE) as file:
            file.write(job.encode())
    log, command = folder / "train.log", [sys.executable, "-m", __name__, str(folder)]
    # In a session of its own, or a terminal's second Ctrl-C would cut its save short.
    options: Any = {"cwd": working_folder, "env": {"OMP_NUM_THREADS": "1", **os.environ}, "start_new_session": True}
    with (
        log.open("ab") as output,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, **options) as process,
    ):
        while process.returncode is None and lease.exists():
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_BETWEEN_LOOKS)
    if process.returncode and not lease.exists():
        raise CancelledError
    if process.returncode or (latest := _latest_run(folder)) is None:
        last_line = log.read_text(errors="replace").rstrip().rpartition("\n")[2]
        raise RuntimeError(f"train exited with status {process.returncode}. {log} ends with: {last_line}")
    return {"folder": latest.relative_to(folder.parents[1]).as_posix(), **read_run_with_curves(latest)}


def _latest_run(folder: Path) -> Path | None:
    """The last run with a model that the present job has left here."""
    begun = (folder / _JOB_FILE).stat().st_mtime
    saved = {
        path.stat().st_mtime: path.parent for path in folder.glob("*/*/*.zip") if path.with_name(RUN_FILE).exists()
    }
    return saved[max(saved)] if saved and max(saved) >= begun else None


def _main(folder: Path) -> int:
    stop = threading.Event()

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        stop.set()
        time.sleep(_SECONDS_TO_SAVE)
        os._exit(_INTERRUPTED)  # the env hangs, and the rolling checkpoint has to do

    threading.Thread(target=watch, daemon=True).start()
    from sb3_constraints.zoo.training import train  # not at the top, where every waiting worker would import torch

    latest = _latest_run(folder)
    options = {"resume": str(latest)} if latest else yaml.unsafe_load((folder / _JOB_FILE).read_bytes())["options"]
    try:
        train(stop, log_folder=str(folder), **options)
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


if __name__ == "__main__":
    raise SystemExit(_main(Path(sys.argv[1])))
