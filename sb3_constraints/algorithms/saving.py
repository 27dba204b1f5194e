"""Keeping a whole model in one file: its multipliers, and its env's statistics and shield.

All of it goes into SB3's own zip as JSON, under one attribute, so the parent algorithm can still load the file.
"""

import io
import json
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import json_to_data, open_path
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_constraints.algorithms.migration import upgrade
from sb3_constraints.core.constraint_set import ConstraintSet
from sb3_constraints.core.errors import ConstraintWarning, InputError
from sb3_constraints.core.files import atomic_write, check_format
from sb3_constraints.core.limits import CostLimit, inherit, plain_limits
from sb3_constraints.wrappers.layers import as_vec_env, is_reachable
from sb3_constraints.wrappers.ownership import claim, owner_of
from sb3_constraints.wrappers.shield_state import wrap_with_shield
from sb3_constraints.wrappers.training_setup import RECORD, TrainingSetup, setup_of, shows_normalization

FORMAT_VERSION = 2
_SETTINGS = ("cost_limit", "cost_mode", "multiplier", "multiplier_kwargs")

SelfSaving = TypeVar("SelfSaving", bound="SavingMixin")
ZipPath = str | Path | io.BufferedIOBase


class SavingMixin(BaseAlgorithm):
    constraints: ConstraintSet
    _remembered_at = 0
    _was_displaced = False  # another model has since put its statistics and shield into this one's env

    @property
    def cost_limit(self) -> CostLimit:
        """A number that takes the place of a ``Limit`` moves its bound, and keeps its other fields."""
        return vars(self)["cost_limit"]

    @cost_limit.setter
    def cost_limit(self, cost_limit: CostLimit) -> None:
        vars(self)["cost_limit"] = inherit(cost_limit, vars(self).get("cost_limit"))

    @property
    def shield_state(self) -> bytes | None:
        """The state of the env's shield or, with no shielded env, of the one that the model was saved with."""
        return setup_of(self).shield_state

    def wrap_with_shield(self, env: GymEnv, constraint: Any = None, **options: Any) -> Any:
        """Wrap a fresh env in the shield that this model was trained behind.

        :param constraint: needed only if it was a function with no import path, such as a lambda
        :param options: shield options in place of the saved ones; ``model`` or ``fallback`` if it was such a function
        """
        state = self.shield_state
        if state is None:
            raise InputError("This model was not trained behind a shield. Use ResidualShieldWrapper to make one.")
        return wrap_with_shield(env, state, constraint, **options)

    def set_env(self, env: GymEnv, force_reset: bool = True, require_shield: bool = True) -> None:
        """As in SB3, and the new env takes on the model's statistics and shield state.

        :param require_shield: pass False to let a shield-trained model run on an env with no shield
        """
        self._remember()
        super().set_env(_take_over(env, setup_of(self), require_shield), force_reset)
        self._was_displaced = False

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        """As in SB3. Weights from a zip bring the statistics that they were trained with."""
        if not isinstance(load_path_or_dict, dict) and self.env is not None:
            record = _read_attributes(load_path_or_dict, [RECORD]).get(RECORD, {})
            if "setup" in record and (setup := TrainingSetup.from_record(record["setup"])).normalizer is not None:
                super().set_env(replace(setup, shield_state=None).restore(self.env))
        super().set_parameters(load_path_or_dict, exact_match, device)

    def _claim_env(self) -> None:
        if self.env is not None:
            if self._was_displaced:
                super().set_env(_take_over(self.env, setup_of(self), require_shield=False))
            elif owner_of(self.env) is not self:
                _displace_owner(self.env)
            self._was_displaced = False
            claim(self)

    def save(self, path: ZipPath, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As in SB3, with the multipliers, statistics and shield. An interrupted save leaves the earlier file."""
        self._remember()
        with opened_for_saving(path, ".zip") as file:
            super().save(file, exclude, include)

    @classmethod
    def load(  # type: ignore[override]
        cls: type[SelfSaving],
        path: ZipPath,
        env: GymEnv | None = None,
        device: Any = "auto",
        custom_objects: dict[str, Any] | None = None,
        *args: Any,
        require_shield: bool = True,
        **kwargs: Any,
    ) -> SelfSaving:
        """As in SB3, and the env takes on the saved statistics and shield. The parent algorithm's zip is a warm start.

        :param require_shield: pass False to load a shield-trained model onto an env with no shield
        """
        for name in kwargs.keys() - _SETTINGS:
            # SB3 would store a misspelt limit as an unused attribute.
            for meant in get_close_matches(name, [*_SETTINGS, "require_shield"], n=1, cutoff=0.8):
                raise InputError(f"Unknown argument {name!r}. Did you mean {meant!r}?")
        names = (RECORD, *_SETTINGS, "_n_updates", "_last_obs", "_last_original_obs")
        saved = _read_attributes(path, names, custom_objects)
        kwargs = {name: value for name, value in (custom_objects or {}).items() if name in _SETTINGS} | kwargs
        check_format(saved.get(RECORD, {}).get("format", FORMAT_VERSION), FORMAT_VERSION, "This model")
        attributes = upgrade(saved, TrainingSetup(lacks_statistics=shows_normalization(cls, saved)))
        if kwargs.get("multiplier", saved.get("multiplier")) != saved.get("multiplier"):
            attributes["multiplier_kwargs"] = None  # they were the earlier rule's
        if "cost_limit" in kwargs:
            kwargs["cost_limit"] = inherit(
                kwargs["cost_limit"], attributes.get("cost_limit"), "cost_mode" not in kwargs
            )
        if env is not None:
            env = _take_over(env, TrainingSetup.from_record(attributes[RECORD]["setup"]), require_shield)
        return super().load(path, env, device, custom_objects, *args, **attributes | kwargs)

    def _remember(self) -> None:
        """Bring the record that is saved up to date. The live state is in ``constraints`` and in the env."""
        setup = setup_of(self)
        if self.env is None or is_reachable(self.env):
            self._remembered_at = self.num_timesteps
        elif setup.shield_state is not None and self._remembered_at != self.num_timesteps:
            message = (
                f"The env's workers are gone, so their shields are saved as they were at step {self._remembered_at}. "
                "Save before closing the env, or use VecResidualShield, which lives in this process."
            )
            warnings.warn(message, ConstraintWarning, stacklevel=3)
        record = {"format": FORMAT_VERSION, "updates": self._n_updates, "cost_limit": plain_limits(self.cost_limit)}
        setattr(self, RECORD, record | {"constraints": self.constraints.state(), "setup": setup.to_record()})

    def _excluded_save_params(self) -> list[str]:
        # A pickled Limit would keep SB3 from loading the zip without this package.
        return [*super()._excluded_save_params(), "constraints", "cost_limit", "_was_displaced"]


def _take_over(env: GymEnv, setup: TrainingSetup, require_shield: bool) -> VecEnv:
    venv = as_vec_env(env, monitor=True)
    _displace_owner(venv)
    return setup.restore(venv, require_shield)


def _displace_owner(venv: VecEnv) -> None:
    """A model that has been using the env keeps its own statistics and shield state."""
    if (owner := owner_of(venv)) is not None and not owner._was_displaced:
        owner._remember()
        owner._was_displaced = True


def opened_for_saving(path: ZipPath, suffix: str) -> AbstractContextManager[Any]:
    """The file for one of SB3's saves. It replaces an earlier one only when it is whole."""
    if not isinstance(path, str | os.PathLike):
        return nullcontext(path)
    return atomic_write(path if Path(path).suffix else f"{path}{suffix}")


def _read_attributes(path: ZipPath, names: Iterable[str], custom_objects: Any = None) -> dict[str, Any]:
    """Some of a zip's attributes, which are needed before SB3 builds the model."""
    file = open_path(path, "r", suffix="zip")
    try:
        with nullcontext() if file is path else file, zipfile.ZipFile(file) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
            data = json.loads(archive.read("data"))
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged or is not a saved model. Load another copy.") from error
    return json_to_data(json.dumps({name: data[name] for name in names if name in data}), custom_objects)
