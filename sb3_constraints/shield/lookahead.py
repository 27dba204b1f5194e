"""Reads from a fitted model how far to look ahead, how errors grow on the way, and how much to hold back."""

from typing import NamedTuple

import numpy as np

from sb3_constraints.shield.constraints import Constraint
from sb3_constraints.shield.dynamics import Dynamics, Feedback, Summary
from sb3_constraints.shield.options import ShieldOptions
from sb3_constraints.shield.spaces import ActionCodec

_LONGEST = 64
_ALWAYS_USEFUL = 20
_PLAN_SHARE = 0.5  # of the action range; the rest is the reserve
_FAR_SHARE = 0.9
_RAMP0 = 0.15
_RAMP1 = 0.6
_EFFORT = 0.04  # feedback uses the whole action range on a deviation of √_EFFORT depths
_SETTLED = 0.99
_LARGEST_GROWTH = 200.0
_PREDICTABLE = 0.5  # depths of margin at which prediction stops being useful
_ACTUATOR_ERROR = 0.5
_FUNNEL = 0.4
_CLEARANCE = 0.04
_WIDEST_STANDOFF = 0.6
_STRETCH = 2
_KNOT_RATIO = 1.3


class Lookahead(NamedTuple):
    """Settings of the planner. h is checked at the knots, and a planned control is constant between two."""

    knots: np.ndarray  # (K,) steps ahead, from 1 to the horizon
    feedback: Feedback
    growth: np.ndarray  # (K, n, n) see kernels.scaled_margins
    caps: np.ndarray  # (p,) the widest margin
    standoff: np.ndarray  # (K, p) distance kept even when the model has been right
    units: np.ndarray  # (p,) amounts of each h that count as equal violations
    spread: np.ndarray  # (n,)


def choose_lookahead(
    dynamics: Dynamics, summary: Summary, constraint: Constraint, actions: ActionCodec, options: ShieldOptions
) -> Lookahead:
    """Derive the planner's settings from the best linear model and from h at some visited states."""
    n, spread = len(summary.spread), summary.spread
    values, gradients = constraint.linearize(summary.anchors, spread)
    gradients = gradients * spread
    # A constraint's depth is how far from its boundary the system gets. It makes all that follows free of units.
    one_step = np.sqrt(np.square(gradients * (summary.step / spread)).sum(axis=2).mean(axis=0))
    depths = np.sqrt(np.square(values).mean(axis=0)) + 1e-300
    # Among many obstacles, the system is far from each on average, but never that far from all at once.
    depths = np.maximum(depths * min(1.0, (np.abs(values) / depths).min(axis=1).max()), one_step)
    depths = np.where(depths > 0, depths, 1.0)
    gradients = gradients / depths[:, None]

    transition, influence = np.eye(n) + summary.slopes[:, :n], summary.slopes[:, n:]
    rows = gradients.reshape(-1, n)
    gain = _regulator(transition, influence, rows.T @ rows / len(gradients) + 1e-6 * np.eye(n))
    closed_loop = transition + influence @ gain

    length = options.horizon or _LONGEST
    slopes = np.square(gradients).mean(axis=0)  # (p, n)
    power, total, responses, growth = np.eye(n), np.zeros((n, n)), [], []
    for _ in range(length):
        total = total + np.square(power)
        growth.append(total)
        responses.append(np.square(gradients @ (power @ influence)).sum(axis=2).mean(axis=0))
        power = (closed_loop @ power).clip(-1e6, 1e6)
    response = np.array(responses)  # (length, p) squared effect on h, in depths, of one step's full action
    margins = options.kappa * np.sqrt((np.array(growth) @ np.square(summary.error / spread)) @ slopes.T)
    horizon = options.horizon or _horizon(_largest_growth(dynamics, summary, actions), response, margins)

    # Where an action's effect on h goes on growing, momentum can carry a plan out just after its end.
    first, second = (np.square(gradients @ effect).sum(axis=(0, 2)) for effect in (influence, transition @ influence))
    delay = ((np.sqrt(second / np.maximum(first, 1e-30)) - 1.05) / 0.2).clip(0.0, 1.0)
    knots = _knots(horizon)
    standoff = _FUNNEL * np.outer(np.square(np.arange(horizon) / horizon), delay)
    if options.margin == "scaled":
        # A sudden change in the actuators acts for two steps before the correction has measured it.
        effect = np.sqrt(response[:horizon])
        effect[1:] += effect[:-1].copy()
        standoff += _CLEARANCE + _ACTUATOR_ERROR * np.maximum.accumulate(effect)
    authority = np.sqrt(response[:horizon]).sum(axis=0)
    return Lookahead(
        knots=knots,
        feedback=Feedback(
            np.ascontiguousarray(gain / spread), _plan_limits(summary, actions, knots), actions.is_discrete
        ),
        growth=np.array([growth[knot - 1] for knot in knots]) * np.square(options.kappa * spread[:, None] / spread),
        caps=_PREDICTABLE * depths,
        standoff=np.minimum(standoff[knots - 1], _WIDEST_STANDOFF) * depths,
        units=authority.clip(1e-3, 1.0) * depths,
        spread=spread,
    )


def _regulator(transition: np.ndarray, influence: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The gain of a finite-horizon LQR, which exists even where some state cannot be controlled."""
    cost, effort = weight, _EFFORT * np.eye(influence.shape[1])
    for _ in range(2 * _LONGEST):
        pull = influence.T @ cost
        gain = -np.linalg.solve(effort + pull @ influence, pull @ transition)
        cost = weight + transition.T @ (cost @ transition + pull.T @ gain)
        cost = (cost + cost.T) / 2
        if np.abs(cost).max() > 1e10:
            break
    return gain


def _horizon(radius: float, response: np.ndarray, margins: np.ndarray) -> int:
    """Long enough for an action to have its effect on every h, and no longer than the model predicts well."""
    effect = response.cumsum(axis=0)
    settled = 1 + (effect < _SETTLED * effect[-1]).sum(axis=0).max()
    predictable = (np.maximum.accumulate(margins.max(axis=1)) < _PREDICTABLE).sum()
    conditioned = np.log(_LARGEST_GROWTH) / np.log(max(radius, 1.01))
    return int(min(_STRETCH * settled + 4, _LONGEST, max(min(predictable, conditioned), _ALWAYS_USEFUL)))


def _largest_growth(dynamics: Dynamics, summary: Summary, actions: ActionCodec) -> float:
    """The largest factor by which a small error grows in one step, at any of the anchors."""
    n = len(summary.spread)
    states = summary.anchors[:: 1 + n // 16].copy()
    controls, offset = np.tile(actions.neutral, (len(states), 1)), np.zeros((actions.size + 1, n))
    slopes = dynamics.jacobians(states, controls, offset, np.arange(len(states)))
    return float(np.abs(np.linalg.eigvals(slopes[:, :, :n])).max())


def _knots(horizon: int) -> np.ndarray:
    """Every step at first, then ever wider gaps, so that a long horizon costs little."""
    knots = [1]
    while knots[-1] < horizon:
        knots.append(min(horizon, max(knots[-1] + 1, round(knots[-1] * _KNOT_RATIO))))
    return np.array(knots, dtype=np.int64)


def _plan_limits(summary: Summary, actions: ActionCodec, knots: np.ndarray) -> np.ndarray:
    """The range that a plan may use: part of the way out from no action, and from the one that holds still."""
    steps = np.arange(knots[-1])
    starts = np.r_[0, knots][np.searchsorted(knots, steps, side="right")]
    share = np.interp(starts / knots[-1], (_RAMP0, _RAMP1), (_PLAN_SHARE, _FAR_SHARE))[:, None]
    centres = np.array([actions.neutral, summary.trim.clip(actions.low, actions.high)])
    low = (1 - share) * centres.min(axis=0) + share * actions.low
    high = (1 - share) * (actions.high if actions.is_discrete else centres.max(axis=0)) + share * actions.high
    low[0], high[0] = actions.low, actions.high
    return np.stack([low, high], axis=1)
