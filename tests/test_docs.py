import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_python_blocks(page):
    names = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
    return names


def test_the_readme_trains_a_feasible_policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_python_blocks(ROOT / "README.md")["result"]
    assert result.feasible
    assert result.mean_reward > -600  # a random policy gets about −1200


@pytest.mark.parametrize("page", ["own-env.md", "evaluation.md", "multiplier.md", "algorithms.md"])
def test_the_manuals_code_trains_a_constrained_model(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert all(
        constraint.history for constraint in run_python_blocks(ROOT / "docs" / page)["model"].constraints.values()
    )


def test_the_shield_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_python_blocks(ROOT / "docs/shield.md")["proposed"].grad is not None


def test_the_deployment_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_python_blocks(ROOT / "docs/deployment.md")["controller"].last_result is not None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
