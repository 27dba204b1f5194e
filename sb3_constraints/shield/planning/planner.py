"""Keeps a backup plan for each env, and finds the nearest action after which some plan is predicted safe."""

import math
from typing import NamedTuple

import numpy as np

from sb3_constraints.core.errors import InputError
from sb3_constraints.networks.compiling import compiled
from sb3_constraints.networks.kernels import Array
from sb3_constraints.shield import tuning
from sb3_constraints.shield.model.dynamics import Dynamics
from sb3_constraints.shield.model.forecast import Forecast
from sb3_constraints.shield.model.regression import Summary
from sb3_constraints.shield.model.residual import Residuals
from sb3_constraints.shield.options import ShieldOptions
from sb3_constraints.shield.planning.action_limits import ActionLimits
from sb3_constraints.shield.planning.lookahead import Lookahead
from sb3_constraints.shield.planning.projection import Projection
from sb3_constraints.shield.safe_set.constraints import SafeSet
from sb3_constraints.shield.spaces import ActionCodec


class Decision(NamedTuple):
    """The planner's verdict for one env."""

    control: np.ndarray | None  # None: the proposal stands
    feasible: bool
    margin: float
    covered: bool = True  # whether the model's data covers the observation and the action


UNKNOWN = Decision(None, False, 0.0)
_NONE_KEPT: tuple[slice | None, np.ndarray | None, int] = None, None, 0


class _Outlook(NamedTuple):
    """h along one plan: see :func:`assess`."""

    excess: np.ndarray  # (K, p)
    gradients: np.ndarray  # (K or 1, p, n)
    worst: float
    worst_without_standoff: float
    margin: float
    violation: float


class Planner:
    """A predictive safety filter. With a horizon of 1 it is the plain projection.

    :param dynamics: the fitted model
    :param summary: what its fit showed
    :param constraint: the safe set
    :param residuals: each env's model correction and error level
    :param lookahead: the settings that follow from the model
    :param actions: the action space
    :param options: the shield's options
    :param forecast: what is known ahead, if anything
    :param action_limits: the constraints on the action, if there are any
    """

    def __init__(
        self,
        dynamics: Dynamics,
        summary: Summary,
        constraint: SafeSet,
        residuals: Residuals,
        lookahead: Lookahead,
        actions: ActionCodec,
        options: ShieldOptions,
        forecast: Forecast | None = None,
        action_limits: ActionLimits | None = None,
    ) -> None:
        self._forecast, self._action_limits = forecast, action_limits
        self._feedback = (
            lookahead.feedback._replace(limits=action_limits.limits) if action_limits else lookahead.feedback
        )
        self._dynamics, self._constraint, self._residuals = dynamics, constraint, residuals
        self.lookahead, self._actions, self._options = lookahead, actions, options
        knots, n_envs, p = lookahead.knots, len(residuals.levels), len(lookahead.units)
        self.horizon = int(knots[-1])
        self.states = np.zeros((n_envs, self.horizon + 1, dynamics.history.size))
        self.controls = np.zeros((n_envs, self.horizon, actions.size))
        self._n, self._coverage = dynamics.history.n, summary.coverage
        self._typical_step = np.where(summary.step > 0, summary.step, np.inf)
        self._present = np.zeros((n_envs, p))  # h now
        self._distances = np.zeros(n_envs)
        self._without_plan = set(range(n_envs))
        self._kept = _NONE_KEPT  # whose gradients of h are kept, they, and their age
        self._middles = (np.r_[0, knots[:-1]] + knots - 1) // 2
        self._checks = np.tile(knots, (n_envs, 1))  # the step at which h is taken, for each knot
        self._stretches = np.minimum(
            np.r_[0, knots[:-1]][:, None] + np.arange(np.diff(knots, prepend=0).max()), knots[:, None] - 1
        )
        self._fixed_margins = np.zeros((n_envs, p))
        if isinstance(options.margin, list):
            if len(options.margin) not in (1, p):
                raise InputError(f"margin has {len(options.margin)} numbers, but the constraint has {p} values.")
            self._fixed_margins[:] = options.margin
        # The plain rule measures a correction in the action's own units, the default in shares of each range.
        weights = np.square(actions.half_range / actions.half_range.max())
        self._projection = Projection(
            lookahead, dynamics.history, actions, weights if options.margin == "ratio" else weights**0
        )

    def forget(self, env: int) -> None:
        """Drop an env's plan."""
        self._without_plan.add(env)
        self._kept = _NONE_KEPT

    def is_unforeseen(self, env: int, following: np.ndarray) -> bool:
        """Whether this next observation begins a violation that the model had all but ruled out."""
        errors = following - self.states[env, 1, : self._n]
        if env in self._without_plan or not (np.abs(errors) <= tuning.GLITCH * self._typical_step).all():
            return False
        (values,), (gradients,) = self._constraint.linearize(following[None].copy(), self.lookahead.spread)
        margins = tuning.RULED_OUT * np.linalg.norm(gradients * self._residuals.levels[env], axis=1)
        return bool(((values > 0) & (gradients @ errors > values + margins) & (self._present[env] <= 0)).any())

    def inherit(self, other: "Planner") -> None:
        """Take over the plans of an earlier planner, cut or extended to this horizon."""
        self.states[:] = other.states.take(np.arange(self.horizon + 1), axis=1, mode="clip")
        self.controls[:] = other.controls.take(np.arange(self.horizon), axis=1, mode="clip")
        self._without_plan = other._without_plan

    def continue_blind(self, env: int) -> np.ndarray | None:
        """The plan's next control, for a step without a usable observation. None if there is no plan."""
        if env in self._without_plan or self.horizon == 1:
            return None
        states, controls = self.states[env : env + 1], self.controls[env : env + 1]
        shift_plans(states, controls, states[:, 1].copy(), controls[:, 1].copy())
        return controls[0, 0].copy()

    def decide(
        self, envs: slice, states: np.ndarray, proposals: np.ndarray, masks: np.ndarray | None
    ) -> list[Decision]:
        """Check the proposals of these envs in one batch, and correct those that fail.

        With ``action_limits``, which hold one env's at a time, ``envs`` must be a single one.
        """
        if self._without_plan:
            for env in self._without_plan.intersection(range(envs.start, envs.stop)):
                self.states[env], self.controls[env] = states[env - envs.start], self._actions.neutral
                self._without_plan.remove(env)
        if self._options.margin == "ratio":
            np.multiply(self._residuals.ratios[:, None], self._options.kappa, self._fixed_margins)
        shift_plans(self.states[envs], self.controls[envs], states, proposals)
        if self._forecast is not None:
            for plan in self.states[envs]:
                plan[1:, self._forecast.entries] = self._forecast(plan[0, : self._n], self.horizon)
        self._present[envs] = self._constraint.values(states[:, : self._n])
        excess, gradients, verdicts = self._check(envs)
        decisions, n_knots = [], len(self._middles)
        for row, (_, exposed, margin, violation) in enumerate(verdicts):
            if violation == 0:
                decisions.append(Decision(None, exposed <= 0, margin))
                continue
            own = slice(row * n_knots, (row + 1) * n_knots)
            outlook = _Outlook(excess[own], gradients[own] if len(gradients) > 1 else gradients, *verdicts[row])
            mask = None if masks is None else masks[row]
            decisions.append(self._correct(envs.start + row, outlook, proposals[row], mask))
        if measure_novelty(self._coverage, self.states[envs], self.controls[envs], self._distances) > 1:
            for row in np.flatnonzero(self._distances[: len(decisions)] > 1).tolist():
                control = decisions[row].control
                if control is not None and self._line_objects(envs.start + row, control - proposals[row]):
                    control = None
                decisions[row] = Decision(control, False, decisions[row].margin, covered=False)
        return decisions

    def _check(self, envs: slice) -> tuple[np.ndarray, np.ndarray, list[list[float]]]:
        """Far from the boundary the gradients of h only scale the margin, so recent ones spare most calls of h."""
        (kept_envs, kept, age), self._kept = self._kept, _NONE_KEPT
        if kept_envs == envs and age < tuning.CLEAR_STEPS:
            result = self._look_ahead(envs, kept)
            if all(verdict[0] < tuning.CLEAR and not verdict[3] for verdict in result[2]):
                self._kept = envs, kept, age + 1
                return result
        _, gradients, verdicts = result = self._look_ahead(envs)
        if len(gradients) > 1 and all(verdict[0] < tuning.CLEAR for verdict in verdicts):
            self._kept = envs, gradients, 1
        return result

    def _line_objects(self, env: int, change: np.ndarray) -> bool:
        """Whether the line says that this change of the action only pushes towards the nearest boundary.

        Outside its data the network may say anything, and so the line, which extrapolates, has a veto there.
        """
        lookahead = self.lookahead
        values, gradients = self._constraint.linearize(self.states[env, :1, : self._n].copy(), lookahead.spread)
        nearest = (values[0] / lookahead.caps).argmax()
        effects = lookahead.pulses[lookahead.steerable[nearest] :] @ change @ gradients[0, nearest]
        return bool(values[0, nearest] > -lookahead.standoff[0, 0, nearest] and (effects > 0).all())

    def _correct(self, env: int, outlook: _Outlook, proposal: np.ndarray, mask: np.ndarray | None) -> Decision:
        if math.isfinite(outlook.violation) and self._actions.is_discrete:
            outlook = self._choose(env, outlook, mask)
        elif math.isfinite(outlook.violation):
            outlook = (self._project if self.horizon == 1 else self._improve)(env, outlook, proposal)
        if not math.isfinite(outlook.violation):
            self.forget(env)
            return UNKNOWN
        control = self.controls[env, 0]
        changed = control.tolist() != proposal.tolist()
        return Decision(control if changed else None, outlook.worst_without_standoff <= 0, outlook.margin)

    def _look_ahead(
        self, envs: slice, gradients: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, list[list[float]]]:
        """Follow these envs' plans in the model. Known ``gradients`` of h spare computing new ones."""
        lookahead, residuals, states = self.lookahead, self._residuals, self.states[envs]
        self._dynamics.roll_out(residuals.offsets[envs], self._feedback, states, self.controls[envs])
        if self._forecast is None:
            points = states[:, :, : self._n].take(lookahead.knots, axis=1).reshape(-1, self._n)
        else:
            points, gradients = self._worst_points(envs), None
        if gradients is None:
            values, gradients = self._constraint.linearize(points, lookahead.spread)
        else:
            values = self._constraint.values(points)
        verdicts = np.empty((len(states), 4))
        assess(
            values, gradients, residuals.levels[envs], self._fixed_margins[envs], self._present[envs],
            lookahead.steerable, lookahead.growth, lookahead.caps, lookahead.standoff, lookahead.approach,
            lookahead.units, verdicts,
        )  # fmt: skip
        if self._action_limits is not None and math.isfinite(verdicts[0, 3]):
            reserved, broken = self._action_limits.excess(states[0], self.controls[envs.start])
            verdicts[0, 0] = max(verdicts[0, 0], reserved) if reserved > 0 else verdicts[0, 0]
            verdicts[0, 1] = max(verdicts[0, 1], broken)
            verdicts[0, 3] += max(reserved, 0.0) ** 2
        return values, gradients, verdicts.tolist()

    def _worst_points(self, envs: slice) -> np.ndarray:
        """A forecast may jump between two knots, so each knot stands for the worst step since the last."""
        ahead = self.states[envs, 1:, : self._n]
        values = self._constraint.values(ahead.reshape(-1, self._n)) / self.lookahead.units
        worst = values.max(axis=1).reshape(len(ahead), -1)[:, self._stretches].argmax(axis=2)
        steps = self._stretches[np.arange(len(self._stretches)), worst]
        self._checks[envs] = steps + 1
        return np.take_along_axis(ahead, steps[:, :, None], axis=1).reshape(-1, self._n)

    def _outlook(self, env: int, gradients: np.ndarray | None = None) -> _Outlook:
        excess, gradients, (verdict,) = self._look_ahead(slice(env, env + 1), gradients)
        return _Outlook(excess, gradients, *verdict)

    def _step(
        self, env: int, outlook: _Outlook, proposal: np.ndarray, relinearize: bool
    ) -> tuple[float | None, np.ndarray]:
        """Solve one quadratic program. Returns the largest slack, or None, and the gradients of h that it used."""
        lookahead, states, controls = self.lookahead, self.states[env], self.controls[env]
        gradients, checks, action_limits = outlook.gradients, self._checks[env], self._action_limits
        if relinearize and self._forecast is None:
            gradients = self._constraint.linearize(states[checks, : self._n], lookahead.spread)[1]
        slopes = self._dynamics.jacobians(states, controls, self._residuals.offsets[env], self._middles)
        if self._forecast is not None:
            slopes[:, self._forecast.entries] = 0.0
        rows = action_limits.rows(states, controls) if action_limits else None
        slack = self._projection.improve(
            states, controls, proposal, slopes, outlook.excess, gradients, checks, self._feedback.limits, rows
        )
        if slack is not None and action_limits:
            action_limits.admit_first(controls)
        return slack, gradients

    def _improve(self, env: int, outlook: _Outlook, proposal: np.ndarray) -> _Outlook:
        """A few steps of sequential quadratic programming. The plan goes on improving at the next env step."""
        for iteration in range(tuning.PLAN_ITERATIONS):
            slack, gradients = self._step(env, outlook, proposal, iteration > 0)
            if slack is None:
                break
            outlook = self._outlook(env, gradients)
            if outlook.worst <= slack:
                break
        return outlook

    def _project(self, env: int, outlook: _Outlook, proposal: np.ndarray) -> _Outlook:
        """The same for a horizon of 1, which is cheap enough to solve to the end."""
        control, previous, last_move, damping = self.controls[env, 0], proposal, None, 1.0
        for iteration in range(tuning.ONE_STEP_ITERATIONS):
            slack, gradients = self._step(env, outlook, proposal, iteration > 0)
            if slack is None:
                break
            if iteration > 1:
                # The program ignores the curvature of h, so on a round boundary it overshoots to and fro.
                move = control - previous
                if last_move is not None and move.dot(last_move) < -0.3 * last_move.dot(last_move):
                    damping /= 2
                control[:], last_move = previous + damping * move, move
            outlook = self._outlook(env, gradients)
            # Done when the model agrees with its linearisation, which promised an excess just under the slack.
            if slack - 2 * tuning.FIRST_TOLERANCE <= outlook.worst <= slack:
                break
            previous = control.copy()
        return outlook

    def _choose(self, env: int, outlook: _Outlook, mask: np.ndarray | None) -> _Outlook:
        """Keep the proposed choice if a plan can follow it. If not, take the safest other one that is allowed."""
        states, controls = self.states[env], self.controls[env]
        start_states, start_controls = states.copy(), controls.copy()

        def outcome(outlook: _Outlook) -> tuple[_Outlook, np.ndarray, np.ndarray]:
            return outlook, states.copy(), controls.copy()

        def replanned(outlook: _Outlook) -> _Outlook:
            return self._improve(env, outlook, controls[0]) if self.horizon > 1 and outlook.violation else outlook

        def badness(entry: tuple[_Outlook, np.ndarray, np.ndarray]) -> tuple[float, float]:
            return entry[0].violation, entry[0].worst

        outlook = replanned(outlook)
        if not outlook.violation:
            return outlook
        unsafe, others = [outcome(outlook)], []
        for choice in range(self._actions.size):
            if not start_controls[0, choice] and (mask is None or mask[choice]):
                states[:], controls[:] = start_states, start_controls
                controls[0] = np.arange(self._actions.size) == choice
                others.append(outcome(self._outlook(env)))
        for outlook, states[:], controls[:] in sorted(others, key=badness):
            outlook = replanned(outlook)
            if not outlook.violation:
                return outlook
            unsafe.append(outcome(outlook))
        outlook, states[:], controls[:] = min(unsafe, key=badness)
        return outlook


@compiled
def shift_plans(states: Array, controls: Array, first_states: Array, first_controls: Array) -> None:
    """Move each env's plan on by a step, repeating its end, and give it a new start."""
    for env in range(len(states)):
        for step in range(controls.shape[1]):
            later = min(step + 1, controls.shape[1] - 1)
            for i in range(states.shape[2]):
                states[env, step, i] = states[env, step + 1, i] if step else first_states[env, i]
            for j in range(controls.shape[2]):
                controls[env, step, j] = controls[env, later, j] if step else first_controls[env, j]


@compiled
def measure_novelty(coverage: Array, states: Array, controls: Array, distances: Array) -> float:
    """How far out of the data each plan's first observation and control lie; 1 is the edge. Returns the farthest."""
    m, farthest = controls.shape[2], 0.0
    n = len(coverage) - m
    for env in range(len(states)):
        total = 0.0
        for i in range(n + m):
            value = coverage[i, n + m]
            for j in range(n):
                value += coverage[i, j] * states[env, 0, j]
            for j in range(m):
                value += coverage[i, n + j] * controls[env, 0, j]
            total += value * value
        distances[env] = np.sqrt(total)
        farthest = max(farthest, distances[env])
    return farthest


@compiled
def assess(
    values: Array, gradients: Array, levels: Array, fixed_margins: Array, present: Array, steerable: Array,
    growth: Array, caps: Array, standoff: Array, approach: Array, units: Array, verdicts: Array,
) -> None:  # fmt: skip
    """Turn h at the knots, ``values`` of shape ``(envs K, p)``, into the excess (h + margin + standoff) / units.

    The margin carries an env's one-step error ``levels`` along the horizon and through the gradient of h:

        margin[k, c] = fixed_margins[c] + √(Σ_i (∂h_c / ∂x_i)² Σ_j growth[k, i, j] levels[j]²)

    The root never narrows along the horizon, and widens no further than ``caps``. The standoff is ``approach`` of the
    ``present`` distance, kept between ``standoff[0]`` and ``standoff[1]``: a long way is covered with large actions,
    whose gain may have changed. Before the first ``steerable`` knot nothing can be done, and the excess is −∞.

    Each env's row of ``verdicts`` receives the largest excess, the same without the standoff and over all knots, the
    widest margin, and the sum of squared violations.
    """
    _, n_knots, p = standoff.shape
    n = levels.shape[1]
    for env in range(len(levels)):
        worst, worst_without_standoff, widest, violation = -np.inf, -np.inf, 0.0, 0.0
        for c in range(p):
            carried = 0.0
            for knot in range(n_knots):
                row, total = env * n_knots + knot, 0.0
                for i in range(n):
                    slope = gradients[row % len(gradients), c, i]
                    if slope != 0.0:
                        for j in range(n):
                            error = slope * levels[env, j]
                            total += error * error * growth[knot, i, j]
                carried = max(carried, min(np.sqrt(total), caps[c] if knot else np.inf))
                margin, kept = (
                    fixed_margins[env, c] + carried,
                    min(-approach[knot] * present[env, c], standoff[1, knot, c]),
                )
                kept = max(kept, standoff[0, knot, c])
                exposed = (values[row, c] + margin) / units[c]
                excess = -np.inf if knot < steerable[c] else exposed + kept / units[c]
                values[row, c] = excess
                worst, widest = max(worst, excess), max(widest, margin)
                worst_without_standoff = max(worst_without_standoff, exposed)
                violation += 0.0 if excess <= 0 else excess * excess  # NaN shows up here
        verdicts[env, 0], verdicts[env, 1] = worst, worst_without_standoff
        verdicts[env, 2], verdicts[env, 3] = widest, violation
