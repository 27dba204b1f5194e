"""PPO's update on one flat parameter vector."""

import math
from typing import Any

import numpy as np
import torch as th
from numba import float32
from stable_baselines3.common.utils import explained_variance

from sb3_constraints.algorithms.tuned.policy import TunedPolicy
from sb3_constraints.core.errors import InputError
from sb3_constraints.networks.compiling import compiled
from sb3_constraints.networks.distributions import NO_MASKS
from sb3_constraints.networks.mlp import Adam, flat_views

_BUFFER_ARRAYS = ("observations", "actions", "values", "log_probs", "advantages", "returns", "action_masks")


class PpoUpdate:
    """``PPO.train()``: copies weights and Adam's state out of torch, runs the epochs, and copies them back."""

    def __init__(self, model: Any, policy: TunedPolicy) -> None:
        self.model = model
        self.policy = policy
        shapes = [tuple(parameter.shape) for parameter in policy.parameters]
        weights, self.weights = flat_views(shapes)
        self.gradient, self.gradients = flat_views(shapes)
        self.actor, self.critic, self.distribution = policy.networks(self.weights, self.gradients)
        self.actor_gradients, self.critic_gradients, _ = policy.split(self.gradients)
        settings = model.policy.optimizer.param_groups[0]
        self.learning_rate = float(settings["lr"])
        self.adam = Adam(weights, settings["betas"], settings["eps"])
        self.adam.mean, self.means = flat_views(shapes)
        self.adam.mean_square, self.mean_squares = flat_views(shapes)
        progress = model._current_progress_remaining
        self.clip_range = float(model.clip_range(progress))
        self.clip_range_vf = math.inf if model.clip_range_vf is None else float(model.clip_range_vf(progress))
        self._loss_settings = (
            bool(model.normalize_advantage),
            self.clip_range,
            self.clip_range_vf,
            float(model.vf_coef),
        )
        self._max_kl = math.inf if model.target_kl is None else 1.5 * model.target_kl

    def compile(self) -> None:
        """Take a step on a blank sample, on the copy of the weights, so that no episode waits for the compiler."""
        features, actions = (np.zeros((1, size), np.float32) for size in (self.actor.sizes[0], self.actor.sizes[-1]))
        self._step(features, actions, NO_MASKS, np.zeros((1, 4), np.float32))

    def run(self) -> None:
        model, buffer = self.model, self.model.rollout_buffer
        _flatten(buffer)
        observations, actions = buffer.observations, buffer.actions.astype(np.float32)
        masks = buffer.action_masks.astype(bool) if hasattr(buffer, "action_masks") else None
        targets = np.hstack([buffer.log_probs, buffer.advantages, buffer.values, buffer.returns], dtype=np.float32)
        batch_size = model.batch_size or len(targets)
        figures: list[tuple[float, ...]] = []
        stopped = False
        self._read_torch()
        for epoch in range(model.n_epochs):
            order, epoch_start = np.random.permutation(len(targets)), len(figures)
            model._n_updates += 1
            for start in range(0, len(order), batch_size):
                batch = order[start : start + batch_size]
                features = self.policy.encode(_take(observations, batch))
                batch_masks = NO_MASKS if masks is None else masks.take(batch, 0)
                figures.append(self._step(features, actions.take(batch, 0), batch_masks, targets.take(batch, 0)))
                if stopped := figures[-1][2] > self._max_kl:
                    break
            if stopped:
                if model.verbose >= 1:
                    print(f"Early stopping at step {epoch} due to reaching max kl: {figures[-1][2]:.2f}")
                break
        if not np.isfinite(self.adam.parameters).all():
            raise InputError(
                "The update gave NaN or infinite weights and was not applied. Check the env's observations and "
                "rewards with VecCheckNan, or lower the learning rate."
            )
        self._write_torch()
        if figures:
            self._log(np.array(figures), epoch_start)

    def _step(
        self, features: np.ndarray, actions: np.ndarray, masks: np.ndarray, targets: np.ndarray
    ) -> tuple[float, ...]:
        """One minibatch. Returns the policy loss, value loss, KL divergence, clip fraction and entropy."""
        log_probs, entropy = self.distribution.evaluate(self.actor.forward(features), actions, masks)
        values = self.critic.forward(features)
        figures = _losses(log_probs, values, targets, *self._loss_settings)
        if not figures[2] > self._max_kl:
            output_gradient = self.distribution.backward(log_probs, -float(self.model.ent_coef))
            self.actor.backward(output_gradient, self.actor_gradients)
            self.critic.backward(values, self.critic_gradients)
            self.adam.step(self.gradient, self.learning_rate, self.model.max_grad_norm)
        return *figures, entropy

    def _read_torch(self) -> None:
        states = self.model.policy.optimizer.state
        for parameter, weight, mean, square in zip(self.policy.parameters, self.weights, self.means, self.mean_squares):
            weight[:] = parameter.detach().numpy()
            if state := states.get(parameter):
                mean[:], square[:] = state["exp_avg"].numpy(), state["exp_avg_sq"].numpy()
                self.adam.steps = int(state["step"])

    @th.no_grad()
    def _write_torch(self) -> None:
        # Like torch, leave the last clipped gradient on the parameters for callbacks to read.
        self.gradient *= min(1.0, self.model.max_grad_norm / (float(np.linalg.norm(self.gradient)) + 1e-6))
        for index, parameter in enumerate(self.policy.parameters):
            parameter.copy_(th.from_numpy(self.weights[index]))
            parameter.grad = th.from_numpy(self.gradients[index].copy())
            self.model.policy.optimizer.state[parameter] = {
                "step": th.from_numpy(np.array(self.adam.steps, np.float32)),
                "exp_avg": th.from_numpy(self.means[index].copy()),
                "exp_avg_sq": th.from_numpy(self.mean_squares[index].copy()),
            }

    def _log(self, figures: np.ndarray, last_epoch_start: int) -> None:
        model, buffer, record = self.model, self.model.rollout_buffer, self.model.logger.record
        policy, value, kl, clipped, entropy = figures.T
        record("train/entropy_loss", -float(entropy.mean()))
        record("train/policy_gradient_loss", float(policy.mean()))
        record("train/value_loss", float(value.mean()))
        record("train/approx_kl", float(kl[last_epoch_start:].mean()))
        record("train/clip_fraction", float(clipped.mean()))
        record("train/loss", float(policy[-1] - model.ent_coef * entropy[-1] + model.vf_coef * value[-1]))
        record("train/explained_variance", explained_variance(buffer.values.ravel(), buffer.returns.ravel()))
        if hasattr(model.policy, "log_std"):
            record("train/std", float(np.exp(self.weights[-1]).mean()))
        record("train/n_updates", model._n_updates, exclude="tensorboard")
        record("train/clip_range", self.clip_range)
        if model.clip_range_vf is not None:
            record("train/clip_range_vf", self.clip_range_vf)


@compiled
def _losses(
    log_probs: np.ndarray,
    values: np.ndarray,
    targets: np.ndarray,
    normalize_advantage: bool,
    clip_range: float,
    clip_range_vf: float,
    vf_coef: float,
) -> tuple[float, float, float, float]:
    """PPO's policy loss, value loss, approximate KL divergence and clip fraction.

    ``log_probs`` and ``values`` are overwritten with the total loss's gradient at them.

    :param targets: rows of the old log-probability, advantage, old value and return
    """
    size = len(targets)
    centre, scale = 0.0, 1.0
    if normalize_advantage and size > 1:
        square = 0.0
        for row in range(size):
            centre += targets[row, 1]
        centre /= size
        for row in range(size):
            square += (targets[row, 1] - centre) ** 2
        scale = 1 / (np.sqrt(square / (size - 1)) + 1e-8)
    policy_loss = value_loss = kl = clipped = 0.0
    for row in range(size):
        advantage = (targets[row, 1] - centre) * scale
        log_ratio = log_probs[row] - targets[row, 0]
        ratio = np.exp(log_ratio)
        gain, cap = advantage * ratio, advantage + clip_range * abs(advantage)
        policy_loss -= cap if gain > cap else gain
        log_probs[row] = 0 if gain > cap else -gain / size
        kl += ratio - float32(1) - log_ratio
        clipped += abs(ratio - 1) > clip_range

        value, change = values[row, 0], values[row, 0] - targets[row, 2]
        held = abs(change) > clip_range_vf
        if held:
            value = targets[row, 2] + math.copysign(clip_range_vf, change)
        value_loss += (value - targets[row, 3]) ** 2
        values[row, 0] = 0 if held else 2 * vf_coef * (value - targets[row, 3]) / size
    return policy_loss / size, value_loss / size, kl / size, clipped / size


def _flatten(buffer: Any) -> None:
    """What ``buffer.get`` does first."""
    if not buffer.generator_ready:
        for name in vars(buffer).keys() & _BUFFER_ARRAYS:
            stored, flatten = getattr(buffer, name), buffer.swap_and_flatten
            flat = {key: flatten(part) for key, part in stored.items()} if isinstance(stored, dict) else flatten(stored)
            setattr(buffer, name, flat)
        buffer.generator_ready = True


def _take(observations: Any, batch: np.ndarray) -> Any:
    if isinstance(observations, dict):
        return {key: part.take(batch, 0) for key, part in observations.items()}
    return observations.take(batch, 0)
