"""The rules by name."""

import inspect
from collections.abc import Mapping
from typing import Any

from sb3_constraints.core.adaptive import Adaptive
from sb3_constraints.core.errors import InputError, check_choice
from sb3_constraints.core.multipliers import Ascent, Fixed, MultiplierRule
from sb3_constraints.core.parsing import as_callable, as_number

RULES: dict[str, type[MultiplierRule]] = {"adaptive": Adaptive, "ascent": Ascent, "fixed": Fixed}


def make_rule(multiplier: str | type[MultiplierRule], options: Mapping[str, Any]) -> MultiplierRule:
    """A rule from its name, its class or that class's dotted path."""
    if isinstance(multiplier, str) and "." not in multiplier:
        check_choice("multiplier", multiplier, RULES)
        build: Any = RULES[multiplier]
        options = {name: as_number(value, f"multiplier_kwargs[{name!r}]") for name, value in options.items()}
        if min(options.values(), default=0) < 0:
            raise InputError(f"multiplier_kwargs must not be negative, but they are {options}.")
    else:
        build = as_callable(multiplier, "multiplier")
    for name in options:
        check_choice("multiplier option", name, inspect.signature(build).parameters)
    if not (isinstance(rule := build(**options), MultiplierRule) and hasattr(rule, "value")):
        raise InputError(f"The multiplier {multiplier!r} must subclass MultiplierRule, and set `value` at once.")
    return rule
