"""The built wheel, used from outside the checkout."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SESSION = """
import shlex, sys
import sb3_constraints
from sb3_constraints.cli.main import main

assert sb3_constraints.__file__.startswith(sys.argv[1])
for line in sys.stdin:
    assert main(shlex.split(line)) == 0, line
"""
CART = "--env Cart-v0 --gym-packages cart -conf cart.yml --eval-episodes 2 -params 'cost_limit:{\"heat\":50}' -n 1024"
RUN = "logs/lagrangian_ppo/Cart-v0_2"
COMMANDS = [
    f"train {CART} --seed 0",
    "train -i logs/lagrangian_ppo/Cart-v0_1/Cart-v0.zip --eval-episodes 2",
    f"evaluate {RUN} --episodes 2",
    f"train {CART} -optimize --n-trials 1 --seed 3 --no-optim-plots",
    f"sweep {CART} --seeds 1 -f sweep",
    "report sweep",
    f"export {RUN} -o bundle",
    "train --env TerminalNav-v0 -n 1 --eval-episodes 0",
    "demo --steps 2048",
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the wheel's contents."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for folder in ("sb3_constraints", "zoo_configs"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    return site


def test_the_wheel_holds_every_module_and_config(site):
    def files(folder, pattern):
        return {path.relative_to(folder) for path in folder.rglob(pattern)}

    assert files(site / "sb3_constraints", "*.py") == files(ROOT / "sb3_constraints", "*.py")
    assert files(site / "sb3_constraints/zoo_configs", "*.yml") == files(ROOT / "zoo_configs", "*.yml")


def test_a_users_shielded_env_goes_through_every_command(site, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    shutil.copytree(ROOT / "examples/zoo", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("logs", "bundle"))
    monkeypatch.setenv("PYTHONPATH", str(site))
    script = [sys.executable, "-c", SESSION, str(site)]
    assert "Violating steps in training" in subprocess.check_output(script, input="\n".join(COMMANDS), text=True)
    # In a new process, which has to learn from the run where the env comes from.
    enjoy = "enjoy --env Cart-v0 --load-best -n 50"
    assert "Episode heat" in subprocess.check_output(script, input=enjoy, text=True)
    assert Path("demo.png").read_bytes().startswith(b"\x89PNG")
    assert "Share of steps corrected" in Path("sweep/report.html").read_text(encoding="utf-8")
    assert json.loads(Path("bundle/bundle.json").read_text())["evaluation"]["feasible"]

    without_torch = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path('control_loop.py')"
    assert " 0 violations" in subprocess.check_output([sys.executable, "-c", without_torch, "bundle"], text=True)
