"""The ``sb3-constraints`` command. A subcommand's module is imported only when it runs, so ``--help`` is quick."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from gymnasium.error import DependencyNotInstalled

from sb3_constraints.zoo.algorithms import ALGORITHMS, DEFAULT_ALGORITHM

_BAD_INPUT, _INTERRUPTED = 2, 130
_EXTRAS = {
    "zoo": ("rl_zoo3", "optuna", "pandas", "requests", "yaml", "joblib", "jinja2", "onnx", "onnxruntime"),
    "dask": ("dask", "distributed"),
    "mujoco": ("mujoco",),
}
_RUN_HELP = "a run's folder, for its best model, or one model zip in it"
_TRAIN_FLAGS = f"""\
rl-zoo's flags, of which the most used are:
  --env ID              the env
  --algo NAME           {DEFAULT_ALGORITHM} if omitted
  -conf FILE            your config, in place of the shipped one
  --gym-packages M ...  modules to import, which register your env
  -params KEY:VALUE ... override keys of the config, as in cost_limit:10
  -n STEPS              override n_timesteps
  -f FOLDER             where runs go (logs)
  -i ZIP                resume from this model, with its run's env and config
  --save-freq STEPS     write checkpoints
  --eval-episodes N     episodes for each kind of action (25); 0 turns evaluation off
  -optimize             tune with Optuna, under the limits

algorithms:
  {", ".join(ALGORITHMS)}"""
_ENJOY_FLAGS = f"""\
rl-zoo's flags, of which the most used are:
  --env ID              the env
  --algo NAME           {DEFAULT_ALGORITHM} if omitted
  -f FOLDER             where the runs are (logs)
  --exp-id N            which run; the latest if omitted
  --load-best           the best feasible model, in place of the final one
  --load-checkpoint N   the checkpoint at this step
  -n STEPS              how long to run (1000)
  --no-render           open no window"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status: 1 if it is infeasible or a run failed, and 2 on bad input."""
    parser = _parser()
    arguments, zoo_flags = parser.parse_known_args(argv)
    options = vars(arguments)
    command = options.pop("command")
    if command in ("train", "enjoy", "sweep"):
        options["zoo_flags"] = zoo_flags
    elif zoo_flags:
        parser.error(f"unrecognized arguments: {' '.join(zoo_flags)}")
    # As under `python -m`, so that a config can name the user's own modules.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return getattr(import_module(f"sb3_constraints.cli.{command}"), command)(**options)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        print(f"sb3-constraints {command}: error: {message}", file=sys.stderr)
        return _BAD_INPUT


def _explain(error: BaseException) -> str | None:
    """A short message for bad input. None for a fault in other code, such as the user's env, which needs a trace."""
    missing = error.__cause__ if isinstance(error, DependencyNotInstalled) else error
    if isinstance(missing, ModuleNotFoundError) and missing.name:
        for extra, modules in _EXTRAS.items():
            if missing.name.partition(".")[0] in modules:
                command = f"pip install 'path/to/sb3-constraints[{extra}]'"
                return f"{missing.name} is missing. Install the `{extra}` extra: {command}"
        return f"{missing}. Install it or, if it is yours, run from its folder or add that to PYTHONPATH."
    origin = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = Path(origin.filename).is_relative_to(Path(__file__).parents[1]) and str(origin.line).startswith("raise")
    return str(error) if is_ours or isinstance(error, OSError | DependencyNotInstalled) else None


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sb3-constraints", description="From an rl-zoo config to a checked policy.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")

    def add(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        formatter = argparse.RawDescriptionHelpFormatter
        return commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, formatter_class=formatter, allow_abbrev=False
        )

    demo = add("demo", "compare PPO with a shielded LagrangianPPO on an obstacle course")
    demo.add_argument("-o", "--output", type=Path, default=Path("demo.png"), help="the picture (demo.png)")
    demo.add_argument("--steps", type=_count, default=81_920, help="training steps for each (%(default)s)")
    demo.add_argument("--seed", type=int, default=0)

    for name, summary, flags in (
        ("train", "train, resume or tune with rl-zoo", _TRAIN_FLAGS),
        ("enjoy", "watch a trained policy, with its shield and statistics", _ENJOY_FLAGS),
    ):
        add(name, summary, flags).add_argument("--zoo-help", action="store_true", help="list all of rl-zoo's flags")

    evaluate = add("evaluate", "check a policy against its limits; exits with 1 if it is infeasible")
    evaluate.add_argument("path", type=Path, help=_RUN_HELP)
    evaluate.add_argument("--episodes", type=_count, default=50, help="for each kind of action (50)")
    evaluate.add_argument("--seed", type=int, default=0, help="another seed gives other episodes (0)")
    evaluate.add_argument("--strict", action="store_true", help="the upper bounds must meet the limits too")
    evaluate.add_argument("--json", action="store_true", dest="as_json", help="print JSON")

    sweep = add("sweep", "train every seed with every setting", "Other flags are passed on to train.")
    sweep.add_argument("-f", "--log-folder", dest="folder", type=Path, required=True, help="the sweep's own folder")
    sweep.add_argument("--env", required=True)
    sweep.add_argument("--algo", default=DEFAULT_ALGORITHM)
    sweep.add_argument("-conf", "--conf-file", help="your config, in place of the shipped one")
    sweep.add_argument("--seeds", type=_count, default=8, help="run the seeds 0 to SEEDS - 1 (8)")
    sweep.add_argument(
        "--set", dest="grid", nargs="+", action="extend", default=[], metavar="KEY=A,B", help="values of a config key"
    )
    sweep.add_argument("--n-jobs", type=_count, help="local runs at a time (one for each core)")
    sweep.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")

    report = add("report", "write one HTML page about a run or a sweep")
    report.add_argument("path", type=Path, help="the folder of a run or a sweep")
    report.add_argument("-o", "--output", type=Path, help="the page (report.html in that folder)")

    export = add("export", "write the policy as ONNX, with its normalisation and its shield")
    export.add_argument("path", type=Path, help=_RUN_HELP)
    export.add_argument("-o", "--output", type=Path, help="a new folder (bundle in the run's folder)")
    return parser
