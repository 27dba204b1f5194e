import numpy as np
import pytest

from sb3_constraints.core.shaping import accumulate, discounted_sums


@pytest.mark.parametrize("seed", range(5))
def test_discounted_sums_equal_the_backward_recursion(seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=(random.integers(1, 200), 3))
    ends, discount = random.random(values.shape) < 0.1, random.random()
    expected, following = np.zeros_like(values), 0.0
    for step in reversed(range(len(values))):
        following = expected[step] = values[step] + discount * ~ends[step] * following
    np.testing.assert_allclose(discounted_sums(values, ends, discount), expected, atol=1e-12)


@pytest.mark.parametrize("operation", [np.add, np.maximum])
@pytest.mark.parametrize("steps", [1, 2, 3, 8, 37])
def test_accumulate_equals_the_forward_recursion(steps, operation):
    random = np.random.default_rng(steps)
    values, starts, so_far = random.normal(size=(steps, 9)), random.random((steps, 9)) < 0.1, random.normal(size=9)
    expected = [so_far]
    for step in range(steps):
        expected.append(np.where(starts[step], values[step], operation(expected[-1], values[step])))
    np.testing.assert_allclose(accumulate(operation, values, starts, so_far), expected[1:])
