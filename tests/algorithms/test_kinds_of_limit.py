"""Lower limits, ranges, risks, peaks, arrays and hindsight replay, on problems whose optimum is known."""

import itertools
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy.stats import beta, norm
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from test_algorithms import ALGORITHMS, build
from test_lagrangian_ppo import SMALL
from toy_envs import Quadratic, Scripted, Wanderer

from sb3_constraints import (
    ActionRepeat,
    Controller,
    CostWrapper,
    LagrangianPPO,
    LagrangianSAC,
    Limit,
    ResidualShieldWrapper,
    VecCostWrapper,
)
from sb3_constraints import evaluate_constrained_policy as evaluate
from sb3_constraints.core.costs import EXCESS, CostLedger
from sb3_constraints.core.errors import CostError

pytestmark = pytest.mark.filterwarnings("ignore::sb3_constraints.core.errors.ConstraintWarning")


def trained(make, limit, steps=25_000):
    return build("ppo", make_vec_env(make, 8), cost_limit=limit, n_steps=32).learn(steps)


def action_of(model):
    return model.predict(np.zeros(1, np.float32), deterministic=True)[0]


@pytest.mark.parametrize(
    ("limit", "least", "most"),
    [(Limit(lower=1.4), 1.4, 1.65), (Limit(0.6, lower=0.4), 0.45, 0.6), (Limit(1.5, lower=1.3), 1.3, 1.45)],
)
def test_the_action_stops_at_the_end_of_the_limit_that_is_nearest_to_its_own_optimum_of_1(limit, least, most):
    model = trained(Quadratic, limit)
    assert least <= action_of(model)[0] <= most
    assert evaluate(model, Quadratic(), 4).feasible


def test_a_risk_keeps_a_noisy_cost_its_quantile_away_from_the_limit():
    def noisy():
        random = np.random.default_rng(0)
        return CostWrapper(Quadratic(), lambda obs, action, info: action[0] + random.normal(0, 0.2))

    model = trained(noisy, Limit(0.8, risk=0.05), 40_000)
    spread = np.hypot(0.2, model.policy.log_std.exp().item())  # the env's noise and the policy's
    # The rule aims well inside the risk, so it ends within one spread of the optimum and not on it.
    best = 0.8 - spread * norm.ppf(0.95)
    assert best - spread <= action_of(model)[0] <= best
    assert evaluate(model, make_vec_env(noisy, 8), 1000, deterministic=False).feasible


def test_a_risk_prefers_a_sure_cost_to_a_gamble_with_a_lower_mean():
    class Routes(Quadratic):
        """The toll road costs 4. The other pays more, and costs 10 one time in five. A risk of 5% gives it 1/4."""

        def __init__(self):
            super().__init__()
            self.action_space = spaces.Discrete(2)

        def step(self, action):
            cost = 10.0 * (self.np_random.random() < 0.2) if action else 4.0
            return np.zeros(1, np.float32), float(action), True, False, {"cost": cost}

    model = LagrangianPPO(
        "MlpPolicy", make_vec_env(Routes, 8), cost_limit=Limit(5, risk=0.05), n_steps=32, n_epochs=2, seed=0
    )
    result = evaluate(model.learn(50_000), make_vec_env(Routes, 8), 2000, deterministic=False)
    assert result.feasible and 0.1 < result.mean_reward <= 0.25


def test_a_limit_on_the_peak_holds_every_step_at_it():
    class ThreeSteps(Quadratic):
        def step(self, action):
            obs, reward, _, _, info = super().step(action)
            return obs, reward, next(self.steps) % 3 == 0, False, info

        def __init__(self):
            super().__init__()
            self.steps = itertools.count(1)

    assert 0.25 <= action_of(trained(ThreeSteps, Limit(0.5, mode="max"), 40_000))[0] <= 0.5


class Joints(gym.Env):
    """Each joint is best at its own angle, and costs that angle."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-2, 2, (3,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = -float(np.square(action - [1, 1, 0.2]).sum())
        return np.zeros(1, np.float32), reward, True, False, {"angle": action.copy()}


def test_each_entry_of_an_array_gets_its_own_multiplier(tmp_path):
    model = trained(Joints, {"angle": 0.6, "angle[1]": 0.3})
    assert action_of(model) == pytest.approx([0.52, 0.24, 0.2], abs=0.08)
    assert model.multipliers["angle[2]"] == 0 < model.multipliers["angle[0]"]
    model.save(tmp_path / "model")
    assert LagrangianPPO.load(tmp_path / "model").multipliers == model.multipliers
    Controller.from_model(model).save(tmp_path / "bundle")
    for policy in (model, LagrangianPPO.load(tmp_path / "model"), Controller.load(tmp_path / "bundle")):
        result = evaluate(policy, Joints(), 2)
        assert result.feasible and result.cost_limit == {"angle[0]": 0.6, "angle[1]": 0.3, "angle[2]": 0.6}


def several(obs, action, info):
    return {"both": [info["cost"], info["heat"]], "output": info["heat"]}


KINDS = {"both": Limit(1, risk=0.1), "output": Limit(9, lower=8), "cost": Limit(0.9, lower=0.7, mode="mean", risk=0.2)}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_learner_trains_saves_and_resumes_under_every_kind(name, tmp_path):
    def env():
        return make_vec_env(
            lambda: CostWrapper(Wanderer(spaces.Discrete(3) if name == "ppo_mask" else None), several), 4
        )

    model = build(name, env(), cost_limit=KINDS).learn(1100)
    assert {key for key, value in model.multipliers.items() if value} == {"both[0]", "both[1]", "output.lower", "cost"}
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model", env())
    assert loaded.constraints.state() == model.constraints.state()
    assert loaded.learn(600, reset_num_timesteps=False).multipliers != model.multipliers
    assert evaluate(loaded, env(), 4, cost_limit=KINDS).verdict == "infeasible"


@pytest.mark.parametrize("limits", [KINDS, Limit(lower=24), Limit(30, lower=24, worst=(0, 99))])
def test_a_controller_keeps_every_kind(limits, tmp_path):
    env = CostWrapper(Wanderer(spaces.Discrete(2)), several)
    model = LagrangianPPO("MlpPolicy", env, cost_limit=limits, **SMALL).learn(32)
    Controller.from_model(model).save(tmp_path)
    results = [evaluate(policy, env, 2) for policy in (model, Controller.load(tmp_path))]
    assert len({repr((result.cost_limit, result.lower_limit, result.risk)) for result in results}) == 1


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_an_array_that_appears_late_or_seldom_counts_from_then_on(name):
    steps = itertools.count(1)
    env = Scripted(lambda _: {"cost": np.array([1, 2])} if (step := next(steps)) > 700 and step % 2 else {})
    model = build(name, env, cost_limit=0.1, **({"n_steps": 100, "batch_size": 100} if name == "ppo" else {})).learn(
        1000
    )
    assert [each.total_cost for each in model.constraints.values()] == [150, 300]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ActionRepeat(Scripted(lambda step: {"cost": np.array([step, 1])}, 6), 3),
        lambda: ActionRepeat(CostWrapper(Scripted(lambda step: {"t": step}, 6), lambda o, a, info: (info["t"], 1)), 2),
        lambda: VecCostWrapper(
            gym.vector.SyncVectorEnv([lambda: Scripted(lambda step: {"cost": np.array([step, 1.0])}, 6)] * 3)
        ),
        lambda: VecCostWrapper(
            make_vec_env(lambda: Scripted(lambda step: {"t": step}, 6), 2),
            lambda obs, actions, infos: np.c_[infos["t"], np.ones(2)],
        ),
    ],
)
@pytest.mark.parametrize(("mode", "expected"), [("sum", [21, 6]), ("max", [6, 1]), ("mean", [3.5, 1])])
def test_an_array_comes_whole_through_each_wrapper(make, mode, expected):
    result = evaluate(lambda obs: np.zeros(1, np.float32), make(), 6, cost_limit=Limit(9, mode=mode))
    assert result.mean_cost == dict(zip(["cost[0]", "cost[1]"], expected))


def test_an_array_of_another_size_is_an_error():
    model = LagrangianPPO("MlpPolicy", Scripted(lambda _: {"cost": [1, 2]}), cost_limit=1, **SMALL).learn(32)
    with pytest.raises(CostError, match="had 2 entries, and now has 3"):
        evaluate(model, Scripted(lambda _: {"cost": [1, 2, 3]}), 1)
    for sizes in ([1, 2], [2, 1], [2, 3]):
        with pytest.raises(CostError, match="same shape at every step"):
            env = Scripted(lambda step, sizes=sizes: {"cost": np.ones(sizes[step > 2])})
            LagrangianPPO("MlpPolicy", env, cost_limit=1, **SMALL).learn(32)


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "terminal"])
@pytest.mark.parametrize("seed", range(3))
def test_the_added_excess_sums_to_the_episodes_own(mode, seed):
    random, limit = np.random.default_rng(seed), Limit(0.3, lower=-0.2, mode=mode, risk=0.1)
    ledger, added, ends, costs, lengths = CostLedger.of({"cost": limit}, 1), [], random.random(200) < 0.2, [], []
    for step, end in enumerate(ends):
        ledger.record([{"cost": random.normal()}], np.zeros(1), np.array([end]))
        if random.random() < 0.3 or step == 199:
            rollout = ledger.take()
            added += rollout.step_costs["cost" + EXCESS].ravel().tolist()
            costs += rollout.episode_costs["cost"].tolist()
            lengths += rollout.episode_lengths.tolist()
    sums = np.diff(np.cumsum(added)[ends], prepend=0) / (lengths if mode == "mean" else 1)
    assert sums == pytest.approx([max(cost - 0.3, -0.2 - cost, 0) for cost in costs], abs=1e-6)


def every_nth(n, usual, rare):
    episodes = itertools.count(1)
    return Scripted(lambda _: {"cost": usual if next(episodes) % n else rare}, length=1)


@pytest.mark.parametrize(
    ("limit", "episodes", "verdict"),
    [
        (Limit(5, risk=0.05), 50, "feasible, unconfirmed"),
        (Limit(5, risk=0.05), 400, "feasible"),
        (Limit(5, risk=0.01), 400, "infeasible"),
        (Limit(lower=2), 50, "infeasible"),
        (Limit(lower=0.5), 50, "feasible, unconfirmed"),
        (Limit(lower=0.5, worst=0), 50, "feasible"),
        (Limit(3, lower=0.5), 50, "feasible, unconfirmed"),
        (Limit(3, lower=0.5, worst=(0, 10)), 50, "feasible"),
        (Limit(1.1, lower=0.5), 50, "infeasible"),
        (Limit(20, lower=2, risk=0.5), 50, "infeasible"),
    ],
)
def test_the_verdict_on_each_kind(limit, episodes, verdict):
    result = evaluate(lambda obs: np.zeros(1), every_nth(50, 1, 10), episodes, cost_limit=limit)
    assert result.verdict == verdict and verdict in str(result)
    assert result.to_dict()["costs"]["cost"]["met"] == (verdict != "infeasible")
    if limit.risk and limit.lower is None:
        outside = episodes // 50
        assert result.cost_upper_bound["cost"] == pytest.approx(
            beta.ppf(0.95, outside + 1, episodes - outside), rel=1e-4
        )


def test_more_episodes_are_played_until_a_risk_is_confirmed():
    result = evaluate(
        lambda obs: np.zeros(1), every_nth(100, 1, 10), 25, cost_limit=Limit(5, risk=0.05), max_episodes=3200
    )
    assert result.confirmed and 25 < len(result.episode_rewards) < 3200


def flipping():
    return CostWrapper(BitFlippingEnv(3, continuous=True, max_steps=4), lambda obs, action, info: float(action[0]))


@pytest.mark.parametrize("fast", [True, False])
def test_hindsight_replay_relabels_the_goal_and_keeps_the_cost(fast, tmp_path):
    options = {"cost_limit": 0, "multiplier": "fixed", "multiplier_kwargs": {"initial": 10}, "fast": fast, "seed": 0}
    model = LagrangianSAC("MultiInputPolicy", flipping(), replay_buffer_class=HerReplayBuffer, batch_size=8, **options)
    model.learn(150).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = LagrangianSAC.load(tmp_path / "model", flipping())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loaded.load_replay_buffer(tmp_path / "buffer")
    evaluate(loaded, loaded.env, 2)
    samples = loaded.learn(10, reset_num_timesteps=False).replay_buffer.sample(500)
    reached = (samples.next_observations["achieved_goal"] == samples.observations["desired_goal"]).all(1).numpy()
    assert reached.mean() > 0.4
    np.testing.assert_allclose(samples.rewards[:, 0], reached - 1 - 10 * samples.actions[:, 0].numpy(), atol=1e-4)


def test_episodes_before_an_arrays_first_report_cost_nothing():
    episodes = itertools.count(1)
    env = Scripted(lambda _: {"cost": [10, 5]} if next(episodes) > 8 else {}, length=1)
    assert evaluate(lambda obs: np.zeros(1), env, 10, cost_limit=5).mean_cost == {"cost[0]": 2, "cost[1]": 1}


def test_a_lower_limit_is_not_judged_on_longer_episodes_and_stays_one_through_loading(tmp_path):
    def env(steps):
        return gym.wrappers.TimeLimit(Scripted(length=None), steps)

    model = LagrangianPPO("MlpPolicy", env(20), cost_limit=Limit(lower=30), **SMALL).learn(128)
    with pytest.raises(ValueError, match="last up to 60"):
        evaluate(model, env(60), 1)
    model.save(tmp_path / "model")
    loaded = LagrangianPPO.load(tmp_path / "model", cost_limit=2, cost_mode="mean")
    assert loaded.constraints.limits == {"cost": Limit(lower=2, mode="mean")}


def test_a_new_model_takes_a_replay_buffer_with_an_array_cost(tmp_path):
    def model():
        return build("sac", Scripted(lambda _: {"cost": [1, 2]}), cost_limit=1)

    model().learn(20).save_replay_buffer(tmp_path / "buffer")
    (fresh := model()).load_replay_buffer(tmp_path / "buffer")
    assert fresh.learn(8).replay_buffer.stored_costs()["cost[1]"].sum() == 2 * 28


def test_a_lower_limit_on_the_boundarys_cost_does_not_excuse_violations():
    env = ResidualShieldWrapper(Scripted(), "cost")
    assert evaluate(lambda obs: np.zeros(1, np.float32), env, 2, cost_limit=Limit(lower=1)).verdict == "infeasible"
