"""Time every command on a small and a large input, each in a fresh process.

python benchmarks/commands.py [FOLDER]

The runs are made in FOLDER, which must be new; in a temporary one if it is omitted.
"""

import json
import os
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tables import ROOT, publish

CART = "--env Cart-v0 --gym-packages cart -conf cart.yml"
TINY = f"{CART} -n 1024 --eval-episodes 2"
SMALL, LARGE = "logs/lagrangian_ppo/Cart-v0_1", "logs/lagrangian_ppo/Cart-v0_2"
WIDE = "logs/lagrangian_ppo/HumanoidVelocity-v0_1"
TUNE = "-optimize --no-optim-plots --seed 3"
# For each command: the small input and its flags, then the large one and its flags.
CASES = {
    "--help": ("", "", None, None),
    "train": ("1,024 steps", f"{TINY} --seed 0", "100,000 steps", f"{CART} --seed 0"),
    "enjoy": ("100 steps", "--env Cart-v0 -n 100", "10,000 steps", "--env Cart-v0 -n 10000"),
    "evaluate": ("2 episodes", f"{SMALL} --episodes 2", "500 episodes", f"{LARGE} --episodes 500"),
    "train -optimize": ("1 trial", f"{TINY} {TUNE} --n-trials 1", "10 trials", f"{TINY} {TUNE} --n-trials 10"),
    "sweep": (
        "1 run of 1,024 steps",
        f"{TINY} --seeds 1 --n-jobs 1 -f one",
        "12 runs of 100,000 steps",
        f"{CART} --seeds 6 --n-jobs 1 -f multipliers --set multiplier=adaptive,ascent",
    ),
    "report": ("1 run", SMALL, "100 runs", "hundred"),
    "export": ("64 × 64 network", f"{SMALL} --force", "Humanoid, 512 × 512", f"{WIDE} --force"),
    "demo": ("2,048 steps", "--steps 2048", "81,920 steps", ""),
}


def cpu_seconds(line):
    def spent():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start = spent()
    process = subprocess.run([sys.executable, "-m", "sb3_constraints", *shlex.split(line)], capture_output=True)
    if process.returncode > 1 or b"Traceback" in process.stderr:  # 1 is only an infeasible policy
        sys.exit(f"{line} failed:\n{process.stderr.decode()}")
    return f"{spent() - start:.1f}"


def copy_into_a_hundred_runs():
    """The report's work depends only on how many results there are, so copies serve: 10 settings of 10 seeds."""
    results = [json.loads(path.read_bytes()) for path in sorted(Path("multipliers/results").glob("*.json"))]
    runs = {f"run{n}": {"setting": {"copy": n // 10}, "seed": n % 10} for n in range(100)}
    Path("hundred/results").mkdir(parents=True)
    for number, (name, run) in enumerate(runs.items()):
        result = results[number % len(results)] | {"seed": run["seed"]}
        Path(f"hundred/results/{name}.json").write_text(json.dumps(result))
    Path("hundred/sweep.json").write_text(
        json.dumps(json.loads(Path("multipliers/sweep.json").read_bytes()) | {"runs": runs})
    )


def train_a_wide_network():
    wide = "'policy_kwargs:dict(net_arch=[512,512])' n_steps:64 n_envs:1"
    cpu_seconds(f"train --env HumanoidVelocity-v0 -n 64 --eval-episodes 0 -params {wide}")


def main(folder):
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    shutil.copytree(ROOT / "examples/zoo", folder, ignore=shutil.ignore_patterns("logs", "bundle"))
    os.chdir(folder)
    preparations = {"report": copy_into_a_hundred_runs, "export": train_a_wide_network}
    rows = []
    for command, (small, small_flags, large, large_flags) in CASES.items():
        preparations.get(command, lambda: None)()
        row = [f"`{command}`", small, cpu_seconds(f"{command} {small_flags}")]
        rows.append([*row, large, cpu_seconds(f"{command} {large_flags}")] if large else [*row, "", ""])
        print(*rows[-1], flush=True)
    publish("commands", ["Command", "Small input", "CPU seconds", "Large input", "CPU seconds"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]) if sys.argv[1:] else Path(scratch, "commands"))
        os.chdir(ROOT)
