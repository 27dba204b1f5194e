"""PPO that takes the NumPy path whenever its policy allows."""

from typing import Any

from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_constraints.algorithms.tuned.rollout import NumpyPolicy, stand_ins
from sb3_constraints.algorithms.tuned.stock import NotStock, StockPolicy, read_stock_policy
from sb3_constraints.algorithms.tuned.update import NumpyUpdate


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
        return _describe(self._stock_policy())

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
        stock = self._stock_policy()
        self.logger.record("train/code_path", _describe(stock))
        if isinstance(stock, NotStock) or rollout_buffer is not self.rollout_buffer:
            return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)
        with stand_ins(self, stock, env, callback) as relay:
            return super().collect_rollouts(env, relay, rollout_buffer, n_rollout_steps)

    def _predictor(self, n_envs: int) -> Any:
        """Something with this model's ``predict``, for a stretch in which nothing changes the policy."""
        stock = self._stock_policy()
        overridden = getattr(self.predict, "__func__", None) is not PPO.predict
        return self if isinstance(stock, NotStock) or overridden else NumpyPolicy(stock, n_envs)

    def train(self) -> None:
        stock = self._stock_policy()
        if isinstance(stock, NotStock):
            return super().train()
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        NumpyUpdate(self, stock).run()


def _describe(stock: StockPolicy | NotStock) -> str:
    return "numpy" if isinstance(stock, StockPolicy) else f"sb3: {stock}"
