"""An adapter for a model that the user gives."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_constraints.core.errors import InputError
from sb3_constraints.networks.kernels import Array
from sb3_constraints.shield.differences import difference_steps, forward_differences
from sb3_constraints.shield.model.dynamics import Dynamics, Feedback, follow_plan
from sb3_constraints.shield.model.history import History, Layout
from sb3_constraints.shield.model.regression import Regression
from sb3_constraints.shield.spaces import ActionCodec, ObservationCodec


class GivenDynamics(Dynamics):
    """A user's ``model(obs, action) -> next_obs``, differentiated numerically.

    :param model: the function
    :param observations: the observation space
    :param actions: the action space
    """

    def __init__(self, model: Callable[[Any, Any], Any], observations: ObservationCodec, actions: ActionCodec) -> None:
        self._model, self._observations, self._actions = model, observations, actions
        self.history = History(observations.size, actions.neutral, Layout())

    def imagine(self, state: np.ndarray, rng: np.random.Generator) -> list[Array]:
        """Short random runs of the model from ``state``, which stand in for data before there is any."""
        states, runs = np.tile(state, (16, 1)), []
        for _ in range(8):
            controls = self._actions.sample(len(states), rng)
            runs.append((states, controls, following := self.predict(states, controls)))
            states = following
        return [np.vstack(part) for part in zip(*runs)]

    def fit(self, states: Array, controls: Array, following: Array, steps: int, rng: np.random.Generator) -> None:
        if len(states) < 64:
            return
        rows = rng.integers(len(states), size=256 + 2 * self._observations.size)
        real = Regression(states[rows], controls[rows], following[rows])
        error = real.size_of(real.states + real.changes - self.predict(real.states, real.controls))
        # Random controls show their effect whatever the policy did.
        controls = self._actions.sample(len(real.states), rng)
        summary = Regression(real.states, controls, self.predict(real.states, controls)).summarize(self.history, error)
        self.summary = summary._replace(coverage=0 * summary.coverage)  # the user vouches for all states

    def _call(self, obs: Any, action: Any) -> np.ndarray:
        following = self._model(obs, action)
        try:
            state = self._observations.encode(following, 1)[0]
        except ValueError as error:
            raise InputError(f"The shield's model must return the next observation. {error}") from None
        if not np.isfinite(state).all():
            raise InputError(f"The shield's model returned {following} for {obs} and {action}. It must be finite.")
        return state

    def predict(self, states: np.ndarray, controls: np.ndarray) -> np.ndarray:
        actions = self._actions
        following = np.zeros(states.shape)
        for row, control in enumerate(controls):
            if actions.is_discrete:  # a plan may mix the choices
                choices = [(control[index], actions.start + index) for index in np.flatnonzero(control)]
            else:
                choices = [(1.0, (actions.centre + actions.half_range * control).reshape(actions.space.shape or ()))]
            for share, action in choices:
                (obs,) = self._observations.decode(states[row : row + 1].copy())
                following[row] += share * self._call(obs, action)
        return following

    def roll_out(self, offsets: np.ndarray, feedback: Feedback, states: np.ndarray, controls: np.ndarray) -> None:
        gain, limits, mixture, rate, known = feedback
        for step in range(controls.shape[1]):
            predicted = self.predict(states[:, step], controls[:, step])
            for env, following in enumerate(predicted):
                following += controls[env, step] @ offsets[env, :-1] + offsets[env, -1]
                following[known] = states[env, step + 1, known]
                if step + 1 < controls.shape[1]:
                    last, control = controls[env, step], controls[env, step + 1]
                    follow_plan(following, states[env, step + 1], last, gain, limits[step + 1], mixture, rate, control)
            states[:, step + 1] = predicted

    def jacobians(self, states: np.ndarray, controls: np.ndarray, offset: np.ndarray, steps: np.ndarray) -> np.ndarray:
        n = states.shape[1]
        spread = self.summary.spread if self.summary else np.ones(n)

        def predict(points: np.ndarray) -> np.ndarray:
            return self.predict(points[:, :n], points[:, n:])

        slopes = np.empty((len(steps), n, n + controls.shape[1]))
        for knot, step in enumerate(steps):
            # Step inwards: a model that clips its action would show no slope outside the bounds.
            inwards = np.where(controls[step] > 0, -1.0, 1.0)
            point = np.r_[states[step], controls[step]][None]
            slopes[knot] = forward_differences(predict, point, difference_steps(np.r_[spread, inwards]))[1][0]
        slopes[:, :, n:] += offset[:-1].T
        return slopes
