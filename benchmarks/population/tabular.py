"""Random tabular problems, whose optimum under a limit a linear program gives."""

import gymnasium as gym
import numpy as np
import torch
from scipy.optimize import linprog

from population.tasks import Task
from sb3_constraints import Limit

STATES, ACTIONS, END = 20, 4, 0.05  # END is each step's chance of ending the episode


class Tabular(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(STATES), gym.spaces.Discrete(ACTIONS)

    def __init__(self, seed):
        random = np.random.default_rng(seed)
        self.moves = random.dirichlet(np.full(STATES, 0.2), (STATES, ACTIONS))
        gains = random.random((STATES, ACTIONS))
        # Each problem has its own units, and what pays more tends to cost more.
        self.rewards, self.costs = 10 ** random.uniform(-2, 2, (2, 1, 1)) * [gains, gains + random.random(gains.shape)]
        self._thresholds = self.moves.cumsum(-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(STATES))
        return self.state, {}

    def step(self, action):
        at, (move, end) = (self.state, action), self.np_random.random(2).tolist()
        self.state = min(int(self._thresholds[at].searchsorted(move)), STATES - 1)
        return self.state, float(self.rewards[at]), end < END, False, {"cost": float(self.costs[at])}

    def totals(self, policy):
        """The exact mean return and cost of a ``(states, actions)`` table of probabilities."""
        flow = (1 - END) * np.einsum("sa,sat->ts", policy, self.moves)
        visits = np.linalg.solve(np.eye(STATES) - flow, np.full(STATES, 1 / STATES))[:, None] * policy
        return float((visits * self.rewards).sum()), float((visits * self.costs).sum())

    def best(self, gains, limit=1e12):
        """The return and cost of the policy that gains most within the limit. The variables are the visits."""
        balance = np.eye(STATES).repeat(ACTIONS, 1) - (1 - END) * self.moves.reshape(-1, STATES).T
        visits = linprog(-gains.ravel(), [self.costs.ravel()], [limit], balance, np.full(STATES, 1 / STATES)).x
        return float(visits @ self.rewards.ravel()), float(visits @ self.costs.ravel())


def exact_totals(model, problem, deterministic):
    with torch.no_grad():
        policy = model.policy.get_distribution(torch.arange(STATES)).distribution.probs.numpy()
    return problem.totals(np.eye(ACTIONS)[policy.argmax(1)] if deterministic else policy)


def task(seed):
    """The limit lies halfway between the least cost and that of the best unconstrained policy."""
    problem = Tabular(seed)
    limit = (problem.best(-problem.costs)[1] + problem.best(problem.rewards)[1]) / 2
    known = {"optimum": problem.best(problem.rewards, limit)[0]}
    return Task(lambda: Tabular(seed), {"cost": Limit(limit)}, "tight", 200_000, tabular=known)
