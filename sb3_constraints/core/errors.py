"""Errors and warnings that name the cause and the remedy."""

from collections.abc import Collection
from difflib import get_close_matches


class UserError(Exception):
    """A mistake in a set-up, an argument or a file. Its message is all that the user needs, so no trace is shown."""


class InputError(UserError, ValueError):
    """An argument, a config or a file is wrong."""


class CostError(UserError, RuntimeError):
    """An env's costs are missing or unusable. Not a ValueError, which rl-zoo's tuning takes for a pruned trial."""


class ConstraintWarning(UserWarning):
    """Training goes on, but a limit is not being kept as asked."""


def check_choice(what: str, name: object, choices: Collection[str]) -> None:
    """Raise an error that suggests the nearest choice, unless ``name`` is one of ``choices``."""
    if not isinstance(name, str) or name not in choices:
        nearest = get_close_matches(str(name).lower(), list(choices), n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise InputError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(choices)}.")
