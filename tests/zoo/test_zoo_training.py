import json
import pickle
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from zoo_helpers import ENV_FLAGS, FLAGS, SHIELD, evaluate, latest_run, record, train, write_config

from sb3_constraints import Shield
from sb3_constraints.cli.main import main
from sb3_constraints.evaluation.assessment import Assessment
from sb3_constraints.wrappers.shield_state import get_shield_state
from sb3_constraints.wrappers.training_setup import setup_of
from sb3_constraints.zoo.checkpoint import Checkpoint

# With λ held at 0, learning drives the throttle up through the limit.
GREEDY = {"multiplier": "fixed", "multiplier_kwargs": {"initial": 0}, "cost_limit": 3, "n_timesteps": 1536}
SLOW_LAMBDA = {"multiplier": "ascent", "multiplier_kwargs": {"learning_rate": 0.01}, "cost_limit": -4}


def stored_steps(state):
    return len(Shield.from_state(state).transitions()[1])


def test_the_highest_reward_checkpoint_is_infeasible_and_is_not_the_best_model(capsys):
    run = train("--eval-freq", "128", "--eval-episodes", "10", learning_rate=1e-3, **GREEDY)
    final_status, final = evaluate(capsys, run / "Throttle-v0.zip")
    best_status, best = evaluate(capsys, run)
    assert (final_status, final["verdict"]) == (1, "infeasible")
    assert (best_status, Path(best["model"]).name) == (0, "best_model.zip")
    assert final["deterministic"]["mean_reward"] > 3 > best["deterministic"]["mean_reward"] > 0

    # Resuming from the infeasible policy finds nothing better, and loses nothing.
    assert main(["train", "-i", str(run / "Throttle-v0.zip"), "-n", "128", "--verbose", "0"]) == 0
    assert latest_run() != run
    assert (latest_run() / "best_model.zip").read_bytes() == (run / "best_model.zip").read_bytes()


def tune(monkeypatch, learning_rates, **changes):
    def sample(trial, *_):
        return {"learning_rate": learning_rates[trial.number]}

    monkeypatch.setitem(HYPERPARAMS_SAMPLER, "lagrangian_ppo", sample)
    write_config(**GREEDY | changes)
    flags = ["--n-trials", str(len(learning_rates)), "--n-evaluations", "3", "--n-startup-trials", "1"]
    status = main(["train", *FLAGS, "-optimize", "--no-optim-plots", *flags])
    (study,) = Path().glob("logs/*/report_*.pkl")
    return status, pickle.loads(study.read_bytes())


def test_an_infeasible_trial_neither_beats_nor_prunes_a_feasible_one(monkeypatch):
    status, study = tune(monkeypatch, [3e-3, 0.0])
    greedy, idle = study.trials
    assert greedy.value > idle.value and greedy.constraints["cost"] > 0
    assert (status, study.best_trial.number) == (0, idle.number)


def test_a_search_with_no_feasible_trial_fails_and_is_kept(monkeypatch, capsys):
    status, study = tune(monkeypatch, [0.0], cost_limit=-6, n_timesteps=128)
    assert (status, len(study.trials)) == (1, 1)
    assert "no trial was feasible" in capsys.readouterr().out


def test_a_stored_trial_can_be_trained():
    grpo = ["--algo", "lagrangian_grpo", "--storage", "study.log", "--study-name", "s"]
    write_config(n_steps=..., cost_limit=6)
    assert main(["train", *FLAGS, *grpo, "-optimize", "--n-trials", "1", "--seed", "1", "--no-optim-plots"]) == 0
    assert not [path for path in Path().glob("logs/*/*") if path.is_dir()]
    config = Checkpoint(train(*grpo, "--trial-id", "0", n_steps=...)).config
    assert "ent_coef" in config and "gae_lambda" not in config


def test_every_command_uses_the_statistics_and_the_shield_of_its_checkpoint(monkeypatch):
    shield = [{"sb3_constraints.VecResidualShield": SHIELD}]
    run = train("--save-freq", "512", n_timesteps=768, vec_env_wrapper=shield)
    early, final = Checkpoint(run / "rl_model_512_steps.zip"), Checkpoint(run / "Throttle-v0.zip")
    assert stored_steps(early.model.shield_state) < stored_steps(final.model.shield_state)
    assert setup_of(early.model).normalizer.obs_rms.count < setup_of(final.model).normalizer.obs_rms.count

    played, make_env = [], Checkpoint.make_env
    monkeypatch.setattr(Checkpoint, "make_env", lambda *args, **kw: played.append(make_env(*args, **kw)) or played[0])
    assert main(["enjoy", *ENV_FLAGS[:2], "--load-checkpoint", "512", "-n", "20"]) == 0
    assert stored_steps(get_shield_state(played[0])) == stored_steps(early.model.shield_state)
    assert played[0].obs_rms.count == setup_of(early.model).normalizer.obs_rms.count

    assert main(["train", "-i", str(early.path), "-n", "128", "--eval-episodes", "0"]) == 0
    resumed = Checkpoint(latest_run())
    assert stored_steps(resumed.model.shield_state) == stored_steps(early.model.shield_state) + 128
    assert setup_of(resumed.model).normalizer.obs_rms.count == pytest.approx(
        setup_of(early.model).normalizer.obs_rms.count + 128 + 2
    )


def test_shields_in_subprocesses_are_evaluated_as_the_one_that_is_deployed():
    run = train(
        "--vec-env", "subproc", n_timesteps=640, env_wrapper=[{"sb3_constraints.ResidualShieldWrapper": SHIELD}]
    )
    assert main(["export", str(run), "--force"]) == 0
    deployed = Shield.load(run / "bundle/shield.npz")
    with closing(Checkpoint(run).make_env(2, seed=0)) as env:
        evaluated = Shield.from_state(env.env_method("get_shield_state")[1])
    assert len(deployed.transitions()[1]) == 640
    obs, action = np.array([0.1, 50], np.float32), np.array([0.5], np.float32)
    assert (deployed.predict(obs, action) == evaluated.predict(obs, action)).all()


def test_ctrl_c_saves_the_multiplier_and_the_shields_in_subprocesses():
    write_config(n_timesteps=10_000, env_wrapper=[{"sb3_constraints.ResidualShieldWrapper": SHIELD}], **SLOW_LAMBDA)
    flags = ["--vec-env", "subproc", "--env-kwargs", "fault:interrupt", "fault_at:300", "-params", "n_envs:1"]
    command = [sys.executable, "-m", "sb3_constraints", "train", *FLAGS, *flags]
    # In a session of its own, since the env signals its whole process group as a terminal would.
    result = subprocess.run(command, start_new_session=True, capture_output=True, text=True)
    assert result.returncode == 130, result.stderr
    stopped = Checkpoint(latest_run())
    assert (stopped.run["status"], stopped.run["steps"]) == ("interrupted", 300)
    assert f"Resume with: sb3-constraints train --resume {stopped.folder}" in result.stdout
    assert stored_steps(stopped.model.shield_state) == 300

    flags = ["--env-kwargs", "fault:''", "--vec-env", "dummy", "--eval-episodes", "2"]
    assert main(["train", "-i", str(stopped.path), "-n", "64", *flags]) == 0
    first_row = json.loads((latest_run() / "progress.jsonl").read_text().splitlines()[0])
    error = first_row["constraint/cost/episode_cost"] + 4
    assert stopped.run["multipliers"]["cost"] > 0.05
    assert first_row["constraint/cost/multiplier"] == pytest.approx(stopped.run["multipliers"]["cost"] + 0.01 * error)


def test_a_fault_in_the_env_keeps_its_traceback_and_the_model(capsys):
    write_config(env_kwargs={"fault": "raise", "fault_at": 100}, **SLOW_LAMBDA)
    assert main(["train", *FLAGS]) == 3
    assert "Traceback" in capsys.readouterr().err and "the env's own fault" in record(latest_run())["error"]
    assert record(latest_run())["status"] == "failed"
    assert Checkpoint(latest_run()).model.num_timesteps == 198


def test_a_resumed_run_may_not_drop_the_shield_or_the_statistics(capsys):
    shield = [{"sb3_constraints.VecResidualShield": SHIELD}]
    run = train("--eval-episodes", "0", vec_env_wrapper=shield)
    for changes, message in (
        ({}, "trained behind a shield"),
        ({"normalize": False, "vec_env_wrapper": shield}, "normalised inputs"),
    ):
        write_config(**changes)
        assert main(["train", *FLAGS, "-i", str(run / "Throttle-v0.zip")]) == 2
        assert message in capsys.readouterr().err


def test_a_trial_that_was_feasible_by_luck_is_not(monkeypatch):
    measure = Assessment.measure
    # Only the evaluations on the way, which pass the limits along, see the loose one.
    monkeypatch.setattr(Assessment, "measure", lambda *args, **given: measure(*args, cost_limit=9 if given else -9))
    status, study = tune(monkeypatch, [0.0], n_timesteps=128)
    assert status == 1 and study.trials[0].intermediate_values


def test_a_never_ending_env_is_trained_and_judged_in_mean_mode(monkeypatch):
    monkeypatch.setattr("sb3_constraints.evaluation.evaluate.ENDLESS_STEPS", 400)
    run = train("--env", "Endless-v0", "--eval-freq", "128", cost_mode="mean", cost_limit=2)
    sampled = record(run)["evaluation"]["sampled"]
    assert abs(sampled["costs"]["cost"]["mean"]) < 1 and "do not end" in sampled["notes"][0]
