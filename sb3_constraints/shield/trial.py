"""Whether a learned boundary is seen to prevent violations. One that is not only gets in a learner's way."""

import numpy as np

from sb3_constraints.shield import tuning


class Trial:
    """Compares each stretch of training behind the shield with the last one in which the policy was left alone.

    A stretch ends after a number of violating episodes. If those were most of its episodes, and violations were not
    many times rarer than without the shield, the shield stands down. It tries again after ever longer stretches.

    :param gain: how many times rarer they must be
    :param n_envs: number of systems
    """

    def __init__(self, gain: float, n_envs: int) -> None:
        self._gain, self._n_envs = gain, n_envs
        self.is_suspended, self._failures = False, 0
        self._was_active, self._unshielded_rate = False, 0.0
        self._violating: set[int] = set()  # the envs whose present episode has violated
        self._begin_stretch()

    def _begin_stretch(self) -> None:
        self._steps = self._violations = self._bad_episodes = 0
        self._episodes = self._n_envs

    def begin_episode(self, env: int, counts: bool) -> None:
        """``counts`` is false for an episode that is not part of training."""
        self._episodes += counts
        self._violating.discard(env)

    def record(self, violations: list[bool], is_active: bool) -> None:
        """Add one step of all envs."""
        if is_active and not self._was_active and self._violations:
            self._unshielded_rate = self._violations / self._steps
        if is_active != self._was_active:
            self._was_active = is_active
            self._begin_stretch()
        self._steps += len(violations)
        if not any(violations):
            return
        violating = {env for env, violation in enumerate(violations) if violation}
        self._violations += len(violating)
        self._bad_episodes += len(violating - self._violating)
        self._violating |= violating
        length = max(tuning.TRIAL_EPISODES, 2 * self._n_envs)
        if self.is_suspended:
            self.is_suspended = self._bad_episodes < length * tuning.TRIAL_BACKOFF**self._failures
        elif is_active and self._bad_episodes >= length:
            is_rarer = self._gain * self._violations <= self._unshielded_rate * self._steps
            self.is_suspended = not is_rarer and 2 * self._bad_episodes > self._episodes
            self._failures += self.is_suspended
            self._begin_stretch()

    def get_array(self) -> np.ndarray:
        counts = self._steps, self._violations, self._bad_episodes, self._episodes
        return np.array([self._unshielded_rate, self.is_suspended, self._was_active, self._failures, *counts])

    def set_array(self, array: np.ndarray) -> None:
        self._unshielded_rate, self.is_suspended, self._was_active = float(array[0]), bool(array[1]), bool(array[2])
        self._failures, self._steps, self._violations, self._bad_episodes, self._episodes = map(int, array[3:])
