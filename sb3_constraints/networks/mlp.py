"""A small dense network and Adam in NumPy. At these sizes torch spends most of its time on dispatch."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import numpy as np

Activation = Literal["tanh", "relu"]
Shape = tuple[int, ...]

_ONE = np.float32(1)
_ZERO = np.float32(0)


def layer_shapes(sizes: Sequence[int]) -> list[Shape]:
    """Shapes of weight, bias, weight, bias, ... for layers of these widths, input first."""
    return [shape for n_in, n_out in pairwise(sizes) for shape in ((n_out, n_in), (n_out,))]


def flat_views(shapes: Sequence[Shape]) -> tuple[np.ndarray, list[np.ndarray]]:
    """One zeroed float32 vector, and consecutive views of it with these shapes."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    flat = np.zeros(ends[-1], dtype=np.float32)
    return flat, [part.reshape(shape) for part, shape in zip(np.split(flat, ends[:-1]), shapes)]


class Mlp:
    """Dense layers with an activation after all but the last. It reads the given arrays in place.

    :param parameters: weight ``(out, in)``, bias ``(out,)``, weight, bias, ..., as torch lays them out
    :param activation: the hidden layers' activation
    """

    def __init__(self, parameters: Sequence[np.ndarray], activation: Activation = "tanh") -> None:
        self.parameters = list(parameters)
        self.activation = activation
        # A bias of shape (1, out) spares NumPy its broadcasting set-up when the batch is one row.
        self._layers = [(weight.T, bias[None]) for weight, bias in zip(parameters[::2], parameters[1::2])]
        self._inputs: list[np.ndarray] = []
        self._ones = np.ones(0, dtype=np.float32)

    def __reduce__(self) -> tuple[type, tuple[list[np.ndarray], Activation]]:
        # A field-by-field copy would part the views in ``_layers`` from ``parameters``.
        return type(self), (self.parameters, self.activation)

    def forward(self, x: np.ndarray) -> np.ndarray:
        """Map ``(batch, in)`` to ``(batch, out)``, and remember what :meth:`backward` needs."""
        inputs: list[np.ndarray] = []
        for weight, bias in self._layers:
            if inputs:
                if self.activation == "tanh":
                    np.tanh(x, x)
                else:
                    np.maximum(x, _ZERO, out=x)
            inputs.append(x)
            x = x.dot(weight)
            x += bias
        self._inputs = inputs
        return x

    def backward(self, output_gradient: np.ndarray, gradients: Sequence[np.ndarray]) -> None:
        """Back-propagate once through the last :meth:`forward`, whose stored activations it overwrites.

        :param output_gradient: d loss / d output, ``(batch, out)``, float32
        :param gradients: arrays shaped like ``parameters``, which receive d loss / d parameter
        """
        delta = output_gradient
        if len(self._ones) != len(delta):
            self._ones = np.ones(len(delta), dtype=np.float32)
        for layer in range(len(self._layers) - 1, -1, -1):
            x = self._inputs.pop()
            delta.T.dot(x, gradients[2 * layer])
            self._ones.dot(delta, gradients[2 * layer + 1])
            if layer:
                delta = delta.dot(self.parameters[2 * layer])
                if self.activation == "tanh":
                    x *= x
                    delta *= np.subtract(_ONE, x, x)
                else:
                    delta *= x > _ZERO


class Adam:
    """Adam, as ``torch.optim.Adam`` computes it, on one flat vector that it updates in place."""

    def __init__(self, parameters: np.ndarray, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8) -> None:
        self.parameters = parameters
        self.betas = betas
        self.eps = eps
        self.steps = 0
        self.mean = np.zeros_like(parameters)
        self.mean_square = np.zeros_like(parameters)
        self._scratch = np.zeros_like(parameters)

    def step(self, gradient: np.ndarray, learning_rate: float, max_norm: float = math.inf) -> None:
        """Take one step, with the gradient first scaled down to a norm of at most ``max_norm``."""
        beta1, beta2 = self.betas
        clip = min(1.0, max_norm / (math.sqrt(gradient.dot(gradient)) + 1e-6))
        self.steps += 1
        work = np.multiply(gradient, clip * (1 - beta1), self._scratch)
        self.mean *= beta1
        self.mean += work
        work *= work
        work *= (1 - beta2) / (1 - beta1) ** 2
        self.mean_square *= beta2
        self.mean_square += work
        root_correction = math.sqrt(1 - beta2**self.steps)
        np.sqrt(self.mean_square, work)
        work += self.eps * root_correction
        np.divide(self.mean, work, work)
        work *= learning_rate * root_correction / (1 - beta1**self.steps)
        self.parameters -= work
