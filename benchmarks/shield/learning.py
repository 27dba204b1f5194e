"""Training from scratch, with the shield's warm-up counted."""

import warnings

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.shield.episodes import frozen, run_episode
from benchmarks.shield.systems import SYSTEMS, Disturbed
from sb3_constraints import LagrangianPPO, VecResidualShield
from sb3_constraints.core.errors import ConstraintWarning

N_ENVS = 4
# The same for every method. Short rollouts and a short discount let these tasks be learned in few steps.
HYPERPARAMETERS = {"n_steps": 256, "gamma": 0.97, "learning_rate": 1e-3, "policy_kwargs": {"log_std_init": -0.5}}
EVALUATION_EPISODES = 10


class CountViolations(gym.Wrapper):
    violations = 0.0

    def step(self, action):
        outcome = self.env.step(action)
        self.violations += outcome[4]["cost"]
        return outcome


def train(name: str, method: str, seed: int) -> dict[str, float]:
    """Train one policy, then run its deterministic actions, behind its shield if it had one.

    :param method: ``"ppo"``, ``"lagrangian"``, ``"shield"``, or ``"learned"`` for a shield with a learned boundary
    """
    warnings.simplefilter("ignore", ConstraintWarning)
    system, is_shielded = SYSTEMS[name], method in ("shield", "learned")
    venv = DummyVecEnv([lambda: CountViolations(Disturbed(system, steps=system.steps))] * N_ENVS)
    if is_shielded:
        venv = VecResidualShield(venv, system.constraint if method == "shield" else system.learn_from)
    venv = VecNormalize(venv, gamma=HYPERPARAMETERS["gamma"])
    # With λ held at 0 this is PPO, on the same fast code as the others.
    rule = {"multiplier": "fixed", "multiplier_kwargs": {"initial": 0.0}} if method == "ppo" else {}
    model = LagrangianPPO("MlpPolicy", venv, cost_limit=0, seed=seed, **HYPERPARAMETERS, **rule)
    model.learn(system.training_steps)

    env = Disturbed(system, steps=system.steps)
    if is_shielded:
        env = frozen(env, venv.shield.get_state())
    episodes = [
        run_episode(env, lambda obs, rng: model.predict(venv.normalize_obs(obs), deterministic=True)[0], each)
        for each in range(10_000 * (seed + 1), 10_000 * (seed + 1) + EVALUATION_EPISODES)
    ]
    return {
        "training_violations": sum(venv.get_attr("violations")),
        "final_return": float(np.mean([episode["return"] for episode in episodes])),
        "final_violating_episodes": float(np.mean([episode["violations"] > 0 for episode in episodes])),
        "final_correction": float(np.mean([episode["correction"] / episode["steps"] for episode in episodes])),
    }
