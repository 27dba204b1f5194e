"""Every code block of the manual, run at a reduced size."""

import ast
import configparser
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from matplotlib import pyplot

import sb3_constraints
from sb3_constraints.cli.arguments import make_parser
from sb3_constraints.cli.main import main
from sb3_constraints.core.limits import parse_limits

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
MOST_STEPS, MOST_EPISODES = 4096, 3
SHORT_RUN = ["-n", "1024", "--eval-episodes", "2"]
# A later flag overrides an earlier one.
REDUCTIONS = {
    "train": [*SHORT_RUN, "--seed", "3"],
    "-optimize": ["--max-total-trials", "1", "--no-optim-plots"],
    "sweep": [*SHORT_RUN, "--seeds", "1", "--n-jobs", "1"],
    "evaluate": ["--episodes", "2"],
    "demo": ["--steps", "2048"],
}
# The zoo's tests run the first two against stand-ins. The third needs a package that pins an old Gymnasium.
ONLY_PARSED = {"--scheduler", "push_to_hub", "safety_tasks"}
PROGRAMS = ("sb3-constraints", "python", "pip", "make")


def blocks(page, *languages):
    found = re.findall(r"^```(\S*)[^\n]*\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [text for language, text in found if language in languages or not languages]


def pages_with(*languages):
    return pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, *languages)], ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("logs", "bundle"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    pyplot.switch_backend("agg")


def reduced(tree):
    """With fewer steps in each ``learn``, and fewer episodes in each evaluation."""
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        sizes = [
            (word.value, MOST_EPISODES) for word in call.keywords if word.arg in ("n_eval_episodes", "max_episodes")
        ]
        if getattr(call.func, "attr", None) == "learn":
            sizes.append((call.args[0], MOST_STEPS))
        for size, most in sizes:
            size.value = min(size.value, most)
    return tree


def run_python_blocks(page, change=reduced):
    names = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(change(ast.parse(block)), page.name, "exec"), names)
    return names


@pages_with("python")
def test_python_blocks_run(page):
    if page != README:
        assert run_python_blocks(page).keys() > {"__name__", "__builtins__"}
    else:  # at its full size
        result = run_python_blocks(page, lambda tree: tree)["result"]
        assert result.feasible and result.mean_reward > -600  # a random policy gets about −1200


def commands_of(page):
    """The folder and the words of each command, as bash itself reads the page."""
    log = Path("commands").absolute()
    recorders = [f'{name}() {{ {{ printf "%s\\0" "$PWD" {name} "$@"; echo; }} >> "$LOG"; }}' for name in PROGRAMS]
    script = "\n".join([*recorders, "PATH=", *blocks(page, "sh", "bash")])
    subprocess.run(["bash", "-euc", script], env={"LOG": str(log), "PATH": os.environ["PATH"]}, check=True)
    return [line.split("\0")[:-1] for line in log.read_text().splitlines()]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.filterwarnings("ignore:.*non-interactive")
@pages_with("sh", "bash")
def test_shell_blocks_run(page, monkeypatch):
    """Installs and benchmarks would take too long, so they only have to name things that exist."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    for folder, program, *words in commands_of(page):
        monkeypatch.chdir(folder)
        if program == "sb3-constraints":
            make_parser().parse_args(words)
            if ONLY_PARSED.isdisjoint(words):
                # So short a run may be infeasible.
                assert main([*words, *(flag for word in words for flag in REDUCTIONS.get(word, ()))]) in (0, 1), words
        elif program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "pip":
            extras = re.findall(r"\w+", "".join(re.findall(r"\[.*\]", " ".join(words))))
            assert set(extras) <= set(setup["options.extras_require"])
        elif Path(words[0]).exists():
            monkeypatch.setattr(sys, "argv", words)
            runpy.run_path(words[0], run_name="__main__")
        else:
            path = ROOT / (words[1].replace(".", "/") if words[0] == "-m" else words[0])
            assert path.exists() or path.with_suffix(".py").exists()


@pages_with("yaml")
def test_yaml_blocks_are_example_configs_or_limits(page):
    examples = [yaml.safe_load(path.read_bytes()) for path in Path("examples").rglob("*.yml")]
    for config in map(yaml.safe_load, blocks(page, "yaml")):
        assert config in examples or parse_limits(config["cost_limit"])


@pages_with()
def test_no_block_escapes_these_tests(page):
    directives = ("{include}", "{toctree}")
    assert blocks(page) == blocks(page, "python", "sh", "bash", "yaml", "text", *directives)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^\.\. auto\w+:: (\w+)", (ROOT / "docs/api.rst").read_text(), re.MULTILINE)
    assert set(sb3_constraints.__all__) <= set(listed)
