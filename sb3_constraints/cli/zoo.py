"""Handing a command line over to one of rl-zoo's scripts."""

import argparse
import re
import sys
import warnings
from importlib import import_module
from typing import Any
from unittest.mock import patch

from rl_zoo3.utils import ALGOS, StoreDict

from sb3_constraints.core.errors import InputError
from sb3_constraints.zoo.algorithms import DEFAULT_ALGORITHM, algorithm_class


class StorePairs(StoreDict):
    """The zoo's ``KEY:VALUE`` flags, whose values are Python. Here a bare word is text, as in ``cost_mode:sum``."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        pairs = [re.sub(r"^(\w+):(?!(?:True|False|None)$)([A-Za-z]\w*)$", r"\1:'\2'", pair) for pair in values]
        try:
            super().__call__(parser, namespace, pairs, option_string)
        except (SyntaxError, NameError, AttributeError) as error:
            raise InputError(f"{option_string} takes KEY:VALUE pairs with Python values, not {values}.") from error


def read_common_flags(flags: list[str]) -> argparse.Namespace:
    """Peek at the flags that both scripts take, and register the algorithm."""
    parser = argparse.ArgumentParser("sb3-constraints", add_help=False, allow_abbrev=False)
    parser.add_argument("--algo", default=DEFAULT_ALGORITHM)
    parser.add_argument("--env")
    parser.add_argument("--gym-packages", nargs="+", default=[])
    common = parser.parse_known_args(flags)[0]
    ALGOS[common.algo] = algorithm_class(common.algo)
    if common.env is None and "--help" not in flags:
        raise InputError("Name the env with --env, such as --env ObstacleNav-v0.")
    return common


def run_script(name: str, flags: list[str], **replacements: Any) -> None:
    """Run ``rl_zoo3.<name>``, with some of the names that its module uses replaced."""
    module = import_module(f"rl_zoo3.{name}")
    argv = [f"sb3-constraints {name}", *flags]
    with (
        patch.object(sys, "argv", argv),
        patch.object(warnings, "formatwarning", lambda message, category, *_: f"{category.__name__}: {message}\n"),
        patch.multiple(module, StoreDict=StorePairs, **replacements),
    ):
        getattr(module, name)()
