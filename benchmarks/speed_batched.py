"""What counting costs takes of a `learn()` call on Gymnasium's batched CartPole. `speed.py` runs it."""

import time
from collections import Counter
from contextlib import contextmanager

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnvWrapper
from tables import publish
from timing import ROUNDS, measure

from sb3_constraints import LagrangianPPO, VecCostWrapper
from sb3_constraints.core.constraint_set import ConstraintSet

STEPS_A_ROLLOUT, ROLLOUTS = 24, 4
seconds = Counter()


@contextmanager
def timed(part):
    start = time.process_time()
    yield
    seconds[part] += time.process_time() - start


class TimedStep(VecEnvWrapper):
    def __init__(self, venv, part):
        super().__init__(venv)
        self.part = part

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        with timed(self.part):
            return self.venv.step_wait()


class TimedConstraints(ConstraintSet):
    def record(self, *arguments):
        with timed("accounting"):
            super().record(*arguments)

    def update(self, *arguments):
        with timed("accounting"):
            return super().update(*arguments)


class TimedPPO(LagrangianPPO):
    def _setup_model(self):
        self.constraints = TimedConstraints()
        super()._setup_model()

    def _reshape(self, rollout):
        with timed("advantages"):
            super()._reshape(rollout)


def shares(n_envs):
    """For each round, the steps a second and the seconds of each part as a share of the whole."""
    simulator = TimedStep(VecCostWrapper(gym.make_vec("CartPole-v1", n_envs)).venv, "simulator")
    env = TimedStep(VecCostWrapper(simulator, lambda obs, actions, infos: np.abs(obs[:, 0]) > 0.05), "wrapped")
    steps = n_envs * STEPS_A_ROLLOUT
    model = TimedPPO("MlpPolicy", env, n_steps=STEPS_A_ROLLOUT, batch_size=steps // 4, n_epochs=5, cost_limit=1, seed=0)
    rounds = []
    for _ in range(ROUNDS + 1):
        seconds.clear()
        with timed("all"):
            model.learn(ROLLOUTS * steps, reset_num_timesteps=False)
        accounting = seconds["wrapped"] - seconds["simulator"] + seconds["accounting"]
        parts = (accounting, seconds["advantages"], seconds["simulator"])
        rounds.append([round(value / seconds["all"], 4) for value in (ROLLOUTS * steps, *parts)])
    return rounds[1:]


def batched():
    rows = []
    for n_envs, rounds in measure("speed-batched", shares, [64, 512, 4096]).items():
        rate, *parts = np.median(rounds, axis=0)
        rows.append([f"{n_envs:,}", f"{rate:,.0f}", *(f"{share:.1%}" for share in parts)])
    header = ["Envs", "Steps a second", "Cost accounting", "Penalty", "Simulator"]
    publish("speed-batched", header, rows)
