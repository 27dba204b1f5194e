"""Learning under constraints on the action, beside hand-written policies, and the time of one projection."""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy.optimize import minimize
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.shield.action_tasks import ASSETS, TASKS, House, play, thermostat
from benchmarks.shield.episodes import frozen
from benchmarks.shield.learning import N_ENVS
from benchmarks.shield.speed import timed
from benchmarks.shield.systems import SYSTEMS
from sb3_constraints import (
    ActionRate,
    ActionSum,
    LagrangianPPO,
    LagrangianSAC,
    ResidualShieldWrapper,
    Shield,
    VecResidualShield,
)
from sb3_constraints.core.errors import ConstraintWarning

EPISODES = 100
LEARNERS = {
    "PPO": partial(LagrangianPPO, n_steps=192, gae_lambda=0.9, policy_kwargs={"log_std_init": -0.7}),
    "SAC": partial(LagrangianSAC, policy_kwargs={"net_arch": [64, 64]}),
}


class _Counted(gym.Wrapper):
    broken = unsafe = 0

    def reset(self, **kwargs: Any) -> Any:
        self._was_unsafe = False
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        is_unsafe = self._was_unsafe or bool(outcome[4].get("unsafe"))
        self.broken, self.unsafe = self.broken + int(outcome[4]["broken"]), self.unsafe + is_unsafe - self._was_unsafe
        self._was_unsafe = is_unsafe
        return outcome


def train(name: str, seed: int) -> dict[str, Any]:
    """Learn from scratch behind the shield, and then run the deterministic policy behind the frozen shield."""
    warnings.simplefilter("ignore", ConstraintWarning)
    task = TASKS[name]
    envs = DummyVecEnv([lambda: _Counted(task.make())] * N_ENVS)
    shielded = VecResidualShield(envs, task.constraint, **task.options)
    venv = VecNormalize(shielded, gamma=task.settings["gamma"], norm_reward=task.learner == "PPO")
    model = LEARNERS[task.learner]("MlpPolicy", venv, seed=seed, **{"cost_limit": {}} | task.settings)
    model.learn(task.steps)
    env = frozen(task.make(), shielded.shield.get_state())
    figures = play(env, lambda obs: model.predict(venv.normalize_obs(obs), deterministic=True)[0], EPISODES)
    figures["broken"] += sum(venv.get_attr("broken"))
    return {
        **figures,
        "training": f"{task.learner}, {task.steps:,} steps",
        "unsafe_while_learning": sum(venv.get_attr("unsafe")),
    }


def _best_thermostat() -> Callable[[np.ndarray], np.ndarray]:
    """Of 30 settings, the cheapest that is cold on at most 1% of the very days on which it is judged."""
    policies = [partial(thermostat, lead=a, margin=b) for a, b in product((12, 16, 20, 24, 28), np.r_[0.2:1.3:0.2])]
    policies.sort(key=lambda policy: -play(House(), policy, 4)["return"])
    return next(each for each in policies if all(play(House(), each, n)["unsafe"] <= 0.01 for n in (20, EPISODES)))


def by_hand(name: str) -> dict[str, float]:
    """The weights that are best for one step, a scripted reach, and a thermostat."""
    task = TASKS[name]
    if name == "House":
        return play(House(), _best_thermostat(), EPISODES)
    if name == "Robot":
        rng, env = np.random.default_rng(0), ResidualShieldWrapper(task.make(), task.constraint[:1])
        return play(env, lambda obs: np.float32(SYSTEMS["Reacher"].safe(obs, rng)), EPISODES)
    env = ResidualShieldWrapper(task.make(), task.constraint)
    # The shield's projection of half the means is that optimum. The shift keeps the largest within the bounds.
    halves = lambda obs: (obs[:ASSETS] + 0.5 * (np.arange(ASSETS) < 3)) / 2  # noqa: E731
    return play(env, lambda obs: np.float32(halves(obs) + 1 - halves(obs).max()).clip(0, 1), EPISODES)


def projection(size: int, kind: str) -> dict[str, float]:
    """Median microseconds of ``filter`` and ``observe`` for weights that sum to 1, and of SLSQP on the same ones."""
    rng, sectors = np.random.default_rng(0), np.arange(size) % 5 == np.arange(3)[:, None]
    caps, rate = np.array([0.1, 0.15, 0.25]), np.inf
    constraint: list[Any] = [ActionSum(1, 1)]
    if kind == "function":
        constraint.append(lambda obs, action: sectors @ action - caps)
    else:
        rate = 2 / size
        constraint += [ActionRate(rate), *map(partial(ActionSum, None), caps, sectors)]
    shield = Shield(spaces.Discrete(1), spaces.Box(0, 1, (size,)), constraint)
    rules = [
        {"type": "eq", "fun": lambda x: x.sum() - 1, "jac": np.ones_like},
        {"type": "ineq", "fun": lambda x: caps - sectors @ x, "jac": lambda x: -1.0 * sectors},
    ]

    def ours(proposal: np.ndarray) -> np.ndarray:
        shield.observe(0, action := shield.filter(0, proposal).action, 0)
        return action

    def slsqp(proposal: np.ndarray, previous: np.ndarray) -> np.ndarray:
        bounds = np.c_[previous - rate, previous + rate].clip(0, 1)
        cost = lambda x: (0.5 * np.square(x - proposal).sum(), x - proposal)  # noqa: E731
        return minimize(cost, previous, jac=True, method="SLSQP", bounds=bounds, constraints=rules, tol=1e-9).x

    previous, times, gap = ours(np.zeros(size, np.float32)), {"ours": [], "slsqp": []}, 0.0
    for _ in range(10 if size < 100 else 1):  # in blocks, so that neither finds its code evicted by the other
        for proposal in np.float32(rng.random((30, size))):
            before, (duration, previous) = previous, timed(partial(ours, proposal))
            times["ours"].append(duration)
        duration, expected = timed(partial(slsqp, proposal.astype(float), before.astype(float)))
        times["slsqp"].append(duration)
        gap = max(gap, float(np.abs(expected - previous).max()))
    return {**{key: float(np.median(values)) for key, values in times.items()}, "largest_difference": gap}
