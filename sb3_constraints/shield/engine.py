"""The shield itself, for a control loop or for a batch of envs."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_constraints.core.errors import InputError
from sb3_constraints.core.files import atomic_write
from sb3_constraints.shield import settings, storage
from sb3_constraints.shield.action_set.admissible import ActionSet, Admitted, build_action_set
from sb3_constraints.shield.constraints import sort_constraints
from sb3_constraints.shield.functions import NotFinite
from sb3_constraints.shield.options import ShieldOptions
from sb3_constraints.shield.planning.planner import Decision
from sb3_constraints.shield.predictive import PredictiveFilter
from sb3_constraints.shield.spaces import ActionCodec, ObservationCodec, example_of, one_of

_STANDS = Decision(None, True, 0.0)


class FilterResult(NamedTuple):
    """What the shield made of one proposed action."""

    action: Any  # the action to execute; the proposal itself unless ``intervened``
    intervened: bool
    correction: float  # distance from the proposal, in the action's units; 0 or 1 for a Discrete action
    feasible: bool  # whether the action is predicted to be safe
    margin: float  # the widest margin in force, in the constraint's units
    residual: float  # the model's recent error, as a share of a typical step; r under the plain rule


class Shield:
    """Learns a system's dynamics, and changes an action as little as it must to keep the system in a safe set.

    Constraints on the action alone need no model, and win over those on the state.

    :param observation_space: a Box, or a Dict or Tuple of Boxes. Any space, if only the action is constrained
    :param action_space: a bounded Box, or Discrete
    :param constraint: one or a list of: ``Bounds`` or a mapping, ``ActionRate``, ``ActionSum``, and functions
        ``h(obs)`` or ``h(obs, action)`` (≤ 0 is safe) or their dotted paths. None, ``"cost"`` or ``"termination"``:
        learn the boundary from the ``unsafe`` labels given to :meth:`observe`
    :param n_envs: number of systems served at once. They share the model, and each has its own residual and plan
    :param options: see :class:`~sb3_constraints.shield.options.ShieldOptions`
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        constraint: Any = None,
        *,
        n_envs: int = 1,
        **options: Any,
    ) -> None:
        self.options = ShieldOptions.parse(options)
        self.actions, self.constraint, self.n_envs = ActionCodec(action_space), constraint, n_envs
        self.training = True
        on_state, on_action = sort_constraints(constraint)
        self.action_set: ActionSet | None = build_action_set(on_action, self.actions, n_envs) if on_action else None
        self.predictive: PredictiveFilter | None = None
        if on_state:
            observations = ObservationCodec(observation_space)
            self.predictive = PredictiveFilter(
                observations, self.actions, on_state, self.action_set, n_envs, self.options
            )
        elif given := [name for name, value in vars(ShieldOptions()).items() if getattr(self.options, name) != value]:
            raise InputError(
                f"`{given[0]}` serves constraints on the state, and this shield has only constraints on the action. "
                "Leave it out, or add one on the state."
            )
        self._try_functions(observation_space)

    def _try_functions(self, observation_space: spaces.Space) -> None:
        """Report now a function that has the wrong form. One that merely fails on a made-up observation may pass."""
        forecast = self.predictive and self.predictive.forecast
        if observation_space is None or not (forecast or (self.action_set and self.action_set.functions)):
            return
        try:
            obs = example_of(observation_space)
            with suppress(NotFinite), np.errstate(all="ignore"):
                if self.action_set is not None and self.action_set.functions:
                    self.action_set.values(obs, self.actions.smallest)
                if self.predictive is not None and forecast:
                    forecast(self.predictive.observations.encode(obs, 1)[0], 2)
        except InputError:
            raise
        except Exception:  # as when it reads an env that has not been reset
            return

    @property
    def _modelled(self) -> PredictiveFilter:
        if self.predictive is None:
            raise InputError("This shield has only constraints on the action, so it has no model and stores no data.")
        return self.predictive

    @property
    def is_fitted(self) -> bool:
        """Whether the shield knows enough to judge an action."""
        return self.predictive is None or self.predictive.planner is not None

    @property
    def boundary_source(self) -> str | None:
        """``"cost"`` or ``"termination"`` if the boundary is learned, and None if it was given."""
        return self.predictive.source if self.predictive and isinstance(self.predictive.source, str) else None

    @property
    def problem(self) -> str | None:
        """A sentence on why the shield is not protecting, or None if it is."""
        return self.predictive.problem(self.training) if self.predictive else None

    @property
    def horizon(self) -> int | None:
        """How many steps it looks ahead at present. None until it is fitted, or with no constraint on the state."""
        return self.predictive.planner.horizon if self.predictive and self.predictive.planner else None

    @property
    def action_violates(self) -> bool:
        """Whether the latest action of any system breaks a constraint on the action, as when none met them all."""
        return self.action_set is not None and not all(self.action_set.is_met)

    def violates(self, obs: Any) -> bool:
        """Whether ``obs`` is outside the given constraint, or is not finite. A learned boundary is not consulted."""
        return self.predictive is not None and self.predictive.violates(obs)

    def filter(self, obs: Any, action: Any, mask: Any = None) -> FilterResult:
        """Return ``action`` if it is predicted safe, and otherwise the nearest one that is.

        :param obs: the present observation
        :param action: the proposed action
        :param mask: for Discrete actions, True for each choice that is allowed
        """
        return self._filter(obs, [obs], [action], mask)[0]

    def filter_batch(self, observations: Any, actions: Any, masks: Any = None) -> list[FilterResult]:
        """:meth:`filter` for all ``n_envs`` systems. The arguments are stacked along their first axis."""
        return self._filter(observations, self._unstack(observations, actions), actions, masks)

    def _unstack(self, observations: Any, actions: Any) -> list[Any]:
        """Each system's observation, which only constraints on the action need."""
        if self.action_set is None:
            return []
        if len(actions) != self.n_envs:
            raise InputError(f"Expected {self.n_envs} action(s) from {self.actions.space}, but got {len(actions)}.")
        return [one_of(observations, env) for env in range(self.n_envs)]

    def _filter(self, observations: Any, each: list[Any], actions: Any, masks: Any) -> list[FilterResult]:
        masks = None if masks is None else self.actions.encode_masks(masks, self.n_envs)
        action_set, proposals, admitted = self.action_set, actions, []
        if action_set is not None:
            for env, obs in enumerate(each):
                admitted.append(action_set.admit(env, obs, actions[env], None if masks is None else masks[env]))
            proposals = [one.action for one in admitted]
            masks = np.array([one.choices for one in admitted]) if self.actions.is_discrete else None
        decisions, residuals = [_STANDS] * self.n_envs, [0.0] * self.n_envs
        if self.predictive is not None:
            if admitted and not self.actions.is_discrete:  # they may have come in different shapes
                proposals = [self.actions.to_point(action) for action in proposals]
            decisions = self.predictive.decide(observations, proposals, masks, list(zip(each, actions)), self.training)
            residuals = self.predictive.residual_sizes
        results = []
        for env, (control, feasible, margin, _) in enumerate(decisions):
            action = asked = actions[env]
            if control is not None:
                action = self.actions.decode(control)
            if action_set is not None:
                final: Admitted = admitted[env]
                if control is not None:  # a fallback, or a blind step, has not been held to them yet
                    final = action_set.admit(env, each[env], action, final.choices)
                action_set.commit(env, final)
                action, feasible = final.action, feasible and final.is_met
            correction = 0.0 if action is asked else self.actions.distance(action, asked)
            results.append(
                FilterResult(
                    action if correction else asked, correction > 0, correction, feasible, margin, residuals[env]
                )
            )
        return results

    def observe(self, obs: Any, action: Any, next_obs: Any, unsafe: bool | None = None) -> bool:
        """Learn from one step, and return whether ``next_obs`` or the action violates a constraint.

        :param action: the action that was executed, not the one proposed
        :param unsafe: whether ``next_obs`` is unsafe. Needed only when the boundary is learned
        """
        labels = None if unsafe is None else [unsafe]
        violates = (
            self.predictive is not None
            and self.predictive.observe(obs, action, next_obs, labels, (), (), self.training)[0]
        )
        return (self.action_set is not None and self.action_set.observe(0, obs, action)) or violates

    def observe_batch(
        self,
        observations: Any,
        actions: Any,
        next_observations: Any,
        unsafe: Sequence[bool] | None = None,
        unseen: Sequence[int] = (),
        idle: Sequence[int] = (),
    ) -> list[bool]:
        """:meth:`observe` for all ``n_envs`` systems. The arguments are stacked along their first axis.

        :param unseen: the systems whose next observation was lost to a reset. The model's prediction is judged instead
        :param idle: the systems that took no step, and are neither judged nor learned from
        """
        violations = [False] * self.n_envs
        if self.predictive is not None:
            violations = self.predictive.observe(
                observations, actions, next_observations, unsafe, unseen, idle, self.training
            )
        if self.action_set is not None:
            for env, obs in enumerate(self._unstack(observations, actions)):
                violations[env] = env not in idle and (
                    self.action_set.observe(env, obs, actions[env]) or violations[env]
                )
        return violations

    def fit(self, observations: Any, actions: Any, next_observations: Any, unsafe: Any = None) -> "Shield":
        """Fit on logged transitions, stacked along the first axis. They are added to those already stored.

        Give them in order of time, so that it can learn from their history. Several systems may take turns.

        :param unsafe: whether each next observation is unsafe. Needed only when the boundary is learned
        """
        self._modelled.fit(observations, actions, next_observations, unsafe)
        return self

    def transitions(self) -> tuple[Any, np.ndarray, Any]:
        """A copy of the stored observations, actions and next observations, as :meth:`fit` takes them."""
        return self._modelled.transitions()

    def predict(self, obs: Any, action: Any) -> Any:
        """The slow model's next observation. It uses the history so far if ``obs`` is the last one observed."""
        return self._modelled.predict(obs, action)

    def reset(self, env: int = 0, *, residual: bool = False) -> None:
        """Drop the history, the previous action and the backup plan, at the start of an episode.

        :param env: which of the ``n_envs`` systems
        :param residual: also drop what was tracked about the model's recent errors
        """
        self._begin_episode(env, residual, counts=self.training)

    def _begin_episode(self, env: int, residual: bool, counts: bool) -> None:
        if self.action_set is not None:
            self.action_set.reset(env)
        if self.predictive is not None:
            self.predictive.reset(env, residual, counts)

    def get_state(self) -> bytes:
        """The settings and all that has been learned, in the format of :meth:`save`."""
        arrays = self.predictive.get_arrays() if self.predictive else {}
        return storage.pack([storage.Snapshot(self._settings(), arrays)])

    def _settings(self) -> dict[str, Any]:
        return settings.describe_settings(self.predictive, self.action_set, self.actions, self.options)

    def set_state(self, state: bytes) -> None:
        """Take over what a shield with the same spaces and constraint has learned. The options stay as they are.

        If ``state`` holds the separate shields of several envs, their data is pooled and the model refitted.
        """
        snapshots, own = storage.unpack(state), self._settings()
        try:
            for snapshot in snapshots:
                settings.check_same_settings(snapshot, own, self.predictive)
        except (KeyError, TypeError) as error:
            raise storage.damaged(error) from error
        if self.predictive is not None:
            self.predictive.set_arrays(*(snapshot.arrays for snapshot in snapshots))
        for env in range(self.n_envs):
            self._begin_episode(env, False, counts=False)

    @classmethod
    def from_state(cls, state: bytes, constraint: Any = None, **options: Any) -> "Shield":
        """Build a shield from :meth:`get_state`. The arguments are as for :meth:`load`."""
        shield = cls(**settings.rebuild_arguments(storage.unpack(state)[0].settings, constraint, options))
        shield.set_state(state)
        return shield

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one ``.npz`` file with no pickle in it. An interrupted save leaves an earlier file whole."""
        with atomic_write(path) as file:
            file.write(self.get_state())

    @classmethod
    def load(cls, path: str | os.PathLike[str], constraint: Any = None, **options: Any) -> "Shield":
        """Read a file written by :meth:`save`. Functions that it names by import path are imported.

        :param constraint: the same constraint again, if it was a function with no import path, such as a lambda
        :param options: ``n_envs``, or options to use in place of the saved ones
        """
        return cls.from_state(Path(path).read_bytes(), constraint, **options)
