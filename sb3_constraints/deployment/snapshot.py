"""Copying out of a model all that a Controller needs, or refusing if some of it is missing."""

import os
import pickle
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_constraints.core.errors import InputError
from sb3_constraints.core.limits import Limit
from sb3_constraints.deployment.model_policy import ModelPolicy
from sb3_constraints.shield.engine import Shield
from sb3_constraints.wrappers.layers import is_reachable
from sb3_constraints.wrappers.normalization import is_blank, moments, same_statistics
from sb3_constraints.wrappers.shield_state import copy_shield
from sb3_constraints.wrappers.training_setup import TrainingSetup, setup_of

_REMEDY = (
    "Load it onto an env that is wrapped as in training, with its statistics and any shield. "
    "If the zip lacks no other wrapper than VecNormalize, pass that one's file as normalizer=."
)


class Snapshot(NamedTuple):
    """A Controller's first arguments."""

    policy: ModelPolicy
    shield: Shield | None
    cost_limit: dict[str, Limit]
    other_wrappers: list[str]
    outside_shield: list[str]


def take_snapshot(model: Any, normalizer: Any, shield: Shield | bool, shield_arguments: dict[str, Any]) -> Snapshot:
    """The arguments are those of ``Controller.from_model``."""
    if not isinstance(model, BaseAlgorithm):
        raise InputError(f"from_model takes an SB3 model, not {model!r}. Load a zip with its algorithm's `load`.")
    setup = setup_of(model)
    if not setup.is_known and model.env is not None and not is_reachable(model.env):
        raise InputError("This model's env is closed, so its wrappers cannot be read. Call from_model before close().")
    _check_normalizer_is_last(setup)
    policy = ModelPolicy(model.policy, _normalizer(setup, normalizer), setup.frame_stack, setup.frame_shape)
    limits = model.constraints.limits if hasattr(model, "constraints") else {}
    own = _own_shield(model, setup, shield_arguments) if shield is True else None
    if own is None and shield_arguments:
        raise InputError(
            f"Unknown argument {', '.join(shield_arguments)}: there is no shield of the model's to take it."
        )
    if isinstance(shield, Shield):
        if shield.n_envs != 1:
            raise InputError("A Controller serves one system. Pass Shield.from_state(shield.get_state()).")
        own = deepcopy(shield)
    return Snapshot(policy, own, limits, setup.other_wrappers, setup.outside_shield)


def load_normalizer(path: str | os.PathLike[str]) -> VecNormalize:
    """A saved ``VecNormalize``, not yet attached to an env."""
    try:
        return pickle.loads(Path(path).read_bytes())
    except FileNotFoundError:
        raise InputError(f"The model's statistics {path} are missing. Restore them.") from None
    except (pickle.UnpicklingError, EOFError) as error:
        raise InputError(f"{path} is damaged. Restore it, or use another checkpoint.") from error


def _check_normalizer_is_last(setup: TrainingSetup) -> None:
    """A control loop can apply a wrapper only before the Controller's normalisation, and never after it."""
    if "VecNormalize" in setup.layers:
        blocking = ["VecNormalize", *(setup.other_wrappers if moments(setup.normalizer) else ())]
        if outside := [name for name in setup.layers[setup.layers.index("VecNormalize") + 1 :] if name in blocking]:
            raise InputError(
                f"{', '.join(outside)} stood between VecNormalize and the policy, where a Controller cannot put it. "
                "Train with one VecNormalize, outside all wrappers but VecFrameStack."
            )


def _normalizer(setup: TrainingSetup, given: Any) -> VecNormalize | None:
    if given is None and setup.is_known:
        return setup.normalizer
    if isinstance(given, str | os.PathLike):
        given = load_normalizer(given)
    if setup.lacks_statistics and not given:
        raise InputError(
            f"This model was trained on normalised observations, and has come without their statistics. {_REMEDY}"
        )
    if given is None:
        raise InputError(
            f"This model's zip does not say what it was trained on. {_REMEDY} If it had none, pass normalizer=False."
        )
    if given is not False and (not isinstance(given, VecNormalize) or is_blank(given)):
        raise InputError(f"normalizer must be a VecNormalize that was trained, its file or False, not {given!r}.")
    given = given or None
    agrees = moments(given).keys() == moments(setup.normalizer).keys() and same_statistics(given, setup.normalizer)
    if setup.is_known and not setup.is_untrained and not agrees:
        raise InputError("This model knows its own normalisation, and `normalizer` differs from it. Leave it out.")
    return given


def _own_shield(model: BaseAlgorithm, setup: TrainingSetup, arguments: dict[str, Any]) -> Shield | None:
    live = copy_shield(model.env) if model.env is not None and is_reachable(model.env) else None
    if live is None:
        return None if setup.shield_state is None else Shield.from_state(setup.shield_state, **arguments)
    if not arguments:
        return live
    return Shield.from_state(live.get_state(), **{"constraint": live.constraint, **vars(live.options), **arguments})
