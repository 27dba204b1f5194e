"""Reads from a fitted model how far to look ahead, how errors grow on the way, and how much to hold back."""

from typing import NamedTuple

import numpy as np

from sb3_constraints.shield import tuning
from sb3_constraints.shield.model.dynamics import Dynamics, Feedback, Summary
from sb3_constraints.shield.options import ShieldOptions
from sb3_constraints.shield.safe_set.constraints import SafeSet
from sb3_constraints.shield.spaces import ActionCodec


class Lookahead(NamedTuple):
    """Settings of the planner. h is checked at the knots, and a planned control is constant between two."""

    knots: np.ndarray  # (K,) steps ahead, from 1 to the horizon
    feedback: Feedback
    growth: np.ndarray  # (K, n, n) see assess
    caps: np.ndarray  # (p,) the widest margin
    standoff: np.ndarray  # (K, p) distance kept even when the model has been right
    units: np.ndarray  # (p,) amounts of each h that count as equal violations
    spread: np.ndarray  # (n,)


def choose_lookahead(
    dynamics: Dynamics, summary: Summary, constraint: SafeSet, actions: ActionCodec, options: ShieldOptions
) -> Lookahead:
    """Derive the planner's settings from the best linear model and from h at some visited states."""
    n, spread = len(summary.spread), summary.spread
    values, gradients = constraint.linearize(summary.anchors, spread)
    depths = _depths(values, gradients * summary.step)
    gradients = gradients * spread / depths[:, None]

    transition, influence = np.eye(n) + summary.slopes[:, :n], summary.slopes[:, n:]
    rows = gradients.reshape(-1, n)
    gain = _regulator(transition, influence, rows.T @ rows / len(gradients) + 1e-6 * np.eye(n))
    effects, growth = _responses(
        transition + influence @ gain, influence, gradients, options.horizon or tuning.LONGEST_HORIZON
    )
    is_scaled = options.margin == "scaled"
    growth *= options.kappa**2 if is_scaled else 0.0
    margins = np.sqrt(growth @ np.square(summary.error / spread) @ np.square(gradients).mean(axis=0).T)
    energy = np.square(effects).cumsum(axis=0)
    settled = 1 + int((energy < 0.99 * energy[-1]).sum(axis=0).max())  # steps until an action has had its effect
    horizon = options.horizon or min(2 * settled + 4, _trusted_steps(margins, dynamics, summary, actions))
    knots, effects = _knots(horizon), effects[:horizon]

    # 1 where an action's effect on h goes on growing, as a force's does on a position; 0 where it acts at once.
    first, second = (np.square(gradients @ effect).sum(axis=(0, 2)) for effect in (influence, transition @ influence))
    delays = ((np.sqrt(second / np.maximum(first, 1e-30)) - 1.05) / 0.2).clip(0.0, 1.0)
    # With a delay, momentum could carry a plan out just after its end, above all if the horizon is cut short.
    standoff = np.interp(settled / horizon, (0.5, 1.0), tuning.FUNNEL) * np.outer(
        np.square(np.arange(horizon) / horizon), delays
    )
    if is_scaled:
        # A sudden change in the actuators acts for two steps before the correction has measured it.
        two_steps = effects + np.vstack([0 * effects[:1], effects[:-1]])
        standoff += tuning.CLEARANCE + tuning.ACTUATOR_ERROR * np.maximum.accumulate(two_steps)

    limits = _plan_limits(summary.trim, actions, knots, delays.max())
    return Lookahead(
        knots=knots,
        feedback=Feedback(np.ascontiguousarray(gain / spread), limits, actions.is_discrete),
        growth=growth[knots - 1] * np.square(spread[:, None] / spread),
        caps=tuning.WIDEST_MARGIN * depths,
        standoff=np.minimum(standoff[knots - 1], tuning.WIDEST_STANDOFF) * depths,
        units=effects.sum(axis=0).clip(1e-3, 1.0) * depths,
        spread=spread,
    )


def _depths(values: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """From h at the anchors, and from how much a typical step of each entry moves it there."""
    depths = np.sqrt(np.square(values).mean(axis=0))
    # Among many obstacles, the system is far from each on average, but never that far from all at once.
    room = (np.abs(values) / np.where(depths > 0, depths, 1.0)).min(axis=1).max()
    depths = np.maximum(depths * min(1.0, room), np.sqrt(np.square(moves).sum(axis=2).mean(axis=0)))
    return np.where(depths > 0, depths, 1.0)


def _regulator(transition: np.ndarray, influence: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The gain of a finite-horizon LQR, which exists even where some state cannot be controlled."""
    cost, effort = weight, tuning.EFFORT * np.eye(influence.shape[1])
    for _ in range(2 * tuning.LONGEST_HORIZON):
        pull = influence.T @ cost
        gain = -np.linalg.solve(effort + pull @ influence, pull @ transition)
        previous, cost = cost, weight + transition.T @ (cost @ transition + pull.T @ gain)
        cost = (cost + cost.T) / 2
        if not 1e-9 < np.abs(cost - previous).max() < 1e10:
            break
    return gain


def _responses(
    closed_loop: np.ndarray, influence: np.ndarray, gradients: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """At each step ahead, under feedback: the effect on h of one full action, ``(length, p)``, and the variance
    that an error at every step in one entry builds up in another, ``(length, n, n)``."""
    power, effects, variances = np.eye(len(closed_loop)), [], []
    for _ in range(length):
        effects.append(np.square(gradients @ (power @ influence)).sum(axis=2).mean(axis=0))
        variances.append(np.square(power))
        power = (closed_loop @ power).clip(-1e6, 1e6)
    return np.sqrt(effects), np.cumsum(variances, axis=0)


def _trusted_steps(margins: np.ndarray, dynamics: Dynamics, summary: Summary, actions: ActionCodec) -> int:
    """How far the model predicts well: until margins get wide, or errors blow up at its least stable anchor."""
    n = len(summary.spread)
    states = summary.anchors[:: 1 + n // 16].copy()
    controls, offset = np.tile(actions.neutral, (len(states), 1)), np.zeros((actions.size + 1, n))
    slopes = dynamics.jacobians(states, controls, offset, np.arange(len(states)))
    stable = np.log(tuning.LARGEST_GROWTH) / np.log(max(np.abs(np.linalg.eigvals(slopes[:, :, :n])).max(), 1.01))
    accurate = (margins.max(axis=1) < tuning.WIDEST_MARGIN).sum()
    return int(max(min(accurate, stable), tuning.USEFUL_HORIZON))


def _knots(horizon: int) -> np.ndarray:
    """Every step at first, then ever wider gaps, so that a long horizon costs little."""
    knots = [1]
    while knots[-1] < horizon:
        knots.append(min(horizon, max(knots[-1] + 1, round(knots[-1] * tuning.KNOT_RATIO))))
    return np.array(knots, dtype=np.int64)


def _plan_limits(trim: np.ndarray, actions: ActionCodec, knots: np.ndarray, delay: float) -> np.ndarray:
    """The lowest and highest control at each step, ``(H, 2, m)``. The first step may use the whole range.

    Later ones reach part of the way out from no action, and from the ``trim`` that holds the system still. With a
    delay, braking takes the whole horizon, and so needs its reserve all the way.
    """
    starts = np.r_[0, knots][np.searchsorted(knots, np.arange(knots[-1]), side="right")]
    near_and_far = delay * np.array(tuning.SHARE_IF_DELAYED) + (1 - delay) * np.array(tuning.SHARE_IF_DIRECT)
    share = np.interp(starts / knots[-1], (0.15, 0.6), near_and_far)[:, None]
    share[0] = 1.0
    centres = np.array([actions.neutral, trim.clip(actions.low, actions.high)])
    low = (1 - share) * centres.min(axis=0) + share * actions.low
    high = (1 - share) * (actions.high if actions.is_discrete else centres.max(axis=0)) + share * actions.high
    return np.stack([low, high], axis=1)
