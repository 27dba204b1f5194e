"""Running the command line on a tiny config, in the working folder."""

import json
from pathlib import Path

import yaml

from sb3_constraints.cli.main import main

BASE = {"policy": "MlpPolicy", "n_timesteps": 256, "n_envs": 2, "n_steps": 64, "normalize": True, "cost_limit": 4}
SHIELD = {"constraint": {0: [-0.5, 0.5]}}
ENV_FLAGS = ["--env", "Throttle-v0", "--gym-packages", "zoo_envs"]
FLAGS = [*ENV_FLAGS, "-conf", "config.yml", "--eval-episodes", "4", "--verbose", "0"]


def write_config(**changes):
    """A value of ``...`` leaves its key out."""
    entry = {key: value for key, value in (BASE | changes).items() if value is not ...}
    Path("config.yml").write_text(yaml.safe_dump({"default": entry}))


def train(*flags, **changes):
    """Returns the run's folder."""
    write_config(**changes)
    assert main(["train", *FLAGS, "--seed", "0", *flags]) == 0
    return latest_run()


def latest_run():
    return max(Path("logs").glob("*/*/run.json"), key=lambda path: path.stat().st_mtime_ns).parent


def evaluate(capsys, *flags):
    """Returns the exit status, and what was printed."""
    capsys.readouterr()
    status = main(["evaluate", *map(str, flags), "--json"])
    return status, json.loads(capsys.readouterr().out)


def progress(run, key):
    """The logged values of one key, by step."""
    rows = map(json.loads, (run / "progress.jsonl").read_text().splitlines())
    return {row["time/total_timesteps"]: row[key] for row in rows if key in row}


def record(run):
    return json.loads((run / "run.json").read_text())
