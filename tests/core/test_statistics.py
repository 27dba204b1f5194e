import numpy as np
import pytest
from scipy import stats

from sb3_constraints.core.statistics import mean_upper_bound, paired_permutation_test


@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.9999])
@pytest.mark.parametrize(
    ("violations", "episodes"), [(0, 1), (0, 50), (1, 50), (7, 50), (49, 50), (0, 100_000), (3, 100_000), (4999, 5000)]
)
def test_the_bound_on_a_probability_is_clopper_pearson(violations, episodes, confidence):
    expected = stats.binomtest(violations, episodes, alternative="less").proportion_ci(confidence).high
    costs = np.arange(episodes) < violations
    assert mean_upper_bound(costs, 1, confidence) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_the_bound_is_the_quantile_of_the_dirichlet_weighted_mean(seed):
    random = np.random.default_rng(seed)
    costs = random.lognormal(0, seed / 2, random.integers(1, 30)) - 1
    worst = costs.max() * random.choice([1, 2, 50]) if costs.max() > 0 else 1
    means = random.dirichlet(np.ones(len(costs) + 1), 100_000) @ np.append(costs, worst)
    assert np.mean(means <= mean_upper_bound(costs, worst)) == pytest.approx(0.95, abs=0.003)


@pytest.mark.parametrize("rate", [0.02, 1])
def test_the_bound_covers_the_mean_of_rare_costs(rate):
    random = np.random.default_rng(0)
    samples = (random.random((200, 20)) < rate) * random.uniform(50, 150, (200, 20))
    bounds = np.array([mean_upper_bound(sample, worst=150) for sample in samples])
    assert np.mean(bounds >= 100 * rate) >= 0.95
    assert np.min(bounds) < 100 * rate + 20


def test_the_permutation_test_is_exact():
    assert paired_permutation_test(np.arange(8) + 1.0, np.zeros(8)) == pytest.approx(2 / 2**8)
    assert paired_permutation_test([1, 2], [2, 1]) == 1
