"""The known remedies for a learner behind a projection, where many proposals lead to one action."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.shield.action_tasks import TASKS, TORQUE_RATE, play
from benchmarks.shield.learning import HYPERPARAMETERS, N_ENVS
from sb3_constraints import LagrangianPPO, LagrangianSAC, ResidualShieldWrapper

PENALTY = 0.3  # in standard deviations of the advantages, or of the rewards
ON_POLICY = ["none", "penalty", "penalty beyond the noise", "store the executed action", "reparameterise"]
OFF_POLICY = ["none", "penalty", "store the executed action"]


class _OnPolicy(BaseCallback):
    def __init__(self, remedy: str) -> None:
        super().__init__()
        self._remedy, self._executed = remedy, []

    def _on_step(self) -> bool:
        self._executed.append([info["shield_action"] for info in self.locals["infos"]])
        return True

    def _on_rollout_end(self) -> None:
        buffer, policy = self.model.rollout_buffer, self.model.policy
        executed, self._executed = np.array(self._executed), []
        distances, weight = np.abs(buffer.actions - executed), PENALTY * buffer.advantages.std()
        if self._remedy == "penalty":
            squares = np.square(distances).sum(axis=2)
            buffer.advantages -= weight * squares / (squares.mean() + 1e-9)
        elif self._remedy == "penalty beyond the noise":
            beyond = (distances / policy.log_std.exp().detach().numpy() - 1.5).clip(0)
            buffer.advantages -= weight * np.square(beyond).mean(axis=2)
        elif self._remedy == "store the executed action":
            buffer.actions[:] = executed
            rows = (torch.as_tensor(np.vstack(part), dtype=torch.float32) for part in (buffer.observations, executed))
            buffer.log_probs[:] = policy.evaluate_actions(*rows)[1].detach().numpy().reshape(buffer.log_probs.shape)


class _OffPolicy(BaseCallback):
    """Changes a step just before it is stored."""

    def __init__(self, remedy: str) -> None:
        super().__init__()
        self._remedy, self._seen = remedy, []

    def _on_step(self) -> bool:
        step = self.locals
        executed = self.model.policy.scale_action(np.array([info["shield_action"] for info in step["infos"]]))
        if self._remedy == "penalty":
            squares = np.square(step["buffer_actions"] - executed).sum(axis=1)
            self._seen += zip(step["rewards"].tolist(), squares.tolist())
            rewards, usual = np.transpose(self._seen[:1000])
            step["rewards"] -= PENALTY * rewards.std() * squares / (usual.mean() + 1e-9)
        elif self._remedy == "store the executed action":
            step["buffer_actions"][:] = executed
        return True


class _Reparameterised(gym.ActionWrapper):
    """The policy gives shares of the sum, or of the rate. That takes a mapping made for each task."""

    def action(self, action: np.ndarray) -> np.ndarray:
        if self.env.has_wrapper_attr("torques"):
            return np.float32(self.env.get_wrapper_attr("torques") + TORQUE_RATE * action).clip(-1, 1)
        return (action + 1e-6) / (action + 1e-6).sum()


def train_with(name: str, learner: str, remedy: str, seed: int) -> dict[str, float]:
    """The deterministic return after a short training, under the task's constraints on the action alone."""
    task = TASKS[name]

    def make() -> gym.Env:
        env = ResidualShieldWrapper(task.make(), [part for part in task.constraint if not isinstance(part, dict)])
        return _Reparameterised(env) if remedy == "reparameterise" else env

    venv: Any = VecNormalize(DummyVecEnv([make] * N_ENVS), gamma=HYPERPARAMETERS["gamma"], norm_reward=learner == "PPO")
    if learner == "PPO":
        model: Any = LagrangianPPO("MlpPolicy", venv, cost_limit={}, seed=seed, **HYPERPARAMETERS)
        model.learn(40_960, _OnPolicy(remedy))
    else:
        settings = {"gamma": HYPERPARAMETERS["gamma"], "learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}}
        model = LagrangianSAC("MlpPolicy", venv.venv, cost_limit={}, seed=seed, **settings)
        model.learn(16_000, _OffPolicy(remedy))
    normalize = venv.normalize_obs if learner == "PPO" else np.asarray
    return play(make(), lambda obs: model.predict(normalize(obs), deterministic=True)[0], 30)
