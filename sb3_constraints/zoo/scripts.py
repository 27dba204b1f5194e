"""Running rl-zoo's other scripts on our runs."""

import argparse
import ast
import runpy
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import resources

from rl_zoo3.utils import ALGOS

from sb3_constraints.core.errors import InputError, check_choice
from sb3_constraints.zoo.algorithms import ALGORITHMS, algorithm_class
from sb3_constraints.zoo.enjoy import find_checkpoint
from sb3_constraints.zoo.hyperparameters import import_env
from sb3_constraints.zoo.options import SCRIPTS, EnjoyOptions
from sb3_constraints.zoo.verdicts import standing_verdict

_PLAY_A_MODEL = ("record_video", "push_to_hub")


def run_script(script: str, flags: Sequence[str] = ()) -> None:
    """Run one of the zoo's scripts with its own flags, once the zoo knows our algorithms and the run's env."""
    check_choice("script", script, SCRIPTS)
    ALGOS.update({name: algorithm_class(name) for name in ALGORITHMS})
    if script in _PLAY_A_MODEL and not {"-h", "--help"} & set(flags):
        flags = _with_the_runs_env(flags)
    own_arguments, sys.argv = sys.argv, [script, *flags]
    try:
        runpy.run_path(str(resources.files("rl_zoo3") / SCRIPTS[script]), run_name="__main__")
    except SystemExit as error:  # argparse's
        if error.code:
            raise InputError(f"rl-zoo's {script} refused its flags.") from error
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) or script != "push_to_hub":
            raise
        raise InputError(
            f"rl-zoo's push_to_hub does not fit the installed Hub library: {error}. Upgrade rl_zoo3, or upload the "
            "run's whole folder with `hf upload ORGANIZATION/NAME RUN`."
        ) from error
    finally:
        sys.argv = own_arguments


def _with_the_runs_env(flags: Sequence[str]) -> list[str]:
    """These scripts import no module that registers an env, and leave out the config's ``env_kwargs``."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for names in (["--env"], ["--algo"], ["-f", "--folder"]):
        parser.add_argument(*names)
    for name in ("--exp-id", "--load-checkpoint"):
        parser.add_argument(name, type=int)
    for name in ("--load-best", "--load-last-checkpoint"):
        parser.add_argument(name, action="store_true")
    parser.add_argument("--env-kwargs", nargs="+", default=[])
    given = vars(parser.parse_known_args(flags)[0])
    pairs, args = given.pop("env_kwargs"), EnjoyOptions(**given)
    checkpoint = find_checkpoint(args)
    if args.algo == "lagrangian_ppo_mask":
        raise InputError("The zoo's scripts pass no action masks, so this policy would go wrong. Use enjoy --video.")
    import_env(args.env, checkpoint.flags["gym_packages"])
    evaluation = standing_verdict(checkpoint.path, checkpoint.run)
    print(f"The verdict on {checkpoint.path}: {evaluation['verdict'] if evaluation else 'none'}.")
    pairs = [*(_as_pair(*pair) for pair in checkpoint.config["env_kwargs"].items()), *pairs]
    return ["--algo", args.algo, "-f", args.folder, *flags, *(["--env-kwargs", *pairs] if pairs else [])]


def _as_pair(key: str, value: object) -> str:
    with suppress(ValueError, SyntaxError):
        return f"{key}:{ast.literal_eval(repr(value))!r}"
    raise InputError(f"The zoo's scripts cannot be given the env's {key}={value!r}. For a video, use enjoy --video.")
