"""Reads from a fitted model how far to look ahead, how errors grow on the way, and how much to hold back."""

from typing import NamedTuple

import numpy as np

from sb3_constraints.shield import tuning
from sb3_constraints.shield.model.dynamics import Dynamics, Feedback
from sb3_constraints.shield.model.regression import Summary
from sb3_constraints.shield.options import ShieldOptions
from sb3_constraints.shield.safe_set.constraints import SafeSet
from sb3_constraints.shield.spaces import ActionCodec


class Lookahead(NamedTuple):
    """Settings of the planner. h is checked at the knots, and a planned control is constant between two."""

    knots: np.ndarray  # (K,) steps ahead, from 1 to the horizon
    steerable: np.ndarray  # (p,) the first knot at which an action has had an effect on each h
    feedback: Feedback
    shares: np.ndarray  # (H,) the part of the action range that a plan may use at each step
    growth: np.ndarray  # (K, n, n) see planner.assess
    caps: np.ndarray  # (p,) the widest margin
    standoff: np.ndarray  # (2, K, p) the least and most distance kept even when the model has been right
    approach: np.ndarray  # (K,) see planner.assess
    units: np.ndarray  # (p,) amounts of each h that count as equal violations
    spread: np.ndarray  # (n,)
    pulses: np.ndarray  # (K, n, m) the line's effect of the first control on the observation


class _Loop:
    """The best linear model under the plan's feedback, with states in spreads and each h in depths."""

    def __init__(self, dynamics: Dynamics, summary: Summary, gradients: np.ndarray, length: int) -> None:
        history, spread = dynamics.history, summary.spread
        n, size = self.n, self.size = history.n, history.size
        self._history, self._gradients, self._length = history, gradients, length
        joint = history.linear_map(summary.slopes) * np.r_[spread, np.ones(len(history.neutral))] / spread[:, None]
        self.transition, self.influence = joint[:, :size], joint[:, size:]
        self.injection = history.injection() * spread[:n] / spread[:, None]
        rows, weight = gradients.reshape(-1, n), np.zeros((size, size))
        weight[:n, :n] = rows.T @ rows / len(gradients) + 1e-6 * np.eye(n)
        self.gain = _regulator(self.transition, self.influence, weight)
        self.closed = self.transition + self.influence @ self.gain

    def response(self, transition: np.ndarray, start: np.ndarray) -> np.ndarray:
        """How the observation answers to each column of ``start`` at each step ahead, ``(length, n, columns)``."""
        moves = np.empty((self._length, self.n, start.shape[1]))
        for step in range(self._length):
            moves[step], start = start[: self.n], _bounded(transition @ start, step)
        return moves

    def on_h(self, moves: np.ndarray) -> np.ndarray:
        """The size of the effect on each h, ``(length, p)``, of a response to each actuator."""
        return np.sqrt(np.square(self._gradients @ moves[:, None]).sum(axis=3).mean(axis=1))

    def pushed(self) -> np.ndarray:
        """The response to a lasting push of one full action, which feedback sees only in its effect."""
        first, n = self._history.first_control, self.n
        state, unseen = np.zeros((2, self.size, self.influence.shape[1]))
        moves = np.empty((self._length, n, state.shape[1]))
        for step in range(self._length):
            unseen = self.transition[:, first:] @ unseen[first:] + self.influence
            state = _bounded(self.closed @ state + self.injection @ unseen[:n], step)
            moves[step] = state[:n]
        return moves


def _bounded(moves: np.ndarray, step: int) -> np.ndarray:
    """Clipped now and then, so that an unstable model does not overflow."""
    return moves if step % 8 else moves.clip(-1e6, 1e6)


def choose_lookahead(
    dynamics: Dynamics,
    summary: Summary,
    constraint: SafeSet,
    actions: ActionCodec,
    options: ShieldOptions,
    rate: np.ndarray,
    known: np.ndarray,
    throttle: float = 1.0,
) -> Lookahead:
    """Derive the planner's settings from the best linear model and from h at some visited states.

    :param rate: the largest change of each control in one step
    :param known: the entries that are forecast
    :param throttle: the share of the action range that may be used
    """
    n, is_scaled = dynamics.history.n, options.margin == "scaled"
    spread = summary.spread[:n].copy()
    values, gradients = constraint.linearize(summary.anchors[:, :n].copy(), spread)
    depths = _depths(values, gradients * summary.step)
    gradients = gradients * spread / depths[:, None]
    exposure = np.square(gradients).mean(axis=0).T  # (n, p) from the variance of each entry to that of each h
    variances = np.square(summary.error / spread)
    loop = _Loop(
        dynamics, summary, gradients, max(options.horizon or 0, tuning.LONGEST_HORIZON) + 2 * tuning.CONTROL_LAGS
    )

    free = loop.response(loop.transition, loop.influence)
    pulses = loop.on_h(free)
    steps, errors = loop.on_h(free.cumsum(axis=0)), np.sqrt(variances @ exposure)
    longest = tuning.CONTROL_LAGS * bool(dynamics.history.keys)
    dead_times, delays = (_steps_until(share, steps, errors, longest) for share in (tuning.BEGUN, tuning.ARRIVED))
    effects = loop.on_h(loop.response(loop.closed, loop.influence))
    growth = np.square(loop.response(loop.closed, loop.injection)).cumsum(axis=0) * options.kappa**2 * is_scaled
    energy = np.square(effects).cumsum(axis=0)
    dead_time = int(dead_times.min())
    settled = 1 + int((energy < 0.99 * energy[-1]).sum(axis=0).max()) - dead_time  # steps that an action's effect takes
    trusted = _trusted_steps(np.sqrt(growth @ variances @ exposure), dynamics, summary, actions)
    rate = tuning.PLANNED_RATE * rate
    slew = int(min(1 / rate.min(), tuning.LONGEST_HORIZON))  # steps from no action to a full one
    settled, trusted = settled + 2 * slew, trusted + slew
    wanted = tuning.LONGEST_HORIZON if len(known) else 2 * settled + 4  # what is forecast may need a long run-up
    horizon = options.horizon or dead_time + max(min(wanted, trusted, tuning.LONGEST_HORIZON), 1)
    knots = _knots(horizon, dead_time)

    # 1 where an action's effect on h is late or goes on growing, as a force's on a position; 0 where it acts at once.
    inertia = np.maximum((pulses[1] / np.maximum(pulses[0], 1e-15) - 1.05) / 0.2, dead_times + slew / 2).clip(0.0, 1.0)
    # With inertia, momentum could carry a plan out just after its end, above all if the horizon is cut short.
    funnel = np.interp(settled / horizon, (0.5, 1.0), tuning.FUNNEL) * np.square((knots - 1) / horizon)
    standoff = np.tile(np.outer(funnel, inertia), (2, 1, 1))
    # A push acts until it is seen and the answer has arrived, and what must be estimated is seen later.
    windows = delays + 1 + (inertia > 0.5) * (1 + tuning.ESTIMATION_STEPS * bool(dynamics.history.keys))
    windows += round(options.headroom * slew)
    gain_error = min(tuning.GAIN_ERROR * options.headroom, 1.0)
    if is_scaled:
        room = _room_for_push(loop, delays, windows, knots)
        standoff[0] += options.headroom * np.hypot(room * np.sqrt(actions.size), tuning.CLEARANCE)
        standoff[0] = np.maximum(standoff[0], tuning.LEAST_STANDOFF)
        standoff[1] += options.headroom * tuning.CLEARANCE + tuning.APPROACH * gain_error * room

    shares = _plan_shares(knots, inertia.max(), options.headroom, bool(len(known)))
    trim = summary.trim.clip(actions.low, actions.high) if throttle == 1 else actions.neutral
    limits = plan_limits(np.array([actions.neutral, trim]), throttle * shares, actions)
    return Lookahead(
        knots=knots,
        steerable=np.searchsorted(knots, dead_times + 1).clip(max=len(knots) - 1),
        feedback=Feedback(np.ascontiguousarray(loop.gain / summary.spread), limits, actions.is_discrete, rate, known),
        shares=shares,
        growth=growth[knots - 1] * np.square(spread[:, None] / spread),
        caps=tuning.WIDEST_MARGIN * depths,
        standoff=np.minimum(standoff, tuning.WIDEST_STANDOFF) * depths,
        approach=np.maximum(tuning.CREEP ** (knots * windows.min()), gain_error / (1 + gain_error)),
        units=effects[:horizon].sum(axis=0).clip(1e-3, 1.0) * depths,
        spread=spread,
        pulses=free[knots - 1] * spread[:, None],
    )


def _depths(values: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """From h at the anchors, and from how much a typical step of each entry moves it there."""
    depths = np.sqrt(np.square(values).mean(axis=0))
    # Among many obstacles, the system is far from each on average, but never that far from all at once.
    room = (np.abs(values) / np.where(depths > 0, depths, 1.0)).min(axis=1).max()
    depths = np.maximum(depths * min(1.0, room), np.sqrt(np.square(moves).sum(axis=2).mean(axis=0)))
    return np.where(depths > 0, depths, 1.0)


def _steps_until(share: float, step_response: np.ndarray, errors: np.ndarray, longest: int) -> np.ndarray:
    """For each h, the steps before a full action has moved it by this share of its later effect, beyond the noise."""
    imagined = tuning.NOTICEABLE * errors + share * step_response[longest]
    return (np.maximum.accumulate(step_response[:longest]) < imagined).sum(axis=0)


def _room_for_push(loop: _Loop, delays: np.ndarray, windows: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """How far a push of one full action that lasts ``windows`` steps, carries each h: ``(K, p)``."""
    pushed = loop.pushed()
    room = np.zeros((len(pushed), len(windows)))
    for window in set(windows.tolist()):
        ended = np.concatenate([0 * pushed[:window], pushed[:-window]])
        room[:, windows == window] = np.maximum.accumulate(loop.on_h(pushed - ended))[:, windows == window]
    # A push need not wait in the actuators' queue, so it may come a dead time sooner than an action would.
    steps = np.maximum(knots[:, None], windows) - 1 + delays
    return np.take_along_axis(room, steps.clip(max=len(room) - 1), axis=0)


def _regulator(transition: np.ndarray, influence: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The gain of an LQR over 128 steps, which exists even where some state cannot be controlled. By doubling."""
    power, reach, cost = transition, influence @ influence.T / tuning.EFFORT, weight
    for _ in range(7):
        carried, spread = np.hsplit(np.linalg.solve(np.eye(len(cost)) + reach @ cost, np.hstack([power, reach])), 2)
        added = power.T @ cost @ carried
        if not 1e-9 < np.abs(added).max() < 1e10:
            break
        power, reach, cost = power @ carried, reach + power @ spread @ power.T, cost + (added + added.T) / 2
    pull = influence.T @ cost
    return -np.linalg.solve(tuning.EFFORT * np.eye(len(pull)) + pull @ influence, pull @ transition)


def _trusted_steps(margins: np.ndarray, dynamics: Dynamics, summary: Summary, actions: ActionCodec) -> int:
    """How far the model predicts well: until margins get wide, or errors blow up at its least stable anchor."""
    history = dynamics.history
    states = summary.anchors[:: 1 + history.size // 16 + history.size**2 // 500].copy()
    controls, offset = np.tile(actions.neutral, (len(states), 1)), np.zeros((len(history.actuators) + 1, history.n))
    slopes = dynamics.jacobians(states, controls, offset, np.arange(len(states)))
    first = history.first_control
    maps = [history.linear_map(slope - np.eye(*slope.shape))[:first, :first] for slope in slopes]
    stable = np.log(tuning.LARGEST_GROWTH) / np.log(max(np.abs(np.linalg.eigvals(maps)).max(), 1.01))
    accurate = (margins.max(axis=1) < tuning.WIDEST_MARGIN).sum()
    return int(max(min(accurate, stable), tuning.USEFUL_HORIZON))


def _knots(horizon: int, dead_time: int) -> np.ndarray:
    """Ever wider gaps, so that a long horizon costs little. They start again from one step at the dead time."""
    knots = [1]
    while (last := knots[-1]) < horizon:
        gap = (
            round((tuning.KNOT_RATIO - 1) * (last - dead_time)) if last > dead_time else min(last, dead_time + 1 - last)
        )
        knots.append(min(horizon, last + max(gap, 1)))
    return np.array(knots, dtype=np.int64)


def _plan_shares(knots: np.ndarray, inertia: float, headroom: float, has_deadlines: bool) -> np.ndarray:
    """The first step may use the whole range. With inertia, braking takes the whole horizon, as does its reserve."""
    starts = np.r_[0, knots][np.searchsorted(knots, np.arange(knots[-1]), side="right")]
    # A reserve that grew as a deadline came nearer would undo the plan that was made for it.
    direct = np.full(2, np.mean(tuning.RESERVE_IF_DIRECT)) if has_deadlines else np.array(tuning.RESERVE_IF_DIRECT)
    reserves = inertia * np.array(tuning.RESERVE_IF_INERT) + (1 - inertia) * direct
    reserves = (
        reserves * (tuning.STEADY_RESERVE + (1 - tuning.STEADY_RESERVE) * headroom / ShieldOptions.headroom)
    ).clip(max=0.8)
    shares = 1 - np.interp(starts / knots[-1], (0.15, 0.6), reserves)
    shares[0] = 1.0
    return shares


def plan_limits(centres: np.ndarray, shares: np.ndarray, actions: ActionCodec) -> np.ndarray:
    """The lowest and highest control at each step, ``(H, 2, m)``: its share of the way out from these controls."""
    share = shares[:, None]
    low = (1 - share) * centres.min(axis=0) + share * actions.low
    high = (1 - share) * (actions.high if actions.is_discrete else centres.max(axis=0)) + share * actions.high
    return np.stack([low, high], axis=1)
