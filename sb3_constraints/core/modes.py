"""What a limit bounds. Each mode is one class here, and one entry in ``MODES``."""

from collections.abc import Sequence

import numpy as np

from sb3_constraints.core.shaping import accumulate


class CostMode:
    """``"sum"``: the sum over an episode's steps. The other modes override what differs."""

    grows_with_length = True  # in proportion, so the default rule guards against ending episodes early
    needs_episode_ends = True
    is_probability = False  # an episode costs 0 or 1

    def step_costs(self, costs: np.ndarray, starts: np.ndarray, ends: np.ndarray, so_far: np.ndarray) -> np.ndarray:
        """The part of the episode's cost that each step adds. λ is charged for it at that step.

        :param costs: ``(steps, envs)``, as the env reported them
        :param starts: ``(steps, envs)``, true on an episode's first step
        :param ends: ``(steps, envs)``, true on an episode's last step
        :param so_far: ``(envs,)``, the sum of what earlier calls returned for the episode under way; 0 for a new one
        """
        return costs

    def episode_costs(self, totals: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Each episode's cost, from the sum of its step costs."""
        return totals

    def penalised(self, step_costs: np.ndarray, limit: float) -> np.ndarray:
        """What λ multiplies."""
        return step_costs

    def combine(self, frames: Sequence[float]) -> float:
        """The cost of a step that held its action for several frames, from theirs."""
        return sum(frames)


class Mean(CostMode):
    """The mean over an episode's steps."""

    grows_with_length = needs_episode_ends = False

    def episode_costs(self, totals: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return totals / lengths

    def penalised(self, step_costs: np.ndarray, limit: float) -> np.ndarray:
        # A mean is within its limit when the steps' excesses sum to zero, however long the episode.
        return step_costs - limit

    def combine(self, frames: Sequence[float]) -> float:
        return sum(frames) / len(frames)


class Terminal(CostMode):
    """The cost of an episode's last step."""

    grows_with_length = False

    def step_costs(self, costs: np.ndarray, starts: np.ndarray, ends: np.ndarray, so_far: np.ndarray) -> np.ndarray:
        return costs * ends

    def combine(self, frames: Sequence[float]) -> float:
        return frames[-1]


class Probability(CostMode):
    """1 if any step has a positive cost, counted at the first such step."""

    grows_with_length, is_probability = False, True

    def step_costs(self, costs: np.ndarray, starts: np.ndarray, ends: np.ndarray, so_far: np.ndarray) -> np.ndarray:
        costly = (costs > 0).astype(float)
        return costly * (accumulate(np.add, costly, starts, so_far) == 1)

    def combine(self, frames: Sequence[float]) -> float:
        return float(max(frames) > 0)


class Max(CostMode):
    """The largest cost of any step. Each step counts what it adds to the peak so far."""

    grows_with_length = False

    def step_costs(self, costs: np.ndarray, starts: np.ndarray, ends: np.ndarray, so_far: np.ndarray) -> np.ndarray:
        peaks = accumulate(np.maximum, costs, starts, so_far)
        return peaks - np.vstack([so_far, peaks[:-1]]) * ~starts

    def combine(self, frames: Sequence[float]) -> float:
        return max(frames)


MODES = {"sum": CostMode(), "mean": Mean(), "terminal": Terminal(), "probability": Probability(), "max": Max()}
