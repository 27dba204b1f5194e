import json
import shutil
from pathlib import Path

import pytest
from zoo_helpers import SHIELD, evaluate, latest_run, record, train

from sb3_constraints import Controller
from sb3_constraints.cli.main import main

# The policy stays as it began: a throttle of about 0, with noise if it is sampled.
IDLE = {"learning_rate": 0, "n_timesteps": 128}


def test_evaluate_repeats_itself_and_strict_goes_on_until_it_is_decided(capsys):
    run = train(cost_limit={"upper": 1, "worst": 5}, frame_stack=2, **IDLE)
    status, result = evaluate(capsys, run, "--episodes", 40)
    assert evaluate(capsys, run, "--episodes", 40) == (0, result)
    assert evaluate(capsys, run, "--episodes", 40, "--seed", 1)[1]["sampled"] != result["sampled"]
    sampled = result["sampled"]["costs"]["cost"]
    assert sampled["mean"] == pytest.approx(result["sampled"]["mean_reward"], abs=1e-5)
    assert sampled["mean"] < sampled["upper_bound"] and 0 < sampled["share_above_limit"] < 0.5

    status, result = evaluate(capsys, run, "--episodes", 8, "--max-episodes", 8, "--strict")
    assert (status, result["verdict"]) == (1, "feasible, unconfirmed")
    status, result = evaluate(capsys, run, "--episodes", 8, "--strict")
    assert (status, result["verdict"]) == (0, "feasible") and result["episodes"] > 8
    assert main(["evaluate", str(run)]) == main(["report", str(run)]) == 0
    for text in (capsys.readouterr().out, (run / "report.html").read_text(encoding="utf-8")):
        assert "the declared worst episode, 5" in text and "outside it" in text


def test_export_needs_a_verdict_on_that_very_model_and_an_infeasible_one_stands(capsys):
    run = train("--eval-episodes", "0", "--save-freq", "64", cost_limit=0.5, **IDLE)
    export = ["export", str(run), "-o", "bundle"]
    assert main(export) == 2 and "has no verdict" in capsys.readouterr().err
    assert evaluate(capsys, run, "--episodes", 200)[0] == 0
    assert main(["export", str(run / "rl_model_64_steps.zip")]) == 2

    seeds = iter(range(1, 50))
    next(seed for seed in seeds if evaluate(capsys, run, "--episodes", 1, "--seed", seed)[0] == 1)
    passed = next(result for seed in seeds if (result := evaluate(capsys, run, "--seed", seed)[1])["feasible"])
    assert "earlier evaluation" in passed["notes"][0]
    assert main(export) == 1 and not Path("bundle").exists()
    assert main(["report", str(run)]) == 0 and 'bad">infeasible' in (run / "report.html").read_text(encoding="utf-8")
    assert main([*export, "--force"]) == 0
    manifest = json.loads(Path("bundle/bundle.json").read_text())
    assert manifest["forced"] and manifest["evaluation"]["verdict"] == "infeasible"


def test_only_the_first_strict_evaluation_can_overrule_an_unlucky_one(capsys):
    for first_try, status in ((["--max-episodes", 9], 1), ([], 0)):
        run = train("--eval-episodes", "0", cost_limit={"upper": 1, "worst": 5}, **IDLE)
        next(seed for seed in range(50) if evaluate(capsys, run, "--episodes", 1, "--seed", seed)[0] == 1)
        assert main(["export", str(run)]) == 1 and "must be ≤ 1" in capsys.readouterr().err
        evaluate(capsys, run, "--episodes", 8, "--strict", *first_try)
        assert evaluate(capsys, run, "--episodes", 8, "--strict")[0] == 0
        assert main(["export", str(run)]) == status


def test_another_model_under_the_same_name_has_no_verdict(capsys):
    run = train(**IDLE)
    shutil.copy(train("--seed", "1", **IDLE) / "best_model.zip", run)
    assert record(run)["evaluation"]["feasible"]
    assert main(["export", str(run)]) == 2 and "has no verdict" in capsys.readouterr().err


def test_a_best_model_that_is_carried_over_keeps_its_verdicts(capsys):
    run = train("--eval-episodes", "20", cost_limit=1, **IDLE)
    next(seed for seed in range(50) if evaluate(capsys, run, "--episodes", 1, "--seed", seed)[0] == 1)
    assert main(["train", "--resume", str(run), "-n", "256", "--eval-freq", "1000"]) == 0
    shutil.copy(run / "best_model.zip", latest_run())
    assert main(["export", str(latest_run())]) == 1


def test_a_verdict_from_an_altered_env_says_so_everywhere(capsys):
    run = train("--eval-env-kwargs", "surcharge:0", "gain:1.0", env_kwargs={"surcharge": 2, "gain": 1.0}, **IDLE)
    said = "altered env, not the training one: surcharge=0."
    assert said in capsys.readouterr().out
    for command in ("evaluate", "export"):
        assert main([command, str(run)]) == 0 and said in capsys.readouterr().out
    assert json.loads((run / "bundle/bundle.json").read_text())["evaluation"]["env_changes"] == {"surcharge": "0"}
    assert main(["report", str(run)]) == 0 and said in (run / "report.html").read_text(encoding="utf-8")

    status, result = evaluate(capsys, run, "--training-env")
    assert (status, result["env_changes"]) == (1, {})
    assert main(["export", str(run)]) == 1


def test_a_shield_that_is_left_makes_the_run_infeasible(capsys):
    unreachable = {"constraint": SHIELD["constraint"] | {1: [0, 1]}}
    run = train(vec_env_wrapper=[{"sb3_constraints.VecResidualShield": unreachable}], cost_limit=9, **IDLE)
    assert "8 of the episodes left the shield's safe set" in capsys.readouterr().out
    assert main(["evaluate", str(run), "--episodes", "2", "--strict"]) == main(["export", str(run)]) == 1
    assert main(["report", str(run)]) == 0
    assert "<td>shield_violation</td>" in (run / "report.html").read_text(encoding="utf-8")


def test_ranges_risks_and_array_costs_go_through_every_command(capsys):
    limits = {
        "output": {"lower": 1, "upper": 9},
        "peak": {"upper": 0.01, "mode": "max", "risk": 0.1},
        "joints": {"lower": "-1e1"},
    }
    run = train(cost_limit=limits, env_wrapper=[{"sb3_constraints.CostWrapper": {"cost": "zoo_envs.several_costs"}}])
    printed = capsys.readouterr().out
    assert main(["report", str(run)]) == 0
    for text in (printed, (run / "report.html").read_text(encoding="utf-8")):
        assert all(part in text for part in ("1 to 9", "≤ 0.01, risk 10%", "joints[1]", "≥ -10"))
    assert main(["export", str(run)]) == 1
    refusal = capsys.readouterr().err
    assert "peak is" in refusal and "output is" not in refusal and "joints" not in refusal
    assert main(["export", str(run), "--force"]) == 0
    assert Controller.load(run / "bundle").cost_limit["peak"].risk == 0.1
    assert main(["enjoy", "--env", "Throttle-v0", "-n", "5", "--video", "costs.mp4"]) == 0
    assert "Episode joints[1]" in capsys.readouterr().out
    assert main(["train", "--resume", str(run), "-n", "384"]) == 0
