"""``enjoy``, rl-zoo's own scripts, and tracking. The Hub and Weights & Biases are stand-ins."""

import shutil
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
from matplotlib import pyplot
from moviepy import VideoFileClip
from zoo_helpers import SHIELD, train

from sb3_constraints import LagrangianPPO
from sb3_constraints.cli.main import main
from sb3_constraints.wrappers.training_setup import setup_of
from sb3_constraints.zoo.checkpoint import Checkpoint
from sb3_constraints.zoo.video import CORRECTION_COLOR, VIOLATION_COLOR

LAMP = ["--env", "Lamp-v0"]
SHIELDED = {"vec_env_wrapper": [{"sb3_constraints.VecResidualShield": SHIELD}]}


def frames_of(path):
    with VideoFileClip(str(path)) as clip:
        return np.array(list(clip.iter_frames()), int)


def test_the_video_marks_the_steps_that_violate_and_those_that_were_corrected():
    # The throttle can take back only 0.2 of the drift, so the last step of each episode violates whatever is done.
    train(*LAMP, env_kwargs={"drift": 0.31}, **SHIELDED)
    assert main(["enjoy", *LAMP, "-n", "10", "--video", "videos/lamp.mp4"]) == 0
    frames = frames_of("videos/lamp.mp4")
    is_unsafe, borders = frames[:, 32, frames.shape[2] // 2, 0] > 128, frames[:, 32, 2]
    assert len(frames) == 10 and is_unsafe[[4, 9]].all() and not is_unsafe[[0, 5]].any()
    for border, unsafe in zip(borders, is_unsafe):
        assert border == pytest.approx(VIOLATION_COLOR if unsafe else CORRECTION_COLOR, abs=30)


def test_an_env_with_no_picture_still_gets_its_timeline(capsys):
    train()
    assert main(["enjoy", "--env", "Throttle-v0", "-n", "5", "--video", "throttle.gif"]) == 2
    assert main(["enjoy", "--env", "Throttle-v0", "-n", "5", "--video", "throttle.mp4"]) == 0
    assert "only the timeline" in capsys.readouterr().out and len(frames_of("throttle.mp4")) == 5


def test_enjoy_prints_the_success_rate(capsys):
    train(*LAMP)
    assert main(["enjoy", *LAMP, "-n", "20", "--no-render"]) == 0
    assert "Success rate: 50.00%\n4 Episodes" in capsys.readouterr().out


def test_the_zoo_records_a_run_on_the_env_of_its_config():
    run = train(*LAMP, env_kwargs={"drift": 1.0}, **SHIELDED)
    assert main(["zoo", "record_video", *LAMP, "--load-best", "-n", "4"]) == 0
    (video,) = run.glob("videos/best-model*.mp4")
    assert frames_of(video)[1:4].min() > 200  # only that drift lights the lamp at once


def test_the_zoo_is_not_given_a_policy_that_needs_masks(capsys):
    flags = ["--algo", "lagrangian_ppo_mask", "--env", "GridNav-v0"]
    train(*flags, normalize=...)
    assert main(["zoo", "record_video", *flags]) == 2 and "masks" in capsys.readouterr().err


def test_the_model_that_is_pushed_to_the_hub_is_whole(monkeypatch, capsys):
    run, hub = train(*LAMP, **SHIELDED), MagicMock()
    hub.snapshot_download.side_effect = lambda repo_id, local_dir: local_dir.mkdir(parents=True)
    hub.upload_folder.side_effect = lambda folder_path, **_: shutil.copytree(folder_path, "pushed")
    monkeypatch.setattr("huggingface_hub.HfApi", lambda: hub)
    push = ["zoo", "push_to_hub", *LAMP, "--load-best", "-orga", "somebody", "--no-render"]
    # rl_zoo3 2.9.2 imports this function, which sb3-team-hf-integration 3.2 has dropped.
    library = import_module("huggingface_sb3.push_to_hub")
    monkeypatch.delattr(library, "generate_metadata", raising=False)
    assert main(push) == 2 and "hf upload" in capsys.readouterr().err
    monkeypatch.setattr(library, "generate_metadata", lambda *_: {}, raising=False)
    assert main(push) == 0
    pushed, best = LagrangianPPO.load("pushed/lagrangian_ppo-Lamp-v0.zip"), Checkpoint(run).model
    assert pushed.multipliers == best.multipliers and pushed.shield_state is not None
    assert (setup_of(pushed).normalizer.obs_rms.mean == setup_of(best).normalizer.obs_rms.mean).all()


def test_the_zoo_plots_runs(monkeypatch):
    for seed in "01":
        train("--eval-freq", "128", "--seed", seed)
    curves = []
    pyplot.switch_backend("agg")
    monkeypatch.setattr(pyplot, "show", lambda: (curves.append(len(pyplot.gca().lines)), pyplot.close("all")))
    runs = ["-a", "lagrangian_ppo", "-e", "Throttle-v0", "-f", "logs"]
    assert main(["zoo", "plot_train", *runs, "-w", "5"]) == 0
    assert main(["zoo", "all_plots", *runs, "-l", "ours", "-o", "results"]) == 0
    assert main(["zoo", "plot_from_file", "-i", "results.pkl"]) == 0
    assert len(curves) == 3 and all(curves)
    assert main(["zoo", "plot_train", "--no-such-flag"]) == 2


def test_tracking_follows_the_tensorboard_log(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    train("--track", "--wandb-project-name", "carts")
    given = wandb.init.call_args.kwargs
    assert given["project"] == "carts" and given["sync_tensorboard"]
    (events,) = Path(given["config"]["tensorboard_log"]).rglob("events.*")
    assert b"constraint/cost/multiplier" in events.read_bytes()
