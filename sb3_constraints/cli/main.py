"""The ``sb3-constraints`` command: which function each subcommand calls, and its exit status.

A subcommand's module is imported only when it runs, so ``--help`` is quick and ``demo`` needs no extra.
"""

import gc
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

from gymnasium.error import DependencyNotInstalled

from sb3_constraints.cli.arguments import make_parser, parse_grid
from sb3_constraints.core.errors import UserError

_NOT_MET, _BAD_INPUT, _CRASHED, _INTERRUPTED = 1, 2, 3, 130
_EXTRAS = {
    "zoo": ("rl_zoo3", "optuna", "pandas", "requests", "yaml", "joblib", "jinja2", "moviepy", "seaborn"),
    "deploy": ("onnx", "onnxruntime", "onnxscript"),
    "dask": ("dask", "distributed"),
    "mujoco": ("mujoco",),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status: 1 if a policy is infeasible, 2 on bad input and 3 on a crash."""
    gc.set_threshold(700, 10, 1000)  # full collections while torch and Numba are imported cost half a second
    # As under `python -m`, so that a config can name the user's own modules.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    command = None
    try:
        arguments = vars(make_parser().parse_args(argv))
        command = arguments.pop("command")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, kind, *_: print(f"{kind.__name__}: {message}", file=sys.stderr)
            return _COMMANDS[command](**arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (UserError, OSError, ModuleNotFoundError, DependencyNotInstalled) as error:
        print(f"sb3-constraints: error: {_explain(error)}", file=sys.stderr)
        return _BAD_INPUT
    except (Exception, SystemExit) as error:
        if command is None and isinstance(error, SystemExit):  # argparse's own
            raise
        traceback.print_exc()  # Python would exit with 1, which a script takes for a verdict
        return _CRASHED


def _explain(error: Exception) -> str:
    missing = error.__cause__ if isinstance(error, DependencyNotInstalled) else error
    if not isinstance(missing, ModuleNotFoundError) or not missing.name:
        return str(error)
    for extra, modules in _EXTRAS.items():
        if missing.name.partition(".")[0] in modules:
            command = f"pip install 'path/to/sb3-constraints[{extra}]'"
            return f"{missing.name} is missing. Install the `{extra}` extra: {command}"
    return f"{missing}. Install it or, if it is yours, run from its folder or add that to PYTHONPATH."


def _demo(**arguments: Any) -> int:
    from sb3_constraints.demo import demo

    print(f"\nWrote {demo(**arguments)}")
    return 0


def _train(optimize_hyperparameters: bool = False, **options: Any) -> int:
    from sb3_constraints.zoo.training import train
    from sb3_constraints.zoo.tuning import feasible_trials, tune

    if optimize_hyperparameters:
        return 0 if feasible_trials(tune(**options)) else _NOT_MET
    train(**options)
    return 0


def _enjoy(**options: Any) -> int:
    from sb3_constraints.zoo.enjoy import enjoy

    enjoy(**options)
    return 0


def _evaluate(strict: bool = False, as_json: bool = False, **arguments: Any) -> int:
    from sb3_constraints.zoo.evaluation import as_table, evaluate
    from sb3_constraints.zoo.records import FORMAT_VERSION

    with redirect_stdout(sys.stderr):  # the env may print, and must not spoil the JSON
        result = evaluate(strict=strict, **arguments)
    print(json.dumps({"format": FORMAT_VERSION, **result}, indent=2) if as_json else as_table(result))
    return 0 if (result["verdict"] == "feasible" if strict else result["feasible"]) else _NOT_MET


def _sweep(grid: Sequence[str] = (), **arguments: Any) -> int:
    from sb3_constraints.zoo.sweep import sweep

    return 0 if all(sweep(grid=parse_grid(grid), **arguments).values()) else _NOT_MET


def _report(**arguments: Any) -> int:
    from sb3_constraints.zoo.report import report

    print(f"Wrote {report(**arguments)}")
    return 0


def _export(**arguments: Any) -> int:
    from sb3_constraints.zoo.export import InfeasibleError, export

    try:
        export(**arguments)
    except InfeasibleError as error:
        print(f"sb3-constraints: {error}", file=sys.stderr)
        return _NOT_MET
    return 0


def _zoo(**arguments: Any) -> int:
    from sb3_constraints.zoo.scripts import run_script

    run_script(**arguments)
    return 0


_COMMANDS: dict[str, Callable[..., int]] = {
    "demo": _demo,
    "train": _train,
    "enjoy": _enjoy,
    "evaluate": _evaluate,
    "sweep": _sweep,
    "report": _report,
    "export": _export,
    "zoo": _zoo,
}
