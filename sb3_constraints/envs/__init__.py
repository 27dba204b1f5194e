"""Example tasks with costs. Importing the package registers them with Gymnasium."""

import gymnasium as gym

VELOCITY_LIMITS = {
    "Hopper": 0.7402,
    "HalfCheetah": 3.2096,
    "Swimmer": 0.2282,
    "Ant": 2.6222,
    "Walker2d": 2.3415,
    "Humanoid": 1.4149,
}

gym.register("ObstacleNav-v0", f"{__name__}.navigation:ObstacleNav", max_episode_steps=100)
gym.register("TerminalNav-v0", f"{__name__}.navigation:TerminalNav")
gym.register("GridNav-v0", f"{__name__}.grid:GridNav", max_episode_steps=50)

for _robot, _limit in VELOCITY_LIMITS.items():
    gym.register(
        f"{_robot}Velocity-v0",
        f"{__name__}.velocity:make_velocity_env",
        max_episode_steps=1000,
        kwargs={"robot": _robot, "max_velocity": _limit},
    )
