import subprocess
import sys

import pytest

from sb3_constraints.cli.main import main


def run_without(module, *argv):
    script = f"import sys; sys.modules[{module!r}] = None; from sb3_constraints.cli.main import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", script, *argv], capture_output=True, text=True)


def test_a_missing_extra_is_named():
    result = run_without("jinja2", "report", ".")
    assert result.returncode == 2 and "sb3-constraints[zoo]" in result.stderr


def test_help_needs_no_torch():
    assert "-optimize" in run_without("torch", "train", "--help").stdout


@pytest.mark.parametrize("crash", [ZeroDivisionError(), ValueError("deep inside a library"), SystemExit(1)])
def test_a_crash_shows_its_trace_and_passes_neither_for_a_verdict_nor_for_bad_input(crash, monkeypatch, capsys):
    def evaluate(**_):
        raise crash

    monkeypatch.setattr("sb3_constraints.zoo.evaluation.evaluate", evaluate)
    assert main(["evaluate", "run"]) == 3
    assert "Traceback" in capsys.readouterr().err
