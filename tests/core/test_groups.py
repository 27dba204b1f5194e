import numpy as np
import pytest
from scipy import stats

from sb3_constraints.core.groups import group_advantages


@pytest.mark.parametrize("seed", range(5))
def test_group_advantages_keep_the_order_and_ignore_shift_and_scale(seed):
    scores = np.random.default_rng(seed).normal(size=(4, 6))
    scores[0] = 0.1
    advantages = group_advantages(scores)
    assert not advantages[0].any()
    np.testing.assert_array_equal(advantages[1:].argsort(), scores[1:].argsort())
    np.testing.assert_allclose(group_advantages(1e3 * scores + np.arange(4)[:, None]), advantages, atol=1e-9)
    expected = (stats.zscore(scores[1]) + stats.zscore(stats.rankdata(scores[1]))) / 2
    np.testing.assert_allclose(advantages[1], expected)
