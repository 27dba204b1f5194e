import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "sb3_constraints"
LAYERS = [
    "core",
    "networks",
    "shield",
    "wrappers",
    "envs",
    "evaluation",
    "callbacks",
    "algorithms",
    "deployment",
    "zoo",
    "cli",
]
MAY_IMPORT = {layer: {*LAYERS[: index + 1]} for index, layer in enumerate(LAYERS)}


def imported_modules(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", [layer for layer in MAY_IMPORT if layer not in ("zoo", "cli")])
def test_imports_point_down(layer):
    assert {parts[1] for parts in imported_modules(layer) if parts[0] == "sb3_constraints"} <= MAY_IMPORT[layer]


def test_core_is_arrays_only():
    assert not {parts[0] for parts in imported_modules("core")} & {
        "stable_baselines3",
        "sb3_contrib",
        "gymnasium",
        "torch",
    }


def test_importing_loads_nothing_heavy():
    script = (
        "import sys, sb3_constraints\n"
        "print(*{'torch', 'numba', 'matplotlib', 'mujoco', 'rl_zoo3'} & set(sys.modules))\n"
        "import stable_baselines3; before = set(sys.modules); sb3_constraints.LagrangianPPO\n"
        "print(*{'matplotlib', 'mujoco', 'rl_zoo3'} & set(sys.modules) - before)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
