"""Compiles or loads every kernel when a shield is built, so that no step of an episode waits for one."""

from functools import cache

import numpy as np
from gymnasium import spaces

from sb3_constraints.shield.model.dynamics import follow_plan
from sb3_constraints.shield.model.forecast import NO_ENTRIES
from sb3_constraints.shield.model.history import History, Layout
from sb3_constraints.shield.model.learned import LearnedDynamics
from sb3_constraints.shield.model.residual import Residuals
from sb3_constraints.shield.options import ShieldOptions
from sb3_constraints.shield.planning.lookahead import choose_lookahead
from sb3_constraints.shield.planning.planner import Planner
from sb3_constraints.shield.safe_set.constraints import GivenConstraint
from sb3_constraints.shield.spaces import ActionCodec, ObservationCodec


@cache
def compile_kernels() -> None:
    """Fit, correct and track a toy system once."""
    box, rng, options = spaces.Box(-1.0, 1.0, (1,)), np.random.default_rng(0), ShieldOptions(horizon=3)
    actions, constraint = ActionCodec(box), GivenConstraint({0: (None, 0.5)}, ObservationCodec(box))
    dynamics = LearnedDynamics(History(1, actions.neutral, Layout(controls=1)))
    controls = actions.sample(16, rng)
    following = controls.cumsum(axis=0)
    states, ages = dynamics.history.replay(np.r_[[[0.0]], following[:-1]], controls, following)
    dynamics.fit(states, controls, following, 0, rng)
    summary = dynamics.summary
    assert summary is not None
    residuals = Residuals(dynamics, states[:1], ages[:1], options)
    residuals.use_fit()
    residuals.update(following[:1], controls[:1], following[1:2], [slice(0, 1)])
    lookahead = choose_lookahead(dynamics, summary, constraint, actions, options, np.full(1, np.inf), NO_ENTRIES)
    planner = Planner(dynamics, summary, constraint, residuals, lookahead, actions, options)
    planner.decide(slice(0, 1), np.ones((1, 2)), np.ones((1, 1)), None)
    gain, limits, _, rate, _ = lookahead.feedback
    follow_plan(states[0], states[1], controls[0], gain, limits[0], False, rate, controls[1])  # as a given model does
