"""Keeps a backup plan for each env, and finds the nearest action after which some plan is predicted safe."""

import math
from typing import NamedTuple

import numpy as np

from sb3_constraints.core.errors import InputError
from sb3_constraints.networks.compiling import compiled
from sb3_constraints.networks.layers import Array
from sb3_constraints.shield import tuning
from sb3_constraints.shield.model.dynamics import Dynamics
from sb3_constraints.shield.model.regression import Summary
from sb3_constraints.shield.model.residual import Residuals
from sb3_constraints.shield.options import ShieldOptions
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


class _Forecast(NamedTuple):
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
    ) -> None:
        self._dynamics, self._constraint, self._residuals = dynamics, constraint, residuals
        self.lookahead, self._actions, self._options = lookahead, actions, options
        knots, n_envs, p = lookahead.knots, len(residuals.levels), len(lookahead.units)
        self.horizon = int(knots[-1])
        self.states = np.zeros((n_envs, self.horizon + 1, dynamics.history.size))
        self.controls = np.zeros((n_envs, self.horizon, actions.size))
        self._n, self._coverage = dynamics.history.n, summary.coverage
        self._present = np.zeros((n_envs, p))  # h now
        self._distances = np.zeros(n_envs)
        self._without_plan = set(range(n_envs))
        self._middles = (np.r_[0, knots[:-1]] + knots - 1) // 2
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
        """Check the proposals of these envs in one batch, and correct those that fail."""
        if self._without_plan:
            for env in self._without_plan.intersection(range(envs.start, envs.stop)):
                self.states[env], self.controls[env] = states[env - envs.start], self._actions.neutral
                self._without_plan.remove(env)
        if self._options.margin == "ratio":
            np.multiply(self._residuals.ratios[:, None], self._options.kappa, self._fixed_margins)
        shift_plans(self.states[envs], self.controls[envs], states, proposals)
        self._present[envs] = self._constraint.values(states[:, : self._n])
        excess, gradients, verdicts = self._forecast_batch(envs)
        decisions, n_knots = [], len(self._middles)
        for row, (_, exposed, margin, violation) in enumerate(verdicts):
            if violation == 0:
                decisions.append(Decision(None, exposed <= 0, margin))
                continue
            own = slice(row * n_knots, (row + 1) * n_knots)
            forecast = _Forecast(excess[own], gradients[own] if len(gradients) > 1 else gradients, *verdicts[row])
            mask = None if masks is None else masks[row]
            decisions.append(self._correct(envs.start + row, forecast, proposals[row], mask))
        if measure_novelty(self._coverage, self.states[envs], self.controls[envs], self._distances) > 1:
            for row in np.flatnonzero(self._distances[: len(decisions)] > 1).tolist():
                control = decisions[row].control
                if control is not None and self._line_objects(envs.start + row, control - proposals[row]):
                    control = None
                decisions[row] = Decision(control, False, decisions[row].margin, covered=False)
        return decisions

    def _line_objects(self, env: int, change: np.ndarray) -> bool:
        """Whether the line says that this change of the action only pushes towards the nearest boundary.

        Outside its data the network may say anything, and so the line, which extrapolates, has a veto there.
        """
        lookahead = self.lookahead
        values, gradients = self._constraint.linearize(self.states[env, :1, : self._n].copy(), lookahead.spread)
        nearest = (values[0] / lookahead.caps).argmax()
        effects = lookahead.pulses[lookahead.steerable[nearest] :] @ change @ gradients[0, nearest]
        return bool(values[0, nearest] > -lookahead.standoff[0, 0, nearest] and (effects > 0).all())

    def _correct(self, env: int, forecast: _Forecast, proposal: np.ndarray, mask: np.ndarray | None) -> Decision:
        if math.isfinite(forecast.violation) and self._actions.is_discrete:
            forecast = self._choose(env, forecast, mask)
        elif math.isfinite(forecast.violation):
            forecast = (self._project if self.horizon == 1 else self._improve)(env, forecast, proposal)
        if not math.isfinite(forecast.violation):
            self.forget(env)
            return UNKNOWN
        control = self.controls[env, 0]
        changed = control.tolist() != proposal.tolist()
        return Decision(control if changed else None, forecast.worst_without_standoff <= 0, forecast.margin)

    def _forecast_batch(
        self, envs: slice, gradients: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, list[list[float]]]:
        """Follow these envs' plans in the model. Known ``gradients`` of h spare computing new ones."""
        lookahead, residuals, states = self.lookahead, self._residuals, self.states[envs]
        self._dynamics.roll_out(residuals.offsets[envs], lookahead.feedback, states, self.controls[envs])
        points = states[:, :, : self._n].take(lookahead.knots, axis=1).reshape(-1, self._n)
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
        return values, gradients, verdicts.tolist()

    def _forecast(self, env: int, gradients: np.ndarray | None = None) -> _Forecast:
        excess, gradients, (verdict,) = self._forecast_batch(slice(env, env + 1), gradients)
        return _Forecast(excess, gradients, *verdict)

    def _step(
        self, env: int, forecast: _Forecast, proposal: np.ndarray, relinearize: bool
    ) -> tuple[float | None, np.ndarray]:
        """Solve one quadratic program. Returns the largest slack, or None, and the gradients of h that it used."""
        lookahead, states, controls = self.lookahead, self.states[env], self.controls[env]
        gradients = forecast.gradients
        if relinearize:
            gradients = self._constraint.linearize(states[lookahead.knots, : self._n], lookahead.spread)[1]
        slopes = self._dynamics.jacobians(states, controls, self._residuals.offsets[env], self._middles)
        return self._projection.improve(states, controls, proposal, slopes, forecast.excess, gradients), gradients

    def _improve(self, env: int, forecast: _Forecast, proposal: np.ndarray) -> _Forecast:
        """A few steps of sequential quadratic programming. The plan goes on improving at the next env step."""
        for iteration in range(tuning.PLAN_ITERATIONS):
            slack, gradients = self._step(env, forecast, proposal, iteration > 0)
            if slack is None:
                break
            forecast = self._forecast(env, gradients)
            if forecast.worst <= slack:
                break
        return forecast

    def _project(self, env: int, forecast: _Forecast, proposal: np.ndarray) -> _Forecast:
        """The same for a horizon of 1, which is cheap enough to solve to the end."""
        control, previous, last_move, damping = self.controls[env, 0], proposal, None, 1.0
        for iteration in range(tuning.ONE_STEP_ITERATIONS):
            slack, gradients = self._step(env, forecast, proposal, iteration > 0)
            if slack is None:
                break
            if iteration > 1:
                # The program ignores the curvature of h, so on a round boundary it overshoots to and fro.
                move = control - previous
                if last_move is not None and move.dot(last_move) < -0.3 * last_move.dot(last_move):
                    damping /= 2
                control[:], last_move = previous + damping * move, move
            forecast = self._forecast(env, gradients)
            # Done when the model agrees with its linearisation, which promised an excess just under the slack.
            if slack - 2 * tuning.FIRST_TOLERANCE <= forecast.worst <= slack:
                break
            previous = control.copy()
        return forecast

    def _choose(self, env: int, forecast: _Forecast, mask: np.ndarray | None) -> _Forecast:
        """Keep the proposed choice if a plan can follow it. If not, take the safest other one that is allowed."""
        states, controls = self.states[env], self.controls[env]
        start_states, start_controls = states.copy(), controls.copy()

        def outcome(forecast: _Forecast) -> tuple[_Forecast, np.ndarray, np.ndarray]:
            return forecast, states.copy(), controls.copy()

        def replanned(forecast: _Forecast) -> _Forecast:
            return self._improve(env, forecast, controls[0]) if self.horizon > 1 and forecast.violation else forecast

        def badness(entry: tuple[_Forecast, np.ndarray, np.ndarray]) -> tuple[float, float]:
            return entry[0].violation, entry[0].worst

        forecast = replanned(forecast)
        if not forecast.violation:
            return forecast
        unsafe, others = [outcome(forecast)], []
        for choice in range(self._actions.size):
            if not start_controls[0, choice] and (mask is None or mask[choice]):
                states[:], controls[:] = start_states, start_controls
                controls[0] = np.arange(self._actions.size) == choice
                others.append(outcome(self._forecast(env)))
        for forecast, states[:], controls[:] in sorted(others, key=badness):
            forecast = replanned(forecast)
            if not forecast.violation:
                return forecast
            unsafe.append(outcome(forecast))
        forecast, states[:], controls[:] = min(unsafe, key=badness)
        return forecast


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
