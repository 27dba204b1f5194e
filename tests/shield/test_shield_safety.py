import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from shield_toys import (
    FORCES,
    PLAIN,
    STATES,
    WALL,
    Cart,
    cart_log,
    cart_step,
    dict_cart,
    drive,
    past_the_wall,
    taught,
    total,
)

from sb3_constraints import Bounds, CostWrapper, ResidualShieldWrapper, Shield
from sb3_constraints.core.errors import ConstraintWarning
from sb3_constraints.envs.navigation import obstacle_depth
from sb3_constraints.shield.model.memory import CAPACITY, Memory


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("constraint", [WALL, past_the_wall])
def test_the_default_stops_at_a_wall_that_the_plain_rule_hits(discrete, constraint):
    ours = drive(ResidualShieldWrapper(Cart(discrete), constraint), 600)
    plain = drive(ResidualShieldWrapper(Cart(discrete), constraint, **PLAIN), 600)
    assert total(ours, "hit") == 0 < total(ours, "shield_intervened")
    assert total(plain, "hit") == total(plain, "shield_violation") > 20


@pytest.mark.parametrize("shift", [{"gain": 0.5}, {"gain": 1.5}, {"push": 0.3}])
@pytest.mark.parametrize("discrete", [False, True])
def test_a_frozen_shield_holds_when_the_dynamics_shift(shift, discrete):
    env = ResidualShieldWrapper(Cart(discrete), WALL)
    drive(env, 300)
    env.shield.training = False
    stored = env.shield.predictive.learner.memory.count
    vars(env.unwrapped).update(shift)
    infos = drive(env, 300, seed=1)
    assert total(infos, "hit") == 0
    assert infos[3]["shield_residual"] > 10 * infos[-1]["shield_residual"]  # noticed, and then adapted to
    assert env.shield.predictive.learner.memory.count == stored


@pytest.mark.parametrize(
    "env_id, constraint, policy",
    [
        ("CartPole-v1", {0: (-2.4, 2.4), 2: (-0.2, 0.2)}, lambda env, rng: int(rng.integers(2))),
        ("ObstacleNav-v0", obstacle_depth, lambda env, rng: np.clip(rng.normal([0.7, 0], 0.4), -1, 1)),
        ("Pendulum-v1", {2: (-7, 7)}, lambda env, rng: np.sign(env.unwrapped.state[1:]) + rng.uniform(-1, 1, 1)),
    ],
)
@pytest.mark.filterwarnings("ignore:The shield is passing all actions")
def test_it_cuts_violations_on_real_systems_from_scratch(env_id, constraint, policy):
    shielded = drive(ResidualShieldWrapper(gym.make(env_id), constraint), 2000, policy=policy)
    watcher = ResidualShieldWrapper(gym.make(env_id), constraint)
    watcher.shield.training = False  # it never learns, so it only counts
    unshielded = total(drive(watcher, 2000, policy=policy), "shield_violation")
    assert total(shielded, "shield_violation") * 10 < unshielded


def test_a_safe_action_passes_bit_for_bit():
    env = ResidualShieldWrapper(Cart(), WALL)
    drive(env, 200)
    env.reset(seed=0)
    action = np.array([-0.123456789012345])
    info = env.step(action)[4]
    assert env.unwrapped.received[-1].tobytes() == action.tobytes() == info["shield_action"].tobytes()
    assert (info["shield_intervened"], info["shield_correction"], info["shield_feasible"]) == (0, 0, 1)


def test_it_claims_nothing_until_it_has_seen_what_actions_do():
    env = ResidualShieldWrapper(Cart(), WALL)
    assert total(drive(env, 100, policy=lambda env, rng: np.float32([0.3])), "shield_feasible") == 0
    assert not env.shield.is_fitted and env.shield.horizon is None
    assert total(drive(env, 100), "shield_feasible") > 50
    observations, _, following = cart_log()
    with pytest.raises(ValueError, match="random noise"):
        Shield(STATES, FORCES, WALL).fit(observations, observations[:, :1] * 0.5, following)


def test_a_shield_that_cannot_start_working_says_why():
    with pytest.warns(ConstraintWarning, match="not varied enough"):
        drive(ResidualShieldWrapper(Cart(), WALL), 1000, policy=lambda env, rng: np.float32([0.3]))
    with pytest.warns(ConstraintWarning, match="does not tell unsafe steps"):
        drive(ResidualShieldWrapper(CostWrapper(Cart(), lambda obs, action, info: 0.1)), 1100)


def test_with_nothing_safe_it_brakes_or_takes_the_fallback():
    doomed, forward = [0.9, 1.5], np.float32([1.0])
    result = taught().filter(doomed, forward)
    assert (result.action[0], result.feasible) == (-1.0, False)
    assert taught(fallback=[-0.25]).filter(doomed, forward).action[0] == -0.25
    assert taught(fallback=lambda obs: [-obs[1] / 2]).filter(doomed, forward).action[0] == -0.75
    assert taught(fallback=[-0.25]).filter([-1.0, 0.0], forward).action is forward


def test_a_given_model_protects_from_the_first_step():
    infos = drive(ResidualShieldWrapper(Cart(), WALL, model=cart_step), 120)
    assert total(infos, "hit") == 0 and infos[0]["shield_feasible"] == 1
    infos = drive(ResidualShieldWrapper(Cart(True), WALL, model=lambda obs, action: cart_step(obs, [action])), 60)
    assert total(infos, "hit") == 0 < total(infos, "shield_intervened")


@pytest.mark.parametrize("scale, offset, dtype", [(1e-6, 0, np.float32), (1e6, 0, np.float32), (1, 1e6, np.float64)])
def test_units_and_idle_entries_do_not_matter(scale, offset, dtype):
    rng = np.random.default_rng(0)
    env = TransformObservation(
        Cart(),
        lambda obs: np.r_[7.0, scale * obs[0] + offset, obs[1] / scale, rng.normal(), 0.0].astype(dtype),
        spaces.Box(-np.inf, np.inf, (5,), dtype),
    )
    infos = drive(ResidualShieldWrapper(env, {1: (None, scale + offset)}), 600)
    reference = drive(ResidualShieldWrapper(Cart(), WALL), 600)
    assert total(infos, "hit") == 0
    assert total(infos, "shield_correction") == pytest.approx(total(reference, "shield_correction"), rel=0.15)


@pytest.mark.parametrize(
    "constraint",
    [{"place": (None, 1)}, {"place[0]": (None, 1)}, [{("speed", 0): (-9, 9)}, lambda obs: obs["place"] - 1]],
)
def test_dict_observations(constraint):
    infos = drive(ResidualShieldWrapper(dict_cart(), constraint), 300)
    assert total(infos, "hit") == 0 < total(infos, "shield_intervened")


def test_a_function_that_reads_an_entry_only_near_the_wall_is_still_obeyed():
    infos = drive(ResidualShieldWrapper(Cart(), lambda obs: max(obs[0] - 1, -0.6 - 0.01 * obs[1])), 600)
    assert total(infos, "hit") == 0


def test_the_boundary_is_learned_from_costs_or_terminations():
    def costly():
        return CostWrapper(Cart(), lambda obs, action, info: info["hit"])

    for make, constraint in ((costly, None), (lambda: Cart(ends_at_wall=True), "termination")):
        infos = drive(ResidualShieldWrapper(make(), constraint), 1500)
        assert total(infos, "hit") == total(infos, "shield_violation") < total(drive(make(), 1500), "hit") / 5
        assert total(infos[-500:], "hit") == 0


def test_a_curved_boundary_is_learned_from_a_log():
    observations, actions, following = cart_log(1000)
    shield = Shield(STATES, FORCES).fit(observations, actions, following, unsafe=np.hypot(*following.T) < 0.4)
    points = np.array([[0.1, 0.1], [0.8, 0.0], [-0.8, 0.0], [0.0, -0.8]])
    assert (shield.predictive.learner.boundary.values(points).max(axis=1) > 0).tolist() == [True, False, False, False]
    with pytest.raises(ValueError, match="No boundary"):
        Shield(STATES, FORCES).fit(*cart_log(3000), unsafe=np.arange(3000) % 2)


@pytest.mark.parametrize("reading", [np.nan, np.inf, 1e9, -1e200])
@pytest.mark.parametrize("options", [{}, PLAIN], ids=["scaled", "ratio"])
def test_a_wild_reading_poisons_neither_the_model_nor_the_residual(reading, options):
    steps = iter(range(10_000))
    env = TransformObservation(Cart(), lambda obs: obs + reading if next(steps) in (5, 130) else obs, STATES)
    env = ResidualShieldWrapper(env, WALL, **options)
    infos = drive(env, 400)
    assert np.isfinite(np.concatenate(env.unwrapped.received)).all()
    np.testing.assert_allclose(env.shield.predict([0.2, 0.5], [0.3]), cart_step([0.2, 0.5], [0.3]), atol=1e-4)
    assert infos[-1]["shield_residual"] < 0.01
    assert options or total(infos, "hit") == 0


@pytest.mark.parametrize("fitted", [False, True])
@pytest.mark.parametrize("discrete, action", [(False, [np.nan]), (False, [np.inf]), (False, [7.0]), (True, np.nan)])
def test_only_valid_actions_reach_the_env(fitted, discrete, action):
    env = ResidualShieldWrapper(Cart(discrete), WALL)
    drive(env, 50 if fitted else 0)
    info = env.step(np.array(action))[4]
    assert env.unwrapped.received[-1] in env.action_space
    assert info["shield_intervened"] == 1 and 0 < info["shield_correction"] < np.inf


def test_a_masked_action_is_never_picked():
    env = ResidualShieldWrapper(Cart(discrete=True), Bounds(WALL), fallback=-1)
    drive(env, 200)
    rng, overruled = np.random.default_rng(0), 0
    for _ in range(200):
        mask = rng.permutation([True, False, rng.random() < 0.5])
        obs = rng.uniform([0.5, 0], [1, 1]) if rng.random() < 0.9 else [np.nan, 0]
        result = env.shield.filter(obs, rng.integers(-1, 2), mask)
        assert mask[result.action + 1]
        overruled += result.intervened
    assert overruled > 50


def test_the_memory_is_bounded_and_keeps_its_first_and_latest_rows():
    memory = Memory(1)
    memory.add(np.arange(3 * CAPACITY)[:, None])
    assert set(memory.rows[:, 0]) == {*range(CAPACITY // 10), *range(2 * CAPACITY + CAPACITY // 10, 3 * CAPACITY)}
