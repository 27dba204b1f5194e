"""PPO that takes the NumPy path whenever its policy allows."""

from typing import Any

from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_constraints.algorithms.fast.rollout import LeanRolloutBuffer, NumpyPolicy, WithTorchPolicy
from sb3_constraints.algorithms.fast.stock import NotStock, StockPolicy, read_stock_policy
from sb3_constraints.algorithms.fast.update import NumpyUpdate


class FastPPO(PPO):
    """SB3's PPO, with the rollout's forward pass and the update in NumPy when the policy is the stock MLP.

    :param fast: pass False to always run SB3's own code
    """

    def __init__(self, *args: Any, fast: bool = True, **kwargs: Any) -> None:
        self.fast = fast
        super().__init__(*args, **kwargs)

    @property
    def code_path(self) -> str:
        """``"numpy"``, or ``"sb3"`` with the reason."""
        stock = self._stock_policy()
        return "numpy" if isinstance(stock, StockPolicy) else f"sb3: {stock}"

    def _stock_policy(self) -> StockPolicy | NotStock:
        # Checked afresh at each use, because users and callbacks may change the policy at any time.
        if not self.fast:
            return NotStock("fast=False")
        if type(self.rollout_buffer) is not RolloutBuffer:
            return NotStock(f"it uses {type(self.rollout_buffer).__name__}")
        try:
            return read_stock_policy(self.policy)
        except NotStock as reason:
            return reason

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        self.logger.record("train/code_path", self.code_path)
        stock = self._stock_policy()
        if isinstance(stock, NotStock) or rollout_buffer is not self.rollout_buffer:
            return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)
        stand_in: Any = NumpyPolicy(stock, env.num_envs)
        relay: Any = WithTorchPolicy(callback, self, stand_in)
        self.policy, rollout_buffer.__class__ = stand_in, LeanRolloutBuffer
        try:
            return super().collect_rollouts(env, relay, rollout_buffer, n_rollout_steps)
        finally:
            rollout_buffer.__class__ = RolloutBuffer
            if self.policy is stand_in:
                self.policy = stock.policy

    def train(self) -> None:
        stock = self._stock_policy()
        if isinstance(stock, NotStock):
            return super().train()
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        NumpyUpdate(self, stock).run()
