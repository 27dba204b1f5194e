import pytest

from sb3_constraints import Limit
from sb3_constraints.core.limits import inherit, parse_limits


@pytest.mark.parametrize(
    ("cost_limit", "cost_mode", "expected"),
    [
        (None, "sum", {"cost": Limit(0)}),
        (Limit(2, worst=9), "mean", {"cost": Limit(2, mode="mean", worst=9)}),
        ({"upper": "1e-2", "mode": "probability"}, "sum", {"cost": Limit(0.01, mode="probability")}),
        ({"a": Limit(1, mode="sum"), "b": {"upper": 2}}, "mean", {"a": Limit(1), "b": Limit(2, mode="mean")}),
        ({"lower": 1, "upper": "2", "risk": "5e-2"}, "max", {"cost": Limit(2, lower=1, risk=0.05, mode="max")}),
        ({"output": {"lower": 24}}, "sum", {"output": Limit(lower=24)}),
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
        (Limit(lower=95), "probability", "from 0 to 1"),
        ({"lower": 30, "upper": 24}, "sum", "less than its upper"),
        ({"upper": 1, "risk": 5}, "sum", "share of episodes"),
        ({"upper": 1, "risk": "5%"}, "sum", "risk must be"),
        ({"upper": 1, "risk": 0}, "sum", "above 0"),
        (Limit(0.1, risk=0.05), "probability", "Leave `risk` out"),
        ({"lower": 15, "worst": 50}, "sum", "the least under a lower limit"),
        ({"lower": 1, "upper": 2, "worst": 0}, "sum", "the pair"),
        ({"output": [24, 30]}, "sum", "For a range"),
    ],
)
def test_a_wrong_limit_is_refused(cost_limit, cost_mode, message):
    with pytest.raises(ValueError, match=message):
        parse_limits(cost_limit, cost_mode)


@pytest.mark.parametrize(
    ("earlier", "given", "expected"),
    [
        (Limit(5, mode="max", risk=0.1), 3, Limit(3, mode="max", risk=0.1)),
        (Limit(lower=5, worst=0), 3, Limit(lower=3, worst=0)),
        (Limit(5, lower=1), 3, Limit(3, lower=1)),
        (Limit(5, mode="max", risk=0.1, worst=9), Limit(3), Limit(3, mode="max", worst=9)),
        (Limit(5, worst=9), Limit(lower=3), Limit(lower=3)),
    ],
)
def test_a_number_moves_the_earlier_bound_and_a_limit_replaces_it(earlier, given, expected):
    assert parse_limits(inherit(given, earlier)) == {"cost": expected}


def test_an_entry_and_its_array_take_each_others_mode():
    peak = Limit(5, mode="max", risk=0.1)
    assert parse_limits({"torque": peak, "torque[0]": 2})["torque[0]"] == Limit(2, mode="max", risk=0.1)
    assert parse_limits({"torque": 5, "torque[0]": 2}, {"torque": "max"})["torque[0]"] == Limit(2, mode="max")
    assert parse_limits(inherit({"torque[0]": Limit(2)}, {"torque": peak})) == {"torque[0]": Limit(2, mode="max")}
    assert parse_limits(inherit({"torque": Limit(2)}, {"torque[0]": peak})) == {"torque": Limit(2, mode="max")}


def test_info_keys_may_be_named_like_a_limits_fields():
    assert parse_limits({"lower": Limit(3), "upper": 4}) == {"lower": Limit(3), "upper": Limit(4)}
