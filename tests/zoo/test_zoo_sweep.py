import json
import os
import signal
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml
from distributed import LocalCluster
from zoo_helpers import FLAGS, progress, record, write_config

from sb3_constraints.cli.main import main
from sb3_constraints.zoo import report, sweep
from sb3_constraints.zoo.runner import run_jobs

SWEEP = ["sweep", *FLAGS, "-f", "sweep"]


def test_a_job_that_raises_or_kills_its_worker_loses_no_other(capsys):
    def square(number):
        if number == 1:
            os._exit(9)
        return 1 / (number - 2) ** 2

    results = run_jobs(square, {f"job{number}": {"number": number} for number in range(5)}, ".", n_jobs=2)
    assert results == {"job0": 0.25, "job3": 1.0, "job4": 0.25}
    errors = capsys.readouterr().err
    assert "job1 failed:\nIts worker process died" in errors and "ZeroDivisionError" in errors
    assert run_jobs(lambda number: "retried", {"job0": {"number": 0}, "job1": {"number": 1}}, ".") == {
        "job0": 0.25,
        "job1": "retried",
    }


def test_each_worker_gets_one_thread_however_many_cores_there_are(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("joblib._parallel_backends.cpu_count", lambda: 64)
    assert run_jobs(os.getenv, {"job": {"key": "OMP_NUM_THREADS"}}, ".", n_jobs=2) == {"job": "1"}


def test_a_stopped_sweep_saves_its_run_leaves_no_process_and_carries_on():
    write_config(n_timesteps=1024, n_envs=1, env_kwargs={"pause": 0.002})
    command = [*SWEEP, "--seeds", "2", "--n-jobs", "1"]
    process = subprocess.Popen([sys.executable, "-m", "sb3_constraints", *command], start_new_session=True)
    while process.poll() is None and not any(log.read_text() for log in Path().glob("sweep/**/progress.jsonl")):
        time.sleep(0.02)
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGTERM)
    assert process.wait() == 130 and children and not any(child.is_running() for child in children)
    (stopped,) = Path().glob("sweep/runs/*/*/Throttle-v0_1")
    assert record(stopped)["status"] == "interrupted" and 0 < record(stopped)["steps"] < 1024

    assert main([*command, "--seeds", "1"]) == 0
    resumed = stopped.with_name("Throttle-v0_2")
    assert record(resumed)["seed"] == 0 and 1024 <= record(resumed)["steps"] < 1024 + 64
    assert progress(stopped, "rollout/ep_rew_mean").items() < progress(resumed, "rollout/ep_rew_mean").items()


def test_a_sweep_on_a_dask_cluster_outlives_a_crashed_run(capsys):
    write_config()
    settings = ["--seeds", "1", "--set", "env_kwargs={fault: crash, fault_at: 3},{gain: 2}"]
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        assert main([*SWEEP, *settings, "--scheduler", cluster.scheduler_address]) == 1
        assert cluster.scheduler.n_tasks >= 2
    output = capsys.readouterr()
    assert "1 of 2 runs finished" in output.out and "exited with status 9" in output.err
    (result,) = (json.loads(path.read_text()) for path in Path("sweep/results").iterdir())
    sampled = result["evaluation"]["sampled"]
    assert sampled["mean_reward"] == pytest.approx(2 * sampled["costs"]["cost"]["mean"], abs=1e-4)
    assert Path("sweep", result["folder"], "best_model.zip").exists()
    assert main(["report", "sweep"]) == 0
    assert "1 unfinished" in Path("sweep/report.html").read_text()


@pytest.fixture
def started(monkeypatch):
    """Replaces training by a made-up result, whose return is the seed plus the length of its setting."""
    commands = []

    def train_one(job, folder, **_):
        options, key = yaml.safe_load(job)["options"], "<b>$\\heat"
        commands.append((options["hyperparams"], seed := options["seed"]))
        result = {"mean_reward": seed + len(str(options["hyperparams"])), "std_reward": 0, "verdict": "feasible"}
        result["costs"] = {key: {"mean": 1.0, "upper_bound": None, "limit": 2}}
        evaluation = {"deterministic": result, "sampled": result, "model": "best_model.zip", "episodes": 1}
        run = {"format": 2, "algo": "", "env": "", "name": "", "status": "finished", "seed": seed, "steps": 2}
        by_key = {"cost_limit": 2, "limits": {}, "cost_mode": "sum", "multipliers": 0, "diagnosis": "slack"}
        return (
            run
            | {name: {key: value} for name, value in by_key.items()}
            | {
                "evaluation": evaluation | {"verdict": "feasible", "feasible": True},
                "curves": {f"constraint/{key}/episode_cost": [[1, 2], [3, seed]]},
                **{"folder": folder.name, "resumed_from": None, "error": None},
            }
        )

    monkeypatch.setattr(sweep, "train_one", train_one)
    write_config()
    return commands


def test_finished_runs_are_skipped_unless_they_are_of_another_config(started, capsys):
    local = [*SWEEP, "--n-jobs", "1", "-params", "gamma:0.9"]
    assert main([*local, "--seeds", "1", "--set", "cost_limit=1"]) == 0
    assert main([*local, "--seeds", "2", "--set", "cost_limit=1,2"]) == 0
    assert started == [({"gamma": 0.9, "cost_limit": limit}, seed) for limit in (1, 2) for seed in (0, 1)]
    assert main([*local, "--seeds", "2", "--set", "cost_limit=1,2", "--eval-env-kwargs", "gain:2"]) == 2
    assert "differ in their options" in capsys.readouterr().err
    write_config(n_steps=32)
    assert main([*local, "--seeds", "2", "--set", "cost_limit=1,2"]) == 2
    assert "differ in their config" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "cost_limt=1"], "cost_limit"),
        (["--set", "gamma"], "--set takes"),
        (["--seed", "1"], "--seeds"),
        (["--seeds", "100000000"], "runs may be at most"),
    ],
)
def test_a_bad_sweep_starts_no_run(flags, message, started, capsys):
    assert main([*SWEEP, *flags]) == 2
    assert message in capsys.readouterr().err and not started


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_the_report_draws_the_spread_of_costs_and_what_each_limit_costs(monkeypatch):
    write_config(n_timesteps=128, cost_limit={"cost": {"upper": 9, "worst": 5}})
    assert main([*SWEEP, "--set", "cost_limit.heat=1"]) == main([*SWEEP, "--set", "n_envs.first=1"]) == 2
    assert main([*SWEEP, "--n-jobs", "1", "--seeds", "1", "--set", "cost_limit.cost=3,-1"]) == 0
    assert [record(run)["limits"]["cost"]["worst"] for run in Path("sweep").glob("runs/*/*/*_1")] == [5, 5]
    drawn = {}
    for name in ("spread_chart", "trade_off_chart"):
        monkeypatch.setattr(report, name, lambda *given, name=name: drawn.setdefault(name, given) and "")
    assert main(["report", "sweep"]) == 0
    (points, (line,), levels), (spreads, _) = drawn["trade_off_chart"], drawn["spread_chart"]
    assert [levels[-1], levels[3]] == line
    for color, ((cost, reward),) in points.items():
        deterministic, sampled = spreads[color]
        assert len(deterministic) == len(sampled) == 8 and np.std(sampled) > np.std(deterministic)
        assert cost == pytest.approx(np.mean(deterministic)) == pytest.approx(reward, abs=1e-5)  # as Throttle pays


def test_the_report_is_self_contained_pairs_seeds_and_keeps_text_as_text(started):
    labels = "env_kwargs={label: plain},{label: <script>}"
    assert main([*SWEEP, "--n-jobs", "1", "--seeds", "6", "--set", labels]) == 0
    assert main(["report", "sweep", "-o", "page.html"]) == 0
    page = Page("page.html")
    assert page.links and all(link.startswith("data:image/svg+xml") for link in page.links)
    assert not page.tags & {"script", "b"}
    assert {"env_kwargs={'label': '<script>'}", "Δ <b>$\\heat", "6 of 6", "slack × 6"} <= set(page.texts)
    # All six pairs differ by 3, which 2 of the 64 ways to flip their signs match.
    assert page.texts[page.texts.index("+3") + 1] == f"{2 / 64:.2g}"
