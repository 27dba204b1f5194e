"""PPO that takes the NumPy path whenever its policy allows."""

from typing import Any

import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_constraints.algorithms.tuned.policy import NumpyPolicy, TorchPolicy
from sb3_constraints.algorithms.tuned.rollout import Step, add_step, compute_advantages, play
from sb3_constraints.algorithms.tuned.stock import NotStock, StockPolicy, read_stock_policy
from sb3_constraints.algorithms.tuned.update import NumpyUpdate


class FastPPO(PPO):
    """SB3's PPO, with the rollout's forward pass and the update in NumPy when the policy is the stock MLP.

    :param fast: pass False to always run SB3's own code
    """

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        fast: bool = True,
    ) -> None:
        self.fast = fast
        super().__init__(
            **{name: value for name, value in locals().items() if name not in ("self", "fast", "__class__")}
        )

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
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        callback.on_rollout_start()
        if not play(self, env, callback, rollout_buffer, n_rollout_steps, self._keep):
            return False
        values = self._acting_policy(env.num_envs).values(self._last_obs)  # type: ignore[arg-type]
        compute_advantages(rollout_buffer, values, self._last_episode_starts)  # type: ignore[arg-type]
        callback.update_locals({"values": th.from_numpy(values), "n_steps": n_rollout_steps})
        callback.on_rollout_end()
        return True

    def _keep(self, step: Step) -> None:
        ended = step.dones.nonzero()[0].tolist()
        if isinstance(step.infos, list | tuple):
            self._update_info_buffer(step.infos, step.dones)  # type: ignore[arg-type]
        else:  # a batched simulator's, each made when it is asked for
            self._update_info_buffer([step.infos[index] for index in ended], step.dones[ended])
        # An episode that was cut off would have gone on earning.
        for index in ended:
            info = step.infos[index]
            if info.get("TimeLimit.truncated", False) and info.get("terminal_observation") is not None:
                last_obs: Any = self.policy.obs_to_tensor(info["terminal_observation"])[0]
                step.rewards[index] += self.gamma * self._acting_policy(1).values(last_obs.numpy()).item()
        add_step(self.rollout_buffer, step, self._last_episode_starts)  # type: ignore[arg-type]

    def _acting_policy(self, n_envs: int) -> NumpyPolicy | TorchPolicy:
        stock = self._stock_policy()
        return TorchPolicy(self.policy) if isinstance(stock, NotStock) else NumpyPolicy(stock, n_envs)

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
