"""Raw observation in, safe action out. Only ``from_model`` and a first ``save`` load torch."""

import os
import warnings
from collections.abc import Collection, Mapping
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_constraints.core.errors import InputError, UserError
from sb3_constraints.core.limits import Limit, parse_limits
from sb3_constraints.deployment.bundle import damaged, read_bundle, write_bundle
from sb3_constraints.deployment.policy import OnnxPolicy, Policy
from sb3_constraints.shield.engine import FilterResult, Shield

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.vec_env import VecNormalize

FilePath = str | os.PathLike[str]
_ABOUT = ("algo", "env", "model", "evaluation")


class Controller:
    """A trained policy for one system: its normalisation, its deterministic action and its shield.

    Build it with :meth:`from_model` or :meth:`load`.
    """

    def __init__(
        self,
        policy: Policy,
        shield: Shield | None,
        cost_limit: Mapping[str, Limit],
        other_wrappers: Collection[str] = (),
        outside_shield: Collection[str] = (),
        loop_applies: Collection[str] = (),
    ) -> None:
        self.shield, self.cost_limit, self.other_wrappers = shield, dict(cost_limit), list(other_wrappers)
        self.about: dict[str, Any] = {}
        self.violations = 0  # steps so far that broke a given constraint, or whose observation was not finite
        self._policy, self._outside_shield = policy, list(outside_shield)
        self._applied = {_short(name) for name in ([loop_applies] if isinstance(loop_applies, str) else loop_applies)}
        self._observed = {name: blank for name, blank in policy.blank_inputs.items() if name.split(".")[0] == "obs"}
        if shield is not None:
            shield.training = False
            shield.reset(residual=True)  # what it tracked last was of another moment, as in a seeded evaluation
        self.reset()

    @classmethod
    def from_model(
        cls,
        model: "BaseAlgorithm",
        constraint: Any = None,
        *,
        normalizer: "VecNormalize | FilePath | bool | None" = None,
        shield: Shield | bool = True,
        loop_applies: Collection[str] = (),
        **shield_options: Any,
    ) -> "Controller":
        """A copy of any SB3 model as it is now. Later training changes nothing in it.

        :param constraint: as for :meth:`load`. A model that has its env needs none
        :param normalizer: for a zip that holds no statistics: the ``VecNormalize``, its file, or False if it had none
        :param shield: False to run without the model's shield, or a shield to use in its place
        :param loop_applies: as for :meth:`load`
        :param shield_options: as for :meth:`load`
        """
        from sb3_constraints.deployment.snapshot import take_snapshot

        arguments = shield_options if constraint is None else {"constraint": constraint, **shield_options}
        return cls(*take_snapshot(model, normalizer, shield, arguments), loop_applies=loop_applies)

    @classmethod
    def load(
        cls,
        folder: FilePath,
        constraint: Any = None,
        *,
        shield: bool = True,
        loop_applies: Collection[str] = (),
        **shield_options: Any,
    ) -> "Controller":
        """Read what :meth:`save` or ``sb3-constraints export`` wrote.

        :param constraint: the shield's constraint again, if it has a function with no import path, such as a lambda
        :param shield: False to run without the bundle's shield
        :param loop_applies: the names of those ``other_wrappers`` whose work your control loop does
        :param shield_options: options in place of the saved ones, and any that was such a function
        """
        folder = Path(folder)
        record, contents = read_bundle(folder)
        try:
            limits = parse_limits(dict(record.pop("cost_limit")), record.pop("cost_mode"))
            inputs, outputs, wrappers = record.pop("inputs"), record.pop("outputs"), list(record.pop("other_wrappers"))
        except (KeyError, TypeError) as error:
            raise damaged(folder, f"its record is not complete ({error})") from error
        policy = OnnxPolicy(contents["policy"])
        if (policy.inputs, policy.outputs) != (inputs, outputs):
            raise damaged(folder, "its policy comes from another save")
        state = contents.get("shield") if shield else None
        if state is None and (constraint is not None or shield_options):
            raise InputError(f"{folder} has no shield to take {', '.join(shield_options) or 'a constraint'}.")
        loaded = None if state is None else Shield.from_state(state, constraint, **shield_options)
        controller = cls(policy, loaded, limits, wrappers, record.pop("outside_shield", ()), loop_applies)
        controller.about = {key: value for key, value in record.items() if key != "to_run"}
        return controller

    def save(self, folder: FilePath, about: Mapping[str, Any] | None = None) -> None:
        """Write a bundle. One that is already there is replaced whole or not at all.

        It warns if ``Controller.load(folder)`` alone will not run it, and records what else is needed.

        :param about: further entries for ``bundle.json``, which ``load`` gives back as ``about``
        """
        if isinstance(self._policy, OnnxPolicy):
            exported = self._policy
        else:
            from sb3_constraints.deployment.onnx_export import export

            exported = export(self._policy)  # type: ignore[arg-type]
        contents, needs = {"policy": exported.graph}, self._obstacles(applied=())
        if self.shield is not None:
            contents["shield"] = self.shield.get_state()
            try:
                Shield.from_state(contents["shield"])
            except UserError as error:
                needs.append(str(error))
        record = {
            "cost_limit": {key: _plain(limit) for key, limit in self.cost_limit.items()},
            "cost_mode": {key: limit.mode for key, limit in self.cost_limit.items()},
            "inputs": exported.inputs,
            "outputs": exported.outputs,
            "other_wrappers": self.other_wrappers,
            "outside_shield": self._outside_shield,
            "to_run": needs,
        }
        write_bundle(Path(folder), record, contents, dict.fromkeys(_ABOUT) | dict(about or {}))
        if needs:
            warnings.warn(f"Controller.load({str(folder)!r}) alone will not run it. {' '.join(needs)}", stacklevel=2)

    def reset(self) -> None:
        """Start an episode: forget the last step and action, the policy's memory and the shield's backup plan."""
        self.last_result: FilterResult | None = None
        self._inputs = dict(self._policy.blank_inputs)
        self._last_step: tuple[Any, Any] | None = None
        if self.shield is not None:
            self.shield.reset()

    def act(self, obs: Any, action_masks: Any = None, *, executed: Any = None) -> Any:
        """The action to execute now. Call it once for every step.

        :param obs: one observation, as the env gives it
        :param action_masks: True for each choice that is allowed. A masked policy needs them, and the shield obeys them
        :param executed: the action that was executed at the last step, if it was not the one returned
        """
        if self._last_step is None and (obstacles := self._obstacles(self._applied)):
            raise InputError(" ".join(obstacles))
        seen = {name: _read_part(obs, name, blank) for name, blank in self._observed.items()}
        if "action_masks" in self._inputs:
            self._inputs["action_masks"] = _read_masks(action_masks, self._inputs["action_masks"])
        shield, memory = self.shield, {}
        if all(np.isfinite(part).all() for part in seen.values()):
            memory = self._policy.run(self._inputs | seen)
            action = memory.pop("action")[0]
        elif shield is not None:  # it follows its backup plan, and the policy's memory stays sound
            action = np.full(shield.actions.space.shape or (), np.nan)
        else:
            raise InputError(f"The observation is not finite, and there is no shield to fall back on: {obs}")
        if shield is not None:
            if self._last_step is not None:
                before, returned = self._last_step
                self.violations += shield.observe(before, returned if executed is None else executed, obs)
            self.last_result = shield.filter(obs, action, action_masks if shield.actions.is_discrete else None)
            action = self.last_result.action
            # Copies, since sensors reuse their arrays and drivers change actions in place.
            self._last_step = deepcopy(obs), np.array(action)
        elif action.dtype.kind == "f" and not np.isfinite(action).all():
            raise InputError(f"The policy gives the action {action} for {obs}. Check its weights and statistics.")
        self._inputs |= {name.removeprefix("next_"): value for name, value in memory.items()}
        return action

    def _obstacles(self, applied: Collection[str]) -> list[str]:
        """Why its actions would not be those that were trained and evaluated, each with the remedy."""
        obstacles = []
        if missing := [_short(name) for name in self.other_wrappers if _short(name) not in applied]:
            obstacles.append(
                f"The policy was trained with wrappers whose work a Controller does not do: {', '.join(missing)}. "
                "Apply them to your system as in training, with any statistics that they learned, and pass "
                f"loop_applies={[*map(_short, self.other_wrappers)]}."
            )
        if self.shield is not None and self._outside_shield:
            obstacles.append(
                f"{', '.join(self._outside_shield)} stood between the shield and the policy, where a Controller "
                "cannot put it. Train with the shield outside it, or pass shield=False and call Shield.filter yourself."
            )
        if self.shield is not None and self.shield.problem and not self.shield.training:
            obstacles.append(f"{self.shield.problem} Train for longer, or pass shield=False to run unprotected.")
        return obstacles


def _short(name: str) -> str:
    return name.rpartition(".")[2]


def _plain(limit: Limit) -> Any:
    """A number where that says it all."""
    return limit.upper if limit.to_dict().keys() <= {"upper", "mode"} else limit.to_dict()


def _read_part(obs: Any, name: str, blank: np.ndarray) -> np.ndarray:
    """The input ``obs`` or ``obs.<key>``, as a batch of one."""
    shape, (_, is_dict, key) = blank.shape[1:], name.partition(".")
    try:
        given = np.asarray(obs[key] if is_dict else obs)
        if given.ndim == 3 and given.shape != shape:
            given = given.transpose(2, 0, 1)  # SB3 puts an image's channels first
        part = given.astype(blank.dtype)
        if part.shape == shape and (blank.dtype.kind == "f" or np.array_equal(part, given)):
            return part[None]
        fault = f"got {given.dtype} of shape {given.shape}"
    except (KeyError, IndexError, TypeError, ValueError) as error:
        fault = f"got {type(obs).__name__}: {error!r}"
    raise InputError(
        f"`act` takes one raw observation, and {f'its key {key!r}' if is_dict else 'that'} must be {blank.dtype} of "
        f"shape {shape}, but {fault}. From a VecEnv pass obs[0], and from reset() only the first value."
    )


def _read_masks(masks: Any, blank: np.ndarray) -> np.ndarray:
    if masks is None or np.size(masks) != blank.size or not np.any(masks):
        raise InputError(
            f"This policy needs action_masks: {blank.size} values, True for each choice that is allowed, and at least "
            f"one of them True. Pass act(obs, env.action_masks()), not {masks!r}."
        )
    return np.asarray(masks, dtype=bool).reshape(blank.shape)
