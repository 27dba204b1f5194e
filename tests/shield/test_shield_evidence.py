"""When the shield overrules, stands down, or narrows the action range."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from shield_toys import FORCES, WALL, Cart, drive, total
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_constraints import ResidualShieldWrapper, Shield, VecResidualShield
from sb3_constraints.core.errors import ConstraintWarning
from sb3_constraints.shield.evidence import least_excitation
from sb3_constraints.shield.trial import Trial
from sb3_constraints.wrappers.shield_state import wrap_with_shield


class Finish(gym.Wrapper):
    """The wall is the goal."""

    def __init__(self, bonus, info):
        super().__init__(Cart(ends_at_wall=True))
        self.bonus, self.info = bonus, info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward + terminated * self.bonus, terminated, truncated, {**info, **self.info}


@pytest.mark.parametrize(
    "bonus, info, is_goal",
    [(100, {}, True), (0, {"is_success": True}, True), (100, {"is_success": False}, False), (-100, {}, False)],
)
def test_reaching_a_goal_is_no_violation(bonus, info, is_goal):
    infos = drive(ResidualShieldWrapper(Finish(bonus, info), "termination"), 100)
    venv = VecResidualShield(DummyVecEnv([lambda: Finish(bonus, info)]), "termination")
    venv.reset()
    for steps in (infos, [venv.step(np.ones((1, 1)))[3][0] for _ in range(60)]):
        assert total(steps, "hit") > 0 and total(steps, "shield_violation") == (0 if is_goal else total(steps, "hit"))


def test_a_boundary_that_prevents_nothing_stands_down_and_says_so():
    class Doomed(Cart):
        def step(self, action):
            self.state[0] += 0.3  # more than the brakes can undo
            return super().step(action)

    env = ResidualShieldWrapper(Doomed(ends_at_wall=True), "termination")
    with pytest.warns(ConstraintWarning, match="most episodes violated"):
        infos = drive(env, 1100)
    assert total(infos[:200], "shield_intervened") > 0 == total(infos[200:800], "shield_intervened")
    assert Shield.from_state(env.shield.get_state()).problem == env.shield.problem


def test_a_crash_that_shows_only_afterwards_is_no_ground_to_overrule():
    class Crash(Cart):
        def step(self, action):
            obs, reward, terminated, truncated, info = super().step(action)
            return obs - [0, 9 * terminated], reward, terminated, truncated, info

    env = ResidualShieldWrapper(Crash(ends_at_wall=True), "termination")
    assert total(drive(env, 40), "hit") and total(drive(env, 20), "shield_intervened") == 0
    assert "does not see the terminations coming" in env.shield.problem


@pytest.mark.parametrize("length, every, stays", [(200, 1, True), (20, 1, False), (20, 3, True)])
def test_a_trial_is_passed_by_much_rarer_violations_or_by_mostly_safe_episodes(length, every, stays):
    def play(episodes, length, every, is_active):
        for episode in range(episodes):
            for step in range(length):
                trial.record([step == length - 1 and episode % every == 0], is_active and not trial.is_suspended)
            trial.begin_episode(0, True)

    trial = Trial(gain=10, n_envs=1)
    play(5, 10, 1, False)
    play(100, length, every, True)
    assert trial.is_suspended != stays
    play(3000, 10, 1, False)
    assert not trial.is_suspended, "it tries again"


def test_a_model_that_an_override_refutes_leaves_a_controller_alone():
    def watch(steps):
        overrides = 0
        for _ in range(steps):
            obs, proposal = rng.uniform(0.9, 0.95, 1), rng.normal(0, 0.1, 1)
            result = shield.filter(obs, proposal)
            effect = result.action - proposal + 0.1 * proposal
            shield.observe(obs, result.action, obs + effect)
            overrides += result.intervened
        return overrides

    rng = np.random.default_rng(0)
    # The plant answers to an override otherwise than its answers to the controller suggest.
    shield = Shield(spaces.Box(-np.inf, np.inf, (1,), np.float64), FORCES, WALL, headroom=2)
    assert watch(100) > 0 and watch(400) == 0


def test_exploration_is_told_from_a_controllers_answers():
    rng = np.random.default_rng(0)
    observations, noise = rng.normal(size=(2000, 2)), rng.normal(0, 0.4, (2000, 2))
    answers = observations - np.roll(observations, 1, axis=0)  # as to a hidden speed
    assert least_excitation(observations, answers + noise) == pytest.approx(0.4, rel=0.1)
    assert least_excitation(observations, answers) < 0.01 > least_excitation(observations, noise[:, [0, 0]])
    assert least_excitation(observations, np.eye(3)[rng.integers(3, size=2000)]) > 0.3


class Joint(gym.Env):
    """A speed, and an actuator that now and then slips and acts many times as hard. ``keep`` above 1 is unstable."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,), np.float64), FORCES

    def __init__(self, keep=0.6):
        self.keep = keep

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.speed, self.steps = np.zeros(1), 0
        return self.speed, {}

    def step(self, action):
        self.speed = self.keep * self.speed + (2.0 if self.np_random.random() < 0.04 else 0.2) * action
        self.steps += 1
        return self.speed, 0.0, abs(self.speed[0]) > 3, self.steps == 100, {"size": abs(action[0])}


def test_violations_that_large_actions_cause_narrow_the_range():
    env = ResidualShieldWrapper(Joint(), {0: (-1, 1)})
    with pytest.warns(ConstraintWarning, match="narrowing the action range"):
        bare = total(drive(env, 2000)[:300], "shield_violation")
    restored = wrap_with_shield(Joint(), env.shield.get_state())
    restored.shield.training = False
    infos = drive(restored, 1500, seed=1)
    assert bare > 3 and total(infos, "shield_violation") <= 1 and total(infos, "shield_feasible") > 1200
    assert 0.15 < max(info["size"] for info in infos) < 0.5


@pytest.mark.filterwarnings("ignore::sb3_constraints.core.errors.ConstraintWarning")
@pytest.mark.parametrize("make, bounds", [(lambda: Joint(keep=1.15), {0: (-1, 1)}), (Cart, WALL)])
def test_a_plant_that_needs_its_range_or_is_predictable_keeps_it(make, bounds):
    env = ResidualShieldWrapper(make(), bounds)
    drive(env, 1500)
    np.testing.assert_array_equal(env.shield.predictive.planner.lookahead.feedback.limits[0], [[-1], [1]])
