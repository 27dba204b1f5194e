"""The shield itself, for a control loop or for a batch of envs."""

import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_constraints.core.errors import ConstraintWarning, InputError
from sb3_constraints.core.files import atomic_write
from sb3_constraints.shield import logs, settings, storage, tuning
from sb3_constraints.shield.diagnosis import Watch, why_idle
from sb3_constraints.shield.evidence import Sharpness
from sb3_constraints.shield.learner import Learner
from sb3_constraints.shield.model.dynamics import Dynamics
from sb3_constraints.shield.model.given import GivenDynamics
from sb3_constraints.shield.model.history import History, Layout
from sb3_constraints.shield.model.learned import LearnedDynamics
from sb3_constraints.shield.model.residual import Residuals
from sb3_constraints.shield.options import ShieldOptions
from sb3_constraints.shield.planning.lookahead import choose_lookahead
from sb3_constraints.shield.planning.planner import UNKNOWN, Decision, Planner
from sb3_constraints.shield.safe_set.constraints import GivenConstraint
from sb3_constraints.shield.spaces import ActionCodec, ObservationCodec
from sb3_constraints.shield.warm_up import compile_kernels


class FilterResult(NamedTuple):
    """What the shield made of one proposed action."""

    action: Any  # the action to execute; the proposal itself unless ``intervened``
    intervened: bool
    correction: float  # distance from the proposal, in the action's units; 0 or 1 for a Discrete action
    feasible: bool  # whether the action is predicted to be safe
    margin: float  # the widest margin in force, in the constraint's units
    residual: float  # the model's recent error, as a share of a typical step; r under the plain rule


def _all_finite(array: np.ndarray) -> bool:
    """Also false for values so large that their squares overflow."""
    return math.isfinite(np.vdot(array, array))


class Shield:
    """Learns a system's dynamics, and changes an action as little as it must to keep the system in a safe set.

    :param observation_space: a Box, or a Dict or Tuple of Boxes
    :param action_space: a bounded Box, or Discrete
    :param constraint: ``Bounds`` or a mapping, a function ``h(obs)`` (≤ 0 is safe) or its dotted path, or a list of
        these. None or ``"termination"``: learn the boundary from the ``unsafe`` labels given to :meth:`observe`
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
        self.observations, self.actions = ObservationCodec(observation_space), ActionCodec(action_space)
        self.constraint, self.n_envs = constraint, n_envs
        self.training = True
        # What the boundary is learned from, or the constraint that was given.
        self.source: GivenConstraint | str
        if constraint is None or (isinstance(constraint, str) and constraint == "termination"):
            self.source = constraint or "cost"
        else:
            self.source = GivenConstraint(constraint, self.observations)
        if isinstance(self.options.fallback, list):
            self._fallback_control(None)
        self.learner = self._blank_learner()
        self.residuals = self._blank_residuals(self.learner)
        self.planner: Planner | None = None
        self._all, self._envs = [slice(0, n_envs)], list(range(n_envs))
        self._probation: Sharpness | None = None
        self._sharp_steps, self._watch, self._has_warned = 0, Watch(), False
        compile_kernels()

    def _blank_learner(self) -> Learner:
        n, model = self.observations.size, self.options.model
        if model is None:
            dynamics: Dynamics = LearnedDynamics(History(n, self.actions.neutral, Layout()))
        else:
            dynamics = GivenDynamics(model, self.observations, self.actions)
        given = None if isinstance(self.source, str) else self.source
        return Learner(dynamics, given, uses_history=model is None and self.options.margin != "ratio")

    def _blank_residuals(self, learner: Learner) -> Residuals:
        return Residuals(learner.dynamics, *learner.latest_states(self.n_envs), self.options)

    @property
    def is_fitted(self) -> bool:
        """Whether the shield knows enough to judge an action."""
        return self.planner is not None

    @property
    def boundary_source(self) -> str | None:
        """``"cost"`` or ``"termination"`` if the boundary is learned, and None if it was given."""
        return self.source if isinstance(self.source, str) else None

    @property
    def problem(self) -> str | None:
        """A sentence on why the shield is not protecting, or None if it is."""
        learner = self.learner
        if self.planner is None and learner.safe_set is not None and self.options.model is not None:
            return None  # a given model is probed at the first step
        if self.planner is None or not (learner.is_proven or self._probation):
            return f"The shield is passing all actions unchecked, because {why_idle(learner, self.training)}."
        return self._watch.trouble

    def violates(self, obs: Any) -> bool:
        """Whether ``obs`` is outside the given constraint, or is not finite. A learned boundary is not consulted."""
        return self._violations(self.observations.encode(obs, 1), None)[0]

    @property
    def horizon(self) -> int | None:
        """How many steps it looks ahead at present. None until it is fitted."""
        return self.planner.horizon if self.planner else None

    def filter(self, obs: Any, action: Any, mask: Any = None) -> FilterResult:
        """Return ``action`` if it is predicted safe, and otherwise the nearest one that is.

        :param obs: the present observation
        :param action: the proposed action
        :param mask: for Discrete actions, True for each choice that is allowed
        """
        return self.filter_batch(obs, [action], mask)[0]

    def filter_batch(self, observations: Any, actions: Any, masks: Any = None) -> list[FilterResult]:
        """:meth:`filter` for all ``n_envs`` systems. The arguments are stacked along their first axis."""
        states = self.observations.encode(observations, self.n_envs)
        asked = self.actions.encode(actions, self.n_envs)
        masks = None if masks is None else self.actions.encode_masks(masks, self.n_envs)
        proposals = self.actions.admissible(asked, masks)
        decisions = self._decide(states, proposals, masks)
        self._take_stock(decisions)
        if self.learner.boundary is not None and self._watch.doubt > tuning.DOUBT:
            # A learned boundary that can seldom be kept is probably wrong, so the least violation of it is no guide.
            decisions = [each if each.feasible else each._replace(control=None) for each in decisions]
        is_warm = not self.training or (self.planner is not None and bool(self.learner.is_proven or self._sharp_steps))
        results = []
        for env, residual in enumerate(self.residuals.sizes().tolist()):
            control, feasible, margin, _ = decisions[env]
            # A shield that is still warming up must see the policy's own actions, or it would never learn.
            if not feasible and self.options.fallback is not None and is_warm:
                fallback = self._fallback_control(states[env : env + 1])
                if fallback is not None and (masks is None or masks[env, fallback.argmax()]):
                    control = fallback
            if control is None and proposals is not asked:
                control = proposals[env]
            if control is None or control.tolist() == asked[env].tolist():
                results.append(FilterResult(actions[env], False, 0.0, feasible, margin, residual))
            else:
                correction = self.actions.distance(control, asked[env])
                results.append(FilterResult(self.actions.decode(control), True, correction, feasible, margin, residual))
        return results

    def _decide(self, states: np.ndarray, proposals: np.ndarray, masks: np.ndarray | None) -> list[Decision]:
        dynamics = self.learner.dynamics
        if dynamics.summary is None and isinstance(dynamics, GivenDynamics) and _all_finite(states):
            rng = np.random.default_rng(0)
            observations, controls, following = dynamics.imagine(states[0], rng)
            dynamics.fit(observations, controls, following, 0, rng)
            self._use_fit(afresh=True)
        if self.planner is None or not (self.learner.is_proven or self._passes_probation(self.planner)):
            return [UNKNOWN] * self.n_envs
        states = self.residuals.states(states)
        if _all_finite(states):
            return self.planner.decide(self._all[0], states, proposals, masks)
        decisions = []
        for env in range(self.n_envs):
            one = slice(env, env + 1)
            mask = None if masks is None else masks[one]
            if _all_finite(states[one]):
                decisions += self.planner.decide(one, states[one], proposals[one], mask)
            elif (control := self.planner.continue_blind(env)) is not None:
                decisions.append(Decision(self.actions.nearest(control, None if mask is None else mask[0]), False, 0.0))
            else:
                decisions.append(UNKNOWN)
        return decisions

    def _passes_probation(self, planner: Planner) -> bool:
        """Whether the model is sharp on the latest steps. If not, the policy is left alone, and the plans lapse."""
        if self._probation is not None and self._probation.holds_for(self.residuals.levels):
            self._sharp_steps += 1
            self.learner.is_proven = self._sharp_steps >= tuning.PROBATION
            return True
        self._sharp_steps = 0
        for env in self._envs:
            planner.forget(env)
        return False

    def _fallback_control(self, state: np.ndarray | None) -> np.ndarray | None:
        action = self.options.fallback
        if callable(action) and state is not None:
            if not _all_finite(state):
                return None
            action = action(self.observations.decode(state.copy())[0])
        try:
            control = self.actions.encode(action, 1)
        except ValueError as error:
            raise InputError(f"The shield's fallback is not an action. {error}") from None
        return self.actions.admissible(control, None)[0]

    def observe(self, obs: Any, action: Any, next_obs: Any, unsafe: bool | None = None) -> bool:
        """Learn from one step, and return whether ``next_obs`` violates the constraint.

        :param action: the action that was executed, not the one proposed
        :param unsafe: whether ``next_obs`` is unsafe. Needed only when the boundary is learned
        """
        return self.observe_batch(obs, action, next_obs, None if unsafe is None else [unsafe])[0]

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
        if self.training:
            self._require_labels(unsafe)
        states, controls, following = self._encode(observations, actions, next_observations, self.n_envs)
        usable = self._all
        if unseen or idle or not (_all_finite(states) and _all_finite(following) and _all_finite(controls)):
            rows, skipped = enumerate(np.hstack([states, controls, following])), {*unseen, *idle}
            usable = [slice(env, env + 1) for env, row in rows if _all_finite(row) and env not in skipped]
        if unseen:
            self._imagine_ends(list(unseen), states, controls, following, unsafe)
        violations = self._violations(following, unsafe)
        for env in idle:
            violations[env] = False
        self.learner.is_proven = self.learner.is_proven or any(violations)
        self.residuals.update(states, controls, following, usable)
        if self.training:
            for envs in usable:
                self.learner.add(states[envs], controls[envs], following[envs], violations[envs], self._envs[envs])
            was_fitted = self.learner.dynamics.summary is not None
            if self.learner.fit_if_due():
                self._use_fit(afresh=not was_fitted)
        return violations

    def _imagine_ends(
        self, envs: list[int], states: np.ndarray, controls: np.ndarray, following: np.ndarray, unsafe: Any
    ) -> None:
        dynamics, boundary = self.learner.dynamics, self.learner.boundary
        if dynamics.summary is None:
            following[envs] = states[envs]
            return
        following[envs] = dynamics.predict(self.residuals.states(states)[envs], controls[envs])
        if self.training and boundary is not None:
            self.learner.add_unsafe(following[[env for env in envs if unsafe[env] and _all_finite(following[env])]])

    def _take_stock(self, decisions: list[Decision]) -> None:
        """Say once why it is not protecting: at once if it is frozen with no model, since it never will."""
        hopeless = self.planner is None and not self.training
        due = self._watch.record(decisions, self.residuals, self.learner.boundary is not None) or hopeless
        # A boundary that waits for its first violation has let nothing go wrong yet.
        waiting = self.training and self.learner.boundary is not None and not self.learner.boundary.unsafe.count
        if due and not self._has_warned and not (waiting and self.learner.dynamics.summary) and self.problem:
            self._has_warned = True
            warnings.warn(self.problem, ConstraintWarning, 3)

    def _require_labels(self, unsafe: Any) -> None:
        if unsafe is None and self.learner.boundary is not None:
            raise InputError("This shield learns its boundary, so it needs `unsafe=`. Or give it a constraint.")

    def _encode(self, observations: Any, actions: Any, following: Any, count: int) -> tuple[np.ndarray, ...]:
        encode = self.observations.encode
        return encode(observations, count), self.actions.encode(actions, count), encode(following, count)

    def _violations(self, states: np.ndarray, unsafe: Any) -> list[bool]:
        """From the given constraint, or else from the labels. A state that is not finite is a violation."""
        if not _all_finite(states) and not all(map(_all_finite, states)):
            labels = [None] * len(states) if unsafe is None else [[label] for label in unsafe]
            return [not _all_finite(x) or self._violations(x[None], label)[0] for x, label in zip(states, labels)]
        if isinstance(self.source, str):
            return [False] * len(states) if unsafe is None else [bool(label > 0) for label in unsafe]
        return [max(row) > 0 for row in self.source.values(states).tolist()]

    def fit(self, observations: Any, actions: Any, next_observations: Any, unsafe: Any = None) -> "Shield":
        """Fit on logged transitions, stacked along the first axis. They are added to those already stored.

        Give them in order of time, so that it can learn from their history. Several systems may take turns.

        :param unsafe: whether each next observation is unsafe. Needed only when the boundary is learned
        """
        self._require_labels(unsafe)
        count = len(actions)
        if not count or (unsafe is not None and len(unsafe) != count):
            raise InputError(f"fit needs at least one transition, and one label for each, but got {count} actions.")

        def read(rows: np.ndarray) -> list[np.ndarray]:
            before, executed, after = (
                logs.take(part, rows, count) for part in (observations, actions, next_observations)
            )
            return list(self._encode(before, executed, after, len(rows)))

        rows = logs.sample_episodes(read, count)
        labels = np.zeros(count, dtype=bool) if unsafe is None else np.asarray(unsafe).ravel() > 0
        states, controls, following = read(rows)
        finite = logs.finite_rows(states, controls, following)
        if finite.any():
            violations = self._violations(following[finite], labels[rows[finite]])
            self.learner.add(states[finite], controls[finite], following[finite], violations, -np.ones(finite.sum()))
            # Dangers are rare, so the boundary also learns from those that the sample left out.
            if self.boundary_source and len(others := logs.thin(np.setdiff1d(np.flatnonzero(labels), rows))):
                following = read(others)[2]
                self.learner.add_unsafe(following[logs.finite_rows(following)])
            self.learner.is_proven = True
            self.learner.fit(tuning.LOG_STEPS, rechoose=True)
            self._use_fit(afresh=True)
        if self.learner.dynamics.summary is None:
            raise InputError(
                f"These {finite.sum()} finite transitions do not show what the actions do. Log more of them, "
                "with some random noise in the actions."
            )
        if self.planner is None:
            raise InputError("No boundary separates these labels. Log both safe and unsafe observations.")
        return self

    def transitions(self) -> tuple[Any, np.ndarray, Any]:
        """A copy of the stored observations, actions and next observations, as :meth:`fit` takes them."""
        states, controls, following = self.learner.split(self.learner.episodes())
        actions = np.array([self.actions.decode(control) for control in controls])
        return self.observations.stack(states.copy()), actions, self.observations.stack(following.copy())

    def predict(self, obs: Any, action: Any) -> Any:
        """The slow model's next observation. It uses the history so far if ``obs`` is the last one observed."""
        if self.learner.dynamics.summary is None and self.options.model is None:
            raise InputError("The shield's model is not fitted yet. Call `fit`, or let it `observe` more steps.")
        state = self.residuals.peek(self.observations.encode(obs, 1))
        following = self.learner.dynamics.predict(state, self.actions.encode(action, 1))
        return self.observations.decode(following)[0]

    def reset(self, env: int = 0, *, residual: bool = False) -> None:
        """Drop the history and the backup plan, at the start of an episode.

        :param env: which of the ``n_envs`` systems
        :param residual: also drop what was tracked about the model's recent errors
        """
        self.residuals.begin_episode(env)
        if self.planner is not None:
            self.planner.forget(env)
        if residual:
            self.residuals.clear(env)

    def _use_fit(self, afresh: bool) -> None:
        """Derive the planner from the present model and boundary."""
        summary, constraint = self.learner.dynamics.summary, self.learner.safe_set
        if summary is None:
            self.planner = None
            return
        if self.residuals.dynamics is not self.learner.dynamics:
            self.residuals, afresh = self._blank_residuals(self.learner), True
        self.residuals.use_fit()
        if afresh:
            self.residuals.clear()
        if constraint is None or (self.options.model is None and summary.evidence.max() < tuning.SIGNIFICANT):
            self.planner = None
            return
        self._probation = None if self.learner.is_proven else Sharpness(self.learner.dynamics, summary, constraint)
        if self._probation is not None and not self._probation.holds_for(summary.error):
            self._probation, self._sharp_steps = None, 0
        lookahead = choose_lookahead(self.learner.dynamics, summary, constraint, self.actions, self.options)
        planner = Planner(
            self.learner.dynamics, summary, constraint, self.residuals, lookahead, self.actions, self.options
        )
        if self.planner is not None and not afresh:
            planner.inherit(self.planner)
        self.planner = planner

    def get_state(self) -> bytes:
        """The settings and all that has been learned, in the format of :meth:`save`."""
        arrays = {**self.learner.get_arrays(), "residuals": self.residuals.get_arrays()}
        summary = self.learner.dynamics.summary
        probes = (summary.anchors if summary else self.learner.memory.rows[:32])[:, : self.observations.size]
        if isinstance(self.source, GivenConstraint) and len(probes):
            arrays["probes"] = {"states": probes, "values": self.source.values(probes)}
        return storage.pack([storage.Snapshot(self._settings(), arrays)])

    def _settings(self) -> dict[str, Any]:
        return settings.describe_settings(self.observations, self.actions, self.source, self.options)

    def set_state(self, state: bytes) -> None:
        """Take over what a shield with the same spaces and constraint has learned. The options stay as they are.

        If ``state`` holds the separate shields of several envs, their data is pooled and the model refitted.
        """
        snapshots, own = storage.unpack(state), self._settings()
        learner = self._blank_learner()
        try:
            for snapshot in snapshots:
                settings.check_spaces(snapshot.settings, self.observations.space, self.actions.space)
                settings.check_same_constraint(snapshot, self.source, own)
                if (snapshot.settings["options"]["model"] is None) != (self.options.model is None):
                    raise storage.ShieldStateError(
                        "Only one of the saved shield and this one was given a `model`. Build them alike."
                    )
            first, *others = (snapshot.arrays for snapshot in snapshots)
            learner.set_arrays(first)
            residuals = self._blank_residuals(learner)
            # The plain rule drops a saved history, and with it the errors that were tracked.
            same_model = residuals.offsets.shape[1:] == first["residuals"]["offsets"].shape[1:]
            if same_model:
                residuals.set_arrays(first["residuals"])
            for arrays in others:
                learner.absorb(arrays)
        except (KeyError, TypeError) as error:
            raise storage.damaged(error) from error
        pooled = bool(others) and learner.memory.count > 0
        if pooled:
            learner.fit(tuning.LOG_STEPS // 4, rechoose=True)
        self.learner, self.residuals, self.planner = learner, residuals, None
        self._sharp_steps, self._watch = 0, Watch()
        self._use_fit(afresh=pooled or not same_model)
        for env in self._envs:
            self.reset(env)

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
