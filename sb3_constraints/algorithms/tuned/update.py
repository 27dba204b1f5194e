"""PPO's update on one flat parameter vector."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import explained_variance

from sb3_constraints.algorithms.tuned.stock import StockPolicy
from sb3_constraints.core.errors import InputError
from sb3_constraints.networks.mlp import Adam, flat_views

# Moments this small do nothing, and arithmetic slows down many times as they turn subnormal.
_NEGLIGIBLE = 1e-30


class NumpyUpdate:
    """One ``PPO.train()``: copies weights and Adam's state out of torch, runs the epochs, and copies them back."""

    def __init__(self, model: Any, stock: StockPolicy) -> None:
        self.model = model
        self.stock = stock
        shapes = [tuple(parameter.shape) for parameter in stock.parameters]
        weights, self.weights = flat_views(shapes)
        self.gradient, self.gradients = flat_views(shapes)
        self.actor, self.critic, self.distribution = stock.networks(self.weights, self.gradients)
        settings = model.policy.optimizer.param_groups[0]
        self.learning_rate = float(settings["lr"])
        self.adam = Adam(weights, settings["betas"], settings["eps"])
        self.adam.mean, self.means = flat_views(shapes)
        self.adam.mean_square, self.mean_squares = flat_views(shapes)
        progress = model._current_progress_remaining
        self.clip_range = model.clip_range(progress)
        self.clip_range_vf = None if model.clip_range_vf is None else model.clip_range_vf(progress)
        self.losses: dict[str, list[np.ndarray]] = defaultdict(list)

    def run(self) -> None:
        buffer = self.model.rollout_buffer
        if not buffer.generator_ready:
            for name in ("observations", "actions", "values", "log_probs", "advantages", "returns"):
                setattr(buffer, name, buffer.swap_and_flatten(getattr(buffer, name)))
            buffer.generator_ready = True
        self._read_torch()
        for epoch in range(self.model.n_epochs):
            self.model._n_updates += 1
            if not self._run_epoch():
                if self.model.verbose >= 1:
                    print(f"Early stopping at step {epoch} due to reaching max kl: {self.losses['kl'][-1][-1]:.2f}")
                break
        if not np.isfinite(self.adam.parameters).all():
            raise InputError(
                "The update gave NaN or infinite weights and was not applied. Check the env's observations and "
                "rewards with VecCheckNan, or lower the learning rate."
            )
        self._write_torch()
        self._log()

    def _run_epoch(self) -> bool:
        """One pass over the shuffled buffer. False if ``target_kl`` stopped it."""
        model, buffer = self.model, self.model.rollout_buffer
        order = np.random.permutation(len(buffer.returns))
        starts = np.arange(0, len(order), model.batch_size or len(order))
        sizes = np.diff(starts, append=len(order))
        actions = buffer.actions[order].astype(np.float32 if hasattr(model.policy, "log_std") else np.intp)
        old_log_probs, advantages = buffer.log_probs.ravel()[order], buffer.advantages.ravel()[order]
        old_values, returns = buffer.values[order], buffer.returns[order]
        if model.normalize_advantage:
            advantages = _normalise_each_batch(advantages, starts, sizes)
        # Each sample's loss is max(slope * ratio, floor), and only the first has a gradient.
        slopes = -advantages / np.repeat(sizes, sizes).astype(np.float32)
        floors = slopes - np.float32(self.clip_range) * np.abs(slopes)
        log_ratios, value_errors, entropies = np.zeros_like(slopes), np.zeros_like(returns), []
        actor_gradients, critic_gradients, _ = self.stock.split(self.gradients)
        max_kl = math.inf if model.target_kl is None else 1.5 * model.target_kl
        stopped = False

        for start, size in zip(starts.tolist(), sizes.tolist()):
            batch = slice(start, start + size)
            features = self.stock.features(buffer.observations.take(order[batch], 0))
            log_probs, entropy = self.distribution.evaluate(self.actor.forward(features), actions[batch])
            entropies.append(entropy)
            log_ratio = np.subtract(log_probs, old_log_probs[batch], log_ratios[batch])
            ratio = np.exp(log_ratio)
            values = self.critic.forward(features)
            if self.clip_range_vf is None:
                value_error = np.subtract(values, returns[batch], value_errors[batch])
            else:
                change = values - old_values[batch]
                clipped = change.clip(-self.clip_range_vf, self.clip_range_vf)
                value_errors[batch] = old_values[batch] + clipped - returns[batch]
                value_error = value_errors[batch] * (change == clipped)
            if stopped := max_kl < math.inf and (ratio - 1 - log_ratio).sum() > max_kl * size:
                break
            ratio *= slopes[batch]
            ratio *= ratio >= floors[batch]
            self.actor.backward(self.distribution.backward(ratio, -model.ent_coef), actor_gradients)
            self.critic.backward(value_error * np.float32(2 * model.vf_coef / size), critic_gradients)
            self.adam.step(self.gradient, self.learning_rate, model.max_grad_norm)

        ratios = np.exp(log_ratios)
        for name, per_batch in {
            "policy": np.add.reduceat(np.maximum(slopes * ratios, floors), starts),
            "value": np.add.reduceat(value_errors.ravel() ** 2, starts) / sizes,
            "entropy": -np.array(entropies),
            "kl": np.add.reduceat(ratios - 1 - log_ratios, starts) / sizes,
            "clipped": np.add.reduceat(np.abs(ratios - 1) > self.clip_range, starts) / sizes,
        }.items():
            self.losses[name].append(per_batch[: len(entropies)])
        for moment in (self.adam.mean, self.adam.mean_square):
            moment *= np.abs(moment) > _NEGLIGIBLE
        return not stopped

    def _read_torch(self) -> None:
        states = self.stock.policy.optimizer.state
        for parameter, weight, mean, square in zip(self.stock.parameters, self.weights, self.means, self.mean_squares):
            weight[:] = parameter.detach().numpy()
            if state := states.get(parameter):
                mean[:], square[:] = state["exp_avg"].numpy(), state["exp_avg_sq"].numpy()
                self.adam.steps = int(state["step"])

    @th.no_grad()
    def _write_torch(self) -> None:
        # Like torch, leave the last clipped gradient on the parameters for callbacks to read.
        self.gradient *= min(1.0, self.model.max_grad_norm / (float(np.linalg.norm(self.gradient)) + 1e-6))
        for index, parameter in enumerate(self.stock.parameters):
            parameter.copy_(th.from_numpy(self.weights[index]))
            parameter.grad = th.tensor(self.gradients[index])
            self.stock.policy.optimizer.state[parameter] = {
                "step": th.tensor(float(self.adam.steps)),
                "exp_avg": th.tensor(self.means[index]),
                "exp_avg_sq": th.tensor(self.mean_squares[index]),
            }

    def _log(self) -> None:
        model, buffer, record = self.model, self.model.rollout_buffer, self.model.logger.record
        policy, value, entropy, clipped = (
            np.concatenate(self.losses[name]) for name in ("policy", "value", "entropy", "clipped")
        )
        record("train/entropy_loss", float(entropy.mean()))
        record("train/policy_gradient_loss", float(policy.mean()))
        record("train/value_loss", float(value.mean()))
        record("train/approx_kl", float(self.losses["kl"][-1].mean()))
        record("train/clip_fraction", float(clipped.mean()))
        record("train/loss", float(policy[-1] + model.ent_coef * entropy[-1] + model.vf_coef * value[-1]))
        record("train/explained_variance", explained_variance(buffer.values.ravel(), buffer.returns.ravel()))
        if hasattr(model.policy, "log_std"):
            record("train/std", float(np.exp(self.weights[-1]).mean()))
        record("train/n_updates", model._n_updates, exclude="tensorboard")
        record("train/clip_range", self.clip_range)
        if self.clip_range_vf is not None:
            record("train/clip_range_vf", self.clip_range_vf)


def _normalise_each_batch(advantages: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Zero mean and unit sample deviation within each batch. As in SB3, a batch of one is left alone."""
    centred = advantages - np.repeat(np.add.reduceat(advantages, starts, dtype=np.float64) / sizes, sizes)
    deviations = np.sqrt(np.add.reduceat(centred**2, starts) / np.maximum(sizes - 1, 1))
    normalised = centred / np.repeat(deviations + 1e-8, sizes)
    return np.where(np.repeat(sizes > 1, sizes), normalised, advantages).astype(np.float32)
