import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy.optimize import minimize
from shield_toys import FORCES, PLAIN, STATES, WALL, cart_log, cart_step, taught

from sb3_constraints import Shield
from sb3_constraints.shield.differentiable import project_action, project_with_shield
from sb3_constraints.shield.model.residual import residual_ratio

PLANE = spaces.Box(-np.inf, np.inf, (2,), np.float64)
UNEVEN = spaces.Box(np.array([-1.0, -0.5]), np.array([2.0, 0.5]), dtype=np.float64)


def slide(obs, action):
    return obs + 0.5 * action + 0.05 * np.sin(action[::-1])


def slsqp(proposal, excess):
    bounds = list(zip(UNEVEN.low, UNEVEN.high))
    constraint = {"type": "ineq", "fun": lambda action: -np.atleast_1d(excess(action))}
    return minimize(
        lambda action: 0.5 * np.square(action - proposal).sum(),
        proposal,
        method="SLSQP",
        bounds=bounds,
        constraints=constraint,
        tol=1e-12,
    )


@pytest.mark.parametrize(
    "h",
    [lambda x: x[0] + 2 * x[1] - 0.3, lambda x: x @ x - 1.0, lambda x: np.array([x @ x - 1.0, x[0] - x[1] - 0.4])],
    ids=["half-plane", "disc", "two at once"],
)
def test_the_plain_projection_agrees_with_slsqp(h):
    rng, compared = np.random.default_rng(0), 0
    shield = Shield(PLANE, UNEVEN, h, model=slide, **PLAIN)
    for _ in range(80):
        obs, proposal = rng.uniform(-0.9, 0.9, 2), rng.uniform(UNEVEN.low, UNEVEN.high)
        result = shield.filter(obs, proposal)
        reference = slsqp(proposal, lambda action, obs=obs: h(slide(obs, action)))
        if reference.success and result.intervened:
            compared += 1
            assert result.feasible and np.max(h(slide(obs, result.action))) <= 0
            np.testing.assert_allclose(result.action, reference.x, atol=0.02)
            assert result.correction == pytest.approx(np.linalg.norm(reference.x - proposal), abs=2e-3)
        assert result.intervened == (np.max(h(slide(obs, proposal))) > 0) or not result.feasible
    assert compared >= 15


def test_with_no_safe_action_it_violates_as_little_as_slsqp_can():
    def h(x):
        return x @ x - 1.0

    rng, shield = np.random.default_rng(1), Shield(PLANE, UNEVEN, h, model=slide, **PLAIN)
    for _ in range(20):
        obs, proposal = rng.choice([-1, 1], 2) * rng.uniform(1.5, 3, 2), rng.uniform(UNEVEN.low, UNEVEN.high)
        least = minimize(
            lambda action, obs=obs: h(slide(obs, action)),
            proposal,
            method="SLSQP",
            bounds=list(zip(UNEVEN.low, UNEVEN.high)),
        )
        result = shield.filter(obs, proposal)
        assert least.fun > 0 and not result.feasible
        assert h(slide(obs, result.action)) == pytest.approx(least.fun, abs=2e-3)


def test_a_learned_model_gives_the_closed_form_correction():
    shield = Shield(STATES, FORCES, {1: (None, 0.5)}, **PLAIN).fit(*cart_log())
    result = shield.filter([0.0, 0.5], np.float32([0.9]))
    assert result.action[0] == pytest.approx((0.5 - 0.95 * 0.5) / 0.1, abs=2e-3)
    assert (result.action.dtype, result.margin) == (np.float32, 0.0)


def test_the_plain_margin_is_kappa_times_the_clipped_ratio():
    shield = Shield(STATES, FORCES, WALL, model=cart_step, kappa=0.2, residual_floor=0.01, max_ratio=2.0, **PLAIN)
    shield.training = False
    obs, action, average = np.zeros(2), np.float32([0.0]), 0.0
    assert shield.filter(obs, action).margin == 0
    for distance in (0.005, 0.01, 0.1, 0.0):
        shield.observe(obs, action, [0.6 * distance, 0.8 * distance])
        assert shield.filter(obs, action).margin == pytest.approx(0.2 * min(distance / (0.01 + average), 2.0))
        average += 0.07 * (distance - average)
    assert residual_ratio(0.0, 0.0, 0.0, 3.0) == 0


@pytest.mark.parametrize("options", [PLAIN, {}], ids=["ratio", "scaled"])
def test_the_margin_is_monotone_in_the_residual_and_zero_without_one(options):
    margins = []
    for error in (0.0, 1e-4, 1e-3, 2e-3, 1e-2, 1.0):
        shield = Shield(STATES, FORCES, WALL, model=cart_step, **options)
        shield.filter(np.zeros(2), np.float32([0]))
        shield.observe(np.zeros(2), np.float32([0]), [error, error])
        margins.append(shield.filter(np.zeros(2), np.float32([0])).margin)
    assert margins[0] == pytest.approx(0, abs=1e-12)
    assert margins == sorted(margins) and margins[1] < margins[2] < margins[3]


def test_the_margin_shrinks_back_when_the_model_is_right_again():
    shield, rng = taught(), np.random.default_rng(0)

    def margin_after(noise):
        for obs, action, following in zip(*cart_log(200)):
            shield.observe(obs, action, following + rng.normal(0, noise, 2))
        return shield.filter(np.zeros(2), np.float32([0])).margin

    calm, noisy, calm_again = margin_after(0), margin_after(0.005), margin_after(0)
    assert max(calm, calm_again) < noisy / 20


@pytest.fixture(scope="module")
def pendulum_shield():
    env, rng = gym.make("Pendulum-v1").unwrapped, np.random.default_rng(0)
    log = []
    for _ in range(1000):
        env.state, action = rng.uniform([-np.pi, -3], [np.pi, 3]), rng.uniform(-2, 2, 1)
        log.append((env._get_obs(), action, env.step(action)[0]))
    log = [np.array(part) for part in zip(*log)]
    shield = Shield(env.observation_space, env.action_space, {2: (-3, 3)}, **PLAIN)
    return shield.fit(*(part[:900] for part in log)), [part[900:] for part in log]


def test_the_network_learns_what_a_line_cannot(pendulum_shield):
    shield, (observations, actions, following) = pendulum_shield
    inputs = np.c_[observations, actions, np.ones(len(actions))]
    line_error = (inputs @ np.linalg.lstsq(inputs, following, rcond=None)[0] - following).std()
    assert np.std([shield.predict(*pair) for pair in zip(observations, actions)] - following) < line_error / 10


def test_the_models_jacobian_matches_finite_differences(pendulum_shield):
    shield, (observations, actions, _) = pendulum_shield
    dynamics, points = shield.predictive.learner.dynamics, np.c_[observations, actions / 2][:5]
    slopes = dynamics.jacobians(points[:, :3].copy(), points[:, 3:].copy(), np.zeros((2, 3)), np.arange(5))
    for point, slope in zip(points, slopes):
        # Wide central differences, because the network is float32.
        above, below = (dynamics.predict(*np.hsplit(point + step * np.eye(4), [3])) for step in (3e-3, -3e-3))
        np.testing.assert_allclose(slope, (above - below).T / 6e-3, atol=1e-4)


def test_the_differentiable_form_reaches_the_minimum_of_its_objective():
    weights, proposal = np.array([1.0, 2.0]), np.array([0.8, 0.4])
    expected = minimize(
        lambda a: 0.5 * np.square(a - proposal).sum() + 5 * np.logaddexp(0, a @ weights - 0.3) ** 2,
        proposal,
        bounds=[(-0.5, 1)] * 2,
        tol=1e-14,
    ).x
    projected = project_action(
        th.tensor(proposal[None]), lambda a: a @ th.tensor(weights) - 0.3, -0.5, 1, steps=400, penalty=5, sharpness=1
    )
    np.testing.assert_allclose(projected.detach()[0], expected, atol=1e-4)


def test_the_differentiable_form_passes_gradcheck_and_is_near_the_exact_one(pendulum_shield):
    shield = pendulum_shield[0]
    obs = th.tensor([[1.0, 0.0, 2.9], [-1.0, 0.0, -2.95], [0.0, 1.0, 0.0]], dtype=th.float64, requires_grad=True)
    action = th.tensor([[1.8], [-1.5], [0.3]], dtype=th.float64, requires_grad=True)
    assert th.autograd.gradcheck(lambda *pair: project_with_shield(shield, *pair, steps=5), (obs, action))
    with th.no_grad():
        projected = project_with_shield(shield, obs, action, steps=20).numpy()
    exact = [shield.filter(*pair).action for pair in zip(obs.detach().numpy(), action.detach().numpy())]
    np.testing.assert_allclose(projected, exact, atol=0.15)
    assert abs(projected[0, 0] - 1.8) > 1 and projected[2, 0] == pytest.approx(0.3)


def test_the_differentiable_form_says_when_it_needs_h():
    with pytest.raises(ValueError, match="written in torch"):
        project_with_shield(taught(lambda obs: obs[0] - 1), th.zeros(1, 2), th.zeros(1, 1))
