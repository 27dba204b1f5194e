"""Run the shield's benchmarks, write their per-seed results, and rewrite the tables of docs/shield-benchmarks.md.

Finished jobs are kept under benchmarks/runs/shield and skipped. Delete that folder to start again.
"""

import argparse

import mujoco
import torch
from threadpoolctl import threadpool_limits

from benchmarks.shield import report, summary
from benchmarks.shield.jobs import PARTS
from benchmarks.shield.picture import draw
from benchmarks.shield.systems import RUNS
from sb3_constraints.core.errors import check_choice
from sb3_constraints.zoo.runner import run_jobs

TABLES = {
    "plants": report.plants,
    "outside": report.outside,
    "falls": report.falls,
    "ablation": report.ablation,
    "shift": report.shift,
    "safe": report.safe,
    "learning": report.learning,
    "actions": report.actions,
    "remedies": report.remedies,
    "projection": report.projection,
    "speed": report.speed,
    "summary": lambda results: summary.write(),
    "picture": lambda results: draw(),
}

parser = argparse.ArgumentParser(prog="python -m benchmarks.shield", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(TABLES)}; all by default")
sections = parser.parse_args().sections or list(TABLES)
for section in sections:
    check_choice("section", section, list(TABLES))

mujoco.set_mju_user_warning(lambda message: None)  # one deprecation notice for every robot that is built
torch.set_num_threads(1)


def results(part: str) -> list[dict]:
    """Each job's arguments, with its ``result``."""
    function, jobs = PARTS[part]
    finished = run_jobs(function, jobs, RUNS / part)
    if len(finished) < len(jobs):
        raise SystemExit(f"{len(jobs) - len(finished)} jobs of {part} failed.")
    return [{**jobs[name], "result": result} for name, result in finished.items()]


with threadpool_limits(1):
    for section in sections:
        TABLES[section](results)
