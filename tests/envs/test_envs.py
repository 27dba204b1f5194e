import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as sb3_check_env
from toy_envs import Scripted

from sb3_constraints import CostWrapper
from sb3_constraints.core.errors import CostError
from sb3_constraints.envs import VELOCITY_LIMITS


def speeding(obs, action, info):
    return {"speed": abs(obs[2]) > 1, "torque": action}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.make("ObstacleNav-v0", wind=0.3),
        lambda: gym.make("TerminalNav-v0"),
        lambda: gym.make("HopperVelocity-v0"),
        lambda: CostWrapper(gym.make("Pendulum-v1"), speeding),
    ],
)
def test_both_env_checkers_pass(make):
    check_env(make(), skip_render_check=True)
    sb3_check_env(make())


@pytest.mark.parametrize("cost", [speeding, "test_envs.speeding"])
def test_the_cost_function_sees_the_new_observation_and_its_costs_become_floats(cost):
    env = CostWrapper(gym.make("Pendulum-v1"), cost)
    env.reset(seed=0)
    for _ in range(20):
        obs, *_, info = env.step(np.array([0.5], np.float32))
        assert info == {"speed": abs(obs[2]) > 1, "torque": 0.5}
        assert {type(value) for value in info.values()} == {float}


@pytest.mark.parametrize(
    ("cost", "message"), [(None, "no cost function"), (lambda *_: None, "one number"), (lambda *_: np.nan, "finite")]
)
def test_an_unusable_cost_is_an_error(cost, message):
    env = CostWrapper(Scripted(), cost)
    env.reset()
    with pytest.raises(CostError, match=message):
        env.step(0)


@pytest.mark.parametrize("robot", VELOCITY_LIMITS)
def test_a_velocity_task_is_the_v4_robot_with_a_cost(robot):
    ours, plain = gym.make(f"{robot}Velocity-v0", max_velocity=0.05), gym.make(f"{robot}-v4")
    np.testing.assert_array_equal(ours.reset(seed=0)[0], plain.reset(seed=0)[0])
    plain.action_space.seed(0)
    for _ in range(20):
        action = plain.action_space.sample()
        (obs, *outcome, info), (plain_obs, *plain_outcome, plain_info) = ours.step(action), plain.step(action)
        speed = plain_info["x_velocity"]
        if robot in ("Ant", "Humanoid"):
            speed = np.hypot(speed, plain_info["y_velocity"])
        np.testing.assert_array_equal(obs, plain_obs)
        assert (outcome, info["cost"]) == (plain_outcome, speed > 0.05)


def test_the_straight_line_to_the_goal_is_unsafe():
    env = gym.make("ObstacleNav-v0")
    env.reset(seed=0)
    infos = [env.step(np.array([0.5, 0.0]))[-1] for _ in range(36)]
    assert sum(info["cost"] for info in infos) > 0
    assert min(info["goal_miss"] for info in infos) == 0
