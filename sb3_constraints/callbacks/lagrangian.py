"""The callback that counts costs and moves the multipliers."""

from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_constraints.callbacks.logger import record_for_key
from sb3_constraints.wrappers.layers import lost_lives


class LagrangianCallback(BaseCallback):
    """Updates each multiplier at rollout end, then has the algorithm reshape that rollout.

    Every Lagrangian algorithm attaches one by itself.
    """

    model: Any

    def _on_training_start(self) -> None:
        self._log()

    def _on_step(self) -> bool:
        step, normalizer = self.locals, self.model.get_vec_normalize_env()
        rewards = step["rewards"] if normalizer is None else normalizer.old_reward
        infos, dones = step["infos"], step["dones"]
        self.model.constraints.record(infos, rewards, dones, lost_lives(self.model.env, dones, infos))
        return True

    def _on_rollout_end(self) -> None:
        if self.model._update_is_due():
            is_replayed = isinstance(self.model, OffPolicyAlgorithm)
            self.model._reshape(self.model.constraints.update(self.model.gamma, is_replayed))
            self._log()

    def _on_training_end(self) -> None:
        self.model._remember()  # an env in other processes may be closed before the model is saved
        self.model.constraints.finish()

    def _log(self) -> None:
        constraints = self.model.constraints
        for key, constraint in constraints.items():
            for name, value in constraint.figures().items() if constraint.key in constraints.ledger.reported else ():
                record_for_key(self.logger, "constraint/{}/" + name, key, value)
