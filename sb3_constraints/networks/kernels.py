"""The compiled arithmetic of a dense network and of Adam. All arrays are float32 and C-contiguous; rows are samples.

A network reaches a kernel as a table with one row for each layer, made by :func:`layer_table`. The table holds
addresses, so that one compiled signature serves every depth, and torch's tensors are read where they lie. Whoever
holds a table keeps its arrays alive. Nothing here checks a shape: :mod:`~sb3_constraints.networks.mlp` does.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import carray, float32, types
from numba.extending import intrinsic

from sb3_constraints.networks.compiling import compiled

Array = np.ndarray

LINEAR, TANH, RELU = range(3)
_FEW_ROWS = 4  # up to here a plain loop is done before BLAS has set itself up
_NEGLIGIBLE = 1e-30  # moments this small do nothing, and arithmetic slows down many times as they turn subnormal


def layer_table(arrays: Sequence[np.ndarray], activation: int) -> np.ndarray:
    """Rows of ``(inputs, outputs, weight's address, bias's address, activation)``. The last layer is linear."""
    rows = [(*w.shape[::-1], w.ctypes.data, b.ctypes.data, activation) for w, b in zip(arrays[::2], arrays[1::2])]
    table = np.array(rows, dtype=np.int64).reshape(-1, 5)
    table[-1:, 4] = LINEAR
    return table


def _cast_address(typing_context: Any, address: Any) -> Any:
    def cast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.voidptr(types.int64), cast


_pointer: Any = intrinsic(_cast_address)


@compiled
def borrow(array: Array) -> Array:
    """A view of a kernel's contiguous argument whose references are not counted. Counting can double a loop's time."""
    return carray(_pointer(array.ctypes.data), array.shape, array.dtype)


@compiled
def _at(address: int, shape: Any) -> np.ndarray:
    return carray(_pointer(address), shape, np.float32)


@compiled
def layer(table: np.ndarray, index: int) -> tuple[np.ndarray, np.ndarray]:
    """The weight ``(out, in)`` and the bias."""
    n_in, n_out = table[index, 0], table[index, 1]
    return _at(table[index, 2], (n_out, n_in)), _at(table[index, 3], n_out)


@compiled
def tanh(x: Any) -> Any:
    """A minimax rational fit, as exact as float32. Unlike the C library's, it vectorises."""
    x = float32(9) if x > float32(9) else x
    x = float32(-9) if x < float32(-9) else x
    s = x * x
    p = ((float32(1.34198249e-8) * s + float32(2.06612646e-5)) * s + float32(3.4989962e-3)) * s + float32(0.133839804)
    q = ((float32(7.80473057e-7) * s + float32(3.29103858e-4)) * s + float32(2.58902068e-2)) * s + float32(0.467173019)
    return x * (p * s + float32(1)) / (q * s + float32(1))


@compiled
def forward(table: np.ndarray, x: np.ndarray, hidden: np.ndarray, output: np.ndarray) -> None:
    """Fill ``output``, and leave the hidden layers' activations one after another in the flat array ``hidden``."""
    rows, start = len(x), types.int64(hidden.ctypes.data)  # an unsigned address plus an offset would be a float
    for index in range(len(table)):
        weight, bias = layer(table, index)
        n_out, n_in = weight.shape
        y = output if index == len(table) - 1 else _at(start, (rows, n_out))
        start += 4 * y.size
        if rows <= _FEW_ROWS or n_out == 1:
            for row in range(rows):
                for unit in range(n_out):
                    total = bias[unit]
                    for k in range(n_in):
                        total += weight[unit, k] * x[row, k]
                    y[row, unit] = total
        else:
            np.dot(x, weight.T, y)
            for row in range(rows):
                for unit in range(n_out):
                    y[row, unit] += bias[unit]
        flat = _at(types.int64(y.ctypes.data), y.size)
        if table[index, 4] == TANH:
            for k in range(flat.size):
                flat[k] = tanh(flat[k])
        elif table[index, 4] == RELU:
            for k in range(flat.size):
                flat[k] = float32(0) if flat[k] < 0 else flat[k]
        x = y


@compiled
def backward(
    table: np.ndarray,
    x: np.ndarray,
    hidden: np.ndarray,
    delta: np.ndarray,
    gradient_table: np.ndarray,
    x_gradient: np.ndarray,
) -> None:
    """Back-propagate ``delta``, the gradient at the output of :func:`forward`.

    :param hidden: as :func:`forward` left it, with room after that for its widest layer. It is overwritten.
    :param gradient_table: the arrays that receive the parameters' gradients; empty if they are not wanted
    :param x_gradient: receives the input's gradient; empty if it is not wanted
    """
    rows, end = len(x), types.int64(hidden.ctypes.data)
    for index in range(1, len(table)):
        end += 4 * rows * table[index, 0]
    spare = end
    for index in range(len(table) - 1, -1, -1):
        weight, _ = layer(table, index)
        n_out, n_in = weight.shape
        end -= 4 * rows * n_in
        inputs = _at(end, (rows, n_in)) if index else x
        if len(gradient_table):
            weight_gradient, bias_gradient = layer(gradient_table, index)
            np.dot(delta.T, inputs, weight_gradient)
            for unit in range(n_out):
                bias_gradient[unit] = 0
            for row in range(rows):
                for unit in range(n_out):
                    bias_gradient[unit] += delta[row, unit]
        if index or len(x_gradient):
            np.dot(delta, weight, _at(spare, (rows, n_in)) if index else x_gradient)
        if index:
            above, flat = _at(spare, inputs.size), _at(end, inputs.size)
            if table[index - 1, 4] == TANH:
                for k in range(flat.size):
                    flat[k] = above[k] * (float32(1) - flat[k] * flat[k])
            else:
                for k in range(flat.size):
                    flat[k] = above[k] * float32(flat[k] > 0)
            delta = inputs


@compiled
def adam_step(
    parameters: np.ndarray,
    gradient: np.ndarray,
    mean: np.ndarray,
    mean_square: np.ndarray,
    steps: int,
    learning_rate: float,
    beta1: float,
    beta2: float,
    eps: float,
    max_norm: float,
) -> None:
    """Step number ``steps``, counted from 1, on flat arrays. The gradient is first clipped, as torch clips it."""
    scale = float32(1)
    if max_norm < np.inf:
        square = float32(0)
        for k in range(gradient.size):
            square += gradient[k] * gradient[k]
        scale = float32(min(1.0, max_norm / (np.sqrt(square) + 1e-6)))
    root_correction = np.sqrt(1 - beta2 ** float(steps))
    rate, floor = float32(learning_rate * root_correction / (1 - beta1 ** float(steps))), float32(eps * root_correction)
    for k in range(gradient.size):
        g = gradient[k] * scale
        m = float32(beta1) * mean[k] + float32(1 - beta1) * g
        v = float32(beta2) * mean_square[k] + float32(1 - beta2) * g * g
        mean[k] = float32(0) if abs(m) < float32(_NEGLIGIBLE) else m
        mean_square[k] = float32(0) if v < float32(_NEGLIGIBLE) else v
        parameters[k] -= rate * m / (np.sqrt(v) + floor)


@compiled
def has_nan(x: np.ndarray) -> bool:
    found = False
    for value in x.flat:
        found |= np.isnan(value)
    return found
