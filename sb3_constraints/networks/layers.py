"""A dense layer for one float64 row at a time, for kernels that roll a network out step by step."""

import numba
import numpy as np

from sb3_constraints.networks.compiling import compiled
from sb3_constraints.networks.kernels import pointer

Array = np.ndarray


@compiled
def borrow(array: Array) -> Array:
    """A view of a kernel's contiguous argument whose references are not counted. Counting can double a loop's time."""
    return numba.carray(pointer(array.ctypes.data), array.shape, array.dtype)


@compiled
def tanh_layer(weight: Array, inputs: Array, outputs: Array) -> None:
    """``outputs = tanh(inputs @ weight)``, by a Padé approximant that vectorises and is within 1e-4."""
    width = weight.shape[1]
    for j in range(width):
        outputs[j] = 0.0
    whole = weight.shape[0] // 4 * 4
    for i in range(0, whole, 4):  # four rows at a time spare three loads and stores of the outputs
        a, b, c, d = inputs[i], inputs[i + 1], inputs[i + 2], inputs[i + 3]
        for j in range(width):
            outputs[j] += a * weight[i, j] + b * weight[i + 1, j] + c * weight[i + 2, j] + d * weight[i + 3, j]
    for i in range(whole, weight.shape[0]):
        value = inputs[i]
        for j in range(width):
            outputs[j] += value * weight[i, j]
    for j in range(width):
        x = outputs[j]
        x = 4.97 if x > 4.97 else (-4.97 if x < -4.97 else x)
        s = x * x
        outputs[j] = x * (135135 + s * (17325 + s * (378 + s))) / (135135 + s * (62370 + s * (3150 + 28 * s)))
