"""Runs and sweeps that are damaged, or of another format."""

import json
import shutil
from pathlib import Path

import pytest
from zoo_helpers import evaluate, latest_run, progress, record, train

from sb3_constraints import Controller
from sb3_constraints.cli.main import main
from sb3_constraints.wrappers.training_setup import setup_of
from sb3_constraints.zoo.checkpoint import Checkpoint
from sb3_constraints.zoo.sweep import sweep

FORMAT_1 = Path(__file__).parents[1] / "data/format-1"
DAMAGES = {
    "emptied": lambda content: b"",
    "halved": lambda content: content[: len(content) // 2],
    "not text": lambda content: b"\xff\x00\n" * 9,
    "a list": lambda content: b"[]\n",
    "no keys": lambda content: b'{"format": 2}\n',
}


def test_a_damaged_file_is_named_and_exits_with_2(capsys):
    run = train()
    judging = [["evaluate", str(run), "--episodes", "1"], ["export", str(run)]]
    report, resume = ["report", str(run)], ["train", "-i", str(run / "best_model.zip")]
    readers = {
        run / "run.json": [*judging, report, resume],
        run / "best_model.zip": [*judging, resume],
        run / "Throttle-v0/config.yml": [*judging, resume],
        run / "Throttle-v0/args.yml": [judging[0], resume],
        next(run.glob("verdicts/*")): [judging[1], report],
    }
    for path, commands in readers.items():
        whole = path.read_bytes()
        for kind, damage in DAMAGES.items():
            path.write_bytes(damage(whole))
            for command in commands:
                assert main(command) == 2 and path.name in capsys.readouterr().err, (path, kind, command)
        path.write_bytes(whole)
    for key in record(run):
        whole = record(run)
        (run / "run.json").write_text(json.dumps(whole | {key: 0.5}))
        assert main(judging[0]) == 2, key
        (run / "run.json").write_text(json.dumps(whole))
    (run / "progress.jsonl").write_bytes(b"\x00\n")
    assert main(report) == 2 and "progress.jsonl" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["sweep.json", "results/seed0.json"])
def test_a_damaged_sweep_is_named(name, capsys):
    path = shutil.copytree(FORMAT_1 / "sweep", Path("sweep")) / name
    for damage in DAMAGES.values():
        path.write_bytes(damage((FORMAT_1 / "sweep" / name).read_bytes()))
        assert main(["report", "sweep"]) == 2 and path.name in capsys.readouterr().err


@pytest.mark.parametrize("command", ["evaluate", "export", "report"])
def test_a_wrong_folder_and_a_newer_format_are_named(command, capsys):
    run = Path("logs/lagrangian_ppo/Env_1")
    run.mkdir(parents=True)
    (run / "run.json").write_text('{"format": 99}')
    for path, message in (("logs", f"such as {run}"), (str(run), "newer sb3-constraints")):
        assert main([command, path]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.numpy_2_pickles
def test_a_run_of_format_1_opens_whole(capsys):
    run = shutil.copytree(FORMAT_1 / "run", Path("logs/lagrangian_ppo/ObstacleNav-v0_1"))
    assert main(["export", str(run)]) == main(["report", str(run)]) == 0
    assert Controller.load(run / "bundle").about["evaluation"]["verdict"] == "feasible, unconfirmed"
    then, now = record(run)["evaluation"], evaluate(capsys, run, "--episodes", 4)[1]
    assert now["deterministic"]["mean_reward"] == pytest.approx(then["deterministic"]["mean_reward"], abs=1e-4)
    assert main(["enjoy", "--env", "ObstacleNav-v0", "--no-render", "-n", "8"]) == 0

    assert main(["train", "--resume", str(run), "-n", "192"]) == 0
    resumed = Checkpoint(latest_run() / "ObstacleNav-v0.zip").model
    assert resumed.num_timesteps == 192 and setup_of(resumed).normalizer.obs_rms.count == pytest.approx(194, abs=0.01)

    (run / "best_model_vecnormalize.pkl").unlink()
    assert main(["evaluate", str(run)]) == main(["train", "-i", str(run / "best_model.zip")]) == 2
    assert capsys.readouterr().err.count("statistics") == 2


@pytest.mark.numpy_2_pickles
def test_the_shields_stand_in_for_cost_is_migrated_and_its_verdict_is_outdated(capsys):
    shutil.copytree(FORMAT_1 / "sweep", "sweep")
    run = Path("sweep/runs/seed0/lagrangian_ppo/Pendulum-v1_1")
    assert record(run)["evaluation"]["feasible"] and record(run)["cost_limit"] == {"cost": 4}
    assert main(["export", str(run)]) == 2 and "outdated" in capsys.readouterr().err
    assert main(["report", "sweep"]) == 0
    page = Path("sweep/report.html").read_text(encoding="utf-8")
    assert "1 outdated" in page and "shield_violation ≤ 4" in page and "Multiplier λ of shield_violation" in page

    status, result = evaluate(capsys, run, "--episodes", 4)
    assert status == 0 and [(key, cost["limit"]) for key, cost in result["sampled"]["costs"].items()] == [
        ("shield_violation", 4)
    ]
    assert main(["export", str(run), "-o", "bundle"]) == 0 and Controller.load("bundle").shield is not None
    assert main(["report", "sweep"]) == 0 and "outdated" not in Path("sweep/report.html").read_text(encoding="utf-8")

    assert main(["train", "--resume", str(run), "-n", "192"]) == 0
    resumed = run.with_name("Pendulum-v1_2")
    assert record(resumed)["cost_limit"] == {"shield_violation": 4}
    assert list(progress(resumed, "constraint/shield_violation/multiplier")) == [64, 128, 192]

    options = {"env": "Pendulum-v1", "conf_file": FORMAT_1 / "sweep.yml", "eval_episodes": 2}
    assert sweep("sweep", 1, hyperparams={"cost_limit": {"shield_violation": 4}}, **options)["seed0"]["steps"] == 128
