"""What the default rule adds to an on-policy learner's advantages: the linear critic, and near misses."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy.spatial.distance import cdist
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from test_lagrangian_ppo import IMAGE, SMALL, first_rollout
from toy_envs import Scripted, Wanderer

from sb3_constraints import LagrangianPPO, LagrangianRecurrentPPO, LagrangianTRPO
from sb3_constraints.core.linear_critic import LinearCritic
from sb3_constraints.core.near_misses import near_miss_costs, remember
from sb3_constraints.core.shaping import discounted_sums

GAMMA, GAE_LAMBDA = 0.95, 0.7
OPTIONS = SMALL | {"n_steps": 128}


def random_walk(seed, steps, envs):
    """A chain of 7 states that pays its position and terminates off either end, with its exact values."""
    random = np.random.default_rng(seed)
    rewards = np.arange(7.0)
    values = np.linalg.solve(np.eye(7) - GAMMA * (np.eye(7, k=1) + np.eye(7, k=-1)) / 2, rewards)
    states, ends = np.full((steps + 1, envs), 3), np.zeros((steps, envs), bool)
    for step in range(steps):
        moved = states[step] + random.choice([-1, 1], envs)
        ends[step] = (moved < 0) | (moved > 6)
        states[step + 1] = np.where(ends[step], 3, moved)

    def gae(critic):
        errors = rewards[states[:-1]] + GAMMA * ~ends * critic[states[1:]] - critic[states[:-1]]
        return discounted_sums(errors, ends, GAMMA * GAE_LAMBDA)

    return states[:-1, :, None].astype(np.float32), ends, gae(np.zeros(7)), gae(values)


def error_of(observations, advantages, ends):
    return LinearCritic(observations).advantage_error(advantages, ends, np.zeros_like(ends), GAMMA, GAE_LAMBDA)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("steps", "envs"), [(4000, 1), (1000, 4)])
def test_the_linear_critic_recovers_the_advantages_of_the_exact_values(seed, steps, envs):
    observations, ends, blind, exact = random_walk(seed, steps, envs)
    corrected = blind - error_of(observations, blind, ends)
    assert np.abs(corrected - exact).mean() < 0.15 * np.abs(blind - exact).mean()


@pytest.mark.parametrize("seed", range(3))
def test_it_leaves_the_advantages_of_a_right_critic_alone(seed):
    observations, ends, _, exact = random_walk(seed, 1000, 4)
    assert error_of(observations, exact, ends).std() < 0.1 * exact.std()


def test_a_timeout_is_not_a_termination():
    ends = (np.arange(4000) % 10 == 9)[:, None]
    ones = np.ones(ends.shape)
    blind = discounted_sums(ones, ends, GAMMA * GAE_LAMBDA)
    # A reward of 1 for ever is worth 1 / (1 − γ) everywhere, which leaves no advantage.
    error = LinearCritic(ones[..., None]).advantage_error(blind, ends, ends, GAMMA, GAE_LAMBDA)
    np.testing.assert_allclose(error, blind, rtol=0.01)


def test_it_is_free_of_units():
    observations, ends, blind, _ = random_walk(0, 500, 2)
    rescaled = error_of(1e3 * observations - 5e3, 1e-3 * blind, ends)
    np.testing.assert_allclose(1e3 * rescaled, error_of(observations, blind, ends), atol=0.02)


def test_surprise_keeps_what_the_observations_do_not_predict():
    observations, noise = np.random.default_rng(0).normal(size=(2, 1000, 4, 1))
    values = 5 * np.sin(observations) + noise
    assert (LinearCritic(observations).surprise(values[..., 0]) - noise[..., 0]).std() < 0.15


@pytest.mark.parametrize("seed", range(3))
def test_a_near_miss_costs_less_the_further_it_is_from_a_violation(seed):
    random = np.random.default_rng(seed)
    observations = random.normal(size=(50, 2, 3)) * [1, 1e3, 1e-3] + 10
    charges = 8.0 * (random.random((50, 2)) < 0.1)
    costs = near_miss_costs(remember([], observations, charges), observations)
    flat = observations.reshape(-1, 3)
    distances = cdist(flat, observations[charges > 0], "seuclidean", V=3 * flat.var(0)).min(1)
    assert 0 < costs.max() <= 8
    assert np.corrcoef(np.log(costs.ravel()), distances)[0, 1] == pytest.approx(-1)


def test_the_memory_is_bounded_and_keeps_the_latest():
    violations = []
    for rollout in range(20):
        violations = remember(violations, np.full((500, 2, 1), rollout), np.ones((500, 2)))
    assert len(violations) < 500
    assert 0 < violations[0][1] < violations[-1][1] == 19


class Ledge(gym.Env):
    """The action is the next position, which is observed in large units. Above ``edge`` it costs 1. Nothing pays."""

    observation_space = spaces.Box(0, 2000, (1,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)
    edge = 0.8

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.position = 0, 0.0
        return np.float32([1000]), {}

    def step(self, action):
        cost, self.position = float(self.position > self.edge), float(action[0])
        self.steps += 1
        return np.float32([1000 + 100 * self.position]), 0.0, self.steps == 8, False, {"cost": cost}


@pytest.mark.parametrize(("limit", "mode"), [(0, "sum"), (0.01, "probability")])
def test_a_loaded_model_shuns_the_places_of_violations_that_it_no_longer_sees(limit, mode, tmp_path):
    env = VecNormalize(make_vec_env(Ledge, 4))
    model = LagrangianPPO("MlpPolicy", env, cost_limit=limit, cost_mode=mode, **OPTIONS).learn(1024)
    places = np.array(model.constraints["cost"].violations)[:, 1]
    assert np.median(places) == pytest.approx(1100, abs=3)
    model.save(tmp_path / "model")

    def advantages(**forget):
        env = VecNormalize(make_vec_env(Ledge, 4, seed=0))
        for each in env.venv.envs:
            each.unwrapped.edge = 2
        loaded = LagrangianPPO.load(tmp_path / "model", env)
        vars(loaded.constraints["cost"]).update(forget)
        return first_rollout(loaded)[0].T.ravel(), loaded.rollout_buffer.actions.ravel()

    (wary, actions), (blind, _) = advantages(), advantages(violations=[])
    shift = wary - blind
    assert shift[actions > 1].mean() < 0 < shift[actions < 0].mean()
    assert np.corrcoef(shift, actions > 1)[0, 1] < -0.3


@pytest.mark.parametrize(("limit", "corrected"), [(1, True), (1000, False)])
def test_only_a_rollout_above_the_limit_gets_the_linear_critic(limit, corrected):
    def rollout(**options):
        model = LagrangianPPO("MlpPolicy", make_vec_env(Wanderer, 4), cost_limit=limit, **options, **OPTIONS)
        return first_rollout(model), model.multipliers

    (advantages, returns), multipliers = rollout(multiplier_kwargs={"initial": 1})
    (plain_advantages, plain_returns), _ = rollout(multiplier="fixed", multiplier_kwargs={"initial": multipliers})
    np.testing.assert_array_equal(returns, plain_returns)
    assert np.array_equal(advantages, plain_advantages) != corrected


VECTOR = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize(
    ("algorithm", "policy", "space", "wrap", "entries"),
    [
        (LagrangianPPO, "MlpPolicy", spaces.Discrete(3), None, 3),
        (LagrangianPPO, "MlpPolicy", spaces.MultiDiscrete([2, 3]), None, 5),
        (LagrangianPPO, "MlpPolicy", spaces.MultiBinary([2, 2]), None, 4),
        (LagrangianPPO, "MlpPolicy", VECTOR, lambda env: VecFrameStack(VecNormalize(env), 3), 6),
        (LagrangianPPO, "CnnPolicy", IMAGE, None, None),
        (
            LagrangianPPO,
            "MultiInputPolicy",
            spaces.Dict(image=IMAGE, vector=VECTOR, choice=spaces.Discrete(3)),
            lambda env: VecNormalize(env, norm_obs_keys=["vector"]),
            5,
        ),
        (LagrangianRecurrentPPO, "MlpLstmPolicy", VECTOR, VecNormalize, 2),
        (LagrangianTRPO, "MlpPolicy", VECTOR, None, 2),
    ],
)
def test_every_space_takes_part_but_for_images(algorithm, policy, space, wrap, entries):
    random = np.random.default_rng(0)
    env = make_vec_env(lambda: Scripted(lambda step: {"cost": random.random() < 0.2}, 5, copy.deepcopy(space)))
    model = algorithm(policy, wrap(env) if wrap else env, cost_limit=0, n_steps=128, batch_size=128, seed=0).learn(128)
    assert np.isfinite(model.policy.parameters_to_vector()).all()
    assert {len(row) - 1 for row in model.constraints["cost"].violations} == ({entries} if entries else set())
