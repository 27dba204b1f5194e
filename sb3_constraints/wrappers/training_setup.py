"""What a model was trained on, and making another env match it."""

import base64
import pickle
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle
from typing import Any

import cloudpickle
import numpy as np
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
    unwrap_vec_normalize,
)

from sb3_constraints.core.errors import InputError
from sb3_constraints.wrappers.layers import is_reachable, layer_names, transforms, vec_layers
from sb3_constraints.wrappers.normalization import copy_statistics, is_blank, moments
from sb3_constraints.wrappers.shield_state import get_shield_state, has_shield, set_shield_state
from sb3_constraints.wrappers.shielded import venv_has

RECORD = "_sb3_constraints"  # the attribute of a model, and so the entry of its zip, that holds what we add
_SHIELDS = {"ResidualShieldWrapper", "VecResidualShield"}
# These leave observations, actions and costs as they are, or their work is recorded in full.
_PLUMBING = {
    *("Monitor", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo"),
    "PatchedTimeLimit",  # importing rl_zoo3 puts it in the place of TimeLimit
    *("VecMonitor", "VecCheckNan", "VecVideoRecorder", "VecNormalize", "VecTransposeImage", "ActionMasker", *_SHIELDS),
}
_COST_WRAPPERS = ("CostWrapper", "VecCostWrapper", "VelocityCost")


@dataclass
class TrainingSetup:
    """All that stood between the env and the policy in training."""

    is_known: bool = False  # false for a zip that holds no such record
    normalizer: VecNormalize | None = None  # attached to no env
    env_statistics: list[Any] | None = None  # those of Gymnasium's NormalizeObservation, in each env
    shield_state: bytes | None = None
    layers: list[str] = field(default_factory=list)  # the class names of the env and its wrappers, innermost first
    transforms: list[str] = field(default_factory=list)  # those of them that change observations or actions
    frame_stack: int = 1  # of a VecFrameStack next to the policy
    frame_shape: Any = None  # of the observations that it stacks; a dict of shapes for a Dict
    lacks_statistics: bool = False  # it is not known, but the zip shows that observations were normalised
    is_untrained: bool = False  # so an env may bring its own statistics, as for weights that were set by hand
    is_unshielded: bool = False  # the model's present env has no shield, which `require_shield` had to allow

    @classmethod
    def of_env(cls, venv: VecEnv) -> "TrainingSetup":
        """A copy of this env's present state."""
        setup = cls(True, _detached(unwrap_vec_normalize(venv)), shield_state=get_shield_state(venv))
        setup.layers = layer_names(venv)
        setup.transforms = transforms(venv, working_layers(setup.layers))
        if venv_has(venv, "obs_rms"):
            setup.env_statistics = deepcopy(venv.get_attr("obs_rms"))
        for layer in vec_layers(venv):
            if isinstance(layer, VecFrameStack):
                setup.frame_stack, setup.frame_shape = layer.stacked_obs.n_stack, shapes(layer.venv.observation_space)
            if type(layer).__name__ not in _PLUMBING - {"VecNormalize", *_SHIELDS}:
                break
        return setup

    @property
    def wrappers(self) -> list[str]:
        return self.layers[1:]

    @property
    def other_wrappers(self) -> list[str]:
        """Those whose work a control loop would have to do itself."""
        return self._others(self.wrappers)

    @property
    def outside_shield(self) -> list[str]:
        """Those of :attr:`other_wrappers` that lie between the shield and the policy."""
        shields = [index for index, name in enumerate(self.layers) if name in _SHIELDS]
        return self._others(self.layers[shields[0] :]) if shields else []

    def _others(self, names: list[str]) -> list[str]:
        others = [name for name in working_layers(names) if name.partition(":")[0] not in _COST_WRAPPERS]
        return others[:-1] if self.frame_shape is not None and others[-1:] == ["VecFrameStack"] else others

    def lacking(self, layers: list[str]) -> list[str]:
        """The wrappers without which an env of these layers shows the policy, or charges it, something else."""
        before, now = (
            [name for name in each if name.partition(":")[0] in _COST_WRAPPERS] for each in (self.layers, layers)
        )
        gone = self.transforms + (before if len(before) > len(now) else [])  # a cost function may have been renamed
        return [name for name in gone if name not in layers]

    def differences(self, layers: list[str]) -> str | None:
        """A sentence on how an env of these layers differs from training's."""
        before, now = (
            {*working_layers(each), *["a shield"] * bool(_SHIELDS & set(each))} for each in (self.layers, layers)
        )
        parts = [
            f"{verb} {', '.join(sorted(names))}"
            for verb, names in (("lacks", before - now), ("adds", now - before))
            if names
        ]
        return f"Against the training env, this one {' and '.join(parts)}." if parts and self.layers else None

    def to_record(self) -> dict[str, Any]:
        """JSON values, with SB3's and Gymnasium's own objects pickled as they would pickle them."""
        objects = cloudpickle.dumps((_picklable(self.normalizer), self.env_statistics, self.frame_shape))
        return {
            "shield": None if self.shield_state is None else base64.b64encode(self.shield_state).decode(),
            "objects": base64.b64encode(objects).decode(),
            **{
                name: getattr(self, name)
                for name in ("is_known", "layers", "transforms", "frame_stack", "lacks_statistics", "is_untrained")
            },
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "TrainingSetup":
        """The inverse of :meth:`to_record`."""
        plain = dict(record)
        shield, objects = plain.pop("shield"), plain.pop("objects")
        setup = cls(shield_state=None if shield is None else base64.b64decode(shield), **plain)
        setup.normalizer, setup.env_statistics, setup.frame_shape = pickle.loads(base64.b64decode(objects))
        return setup

    def restore(self, venv: VecEnv, require_shield: bool = True) -> VecEnv:
        """Give the env these statistics and this shield state. One that lacks the normaliser is returned inside one."""
        if self.shield_state is not None and require_shield and not has_shield(venv):
            raise InputError(
                "This model was trained behind a shield and may rely on it, but the env has none. Wrap the env in "
                "ResidualShieldWrapper, or load without an env and call model.wrap_with_shield(env). "
                "To run unshielded on purpose, pass require_shield=False."
            )
        normalizer = unwrap_vec_normalize(venv)
        self._check_statistics(venv, normalizer)
        if self.shield_state is not None and get_shield_state(venv) not in (None, self.shield_state):
            set_shield_state(venv, self.shield_state)
        for env, statistics in zip(range(venv.num_envs), cycle(self.env_statistics or [])):
            venv.env_method("set_wrapper_attr", "obs_rms", deepcopy(statistics), indices=env)
        if self.normalizer is None:
            return venv
        if normalizer is None:
            return self._with_normalizer(venv)
        if not (self.is_untrained and is_blank(self.normalizer)):
            copy_statistics(self.normalizer, normalizer)
        return venv

    def _check_statistics(self, venv: VecEnv, normalizer: VecNormalize | None) -> None:
        if self.lacks_statistics and (normalizer is None or is_blank(normalizer)):
            raise InputError(
                "This model was trained on normalised observations, and has come without their statistics. "
                "Wrap the env with VecNormalize.load(path, venv), from the file that was saved beside the model."
            )
        for wrapper, before, now in (
            ("VecNormalize", bool(moments(self.normalizer)), bool(moments(normalizer))),
            ("NormalizeObservation", self.env_statistics is not None, venv_has(venv, "obs_rms")),
        ):
            if self.is_known and not self.is_untrained and now and not before:
                raise InputError(f"This model was not trained on observations from {wrapper}. Remove that wrapper.")
        if self.env_statistics is not None and not venv_has(venv, "obs_rms"):
            raise InputError("This model was trained behind Gymnasium's NormalizeObservation. Add that wrapper.")

    def _with_normalizer(self, venv: Any) -> VecEnv:
        """Put it where it stood: inside any wrappers that reshape the observation."""
        rebuilders: list[Callable[[VecEnv], VecEnv]] = []
        outside = self.layers[self.layers.index("VecNormalize") :] if "VecNormalize" in self.layers else []
        while type(venv) in (VecFrameStack, VecTransposeImage) and type(venv).__name__ in outside:
            if isinstance(venv, VecFrameStack):
                order = {True: "first", False: "last", None: None}[getattr(venv.stacked_obs, "channels_first", None)]
                rebuilders.append(partial(VecFrameStack, n_stack=venv.stacked_obs.n_stack, channels_order=order))
            else:
                rebuilders.append(VecTransposeImage)
            venv = venv.venv
        normalizer: Any = _detached(self.normalizer)
        if normalizer.norm_obs and {type(layer).__name__ for layer in vec_layers(venv)} & set(working_layers(outside)):
            raise InputError(f"This model was trained with VecNormalize inside {outside[1:]}. Put one there.")
        if shapes(normalizer.observation_space) != shapes(venv.observation_space):
            raise InputError(
                f"This model's statistics are for {normalizer.observation_space}, but the env gives "
                f"{venv.observation_space}. Wrap the env as in training: {', '.join(self.layers)}."
            )
        normalizer.set_venv(venv)
        for rebuild in reversed(rebuilders):
            normalizer = rebuild(normalizer)
        return normalizer


def working_layers(names: list[str]) -> list[str]:
    """Those of these layers that may change what the policy sees, does or pays."""
    return [name for name in names if name not in _PLUMBING]


def setup_of(model: Any) -> TrainingSetup:
    """What any SB3 model was trained on: from its env if it has one, and otherwise from its zip."""
    record, env = getattr(model, RECORD, {}), getattr(model, "env", None)
    is_ours, updates = hasattr(model, "constraints"), getattr(model, "_n_updates", 0)
    # The parent algorithm can load our zip and train on, which outdates the record.
    if "setup" in record and (is_ours or record["updates"] == updates):
        saved = TrainingSetup.from_record(record["setup"])
    else:
        saved = TrainingSetup(lacks_statistics=shows_normalization(type(model), getattr(model, "__dict__", {})))
    if not isinstance(env, VecEnv) or (saved.is_known and not is_ours) or getattr(model, "_was_displaced", False):
        return saved
    if not is_reachable(env):
        return replace(saved, normalizer=_detached(unwrap_vec_normalize(env)))
    live = TrainingSetup.of_env(env)
    has_yet_to_train_here = model._last_obs is None
    if has_yet_to_train_here and saved.layers:
        live.layers, live.transforms = saved.layers, saved.transforms
    if live.shield_state is None:
        live.shield_state, live.is_unshielded = saved.shield_state, True
    if not (updates or model.num_timesteps):
        return replace(live, is_untrained=True)
    if saved.lacks_statistics if live.normalizer is None else is_blank(live.normalizer):
        return replace(live, is_known=False, normalizer=None, lacks_statistics=True)
    return replace(live, is_known=saved.is_known or not has_yet_to_train_here or live.normalizer is not None)


def shows_normalization(algorithm: type, attributes: dict[str, Any]) -> bool:
    """Whether the last observation that an on-policy model has kept differs from the raw one beside it."""
    seen, raw = attributes.get("_last_obs"), attributes.get("_last_original_obs")
    if not issubclass(algorithm, OnPolicyAlgorithm) or seen is None or raw is None:
        return False
    pairs = zip(seen.values(), raw.values()) if isinstance(seen, dict) else [(seen, raw)]
    # Stacking and transposing move the raw values about, but keep them.
    return not all(np.isin(before, after).all() for after, before in pairs)


def _detached(normalizer: VecNormalize | None) -> VecNormalize | None:
    return pickle.loads(cloudpickle.dumps(_picklable(normalizer)))


def _picklable(normalizer: VecNormalize | None) -> VecNormalize | None:
    """SB3 can pickle one only while it has the attributes that come with an env."""
    if normalizer is not None and normalizer.venv is None:
        vars(normalizer).update(class_attributes={}, returns=None)
    return normalizer


def shapes(space: Any) -> Any:
    """The shape of a space, or of each part of a Dict."""
    return space.shape if space.shape is not None else {key: part.shape for key, part in space.items()}
