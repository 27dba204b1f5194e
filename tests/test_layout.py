import ast
import configparser
import graphlib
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


MODULES = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def imported_modules(layer):
    return [parts for path in (PACKAGE / layer).rglob("*.py") for parts in imports_of(path)]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    assert {name for top, *names in imported_modules(layer) if top == "sb3_constraints" for name in names[:1]} & set(
        LAYERS
    ) <= MAY_IMPORT[layer]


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


def package_imports(path):
    """The package's modules that this one imports anywhere, inside functions and for type checking too."""
    for parts in imports_of(path):
        if parts[0] == "sb3_constraints" and len(parts) > 2:
            yield from (name for name in (".".join(parts), ".".join(parts[:-1])) if name in MODULES)


def test_there_is_no_import_cycle():
    graph = {name: set(package_imports(path)) for name, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES) > 50


def test_no_other_library_is_patched():
    assert not [name for name, path in MODULES.items() for parts in imports_of(path) if "mock" in parts]


def test_the_wheel_lists_every_package():
    config = configparser.ConfigParser()
    config.read(PACKAGE.parent / "setup.cfg")
    packages = {name.removesuffix(".__init__") for name in MODULES if name.endswith(".__init__")}
    assert packages | {"sb3_constraints.zoo_configs"} == set(config["options"]["packages"].split())
