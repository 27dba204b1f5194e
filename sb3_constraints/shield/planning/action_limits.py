"""Constraints on the action, as they bind the backup plan of one env at a time."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from sb3_constraints.shield import tuning
from sb3_constraints.shield.action_set.admissible import ActionSet, BoxSet, ChoiceSet
from sb3_constraints.shield.planning.lookahead import Lookahead, plan_limits
from sb3_constraints.shield.planning.projection import ActionRows, blends_of
from sb3_constraints.shield.spaces import ActionCodec, ObservationCodec


class ActionLimits(ABC):
    """Functions are evaluated on the plan's predicted observations, at both ends of each stretch between knots.

    :param lookahead: the planner's settings
    :param observations: the observation space
    :param actions: the action space
    """

    def __init__(self, lookahead: Lookahead, observations: ObservationCodec, actions: ActionCodec) -> None:
        self._lookahead, self._observations, self._actions = lookahead, observations, actions
        self.limits = lookahead.feedback.limits.copy()  # the lowest and highest control at each step
        knots = lookahead.knots
        self._segments = np.searchsorted(knots, np.arange(knots[-1]), side="right")
        self._steps = np.unique(np.r_[0, knots[:-1], knots - 1])

    def _predicted(self, states: np.ndarray) -> Any:
        codec = self._observations
        return codec.decode(states[self._steps, : codec.size].clip(codec.low, codec.high))

    @abstractmethod
    def begin(self, env: int, obs: Any, asked: np.ndarray) -> None:
        """Turn to this env, whose policy asked for this control."""

    @abstractmethod
    def excess(self, states: np.ndarray, controls: np.ndarray) -> tuple[float, float]:
        """By how much a plan's later controls break the constraints: with their reserve, and without."""

    @abstractmethod
    def rows(self, states: np.ndarray, controls: np.ndarray) -> ActionRows | None:
        """What the quadratic program needs beyond ``limits``."""

    @abstractmethod
    def admit_first(self, controls: np.ndarray) -> None:
        """Make the first control of a solved plan exactly admissible."""


class BoxLimits(ActionLimits):
    """A plan ramps within the rate, and keeps its reserve against the other constraints as against the bounds."""

    def __init__(self, action_set: BoxSet, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._set, knots, m = action_set, self._lookahead.knots, self._actions.size
        count, blends = len(knots), blends_of(self._lookahead)[self._steps, None]
        self._slack_of = np.eye(count)[self._segments[self._steps]]
        self._mixes = blends * self._slack_of + (1 - blends) * np.roll(self._slack_of, -1, axis=1)
        rates = np.outer(np.diff(knots), self._lookahead.feedback.rate).ravel()
        self._ramps = np.kron(np.diff(np.eye(count), axis=0), np.eye(m))[np.isfinite(rates)]
        self._ramp_bounds = np.outer([-1, 1], rates[np.isfinite(rates)])
        self._reserves = 1 - self._lookahead.shares[self._steps, None]
        self._slews = np.arange(knots[-1])[:, None] * self._lookahead.feedback.rate.clip(max=4.0)
        rows, bounds = np.vstack([action_set.rows, -action_set.rows]), np.r_[action_set.upper, -action_set.lower]
        self._sum_rows = np.tile(rows[np.isfinite(bounds)], (len(self._steps), 1, 1))
        self._sum_bounds = np.tile(bounds[np.isfinite(bounds)], (len(self._steps), 1))
        self._has_rows = bool(len(action_set.rows) or action_set.functions)

    def begin(self, env: int, obs: Any, asked: np.ndarray) -> None:
        self._env, self._obs, actions, limits = env, obs, self._actions, self.limits
        self._asked = np.where(np.isfinite(asked), asked, actions.neutral).clip(actions.low, actions.high)
        limits[:] = self._lookahead.feedback.limits
        if self._has_rows:
            self._rest = self._set.at_rest(obs)
            around = plan_limits(actions.encode(self._rest, 1), self._lookahead.shares, actions)
            limits[:, 0], limits[:, 1] = np.minimum(limits, around)[:, 0], np.maximum(limits, around)[:, 1]
        if self._set.has_rate:
            previous, rate = actions.encode(self._set.previous[env], 1)[0], self._set.rate / actions.half_range
            low, high = np.maximum(previous - rate, actions.low), np.minimum(previous + rate, actions.high)
            # The reserve applies once the control has had time to get there.
            limits[:, 0] = np.minimum(limits[:, 0], low + self._slews)
            limits[:, 1] = np.maximum(limits[:, 1], high - self._slews)
            limits[0] = low, high

    def _linearize(self, states: np.ndarray, controls: np.ndarray) -> tuple[np.ndarray, ...]:
        """``rows @ control ≤ bounds`` at each checked step, with rows of length 1, and the bounds less the reserve."""
        actions, action_set = self._actions, self._set
        rows, bounds = self._sum_rows, self._sum_bounds
        if action_set.functions:
            points = actions.centre + actions.half_range * controls[self._steps]
            tangents, upper = action_set.linearize(self._predicted(states), points)
            rows, bounds = np.concatenate((rows, tangents), axis=1), np.concatenate((bounds, upper), axis=1)
        room, lengths = (bounds - rows @ self._rest).clip(0), np.linalg.norm(rows * actions.half_range, axis=2)
        inverse = (lengths > 0) / (lengths + 1e-300)
        bounds = (bounds - rows @ actions.centre) * inverse
        rows, reserved = rows * actions.half_range * inverse[:, :, None], bounds - self._reserves * room * inverse
        if action_set.has_rate:  # here too the reserve waits for the ramp
            (low, high), slews = self.limits[0], self._slews[self._steps, None]
            reach = (np.maximum(rows * low, rows * high) - np.abs(rows) * slews).sum(axis=2)
            reserved = np.maximum(reserved, np.minimum(reach, bounds))
        return rows, bounds, reserved

    def excess(self, states: np.ndarray, controls: np.ndarray) -> tuple[float, float]:
        if not self._has_rows or len(controls) == 1:
            return -np.inf, -np.inf
        rows, bounds, reserved = self._linearize(states, controls)
        values = (rows @ controls[self._steps, :, None])[:, :, 0] - tuning.ACTION_TOLERANCE
        return float((values - reserved)[1:].max()), float((values - bounds)[1:].max())

    def rows(self, states: np.ndarray, controls: np.ndarray) -> ActionRows:
        no_slacks = np.zeros((len(self._ramps), self._slack_of.shape[1]))
        if not self._has_rows:
            return ActionRows(self._ramps, no_slacks, self._ramp_bounds, self._asked)
        rows, _, reserved = self._linearize(states, controls)
        spread = (self._mixes[:, None, :, None] * rows[:, :, None]).reshape(reserved.size, -1)
        return ActionRows(
            np.vstack([self._ramps, spread]),
            np.vstack([no_slacks, -self._slack_of.repeat(rows.shape[1], axis=0)]),
            np.hstack([self._ramp_bounds, [np.full(reserved.size, -np.inf), reserved.ravel()]]),
            self._asked,
        )

    def admit_first(self, controls: np.ndarray) -> None:
        if self._set.functions:  # the program saw only their tangents
            action = self._actions.decode(controls[0])
            if (admitted := self._set.admit(self._env, self._obs, action).action) is not action:
                controls[0] = self._actions.encode(admitted, 1)[0]


class ChoiceLimits(ActionLimits):
    """A plan mixes only those choices that are allowed at that step, and that the rate can have reached by then."""

    def __init__(self, action_set: ChoiceSet, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._set, knots = action_set, self._lookahead.knots
        self._firsts, self._lasts = np.searchsorted(self._steps, [np.r_[0, knots[:-1]], knots - 1])
        self._reach = np.r_[1, knots[:-1]][:, None] * action_set.rate

    def begin(self, env: int, obs: Any, asked: np.ndarray) -> None:
        self.limits[:] = self._lookahead.feedback.limits

    def excess(self, states: np.ndarray, controls: np.ndarray) -> tuple[float, float]:
        """It also narrows ``limits`` to what is allowed along this plan, for the next one."""
        excess = np.array([self._set.excess(obs, self._set.functions) for obs in self._predicted(states)])
        excess = np.maximum(excess[self._firsts], excess[self._lasts])
        excess[np.abs(np.arange(self._actions.size) - controls[0].argmax()) > self._reach] = np.inf
        allowed = (excess == excess.min(axis=1, keepdims=True))[self._segments[1:]]
        reserves = self._lookahead.feedback.limits[1:, 0].sum(axis=1, keepdims=True)
        self.limits[1:, 0], self.limits[1:, 1] = reserves * allowed / allowed.sum(axis=1, keepdims=True), allowed
        forbidden = float((controls[1:] * ~allowed).max(initial=0.0)) - tuning.ACTION_TOLERANCE
        return forbidden, forbidden

    def rows(self, states: np.ndarray, controls: np.ndarray) -> None:
        self.excess(states, controls)

    def admit_first(self, controls: np.ndarray) -> None:
        pass


def build_action_limits(action_set: ActionSet, *arguments: Any) -> ActionLimits:
    """The kind that suits the set. The further arguments are those of :class:`ActionLimits`."""
    if isinstance(action_set, ChoiceSet):
        return ChoiceLimits(action_set, *arguments)
    assert isinstance(action_set, BoxSet)
    return BoxLimits(action_set, *arguments)
