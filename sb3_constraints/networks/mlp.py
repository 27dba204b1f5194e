"""A small dense network and Adam on NumPy arrays. At these sizes torch spends most of its time on dispatch."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Literal

import numpy as np

from sb3_constraints.networks import kernels

Activation = Literal["tanh", "relu"]
Shape = tuple[int, ...]

_ACTIVATIONS = {"tanh": kernels.TANH, "relu": kernels.RELU}
_FLOAT32 = np.dtype(np.float32)
_NO_LAYERS = kernels.layer_table([], kernels.LINEAR)
_NO_ROWS = np.empty((0, 0), np.float32)


def layer_shapes(sizes: Sequence[int]) -> list[Shape]:
    """Shapes of weight, bias, weight, bias, ... for layers of these widths, input first."""
    return [shape for n_in, n_out in pairwise(sizes) for shape in ((n_out, n_in), (n_out,))]


def flat_views(shapes: Sequence[Shape]) -> tuple[np.ndarray, list[np.ndarray]]:
    """One zeroed float32 vector, and consecutive views of it with these shapes."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    flat = np.zeros(ends[-1], dtype=np.float32)
    return flat, [part.reshape(shape) for part, shape in zip(np.split(flat, ends[:-1]), shapes)]


def as_rows(x: np.ndarray, width: int) -> np.ndarray:
    """``x`` as the kernels take it. Any other layout would be compiled afresh, perhaps in mid-episode."""
    if x.ndim != 2 or x.shape[1] != width:
        raise ValueError(f"Expected rows of {width} numbers, and got an array of shape {x.shape}.")
    return x if x.dtype is _FLOAT32 and x.flags.carray else np.array(x, _FLOAT32, order="C")


def _aligned(size: int) -> np.ndarray:
    """A float32 vector that starts on a cache line, so that no vector load straddles two."""
    room = np.empty(size + 15, _FLOAT32)
    return room[-room.ctypes.data % 64 // 4 :][:size]


class Mlp:
    """Dense layers with an activation after all but the last. It reads the given arrays in place.

    :param parameters: weight ``(out, in)``, bias ``(out,)``, weight, bias, ..., as torch lays them out; float32
    :param activation: the hidden layers' activation
    """

    def __init__(self, parameters: Sequence[np.ndarray], activation: Activation = "tanh") -> None:
        self.parameters = tuple(parameters)
        self.activation = activation
        self.sizes = (parameters[0].shape[1], *map(len, parameters[1::2]))
        self.table = self._table_of(parameters)
        self._hidden_width = sum(self.sizes[1:-1]) + max(self.sizes[1:-1], default=0)
        self._hidden = np.empty(0, np.float32)
        self._gradients: Sequence[np.ndarray] | None = None
        self._gradient_table = _NO_LAYERS
        self._x: np.ndarray | None = None
        self.forward(np.empty((0, self.sizes[0]), np.float32))  # compiles now, not in mid-episode

    def __reduce__(self) -> tuple[type, tuple[Sequence[np.ndarray], Activation]]:
        # A field-by-field copy would go on reading the original's memory.
        return type(self), (self.parameters, self.activation)

    def forward(self, x: np.ndarray) -> np.ndarray:
        """Map ``(batch, in)`` to a new array ``(batch, out)``, and remember what :meth:`backward` needs."""
        self._x = x = as_rows(x, self.sizes[0])
        hidden, rows = self._hidden, len(x)
        if len(hidden) < rows * self._hidden_width:
            self._hidden = hidden = _aligned(rows * self._hidden_width)
        output = np.empty((rows, self.sizes[-1]), _FLOAT32)
        kernels.forward(self.table, x, hidden, output)
        return output

    def keep_rows(self, rows: np.ndarray) -> None:
        """Narrow the last :meth:`forward` to these rows, for a :meth:`backward` in which the others have no part."""
        if self._x is None or len(rows) > len(self._x):
            raise ValueError(f"There is no forward pass of {len(rows)} rows or more to narrow.")
        before, start = len(self._x), 0
        for width in self.sizes[1:-1]:
            kept = self._hidden[start * before : (start + width) * before].reshape(before, width).take(rows, 0)
            self._hidden[start * len(rows) : (start + width) * len(rows)] = kept.ravel()
            start += width
        self._x = self._x.take(rows, 0)

    def backward(
        self, output_gradient: np.ndarray, gradients: Sequence[np.ndarray] | None, to_input: bool = False
    ) -> np.ndarray:
        """Back-propagate once through the last :meth:`forward`.

        :param output_gradient: d loss / d output, ``(batch, out)``
        :param gradients: arrays shaped like ``parameters``, which receive d loss / d parameter; None to skip those.
            Pass the same sequence each time: it is read only when it is another.
        :param to_input: return d loss / d input, in place of an empty array
        """
        x, self._x = self._x, None
        if x is None or len(x) != len(output_gradient):
            raise ValueError("Each backward pass needs a forward pass of its own, on as many rows.")
        if gradients is not None and gradients is not self._gradients:
            self._gradient_table, self._gradients, self._kept = self._table_of(gradients), gradients, tuple(gradients)
        x_gradient = np.empty_like(x) if to_input else _NO_ROWS
        gradient_table = _NO_LAYERS if gradients is None else self._gradient_table
        delta = as_rows(output_gradient, self.sizes[-1])
        kernels.backward(self.table, x, self._hidden, delta, gradient_table, x_gradient)
        return x_gradient

    def _table_of(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        if [array.shape for array in arrays] != layer_shapes(self.sizes):
            raise ValueError(f"Arrays of shapes {[array.shape for array in arrays]} are no network {self.sizes}.")
        if not all(array.dtype == _FLOAT32 and array.flags.c_contiguous for array in arrays):
            raise ValueError("A network's arrays must be float32 and C-contiguous.")
        return kernels.layer_table(arrays, _ACTIVATIONS[self.activation])


class Adam:
    """Adam, as ``torch.optim.Adam`` computes it, on one flat float32 vector that it updates in place."""

    def __init__(self, parameters: np.ndarray, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8) -> None:
        self.parameters = parameters
        self.betas = (float(betas[0]), float(betas[1]))
        self.eps = float(eps)
        self.steps = 0
        self.mean = np.zeros_like(parameters)
        self.mean_square = np.zeros_like(parameters)
        _compile_training()

    def step(self, gradient: np.ndarray, learning_rate: float, max_norm: float = math.inf) -> None:
        """Take one step, with the gradient first scaled down to a norm of at most ``max_norm``."""
        if gradient.shape != self.parameters.shape:
            raise ValueError(f"A gradient of shape {gradient.shape} does not fit {self.parameters.size} parameters.")
        self.steps += 1
        arrays = (self.parameters, gradient, self.mean, self.mean_square)
        kernels.adam_step(*arrays, self.steps, float(learning_rate), *self.betas, self.eps, float(max_norm))


@cache
def _compile_training() -> None:
    """Whoever makes an optimiser will train, and should not wait for the compiler then."""
    nothing = np.empty(0, np.float32)
    kernels.backward(_NO_LAYERS, _NO_ROWS, nothing, _NO_ROWS, _NO_LAYERS, _NO_ROWS)
    kernels.adam_step(nothing, nothing, nothing, nothing, 1, 0.0, 0.0, 0.0, 0.0, 0.0)
