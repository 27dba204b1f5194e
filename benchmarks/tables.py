"""Running a benchmark's seeds, and putting its table where the docs show it."""

import json
import re
from pathlib import Path

import numpy as np

from sb3_constraints.zoo.runner import run_jobs

ROOT = Path(__file__).parents[1]


def collect(name, function, settings, seeds):
    """Each setting's results by seed. Finished runs are reused from ``runs/``, and a copy goes to ``results/``."""
    jobs = {f"{label}-{seed}": {**options, "seed": seed} for label, options in settings.items() for seed in seeds}
    finished = run_jobs(function, jobs, ROOT / "benchmarks/runs" / name)
    if failed := jobs.keys() - finished.keys():
        raise SystemExit(f"Failed: {sorted(failed)}")
    path = ROOT / "benchmarks/results" / f"{name}.jsonl"
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"run": job, **finished[job]}, separators=(",", ":")) + "\n" for job in jobs))
    return {label: [finished[f"{label}-{seed}"] for seed in seeds] for label in settings}


def runs_of(name, function, label, options, seeds):
    """One setting's results by seed, for a search that decides as it goes. They are kept in ``runs/``."""
    jobs = {f"{label}-{seed}": {**options, "seed": seed} for seed in seeds}
    finished = run_jobs(function, jobs, ROOT / "benchmarks/runs" / name)
    return [finished[job] for job in jobs]


def spread(values):
    """Mean ± standard deviation over seeds."""
    digits = 0 if abs(np.mean(values)) >= 200 else 1
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1):.{digits}f}"


def publish(name, header, rows):
    """Print a Markdown table, and put it between the docs' ``<!-- name -->`` and ``<!-- end -->`` marks."""
    table = "".join(f"| {' | '.join(map(str, row))} |\n" for row in [header, ["---"] * len(header), *rows])
    print(f"{name}\n{table}", flush=True)
    marked = re.compile(f"(<!-- {re.escape(name)} -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in (ROOT / "docs").rglob("*.md"):
        text, found = marked.subn(lambda match: f"{match[1]}\n{table}\n{match[2]}", page.read_text(encoding="utf-8"))
        if found:
            page.write_text(text, encoding="utf-8")
