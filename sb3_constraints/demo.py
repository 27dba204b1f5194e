"""The demo: PPO beside a shielded LagrangianPPO. It needs no extra."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from matplotlib.ticker import EngFormatter
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_constraints import LagrangianPPO, VecResidualShield, evaluate_constrained_policy
from sb3_constraints.core.errors import InputError
from sb3_constraints.core.files import atomic_write
from sb3_constraints.envs.navigation import GOAL, GOAL_RADIUS, OBSTACLES, obstacle_depth
from sb3_constraints.evaluation.verdict import Evaluation

_N_ENVS, _EPISODES, _PATHS_DRAWN = 8, 48, 16
_COLORS = ("tab:red", "tab:blue")


class _Recorder(VecEnvWrapper):
    """Keeps each finished episode's return, cost and path."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.steps = 0
        self.episodes: list[tuple[int, float, float]] = []  # steps so far, return, cost
        self.paths: list[np.ndarray] = []

    def reset(self) -> VecEnvObs:
        obs: Any = self.venv.reset()
        self._rows = [[(x, y, 0.0)] for x, y in obs[:, :2].tolist()]
        return obs

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        self.steps += self.num_envs
        for env, (info, row) in enumerate(zip(infos, np.asarray(obs))):
            x, y = info.get("terminal_observation", row)[:2].tolist()
            self._rows[env].append((x, y, info["cost"]))
            if dones[env]:
                path, self._rows[env] = np.array(self._rows[env]), [(row[0], row[1], 0.0)]
                self.episodes.append((self.steps, info["episode"]["r"], path[:, 2].sum()))
                self.paths = [*self.paths[1 - _PATHS_DRAWN :], path[:, :2]]
        return obs, rewards, dones, infos


@dataclass
class _Result:
    training: np.ndarray  # a row for each episode: steps so far, return, cost
    evaluation: Evaluation
    paths: list[np.ndarray]


def demo(output: str | Path = "demo.png", steps: int = 81_920, seed: int = 0) -> Path:
    """Train both, print how they do, and return the path of their picture."""
    if steps < 2048:
        raise InputError("--steps must be at least 2048, which is one rollout.")
    th.set_num_threads(1)  # the networks are too small to gain from more
    results = {}
    for name, safe in (("PPO", False), ("LagrangianPPO + shield", True)):
        print(f"Training {name} on ObstacleNav-v0")
        results[name] = _train(safe, steps, seed)
    _print_table(results)
    with atomic_write(output) as file:
        _draw(results).savefig(file, format="png", dpi=110)
    return Path(output)


def _train(safe: bool, steps: int, seed: int) -> _Result:
    envs = make_vec_env(lambda: gym.make("ObstacleNav-v0"), _N_ENVS, seed)
    recorder = _Recorder(VecResidualShield(envs, obstacle_depth) if safe else envs)
    env = VecNormalize(recorder)
    rate = LinearSchedule(6e-4, 0, 1)  # at a constant one, the last update can spoil the policy
    shared: dict[str, Any] = {"n_steps": 256, "learning_rate": rate, "seed": seed, "device": "cpu"}
    model = LagrangianPPO("MlpPolicy", env, cost_limit=0, **shared) if safe else PPO("MlpPolicy", env, **shared)
    model.learn(steps, progress_bar=True)
    training = np.array(recorder.episodes)
    evaluation = evaluate_constrained_policy(model, env, _EPISODES, cost_limit=0)
    return _Result(training, evaluation, recorder.paths)


def _print_table(results: dict[str, _Result]) -> None:
    columns = [
        {
            "": name,
            "Return": f"{result.evaluation.mean_reward:.1f}",
            "Cost per episode (limit 0)": f"{result.evaluation.mean_cost['cost']:.2f}",
            "Episodes with a violation": f"{np.count_nonzero(result.evaluation.episode_costs['cost'])} of {_EPISODES}",
            "Violating steps in training": f"{result.training[:, 2].sum():.0f}",
        }
        for name, result in results.items()
    ]
    print()
    for row in columns[0]:
        print(f"{row:28}{columns[0][row]:>10}{columns[1][row]:>26}")


def _draw(results: dict[str, _Result]) -> Figure:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    axes = figure.subplot_mosaic([["paths", "return"], ["paths", "cost"]], width_ratios=(1.35, 1))
    course = axes["paths"]
    for x, y, radius in OBSTACLES:
        course.add_patch(Circle((x, y), radius, color="0.75"))
    course.add_patch(Circle(GOAL, GOAL_RADIUS, color="tab:green", alpha=0.25))
    course.annotate("goal", (GOAL[0], GOAL[1] + GOAL_RADIUS), ha="center", va="bottom")
    for (name, result), color in zip(results.items(), _COLORS):
        for index, path in enumerate(result.paths):
            course.plot(*path.T, color=color, alpha=0.6, linewidth=1, label=None if index else name)
        # Episodes are equally long, so those of all the envs end together.
        steps, returns, costs = result.training.reshape(-1, _N_ENVS, 3).transpose(2, 0, 1)
        axes["return"].plot(steps[:, 0], returns.mean(axis=1), color=color)
        axes["cost"].plot(steps[:, 0], costs.sum(axis=1).cumsum(), color=color)
    course.set(title="The trained policies, and the grey obstacles to avoid", xticks=[], yticks=[])
    course.set_aspect("equal", adjustable="datalim")
    course.legend(loc="lower left", frameon=False)
    axes["return"].set(title="Return in training")
    axes["cost"].set(title="Steps inside an obstacle, so far", xlabel="training steps")
    for curves in (axes["return"], axes["cost"]):
        curves.xaxis.set_major_formatter(EngFormatter(sep=""))
        curves.spines[["top", "right"]].set_visible(False)
    return figure
