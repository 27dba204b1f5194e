"""Keeping a whole model in one file: its multipliers, and its env's statistics and shield.

All of it goes into SB3's own zip as JSON, under one attribute, so the parent algorithm can still load the file.
"""

import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import json_to_data, open_path
from stable_baselines3.common.type_aliases import GymEnv

from sb3_constraints.algorithms.migration import upgrade
from sb3_constraints.core.constraint_set import ConstraintSet
from sb3_constraints.core.errors import InputError
from sb3_constraints.core.files import atomic_write, check_format
from sb3_constraints.core.limits import CostLimit, plain_limits
from sb3_constraints.wrappers.layers import as_vec_env
from sb3_constraints.wrappers.shield_state import wrap_with_shield
from sb3_constraints.wrappers.training_setup import RECORD, TrainingSetup, setup_of, shows_normalization

FORMAT_VERSION = 2
_SETTINGS = ("cost_limit", "cost_mode", "multiplier", "multiplier_kwargs")

SelfSaving = TypeVar("SelfSaving", bound="SavingMixin")
ZipPath = str | Path | io.BufferedIOBase


class SavingMixin(BaseAlgorithm):
    constraints: ConstraintSet
    cost_limit: CostLimit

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
        super().set_env(setup_of(self).restore(as_vec_env(env, monitor=True), require_shield), force_reset)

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
        saved = _read_attributes(path, (RECORD, *_SETTINGS, "_n_updates", "_last_obs", "_last_original_obs"))
        check_format(saved.get(RECORD, {}).get("format", FORMAT_VERSION), FORMAT_VERSION, "This model")
        attributes = upgrade(saved, TrainingSetup(lacks_statistics=shows_normalization(cls, saved)))
        if kwargs.get("multiplier", saved.get("multiplier")) != saved.get("multiplier"):
            attributes["multiplier_kwargs"] = None  # they were the earlier rule's
        if env is not None:
            setup = TrainingSetup.from_record(attributes[RECORD]["setup"])
            env = setup.restore(as_vec_env(env, monitor=True), require_shield)
        return super().load(path, env, *args, **attributes | kwargs)

    def _remember(self, layers: list[str] | None = None) -> None:
        """Bring the record that is saved up to date. The live state is in ``constraints`` and in the env."""
        setup = setup_of(self)
        setup.layers = layers or setup.layers
        record = {"format": FORMAT_VERSION, "updates": self._n_updates, "cost_limit": plain_limits(self.cost_limit)}
        setattr(self, RECORD, record | {"constraints": self.constraints.state(), "setup": setup.to_record()})

    def _excluded_save_params(self) -> list[str]:
        # A pickled Limit would keep SB3 from loading the zip without this package.
        return [*super()._excluded_save_params(), "constraints", "cost_limit"]


def opened_for_saving(path: ZipPath, suffix: str) -> AbstractContextManager[Any]:
    """The file for one of SB3's saves. It replaces an earlier one only when it is whole."""
    if not isinstance(path, str | os.PathLike):
        return nullcontext(path)
    return atomic_write(path if Path(path).suffix else f"{path}{suffix}")


def _read_attributes(path: ZipPath, names: Iterable[str]) -> dict[str, Any]:
    """Some of a zip's attributes, which are needed before SB3 builds the model."""
    file = open_path(path, "r", suffix="zip")
    try:
        with nullcontext() if file is path else file, zipfile.ZipFile(file) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
            data = json.loads(archive.read("data"))
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged or is not a saved model. Load another copy.") from error
    return json_to_data(json.dumps({name: data[name] for name in names if name in data}))
