"""Keeping multipliers and the env's shield with a model.

Both go into SB3's own zip as plain JSON, under one attribute, so the parent algorithm can still load the file.
"""

import base64
import io
import json
import os
import pickle
import zipfile
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_constraints.core.constraint_set import ConstraintSet
from sb3_constraints.core.errors import InputError
from sb3_constraints.core.files import atomic_write, check_format
from sb3_constraints.wrappers.shield_state import get_shield_state, has_shield, set_shield_state, wrap_with_shield

FORMAT_VERSION = 1
_SETTINGS = ("cost_limit", "cost_mode", "multiplier", "multiplier_kwargs", "require_shield")

SelfSaving = TypeVar("SelfSaving", bound="SavingMixin")
ZipPath = str | Path | io.BufferedIOBase


class SavingMixin(BaseAlgorithm):
    constraints: ConstraintSet
    # As last loaded or saved. The live state is in ``constraints`` and in the env's shield.
    _sb3_constraints: dict[str, Any] = {"format": FORMAT_VERSION, "constraints": {}, "shield": None}  # noqa: RUF012

    @property
    def shield_state(self) -> bytes | None:
        """The state of the env's shield or, with no shielded env, of the one that the model was saved with."""
        if self.env is not None and has_shield(self.env):
            return get_shield_state(self.env)
        return self._saved_shield_state()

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
        """As in SB3, and the new env's shield takes on the model's shield state.

        :param require_shield: pass False to let a shield-trained model run on an env with no shield
        """
        env, state = self._wrap_env(env, self.verbose), self.shield_state
        _restore_shield(env, state, require_shield)
        self._remember(state)
        super().set_env(env, force_reset)

    def save(self, path: ZipPath, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As in SB3, with the multipliers and the shield. An interrupted save leaves the earlier file whole."""
        self._remember(self.shield_state)
        if not isinstance(path, str | os.PathLike):
            return super().save(path, exclude, include)
        with atomic_write(path if Path(path).suffix else f"{path}.zip") as file:
            super().save(file, exclude, include)  # type: ignore[arg-type]

    @classmethod
    def load(  # type: ignore[override]
        cls: type[SelfSaving],
        path: ZipPath,
        env: GymEnv | None = None,
        *args: Any,
        require_shield: bool = True,
        **kwargs: Any,
    ) -> SelfSaving:
        """As in SB3, and the env's shield takes on the saved state. The parent algorithm's zip is a warm start.

        :param require_shield: pass False to load a shield-trained model onto an env with no shield
        """
        for name in kwargs.keys() - _SETTINGS:
            # SB3 would store a misspelt limit as an unused attribute.
            for meant in get_close_matches(name, _SETTINGS, n=1, cutoff=0.8):
                raise InputError(f"Unknown argument {name!r}. Did you mean {meant!r}?")
        try:
            model = super().load(path, env, *args, **kwargs)
        except (ValueError, AssertionError, pickle.UnpicklingError) as error:
            causes = (zipfile.BadZipFile, json.JSONDecodeError, pickle.UnpicklingError)
            if isinstance(error.__cause__ or error, causes) or "found in the saved file" in str(error):
                raise InputError(f"{path} is damaged or is not a saved model. Load another copy.") from error
            raise
        if model.env is not None:
            _restore_shield(model.env, model._saved_shield_state(), require_shield)
        return model

    def _saved_constraints(self) -> dict[str, Any]:
        check_format(self._sb3_constraints["format"], FORMAT_VERSION, "This model")
        return self._sb3_constraints["constraints"]

    def _saved_shield_state(self) -> bytes | None:
        text = self._sb3_constraints["shield"]
        return None if text is None else base64.b64decode(text)

    def _remember(self, shield_state: bytes | None) -> None:
        self._sb3_constraints = {
            "format": FORMAT_VERSION,
            "constraints": self.constraints.state(),
            "shield": None if shield_state is None else base64.b64encode(shield_state).decode(),
        }


def _restore_shield(env: VecEnv, state: bytes | None, required: bool) -> None:
    if state is None:
        return
    if has_shield(env):
        set_shield_state(env, state)
    elif required:
        raise InputError(
            "This model was trained behind a shield and may rely on it, but the env has none. Wrap the env in "
            "ResidualShieldWrapper, or load without an env and call model.wrap_with_shield(env). "
            "To run unshielded on purpose, pass require_shield=False."
        )
