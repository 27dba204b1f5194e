"""Reads from a fitted model how far to look ahead, how errors grow on the way, and how much to hold back."""

from typing import NamedTuple

import numpy as np

from sb3_constraints.shield.constraints import Constraint
from sb3_constraints.shield.dynamics import Feedback, Summary
from sb3_constraints.shield.options import ShieldOptions
from sb3_constraints.shield.spaces import ActionCodec

_LONGEST = 64
_PLAN_SHARE = 0.5  # of the action range; the rest is the reserve
_EFFORT = 0.04  # feedback uses the whole action range on a deviation of √_EFFORT depths
_SETTLED = 0.99
_LARGEST_GROWTH = 1e3
_PREDICTABLE = 0.5  # depths of margin at which prediction stops being useful
_ACTUATOR_ERROR = 0.3
_FUNNEL = 0.05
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
    summary: Summary, constraint: Constraint, actions: ActionCodec, options: ShieldOptions
) -> Lookahead:
    """Derive the planner's settings from the best linear model and from h at some visited states."""
    n, spread = len(summary.spread), summary.spread
    values, gradients = constraint.linearize(summary.anchors, spread)
    gradients = gradients * spread
    # A constraint's depth is how far from its boundary the system gets. It makes all that follows free of units.
    one_step = np.sqrt(np.square(gradients * (summary.step / spread)).sum(axis=2).mean(axis=0))
    depths = np.maximum(np.quantile(np.abs(values), 0.9, axis=0), one_step)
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
    horizon = options.horizon or _horizon(transition, response, margins)

    knots = _knots(horizon)
    standoff = np.zeros((horizon, len(depths)))
    if options.margin == "scaled":
        standoff += _ACTUATOR_ERROR * np.sqrt(np.maximum.accumulate(response[:horizon]))
        standoff += _FUNNEL * (np.arange(horizon) / horizon)[:, None]
    authority = np.sqrt(response[:horizon]).sum(axis=0)
    return Lookahead(
        knots=knots,
        feedback=Feedback(np.ascontiguousarray(gain / spread), _plan_limits(summary, actions), actions.is_discrete),
        growth=np.array([growth[knot - 1] for knot in knots]) * np.square(options.kappa * spread[:, None] / spread),
        caps=_PREDICTABLE * depths,
        standoff=np.minimum(standoff[knots - 1], 0.25) * depths,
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


def _horizon(transition: np.ndarray, response: np.ndarray, margins: np.ndarray) -> int:
    """Long enough for an action to have its effect on every h, and no longer than the model predicts well."""
    effect = response.cumsum(axis=0)
    settled = 1 + (effect < _SETTLED * effect[-1]).sum(axis=0).max()
    peak = 1 + response.argmax(axis=0).max()
    predictable = (np.maximum.accumulate(margins.max(axis=1)) < _PREDICTABLE).sum()
    radius = np.abs(np.linalg.eigvals(transition)).max()
    conditioned = np.log(_LARGEST_GROWTH) / np.log(max(radius, 1.01))
    return int(max(1, min(settled, max(predictable, 2 * peak - 1), conditioned)))


def _knots(horizon: int) -> np.ndarray:
    """Every step at first, then ever wider gaps, so that a long horizon costs little."""
    knots = [1]
    while knots[-1] < horizon:
        knots.append(min(horizon, max(knots[-1] + 1, round(knots[-1] * _KNOT_RATIO))))
    return np.array(knots, dtype=np.int64)


def _plan_limits(summary: Summary, actions: ActionCodec) -> np.ndarray:
    """The range that a plan may use: part of the way out from no action, and from the one that holds still."""
    centres = (1 - _PLAN_SHARE) * np.array([actions.neutral, summary.trim.clip(actions.low, actions.high)])
    high = actions.high if actions.is_discrete else centres.max(axis=0) + _PLAN_SHARE * actions.high
    return np.array([centres.min(axis=0) + _PLAN_SHARE * actions.low, high])
