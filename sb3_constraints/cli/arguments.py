"""The command line's arguments. Only those that are given reach a command, whose function has the defaults."""

import argparse
from collections.abc import Collection
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from sb3_constraints.core.errors import InputError
from sb3_constraints.zoo.options import SCRIPTS, EnjoyOptions, TrainOptions

_RUN_HELP = "a run's folder, for its best model, or one model zip in it"
_SHORT_FLAGS = {
    "conf_file": "-conf",
    "folder": "-f",
    "hyperparams": "-params",
    "log_folder": "-f",
    "n_timesteps": "-n",
    "optimize_hyperparameters": "-optimize",
    "progress": "-P",
    "tensorboard_log": "-tb",
    "trained_agent": "-i",
    "uuid": "-uuid",
    "wandb_tags": "-tags",
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sb3-constraints", description="From an rl-zoo config to a checked policy.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")

    def add(name: str, summary: str, needs: str | None = None) -> argparse.ArgumentParser:
        usage = needs and f"%(prog)s {needs} [options]"
        return commands.add_parser(
            name, help=summary, description=summary, usage=usage, argument_default=argparse.SUPPRESS
        )

    demo = add("demo", "compare PPO with a shielded LagrangianPPO on an obstacle course")
    demo.add_argument("-o", "--output", type=Path, help="the picture (demo.png)")
    demo.add_argument("--steps", type=_count, help="training steps for each (81920)")
    demo.add_argument("--seed", type=int)

    _add_options(add("train", "train, resume or tune with rl-zoo", "(--env ID | --resume RUN | -i ZIP)"), TrainOptions)
    _add_options(add("enjoy", "watch a trained policy, with its shield and statistics", "--env ID"), EnjoyOptions)

    evaluate = add("evaluate", "check a policy against its limits; exits with 1 if it is infeasible")
    evaluate.add_argument("path", type=Path, help=_RUN_HELP)
    evaluate.add_argument("--episodes", type=_count, help="for each kind of action (50)")
    evaluate.add_argument("--seed", type=int, help="another seed gives other episodes (0)")
    evaluate.add_argument("--max-episodes", type=_count, help="go on, up to this many, until the verdict is decided")
    evaluate.add_argument("--strict", action="store_true", help="go on until decided, and pass only if confirmed")
    evaluate.add_argument("--training-env", action="store_true", help="leave out the run's --eval-env-kwargs")
    evaluate.add_argument("--json", action="store_true", dest="as_json", help="print JSON")

    sweep = add("sweep", "train every seed with every setting", "--env ID -f FOLDER")
    sweep.add_argument("-f", "--log-folder", dest="folder", type=Path, required=True, help="the sweep's own folder")
    sweep.add_argument("--seeds", type=_count, help="run the seeds 0 to SEEDS - 1 (8)")
    sweep.add_argument(
        "--set",
        dest="grid",
        nargs="+",
        action="extend",
        metavar="KEY=A,B",
        help="values of a config key, or of KEY.ENTRY",
    )
    sweep.add_argument("--n-jobs", type=_count, help="local runs at a time (one for each core)")
    sweep.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    _add_options(sweep.add_argument_group("as for train"), TrainOptions, but=("log_folder", "n_jobs"))

    report = add("report", "write one HTML page about a run or a sweep")
    report.add_argument("path", type=Path, help="the folder of a run or a sweep")
    report.add_argument("-o", "--output", type=Path, help="the page (report.html in that folder)")

    export = add("export", "write a feasible policy as ONNX, with its normalisation and its shield")
    export.add_argument("path", type=Path, help=_RUN_HELP)
    export.add_argument("-o", "--output", type=Path, help="a new folder (bundle in the run's folder)")
    export.add_argument("--force", action="store_true", help="even if it is infeasible, or has no verdict")

    zoo = add("zoo", "run one of rl-zoo's other scripts on these runs")
    zoo.add_argument("script", choices=SCRIPTS)
    zoo.add_argument("flags", nargs=argparse.REMAINDER, help="the script's own, which --help after its name lists")
    return parser


def _add_options(parser: Any, options: type, but: Collection[str] = ()) -> None:
    """A flag for each field of a dataclass."""
    parser.add_argument("--zoo-help", action="help", help=argparse.SUPPRESS)
    for option in (option for option in fields(options) if option.name not in but):
        kind = get_args(option.type)[0] if isinstance(option.type, UnionType) else option.type
        reading: dict[str, Any] = {"type": kind, "choices": option.metadata["choices"]}
        if option.type is bool:
            reading = {"action": "store_true"}
        elif get_origin(kind) is list:
            reading = {"nargs": "+"}
        elif get_origin(kind) is dict:
            reading = {"nargs": "+", "action": _StorePairs, "metavar": "KEY:VALUE"}
        short = [_SHORT_FLAGS[option.name]] if option.name in _SHORT_FLAGS else []
        meaning = option.metadata["help"] + (f" ({option.default})" if option.default else "")
        parser.add_argument(*short, f"--{option.name.replace('_', '-')}", help=meaning, **reading)


class _StorePairs(argparse.Action):
    """The zoo's ``KEY:VALUE`` flags, whose values are Python. Here a bare word is text, as in ``cost_mode:sum``."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        names, pairs = dict(vars(import_module("rl_zoo3.utils"))), {}  # such as nn, as in the zoo
        for key, _, text in (pair.partition(":") for pair in values):
            is_word = text.isidentifier() and text not in ("True", "False", "None")
            try:
                pairs[key] = text if is_word else eval(text, names)
            except (SyntaxError, NameError, AttributeError) as error:
                raise InputError(f"{option_string} takes KEY:VALUE pairs with Python values, not {values}.") from error
        setattr(namespace, self.dest, pairs)


def parse_grid(texts: Collection[str]) -> dict[str, list[Any]]:
    """The values of each key of ``--set``."""
    import yaml

    grid: dict[str, list[Any]] = {}
    for text in texts:
        key, _, values = text.partition("=")
        try:
            parsed = yaml.safe_load(f"[{values}]")
        except yaml.YAMLError:
            parsed = []
        if not parsed or key in grid:
            raise InputError(f"--set takes each key once, with YAML values, as in cost_limit=5,10, not {text!r}.")
        grid[key] = parsed
    return grid


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)
