"""Which model an env serves. Two may share one, as when a checkpoint is loaded onto the training env."""

import weakref
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_constraints.wrappers.layers import vec_layers

# A model keeps its env alive, so an entry's key is valid for as long as the entry is there.
_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _identity(venv: VecEnv) -> int:
    *_, base = vec_layers(venv)
    return id(base.envs[0].unwrapped if isinstance(base, DummyVecEnv) else base)


def owner_of(venv: VecEnv) -> Any:
    """The Lagrangian model that has last trained on these envs or been given them, if it still has them."""
    owner = _owners.get(_identity(venv))
    return owner if owner is not None and owner.env is not None and _identity(owner.env) == _identity(venv) else None


def claim(model: Any) -> None:
    """Record that the model's env now serves it."""
    _owners[_identity(model.env)] = model
