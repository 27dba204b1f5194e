import pytest

from sb3_constraints import Limit
from sb3_constraints.core.limits import parse_limits


@pytest.mark.parametrize(
    ("cost_limit", "cost_mode", "expected"),
    [
        (None, "sum", {"cost": Limit(0)}),
        (Limit(2, worst=9), "mean", {"cost": Limit(2, mode="mean", worst=9)}),
        ({"upper": "1e-2", "mode": "probability"}, "sum", {"cost": Limit(0.01, mode="probability")}),
        ({"a": Limit(1, mode="sum"), "b": {"upper": 2}}, "mean", {"a": Limit(1), "b": Limit(2, mode="mean")}),
        ({"upper": 1, "lower_arm": 2}, {"upper": "mean"}, {"upper": Limit(1, mode="mean"), "lower_arm": Limit(2)}),
    ],
)
def test_a_limit_stands_wherever_a_number_does(cost_limit, cost_mode, expected):
    assert parse_limits(cost_limit, cost_mode) == expected


@pytest.mark.parametrize(
    ("cost_limit", "cost_mode", "message"),
    [
        ({"heat": {"uper": 1}}, "sum", "Did you mean 'upper'"),
        ({"heat": {"worst": 1}}, "sum", "cost_limit of 'heat'"),
        ({"heat": {"upper": 1, "worst": "much"}}, "sum", "worst must be"),
        ({"heat": Limit(1, mode="mean")}, {"heat": "sum"}, "different modes"),
        (Limit(5), "probability", "from 0 to 1"),
    ],
)
def test_a_wrong_limit_is_refused(cost_limit, cost_mode, message):
    with pytest.raises(ValueError, match=message):
        parse_limits(cost_limit, cost_mode)
