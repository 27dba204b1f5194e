import errno
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
from zoo_helpers import FLAGS, latest_run, progress, record, train, write_config

from sb3_constraints import LagrangianPPO
from sb3_constraints.cli.main import main
from sb3_constraints.wrappers.training_setup import setup_of
from sb3_constraints.zoo import callbacks, run_writer, training
from sb3_constraints.zoo.checkpoint import Checkpoint

SAC = {
    "n_steps": ...,
    "n_envs": 1,
    "n_timesteps": 120,
    "batch_size": 8,
    "buffer_size": 200,
    "policy_kwargs": {"net_arch": [4]},
}


def test_the_printed_command_carries_on_with_the_steps_and_the_schedule(capsys):
    schedule = {"n_timesteps": 1024, "learning_rate": "lin_1e-3"}
    write_config(env_kwargs={"fault": "terminate", "fault_at": 192}, **schedule)
    assert main(["train", *FLAGS]) == 130
    command = capsys.readouterr().out.rpartition("Resume with: sb3-constraints ")[2].split()
    # The env stops each attempt in turn, and the one command always goes on from the latest.
    assert [(main(command), record(latest_run())["steps"]) for _ in range(3)] == [(130, 768), (0, 1024), (0, 1024)]
    assert len(list(Path().glob("logs/*/*"))) == 3 and record(latest_run())["evaluation"]

    resumed = latest_run()
    rates, unbroken = (progress(run, "train/learning_rate") for run in (resumed, train(**schedule)))
    assert {256, 640, 1024} <= rates.keys() and rates.items() <= unbroken.items()


def test_a_run_that_got_no_further_than_its_first_checkpoint_is_carried_on(monkeypatch):
    write_config()
    with monkeypatch.context() as patch, pytest.raises(GeneratorExit):
        patch.setattr(LagrangianPPO, "learn", Mock(side_effect=GeneratorExit))  # nothing catches it, as with a kill
        main(["train", *FLAGS, "--seed", "0"])
    assert main(["train", "--resume", str(latest_run())]) == 0
    assert record(latest_run())["steps"] == 256 and record(latest_run())["evaluation"]["feasible"]


def test_a_kill_leaves_a_model_with_its_own_statistics_to_carry_on_from():
    write_config(n_timesteps=512, env_kwargs={"fault": "crash", "fault_at": 150})
    script = (
        "from sb3_constraints.zoo import callbacks as c; c._LEAST_SECONDS_BETWEEN_SAVES, c._MOST_SHARE_OF_TIME = 0, 9"
    )
    script += "; from sb3_constraints.cli.main import main; main()"
    assert subprocess.run([sys.executable, "-c", script, "train", *FLAGS], capture_output=True).returncode == 9
    killed = latest_run()
    for path in killed.rglob("*.pkl"):
        path.unlink()
    model = LagrangianPPO.load(killed / "Throttle-v0.zip")
    assert model.num_timesteps == 256 and setup_of(model).normalizer.obs_rms.count == pytest.approx(256 + 2, abs=0.01)

    assert main(["train", "--resume", str(killed)]) == 0
    resumed = Checkpoint(latest_run() / "Throttle-v0.zip").model
    assert resumed.num_timesteps == 512 and setup_of(resumed).normalizer.obs_rms.count == pytest.approx(
        512 + 4, abs=0.01
    )


def test_an_off_policy_run_keeps_its_buffer_until_it_has_finished():
    write_config(env_kwargs={"fault": "terminate", "fault_at": 110}, **SAC)
    assert main(["train", *FLAGS, "--algo", "lagrangian_sac"]) == 130
    stopped = latest_run()
    assert main(["train", "--resume", str(stopped), "--save-replay-buffer"]) == 0
    model = Checkpoint(latest_run()).model
    model.load_replay_buffer(latest_run() / "replay_buffer.pkl")
    assert model.replay_buffer.size() == 119  # SB3 does not store the step at which it stops
    assert not (stopped / "replay_buffer.pkl").exists()
    assert not (train("--algo", "lagrangian_sac", "--eval-episodes", "0", **SAC) / "replay_buffer.pkl").exists()


def test_a_failed_save_shows_in_the_record(monkeypatch, capsys):
    def full_disk(model, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(run_writer, "save_checkpoint", full_disk)
    write_config()
    assert main(["train", *FLAGS]) == 2
    assert "could not be saved" in capsys.readouterr().err
    run = record(latest_run())
    assert (run["status"], run["steps"]) == ("failed", 256) and "No space left" in run["error"]


def test_a_diverged_model_does_not_replace_the_checkpoint(monkeypatch):
    def diverge(self):
        if self.num_timesteps == 200:
            next(self.model.policy.parameters()).data.fill_(float("nan"))
        return self.num_timesteps < 200

    monkeypatch.setattr(callbacks.StopOnRequest, "_on_step", diverge)
    write_config()
    assert main(["train", *FLAGS, "--eval-episodes", "0"]) == 2
    assert "diverged" in record(latest_run())["error"]
    assert all(weights.isfinite().all() for weights in Checkpoint(latest_run()).model.policy.parameters())


def test_python_can_stop_a_run_and_carry_it_on():
    write_config()
    stop = threading.Event()
    stop.set()
    with pytest.raises(KeyboardInterrupt):
        training.train(
            stop, env="Throttle-v0", gym_packages=["zoo_envs"], conf_file=Path("config.yml"), eval_episodes=0
        )
    assert record(training.train(resume=latest_run()))["status"] == "finished"


def test_a_run_with_hindsight_replay_is_judged_and_resumed():
    config = {"policy": "MultiInputPolicy", "replay_buffer_class": "HerReplayBuffer", "learning_starts": 20}
    config |= {"n_timesteps": 40, "buffer_size": 200, "batch_size": 8, "n_steps": ..., "cost_limit": {"is_success": 9}}
    run = train("--algo", "lagrangian_sac", "--env", "Bits-v0", "--save-replay-buffer", normalize=..., **config)
    assert record(run)["evaluation"]["feasible"]
    assert main(["train", "--resume", str(run), "-n", "60"]) == 0 and record(latest_run())["steps"] == 60
