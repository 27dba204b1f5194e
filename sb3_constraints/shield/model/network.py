"""A trainable network, for the dynamics and for a learned boundary."""

from collections.abc import Callable, Sequence

import numpy as np

from sb3_constraints.networks.mlp import Activation, Adam, Mlp, flat_views, layer_shapes


class Network:
    """:class:`~sb3_constraints.networks.mlp.Mlp` with its optimiser. It is float32, and starts from a fixed seed.

    :param sizes: the width of each layer, input first
    :param activation: the hidden layers' activation
    """

    def __init__(self, sizes: Sequence[int], activation: Activation) -> None:
        self._arguments = (sizes, activation)
        shapes = layer_shapes(sizes)
        self._flat, self.parameters = flat_views(shapes)
        self._flat_gradient, self._gradients = flat_views(shapes)
        rng = np.random.default_rng(0)
        for weight in self.parameters[::2]:
            weight[:] = rng.normal(0, weight.shape[1] ** -0.5, weight.shape)
        self.parameters[1][:] = rng.normal(0, 0.5, sizes[1])

        self.mlp = Mlp(self.parameters, activation)
        self._adam = Adam(self._flat, betas=(0.9, 0.99))

    def __reduce__(self) -> tuple[type, tuple, dict[str, np.ndarray]]:
        # A field-by-field copy would part the parameters from the flat vector that they are views of.
        return type(self), self._arguments, self.get_arrays()

    def train(
        self,
        inputs: np.ndarray,
        batches: np.ndarray,
        loss_gradient: Callable[[np.ndarray, np.ndarray], np.ndarray],
        learning_rate: float,
        weight_decay: float,
    ) -> None:
        """Take one Adam step for each row of indices in ``batches``, at a rate that falls to zero.

        :param loss_gradient: maps the outputs and the indices of a batch to d loss / d outputs
        """
        for step, batch in enumerate(batches):
            rate = learning_rate * min(1.0, 2 - 2 * step / len(batches))
            self.mlp.backward(loss_gradient(self.mlp.forward(inputs.take(batch, axis=0)), batch), self._gradients)
            self._adam.step(self._flat_gradient, rate)
            self._flat *= 1 - rate * weight_decay

    def hidden(self, inputs: np.ndarray) -> np.ndarray:
        """What the last layer of a tanh network receives."""
        return np.tanh(Mlp(self.parameters[:-2]).forward(inputs))

    def renormalize(self, old: np.ndarray, new: np.ndarray) -> None:
        """Keep the function when its first inputs change from one ``(centre, inverse spread)`` to another."""
        weight, bias = self.parameters[0][:, : old.shape[1]], self.parameters[1]
        known = (old[1] > 0) & (new[1] > 0)
        # Past a factor of three the old function is no guide, and keeping it would saturate the units.
        ratio = np.where(known, old[1] / np.where(known, new[1], 1.0), 1.0)
        shift = np.where(known, (new[0] - old[0]) * old[1], 0.0)
        bias += weight @ (shift * np.minimum(1.0, 3 / ratio))
        weight *= np.minimum(ratio, 3.0)

    def get_arrays(self) -> dict[str, np.ndarray]:
        adam = self._adam
        return {"parameters": self._flat, "mean": adam.mean, "square": adam.mean_square, "steps": np.array(adam.steps)}

    def set_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        self._flat[:] = arrays["parameters"]
        self._adam.mean[:], self._adam.mean_square[:] = arrays["mean"], arrays["square"]
        self._adam.steps = int(arrays["steps"])

    __setstate__ = set_arrays
