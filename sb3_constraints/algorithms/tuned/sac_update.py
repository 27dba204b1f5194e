"""SAC's and TQC's gradient step in NumPy. It follows their ``train`` line by line, with the same random draws."""

import math
from functools import reduce
from typing import Any

import numpy as np
from torch import nn

from sb3_constraints.algorithms.tuned import stock
from sb3_constraints.algorithms.tuned.sac_policy import SacPolicy, normal_noise
from sb3_constraints.algorithms.tuned.shared import SharedAdam, share
from sb3_constraints.core.errors import InputError
from sb3_constraints.networks.compiling import compiled
from sb3_constraints.networks.mlp import Activation, Mlp, Shape
from sb3_constraints.networks.quantiles import quantile_huber_loss

Arrays = list[np.ndarray]


class SacUpdate:
    """Trains the model's own parameters and optimiser states, in place, for as long as :meth:`describes` holds.

    Raises :class:`~sb3_constraints.algorithms.tuned.stock.NotStock` unless it would do just what ``train`` does.
    """

    def __init__(self, model: Any) -> None:
        policy, stock_policy = model.policy, SacPolicy(model.policy)
        if (model.actor, model.critic, model.critic_target) != (policy.actor, policy.critic, policy.critic_target):
            raise stock.NotStock("the networks that it trains are not its policy's")
        *hidden, mean_weight, mean_bias = stock_policy.mean_parameters
        log_std_weight, log_std_bias = stock_policy.log_std_parameters[-2:]
        # In this order the two heads are one layer, which gives μ and log σ side by side.
        actor = [*hidden, mean_weight, log_std_weight, mean_bias, log_std_bias]
        head = [(2 * len(mean_weight), mean_weight.shape[1]), (2 * len(mean_bias),)]
        critic, critic_layout = _read_critic(policy.critic)
        target, target_layout = _read_critic(policy.critic_target)
        if critic_layout != target_layout or len({*map(id, actor + critic + target)}) != len(actor + critic + target):
            raise stock.NotStock("its networks share parameters, or its target differs from its critic")
        trained = [(policy.actor.optimizer, actor), (policy.critic.optimizer, critic)]
        if model.ent_coef_optimizer is not None:
            trained.append((model.ent_coef_optimizer, [model.log_ent_coef]))
        for optimizer, parameters in trained:
            stock.require_plain_training(policy, optimizer, parameters)

        self._adams = [SharedAdam(*pair) for pair in trained]
        self._actor_adam, self._critic_adam, *others = self._adams
        self._ent_coef_adam, self._target_values = others[0] if others else None, share(target)
        actor_layout = [([*(tuple(part.shape) for part in hidden), *head], stock_policy.activation)]
        (self._actor,) = _networks(self._actor_adam.values, actor_layout)
        (self._actor_gradients,) = _split(self._actor_adam.gradient, actor_layout)
        self._critics = _networks(self._critic_adam.values, critic_layout)
        self._critic_gradients = _split(self._critic_adam.gradient, critic_layout)
        self._targets = _networks(self._target_values, critic_layout)
        self._encode, self._distribution = stock_policy.encode, stock_policy.distribution()
        self._snapshot, self._parts = stock.Snapshot(policy), _parts(model)
        self.optimizers = [optimizer for optimizer, _ in trained]
        self._training_snapshot = stock.TrainingSnapshot(policy, self.optimizers)
        _polyak(self._target_values[:0], self._target_values[:0], 0.0)  # compiles now, not in mid-episode

    def describes(self, model: Any) -> bool:
        """Whether everything that was checked at the start still holds."""
        return (
            self._snapshot.describes(model.policy)
            and [*map(id, self._parts)] == [*map(id, _parts(model))]
            and self._training_snapshot.holds()
            and all(adam.is_in_step() for adam in self._adams)
        )

    def step(self, model: Any, batch: tuple[Any, ...], update_target: bool) -> dict[str, float]:
        """One gradient step on the fields of SB3's samples, as arrays. Returns the figures to log."""
        obs, actions, next_obs, dones, rewards, discounts = batch
        obs, next_obs, size = self._encode(obs), self._encode(next_obs), len(actions)
        noise, next_noise = normal_noise(actions.shape), normal_noise(actions.shape)
        ent_coef = math.exp(self._ent_coef_adam.values[0]) if self._ent_coef_adam else model.ent_coef_tensor.item()

        next_actions, next_log_prob = self._sample(next_obs, next_noise)
        next_values = self._pessimistic(model, _forward(self._targets, next_obs, next_actions))
        next_values -= ent_coef * next_log_prob[:, None]
        targets = rewards + (1 - dones) * (model.gamma if discounts is None else discounts) * next_values

        critic_loss, gradients = self._critic_loss(_forward(self._critics, obs, actions), targets)
        if not math.isfinite(critic_loss):
            raise InputError(
                "The critic's loss is not finite, so training stops with the weights as they were. Check the env's "
                "observations and rewards with VecCheckNan, and scale large ones with VecNormalize."
            )
        for critic, gradient, into in zip(self._critics, gradients, self._critic_gradients):
            critic.backward(gradient, into)
        self._critic_adam.step()

        own_actions, log_prob = self._sample(obs, noise)
        value, by_input = self._actor_value(_forward(self._critics, obs, own_actions))
        by_action = -by_input[:, -actions.shape[1] :]
        self._actor.backward(self._distribution.backward(by_action, ent_coef / size), self._actor_gradients)
        self._actor_adam.step()

        entropy = -float(log_prob.sum()) / size
        figures = {"ent_coef": ent_coef, "actor_loss": -ent_coef * entropy - value, "critic_loss": critic_loss}
        if self._ent_coef_adam is not None:
            self._ent_coef_adam.gradient[0] = excess = entropy - model.target_entropy
            figures["ent_coef_loss"] = float(self._ent_coef_adam.values[0]) * excess
            self._ent_coef_adam.step()
        if update_target:
            _polyak(self._critic_adam.values, self._target_values, float(model.tau))
        return figures

    def _sample(self, obs: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        output = self._actor.forward(obs)
        return self._distribution.sample(output[:, : noise.shape[1]], output[:, noise.shape[1] :], noise)

    def _pessimistic(self, model: Any, values: Arrays) -> np.ndarray:
        """The least of the critics' values."""
        return reduce(np.minimum, values)

    def _critic_loss(self, values: Arrays, targets: np.ndarray) -> tuple[float, Arrays]:
        """Half the sum of the critics' mean squared errors, and its gradient by each critic's values."""
        errors = [value - targets for value in values]
        return sum(float(np.vdot(e, e)) for e in errors) / (2 * len(targets)), [e / len(targets) for e in errors]

    def _actor_value(self, values: Arrays) -> tuple[float, np.ndarray]:
        """What the actor maximises, which is the mean of the least value, and its gradient by the critics' input."""
        least, size = reduce(np.minimum, values), len(values[0])
        by_input = np.zeros((size, self._critics[0].sizes[0]), np.float32)
        for critic, value in zip(self._critics, values):
            # Each row's gradient comes from one critic, so the others need not work it out.
            if len(rows := (value == least).nonzero()[0]):
                critic.keep_rows(rows)
                by_input[rows] = critic.backward(np.full((len(rows), 1), 1 / size, np.float32), None, to_input=True)
        return float(least.sum()) / size, by_input


class TqcUpdate(SacUpdate):
    """The same with critics that give quantiles."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        quantile_huber_loss(*np.zeros((2, 2, 2), np.float32))  # compiles now, not in mid-episode

    def _pessimistic(self, model: Any, values: Arrays) -> np.ndarray:
        """All critics' quantiles, less the highest."""
        quantiles = np.concatenate(values, 1)
        quantiles.sort()
        return quantiles[:, : quantiles.shape[1] - model.top_quantiles_to_drop_per_net * len(values)]

    def _critic_loss(self, values: Arrays, targets: np.ndarray) -> tuple[float, Arrays]:
        """The mean quantile Huber loss."""
        losses, gradients = zip(*(quantile_huber_loss(quantiles, targets) for quantiles in values))
        count = len(values) * values[0].size * targets.shape[1]
        return sum(losses) / count, [gradient / count for gradient in gradients]

    def _actor_value(self, values: Arrays) -> tuple[float, np.ndarray]:
        """The mean of all quantiles."""
        count = len(values) * values[0].size
        gradient = np.full_like(values[0], 1 / count)
        by_input = reduce(np.add, [critic.backward(gradient, None, to_input=True) for critic in self._critics])
        return sum(float(part.sum()) for part in values) / count, by_input


Layout = list[tuple[list[Shape], Activation]]  # for each network, its parameters' shapes and its activation


def _read_critic(critic: Any) -> tuple[list[nn.Parameter], Layout]:
    for network in critic.q_networks:
        stock.require_type(network, nn.Sequential)
    networks = [stock.read_network([*network]) for network in critic.q_networks]
    parameters = [parameter for own, _ in networks for parameter in own]
    if [*map(id, parameters)] != [*map(id, critic.parameters())]:
        raise stock.NotStock("its critic's networks were changed")
    return parameters, [([tuple(part.shape) for part in own], activation) for own, activation in networks]


def _split(flat: np.ndarray, layout: Layout) -> list[Arrays]:
    """Consecutive views of ``flat``: the parameters of each network."""
    parts = iter(np.split(flat, np.cumsum([math.prod(shape) for shapes, _ in layout for shape in shapes])))
    return [[next(parts).reshape(shape) for shape in shapes] for shapes, _ in layout]


def _networks(flat: np.ndarray, layout: Layout) -> list[Mlp]:
    return [Mlp(arrays, activation) for arrays, (_, activation) in zip(_split(flat, layout), layout)]


def _parts(model: Any) -> tuple[Any, ...]:
    """What ``train`` reaches through the model and through plain attributes, which no snapshot covers."""
    networks = (
        model.actor,
        model.critic,
        model.critic_target,
        *model.critic.q_networks,
        *model.critic_target.q_networks,
    )
    return (*networks, model.actor.optimizer, model.critic.optimizer, model.ent_coef_optimizer, model.log_ent_coef)


def _forward(critics: list[Mlp], obs: np.ndarray, actions: np.ndarray) -> Arrays:
    inputs = np.concatenate([obs, actions], 1, dtype=np.float32)
    return [critic.forward(inputs) for critic in critics]


@compiled
def _polyak(values: np.ndarray, targets: np.ndarray, tau: float) -> None:
    for k in range(len(values)):
        targets[k] = np.float32(1 - tau) * targets[k] + np.float32(tau) * values[k]
