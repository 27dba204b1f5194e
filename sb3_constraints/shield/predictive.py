"""The predictive filter: the part of a shield that learns a model, and keeps the state in a safe set."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_constraints.core.errors import ConstraintWarning, InputError
from sb3_constraints.shield import logs, storage, tuning
from sb3_constraints.shield.action_set.admissible import ActionSet
from sb3_constraints.shield.diagnosis import Watch, why_idle
from sb3_constraints.shield.evidence import Sharpness
from sb3_constraints.shield.learner import Learner
from sb3_constraints.shield.model.dynamics import Dynamics
from sb3_constraints.shield.model.forecast import Forecast
from sb3_constraints.shield.model.given import GivenDynamics
from sb3_constraints.shield.model.history import History, Layout
from sb3_constraints.shield.model.learned import LearnedDynamics
from sb3_constraints.shield.model.residual import Residuals
from sb3_constraints.shield.options import ShieldOptions
from sb3_constraints.shield.planning.action_limits import ActionLimits, build_action_limits
from sb3_constraints.shield.planning.lookahead import choose_lookahead
from sb3_constraints.shield.planning.planner import UNKNOWN, Decision, Planner
from sb3_constraints.shield.safe_set.constraints import GivenConstraint
from sb3_constraints.shield.spaces import ActionCodec, ObservationCodec
from sb3_constraints.shield.throttle import NARROWING, Throttle, is_safe_at_rest
from sb3_constraints.shield.trial import Trial
from sb3_constraints.shield.warm_up import compile_kernels

MAX_ACTION_SIZE = 32  # a plan's quadratic program grows with its cube


def _all_finite(array: np.ndarray) -> bool:
    """Also false for values so large that their squares overflow."""
    return math.isfinite(np.vdot(array, array))


class PredictiveFilter:
    """It works on flat states and on controls. See :class:`~sb3_constraints.shield.engine.Shield` for its methods.

    :param observations: the observation space
    :param actions: the action space
    :param constraint: the constraints on the state, or what the boundary is learned from
    :param action_set: the constraints on the action, which a plan must obey too
    :param n_envs: number of systems
    :param options: the shield's options
    """

    def __init__(
        self,
        observations: ObservationCodec,
        actions: ActionCodec,
        constraint: list[Any] | str,
        action_set: ActionSet | None,
        n_envs: int,
        options: ShieldOptions,
    ) -> None:
        if actions.size > MAX_ACTION_SIZE:
            raise InputError(
                f"With a constraint on the state, the shield takes at most {MAX_ACTION_SIZE} action entries or "
                f"choices, and {actions.space} has {actions.size}."
            )
        self.observations, self.actions, self.n_envs, self.options = observations, actions, n_envs, options
        self.source = constraint if isinstance(constraint, str) else GivenConstraint(constraint, observations)
        self.forecast = None if options.forecast is None else Forecast(options.forecast, observations)
        self._action_set = action_set
        self._action_limits: ActionLimits | None = None
        if isinstance(self.options.fallback, list):
            self._fallback_control(None)
        self.learner = self._blank_learner()
        self.residuals = self._blank_residuals(self.learner)
        self.planner: Planner | None = None
        self._all, self._envs = [slice(0, n_envs)], list(range(n_envs))
        self._trial, self._throttle = self._blank_trial(), Throttle()
        self._can_throttle = options.margin == "scaled" and action_set is None and not actions.is_discrete
        self._probation: Sharpness | None = None
        self._sharp_steps = self._overrides = 0  # in a row, and among them, while on probation
        self._is_active = self._is_refuted = False
        self._excitation = math.nan
        self.residual_sizes = [0.0] * n_envs  # each env's recent error at the last decision
        self._is_accurate = False
        self._watch, self._has_warned = Watch(), False
        compile_kernels()

    def _blank_learner(self) -> Learner:
        n, model = self.observations.size, self.options.model
        if model is None:
            dynamics: Dynamics = LearnedDynamics(History(n, self.actions.neutral, Layout()))
        else:
            dynamics = GivenDynamics(model, self.observations, self.actions)
        given = None if isinstance(self.source, str) else self.source
        return Learner(
            dynamics, given, uses_history=model is None and self.options.margin != "ratio", forecast=self.forecast
        )

    def _blank_trial(self) -> Trial:
        return Trial(tuning.TRIAL_GAINS.get(str(self.source), 0.0), self.n_envs)

    def _blank_residuals(self, learner: Learner) -> Residuals:
        return Residuals(learner.dynamics, *learner.latest_states(self.n_envs), self.options, self.forecast)

    def problem(self, training: bool) -> str | None:
        learner = self.learner
        if self.planner is None and learner.safe_set is not None and self.options.model is not None:
            return None  # a given model is probed at the first step
        if self._trial.is_suspended:
            return (
                "The shield is passing all actions unchecked, because most episodes violated behind its learned "
                "boundary too, as with falls that it cannot foresee. Give it a constraint, or use a cost limit."
            )
        if self.planner is None or not (learner.is_proven or self._probation):
            return f"The shield is passing all actions unchecked, because {why_idle(learner, training)}."
        return self._watch.trouble

    def violates(self, obs: Any) -> bool:
        return self._violations(self.observations.encode(obs, 1), None)[0]

    def decide(
        self,
        observations: Any,
        actions: Any,
        masks: np.ndarray | None,
        asked: Sequence[tuple[Any, Any]],
        training: bool,
    ) -> list[Decision]:
        """The verdict on each env's action. Its control is None if the action stands.

        :param asked: with an action set, each env's observation and the action that ``actions`` is the admitted form of
        """
        states, controls = (
            self.observations.encode(observations, self.n_envs),
            self.actions.encode(actions, self.n_envs),
        )
        proposals = self.actions.admissible(controls, masks)
        if self._throttle.share < 1 and self.planner is not None:
            proposals = proposals.clip(*self.planner.lookahead.feedback.limits[0])
        decisions = self._plan(states, proposals, masks, asked)
        self._take_stock(decisions, training)
        self.residual_sizes = self.residuals.sizes().tolist()
        self._is_accurate = max(self.residual_sizes) < tuning.ACCURATE and all(each.covered for each in decisions)
        if not self.learner.is_proven:
            self._overrides += sum(decision.control is not None for decision in decisions)
        if self.learner.boundary is not None and self._watch.doubt > tuning.DOUBT:
            # A learned boundary that can seldom be kept is probably wrong, so the least violation of it is no guide.
            decisions = [each if each.feasible else each._replace(control=None) for each in decisions]
        if self.options.fallback is None and proposals is controls:
            return decisions
        is_warm = not training or (self.planner is not None and self._is_active)
        for env, decision in enumerate(decisions):
            control = decision.control
            # A shield that is still warming up must see the policy's own actions, or it would never learn.
            if not decision.feasible and self.options.fallback is not None and is_warm:
                fallback = self._fallback_control(states[env : env + 1])
                if fallback is not None and (masks is None or masks[env, fallback.argmax()]):
                    control = fallback
            control = proposals[env] if control is None else control
            decisions[env] = decision._replace(control=None if control.tolist() == controls[env].tolist() else control)
        return decisions

    def _plan(
        self, states: np.ndarray, proposals: np.ndarray, masks: np.ndarray | None, asked: Sequence[tuple[Any, Any]]
    ) -> list[Decision]:
        dynamics = self.learner.dynamics
        if dynamics.summary is None and isinstance(dynamics, GivenDynamics) and _all_finite(states):
            rng = np.random.default_rng(0)
            observations, controls, following = dynamics.imagine(states[0], rng)
            if self.forecast is not None:
                self.forecast(states[0], 1)
                following[:, self.forecast.entries] = observations[:, self.forecast.entries]
            dynamics.fit(observations, controls, following, 0, rng)
            self._use_fit(afresh=True)
        if self.planner is None or not self._is_trusted(self.planner):
            return [UNKNOWN] * self.n_envs
        states = self.residuals.states(states)
        if _all_finite(states) and self._action_limits is None:
            return self.planner.decide(self._all[0], states, proposals, masks)
        decisions = []
        for env in range(self.n_envs):
            one = slice(env, env + 1)
            mask = None if masks is None else masks[one]
            if _all_finite(states[one]):
                if self._action_limits is not None:
                    obs, action = asked[env]
                    self._action_limits.begin(env, obs, self.actions.encode(action, 1)[0])
                decisions += self.planner.decide(one, states[one], proposals[one], mask)
            elif (control := self.planner.continue_blind(env)) is not None:
                decisions.append(Decision(self.actions.nearest(control, None if mask is None else mask[0]), False, 0.0))
            else:
                decisions.append(UNKNOWN)
        return decisions

    def _is_trusted(self, planner: Planner) -> bool:
        """Whether the model may overrule the policy now. If not, the plans lapse."""
        self._is_active = not self._trial.is_suspended and (self.learner.is_proven or self._passes_probation())
        if not self._is_active:
            for env in self._envs:
                planner.forget(env)
        return self._is_active

    def _passes_probation(self) -> bool:
        """Whether the model is sharp on the latest steps. That counts for good once it has been put to a test."""
        if self._probation is None or not self._probation.holds_for(self.residuals.levels):
            # An override has shown that it only seemed sharp, on a controller's own answers. So may the next fit.
            if self._overrides and self._excitation < tuning.BARELY_EXCITED:
                self._is_refuted, self._probation = True, None
            self._sharp_steps = self._overrides = 0
            return False
        self._sharp_steps += 1
        is_tested = self._excitation >= tuning.WELL_EXCITED or self._overrides >= tuning.PROBATION
        self.learner.is_proven = self._sharp_steps >= tuning.PROBATION and is_tested
        return True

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

    def observe(
        self,
        observations: Any,
        actions: Any,
        next_observations: Any,
        unsafe: Sequence[bool] | None,
        unseen: Sequence[int],
        idle: Sequence[int],
        training: bool,
    ) -> list[bool]:
        if training:
            self._require_labels(unsafe)
        states, controls, following = self._encode(observations, actions, next_observations, self.n_envs)
        usable = self._all
        if unseen or idle or not (_all_finite(states) and _all_finite(following) and _all_finite(controls)):
            rows, skipped = enumerate(np.hstack([states, controls, following])), {*unseen, *idle}
            usable = [slice(env, env + 1) for env, row in rows if _all_finite(row) and env not in skipped]
        if unseen:
            self._imagine_ends(list(unseen), states, controls, following, unsafe if training else None)
        violations = self._violations(following, unsafe)
        for env in idle:
            violations[env] = False
        self.learner.is_proven = self.learner.is_proven or any(violations)
        if training and self.learner.boundary is not None:
            self._trial.record(violations, self._is_active and self.planner is not None)
        elif training and self.planner is not None and self._is_active and self._can_throttle:
            violating = [env for env in self._envs if violations[env] and env not in unseen]
            if self._count_misses(self.planner, violating, following):
                self._use_fit(afresh=False)
        self.residuals.update(states, controls, following, usable)
        if training:
            for envs in usable:
                self.learner.add(states[envs], controls[envs], following[envs], violations[envs], self._envs[envs])
            was_fitted = self.learner.dynamics.summary is not None
            if self.learner.fit_if_due(self._is_accurate):
                self._use_fit(afresh=not was_fitted)
        return violations

    def _count_misses(self, planner: Planner, violating: list[int], following: np.ndarray) -> bool:
        """Returns whether the throttle has narrowed."""
        dynamics, constraint = self.learner.dynamics, self.learner.safe_set
        missed = any(planner.is_unforeseen(env, following[env]) for env in violating)
        if not (self._throttle.record(self.n_envs, missed) and dynamics.summary and constraint):
            return False
        if narrows := is_safe_at_rest(dynamics, dynamics.summary, constraint):
            if self._throttle.share == 1:
                warnings.warn(NARROWING, ConstraintWarning, 5)
            self._throttle.narrow()
        return narrows

    def _imagine_ends(
        self, envs: list[int], states: np.ndarray, controls: np.ndarray, following: np.ndarray, unsafe: Any
    ) -> None:
        dynamics, boundary = self.learner.dynamics, self.learner.boundary
        if dynamics.summary is None:
            following[envs] = states[envs]
            return
        following[envs] = dynamics.predict(self.residuals.states(states)[envs], controls[envs])
        if unsafe is not None and boundary is not None:
            self.learner.add_unsafe(following[[env for env in envs if unsafe[env] and _all_finite(following[env])]])

    def _take_stock(self, decisions: list[Decision], training: bool) -> None:
        """Say once why it is not protecting: at once if it is frozen with no model, since it never will."""
        hopeless = self.planner is None and not training
        due = self._watch.record(decisions, self.residuals, self.learner.boundary is not None) or hopeless
        # A boundary that waits for its first violation has let nothing go wrong yet.
        waiting = training and self.learner.boundary is not None and not self.learner.boundary.unsafe.count
        if (
            due
            and not self._has_warned
            and not (waiting and self.learner.dynamics.summary)
            and (problem := self.problem(training))
        ):
            self._has_warned = True
            warnings.warn(problem, ConstraintWarning, 5)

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

    def fit(self, observations: Any, actions: Any, next_observations: Any, unsafe: Any) -> None:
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
            if self.learner.boundary and len(others := logs.thin(np.setdiff1d(np.flatnonzero(labels), rows))):
                following = read(others)[2]
                self.learner.add_unsafe(following[logs.finite_rows(following)])
            self.learner.is_proven, self._trial = True, self._blank_trial()
            self.learner.fit(tuning.LOG_STEPS, rechoose=True)
            self._use_fit(afresh=True)
        if self.learner.dynamics.summary is None:
            raise InputError(
                f"These {finite.sum()} finite transitions do not show what the actions do. Log more of them, "
                "with some random noise in the actions."
            )
        if self.planner is None:
            raise InputError("No boundary separates these labels. Log both safe and unsafe observations.")

    def transitions(self) -> tuple[Any, np.ndarray, Any]:
        states, controls, following = self.learner.split(self.learner.episodes())
        actions = np.array([self.actions.decode(control) for control in controls])
        return self.observations.stack(states.copy()), actions, self.observations.stack(following.copy())

    def predict(self, obs: Any, action: Any) -> Any:
        if self.learner.dynamics.summary is None and self.options.model is None:
            raise InputError("The shield's model is not fitted yet. Call `fit`, or let it `observe` more steps.")
        state = self.residuals.peek(self.observations.encode(obs, 1))
        following = self.learner.dynamics.predict(state, self.actions.encode(action, 1))
        return self.observations.decode(following)[0]

    def reset(self, env: int, residual: bool, training: bool) -> None:
        self._trial.begin_episode(env, training)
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
        if self.source == "termination" and not self.learner.foresees_violations():
            self.planner = None
            return
        self._probation = None if self.learner.is_proven else Sharpness(self.learner.dynamics, summary, constraint)
        if self._probation is not None and not self._probation.holds_for(summary.error):
            self._probation = None
        if self._probation is not None:
            self._excitation = self.learner.excitation()
            if self._is_refuted and self._excitation < tuning.BARELY_EXCITED:
                self._probation = None
        dynamics, actions, action_set = self.learner.dynamics, self.actions, self._action_set
        rate = np.full(actions.size, np.inf)
        if action_set is not None and not actions.is_discrete:
            rate = action_set.rate / actions.half_range
        lookahead = choose_lookahead(
            dynamics,
            summary,
            constraint,
            actions,
            self.options,
            rate,
            self.learner.known,
            self._throttle.share if self._can_throttle else 1.0,
        )
        if action_set is not None:
            self._action_limits = build_action_limits(action_set, lookahead, self.observations, actions)
        planner = Planner(
            dynamics, summary, constraint, self.residuals, lookahead, actions, self.options, self.forecast,
            self._action_limits,
        )  # fmt: skip
        if self.planner is not None and not afresh:
            planner.inherit(self.planner)
        self.planner = planner

    def get_arrays(self) -> dict[str, Any]:
        arrays = {
            **self.learner.get_arrays(),
            "residuals": self.residuals.get_arrays(),
            "trial": self._trial.get_array(),
        }
        arrays["is_refuted"] = np.array(self._is_refuted)
        arrays["throttle"] = np.array([self._throttle.share, self._throttle.misses])
        summary = self.learner.dynamics.summary
        probes = (summary.anchors if summary else self.learner.memory.rows[:32])[:, : self.observations.size]
        if isinstance(self.source, GivenConstraint) and len(probes):
            arrays["probes"] = {"states": probes, "values": self.source.values(probes)}
        return arrays

    def set_arrays(self, first: dict[str, Any], *others: dict[str, Any]) -> None:
        """Take over what one filter has learned. The data of any others is added, and the model refitted."""
        learner = self._blank_learner()
        try:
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
        self._sharp_steps, self._overrides, self._watch, self._trial = 0, 0, Watch(), self._blank_trial()
        self._throttle = Throttle(*min(each.get("throttle", np.ones(1)).tolist() for each in (first, *others)))
        self._is_refuted = bool(first.get("is_refuted", False))
        if "trial" in first:
            self._trial.set_array(first["trial"])
        self._use_fit(afresh=pooled or not same_model)
