import subprocess
import sys


def run_without(module, *argv):
    script = f"import sys; sys.modules[{module!r}] = None; from sb3_constraints.cli.main import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", script, *argv], capture_output=True, text=True)


def test_a_missing_extra_is_named():
    result = run_without("jinja2", "report", ".")
    assert result.returncode == 2 and "sb3-constraints[zoo]" in result.stderr


def test_help_needs_no_torch():
    assert "-optimize" in run_without("torch", "train", "--help").stdout
