"""Arrays as kernels take them."""

import numba
import numpy as np

from sb3_constraints.networks.compiling import compiled
from sb3_constraints.networks.kernels import pointer

Array = np.ndarray


@compiled
def borrow(array: Array) -> Array:
    """A view of a kernel's contiguous argument whose references are not counted. Counting can double a loop's time."""
    return numba.carray(pointer(array.ctypes.data), array.shape, array.dtype)
