"""Keeps a backup plan for each env, and finds the nearest action after which some plan is predicted safe."""

import math
from typing import NamedTuple

import numpy as np

from sb3_constraints.shield import kernels
from sb3_constraints.shield.constraints import Constraint
from sb3_constraints.shield.dynamics import Dynamics
from sb3_constraints.shield.lookahead import Lookahead
from sb3_constraints.shield.options import ShieldOptions
from sb3_constraints.shield.projection import Projection
from sb3_constraints.shield.residual import Residuals
from sb3_constraints.shield.spaces import ActionCodec

_NEGLIGIBLE = 2e-3  # a change of the first control that only the plan's small weight has caused
_TOLERANCE = (2e-4, 0.02)  # of linearisation error, in units of h, at the first knot and at the horizon


class Decision(NamedTuple):
    """The planner's verdict for one env."""

    control: np.ndarray | None  # None: the proposal stands
    feasible: bool
    margin: float


class _Forecast(NamedTuple):
    """h along the plans of some envs."""

    excess: np.ndarray  # (envs, K, p): h + margin + standoff, in Lookahead.units
    margins: np.ndarray  # (envs, K, p)
    gradients: np.ndarray  # (envs × K or 1, p, n)


class Planner:
    """A predictive safety filter. With a horizon of 1 it is the plain projection.

    :param dynamics: the fitted model
    :param constraint: the safe set
    :param residuals: each env's model correction and error level
    :param lookahead: the settings that follow from the model
    :param actions: the action space
    :param options: the shield's options
    """

    def __init__(
        self,
        dynamics: Dynamics,
        constraint: Constraint,
        residuals: Residuals,
        lookahead: Lookahead,
        actions: ActionCodec,
        options: ShieldOptions,
    ) -> None:
        self._dynamics, self._constraint, self._residuals = dynamics, constraint, residuals
        self.lookahead, self._actions, self._options = lookahead, actions, options
        knots, n_envs, p = lookahead.knots, len(residuals.levels), len(lookahead.units)
        if isinstance(options.margin, list) and len(options.margin) not in (1, p):
            raise ValueError(f"margin has {len(options.margin)} numbers, but the constraint has {p} values.")
        self.horizon = int(knots[-1])
        self.states = np.zeros((n_envs, self.horizon + 1, len(lookahead.spread)))
        self.controls = np.zeros((n_envs, self.horizon, actions.size))
        self._without_plan = set(range(n_envs))

        self._segment_of_step = np.searchsorted(knots, np.arange(self.horizon), side="right")
        members = self._segment_of_step == np.arange(len(knots))[:, None]
        self._segment_means = members / members.sum(axis=1, keepdims=True)
        self._middles = (np.r_[0, knots[:-1]] + knots - 1) // 2
        self._tolerance = np.interp(knots, (1, max(self.horizon, 2)), _TOLERANCE)[:, None]
        self._allowance = lookahead.standoff / lookahead.units
        # The plain rule measures a correction in the action's own units, the default in shares of each range.
        weights = np.square(actions.half_range / actions.half_range.max())
        self._projection = Projection(lookahead, actions, weights if options.margin == "ratio" else weights**0)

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
        self._advance(slice(env, env + 1))
        return self.controls[env, 0].copy()

    def _advance(self, envs: slice) -> None:
        self.states[envs, :-1] = self.states[envs, 1:]
        self.controls[envs, :-1] = self.controls[envs, 1:]

    def decide(
        self, envs: slice, states: np.ndarray, proposals: np.ndarray, masks: np.ndarray | None
    ) -> list[Decision]:
        """Check the proposals of these envs in one batch, and correct those that fail."""
        self._advance(envs)
        for env in self._without_plan.intersection(range(envs.start, envs.stop)) if self._without_plan else ():
            self.states[env], self.controls[env] = states[env - envs.start], self._actions.neutral
            self._without_plan.remove(env)
        self.states[envs, 0], self.controls[envs, 0] = states, proposals
        forecast = self._forecast(envs)
        count, n_knots = len(states), len(self._middles)
        worst = forecast.excess.reshape(count, -1).max(axis=1).tolist()
        decisions = []
        for row, margin in enumerate(forecast.margins.reshape(count, -1).max(axis=1).tolist()):
            if worst[row] <= 0:
                decisions.append(Decision(None, True, margin))
                continue
            env, excess, gradients = envs.start + row, forecast.excess[row], forecast.gradients
            if len(gradients) > 1:
                gradients = gradients[row * n_knots : (row + 1) * n_knots]
            if not math.isfinite(worst[row]):
                self.forget(env)
                decisions.append(Decision(None, False, 0.0))
                continue
            if self._actions.is_discrete:
                excess = self._choose(env, excess, gradients, None if masks is None else masks[row])
            else:
                excess = self._improve(env, excess, gradients)
            control = self.controls[env, 0]
            changed = control.tolist() != proposals[row].tolist()
            feasible = bool((excess <= self._allowance).all())
            decisions.append(Decision(control.copy() if changed else None, feasible, margin))
        return decisions

    def _forecast(self, envs: slice, gradients: np.ndarray | None = None) -> _Forecast:
        """Follow these envs' plans in the model. Known ``gradients`` of h spare computing new ones."""
        lookahead, options, states = self.lookahead, self._options, self.states[envs]
        self._dynamics.roll_out(self._residuals.offsets[envs], lookahead.feedback, states, self.controls[envs])
        points = states.take(lookahead.knots, axis=1).reshape(-1, states.shape[2])
        if gradients is None:
            values, gradients = self._constraint.linearize(points, lookahead.spread)
        else:
            values = self._constraint.values(points)
        margins = np.empty((len(states), *lookahead.standoff.shape))
        if options.margin == "scaled":
            kernels.scaled_margins(gradients, lookahead.growth, self._residuals.levels[envs], lookahead.caps, margins)
        elif options.margin == "ratio":
            margins[:] = options.kappa * self._residuals.ratios[envs, None, None]
        else:
            margins[:] = options.margin
        excess = values.reshape(margins.shape) + margins
        excess += lookahead.standoff
        excess /= lookahead.units
        return _Forecast(excess, margins, gradients)

    def _improve(self, env: int, excess: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Sequential quadratic programming on one env's plan. A Discrete first action stays as it is."""
        lookahead, states, controls = self.lookahead, self.states[env], self.controls[env]
        proposal, m = controls[0].copy(), self._actions.size
        # One step is cheap, so it is solved to the end. A longer plan goes on improving at the next env step.
        iterations = 10 if self.horizon == 1 else 3
        for _ in range(iterations):
            reference = self._segment_means.dot(controls)
            reference[0] = proposal
            slopes = self._dynamics.jacobians(states, controls, self._residuals.offsets[env], self._middles)
            moves = np.zeros((*states.shape, reference.size + 1))
            kernels.condense(slopes, lookahead.knots, controls, reference, moves)
            if self._actions.is_discrete:
                moves[:, :, :m] = 0.0
            rows = (gradients / lookahead.units[:, None]) @ moves.take(lookahead.knots, axis=0)
            rows[:, :, -1] += excess + self._tolerance
            rows = rows.reshape(excess.size, -1)
            solution = self._projection.solve(reference.ravel(), rows[:, :-1], rows[:, -1])
            if solution is None:
                break
            change, slack = solution[: reference.size], solution[reference.size :]
            states += moves[:, :, :-1].dot(change) + moves[:, :, -1]
            reference += change.reshape(-1, m)
            if self._actions.is_discrete or (self.horizon > 1 and max(map(abs, change[:m].tolist())) < _NEGLIGIBLE):
                reference[0] = proposal
            reference.take(self._segment_of_step, axis=0, out=controls)
            excess = self._forecast(slice(env, env + 1), gradients).excess[0]
            surprise = excess - slack[:, None]
            if surprise.max() <= 0 and (self.horizon > 1 or surprise.max() >= -2 * _TOLERANCE[0]):
                break
            if len(gradients) > 1 or self.horizon == 1:
                gradients = self._constraint.linearize(states.take(lookahead.knots, axis=0), lookahead.spread)[1]
        return excess

    def _choose(self, env: int, excess: np.ndarray, gradients: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """Keep the proposed choice if a plan can follow it. If not, take the safest other one that is allowed."""
        states, controls = self.states[env], self.controls[env]
        start = states.copy(), controls.copy()
        if self.horizon > 1:
            excess = self._improve(env, excess, gradients)
        if excess.max() <= 0:
            return excess
        outcomes = [(excess, states.copy(), controls.copy())]
        candidates = []
        for choice in range(self._actions.size):
            if not start[1][0, choice] and (mask is None or mask[choice]):
                states[:], controls[:] = start
                controls[0] = np.arange(self._actions.size) == choice
                forecast = self._forecast(slice(env, env + 1))
                candidates.append((forecast.excess[0], states.copy(), controls.copy(), forecast.gradients))
        for excess, states[:], controls[:], gradients in sorted(candidates, key=lambda entry: _badness(entry[0])):
            if self.horizon > 1 and excess.max() > 0:
                excess = self._improve(env, excess, gradients)
            if excess.max() <= 0:
                return excess
            outcomes.append((excess, states.copy(), controls.copy()))
        excess, states[:], controls[:] = min(outcomes, key=lambda entry: _badness(entry[0]))
        return excess


def _badness(excess: np.ndarray) -> tuple[float, float]:
    """Orders plans: by their violations, and safe ones by their distance to the boundary."""
    worst = excess.max(axis=1)
    return float(np.square(np.maximum(worst, 0.0)).sum()), float(worst.max())
