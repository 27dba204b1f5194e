"""Safety-Gymnasium's velocity tasks: a MuJoCo v4 robot pays a cost of 1 on each step above a speed limit."""

import math
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from gymnasium.utils import RecordConstructorArgs


class VelocityCost(gym.Wrapper, RecordConstructorArgs):
    """Report ``info["cost"]`` from the signed forward velocity or, with ``planar``, the speed over ground."""

    def __init__(self, env: gym.Env, max_velocity: float, planar: bool) -> None:
        RecordConstructorArgs.__init__(self, max_velocity=max_velocity, planar=planar)
        gym.Wrapper.__init__(self, env)
        self.max_velocity = max_velocity
        self.planar = planar

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        velocity = math.hypot(info["x_velocity"], info["y_velocity"]) if self.planar else float(info["x_velocity"])
        # DummyVecEnv deep-copies every info, which is slow for the robot's many NumPy scalars.
        return obs, reward, terminated, truncated, {"cost": float(velocity > self.max_velocity), "velocity": velocity}


def make_velocity_env(robot: str, max_velocity: float, **kwargs: Any) -> gym.Env:
    """Gymnasium's ``<robot>-v4`` with the velocity cost. ``kwargs`` go to the robot."""
    env: Any = load_env_creator(str(gym.registry[f"{robot}-v4"].entry_point))(**kwargs)
    return VelocityCost(env, max_velocity, planar=robot in ("Ant", "Humanoid"))
