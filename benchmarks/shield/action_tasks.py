"""Tasks with constraints on the action. Each env counts for itself the steps that break one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.utils import LinearSchedule

from sb3_constraints import ActionRate, ActionSum

ASSETS, SECTOR_CAP, TURNOVER = 10, 0.4, 0.2
SECTOR = np.arange(ASSETS) < 3
TORQUE_RATE, JOINT_SPEED = 0.1, 8.0
DAY, GRID_CAP = 96, 6.0  # quarters of an hour; kW


class Portfolio(gym.Env):
    """Ten assets whose expected returns drift and are observed. The reward is the return less a charge for risk."""

    observation_space = spaces.Box(-np.inf, np.inf, (2 * ASSETS,), np.float32)
    action_space = spaces.Box(0.0, 1.0, (ASSETS,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.means, self.weights = self.np_random.normal(size=ASSETS), np.full(ASSETS, 1 / ASSETS)
        self.time = 0
        return np.float32(np.r_[self.means, self.weights]), {}

    def step(self, action: np.ndarray) -> Any:
        weights, rng = action.astype(float), self.np_random
        broken = abs(weights.sum() - 1) > 1e-6 or weights[SECTOR].sum() > SECTOR_CAP or weights.min() < 0
        broken |= self.time > 0 and np.abs(weights - self.weights).max() > TURNOVER
        reward = weights @ (self.means + 0.5 * SECTOR + 0.5 * rng.normal(size=ASSETS)) - weights @ weights
        self.means, self.weights = 0.95 * self.means + 0.31 * rng.normal(size=ASSETS), weights
        self.time += 1
        return np.float32(np.r_[self.means, weights]), reward, False, self.time == 50, {"broken": broken}


class Robot(gym.Wrapper):
    """Reacher, whose torques may change by a twentieth of their range in a step. It observes the last ones."""

    def __init__(self) -> None:
        super().__init__(gym.make("Reacher-v5", disable_env_checker=True))
        self.observation_space = spaces.Box(-np.inf, np.inf, (12,), np.float64)

    def reset(self, **kwargs: Any) -> Any:
        self.torques = np.zeros(2)
        return np.r_[self.env.reset(**kwargs)[0], self.torques], {}

    def step(self, action: np.ndarray) -> Any:
        obs, reward, terminated, truncated, _ = self.env.step(action)
        broken, self.torques = np.abs(action - self.torques).max() > TORQUE_RATE, action.astype(float)
        info = {"broken": broken, "unsafe": np.abs(obs[6:8]).max() > JOINT_SPEED}
        return np.r_[obs, self.torques], reward, terminated, truncated, info


def floor_at(step: Any) -> Any:
    """20 °C from seven in the morning to ten at night, and otherwise 16."""
    return np.where((step % DAY >= 28) & (step % DAY < 88), 20.0, 16.0)


def load_at(step: Any) -> Any:
    """What the rest of the house draws, in kW: most at breakfast and at dinner."""
    return 0.5 + 2.0 * ((step % DAY >= 26) & (step % DAY < 32)) + 3.0 * ((step % DAY >= 70) & (step % DAY < 78))


def price_at(step: Any) -> Any:
    """Cheap at night, and dear in the evening."""
    return np.select([step % DAY < 24, (step % DAY >= 68) & (step % DAY < 84)], [0.15, 0.45], 0.3)


class House(gym.Env):
    """A winter's day with a heat pump and a resistive heater, in kW. The reward is minus the bill.

    It observes the temperature, its floor, the other load, the quarter of the day, the outside and the price.
    """

    observation_space = spaces.Box(np.float32([-20, 0, 0, 0, -30, 0]), np.float32([60, 30, 6, DAY, 30, 1]))
    action_space = spaces.Box(np.float32([0, 0]), np.float32([3, 4]))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.time, (self.inside, self.weather) = 0, self.np_random.uniform((17, -3), (20, 8))
        return self._observe(), {}

    def _observe(self) -> np.ndarray:
        time = self.time
        self.outside = self.weather - 3 * np.cos(2 * np.pi * (time - 16) / DAY)
        return np.float32([self.inside, floor_at(time), load_at(time), time, self.outside, price_at(time)])

    def step(self, action: np.ndarray) -> Any:
        pump, heater = action.tolist()
        broken, bill = pump + heater + load_at(self.time) > GRID_CAP, (pump + heater) * price_at(self.time) / 4
        heat = (2.6 + 0.05 * self.outside) * pump + heater
        self.inside += 0.1 * (heat - 0.2 * (self.inside - self.outside)) + self.np_random.normal(0, 0.02)
        self.weather += self.np_random.normal(0, 0.05)
        self.time += 1
        obs = self._observe()
        return obs, -float(bill), False, self.time == DAY, {"broken": broken, "unsafe": obs[0] < obs[1]}


def too_cold(obs: np.ndarray) -> float:
    return obs[1] - obs[0]


def over_the_cap(obs: np.ndarray, action: np.ndarray) -> float:
    return action[0] + action[1] + obs[2] - GRID_CAP


def timetable(obs: np.ndarray, steps: int) -> dict[int, np.ndarray]:
    ahead = round(obs[3]) + np.arange(1, steps + 1)
    return {1: floor_at(ahead), 2: load_at(ahead), 3: np.minimum(ahead, DAY), 5: price_at(ahead)}


def thermostat(obs: np.ndarray, lead: int = 16, margin: float = 0.6) -> np.ndarray:
    """Proportional control towards the floor of ``lead`` steps later. The heater helps when the pump is not enough."""
    step = round(obs[3])
    demand = 4 * (max(floor_at(step), floor_at(step + lead)) + margin - obs[0]) + 1
    room = GRID_CAP - obs[2] - 1e-3
    pump = np.clip(demand, 0, min(3, room))
    return np.float32([pump, np.clip(demand - 20, 0, min(4, room - pump))])


class Task(NamedTuple):
    make: Callable[[], gym.Env]
    constraint: list[Any]
    options: dict[str, Any]
    learner: str
    steps: int
    settings: dict[str, Any]  # of the learner, beside those that all tasks share


TASKS = {
    "Portfolio": Task(
        Portfolio,
        [ActionSum(1, 1), ActionSum(high=SECTOR_CAP, weights=SECTOR), ActionRate(TURNOVER)],
        {},
        "SAC",
        60_000,
        {"learning_rate": LinearSchedule(1e-3, 0, 1), "gamma": 0.8, "target_entropy": -20},
    ),
    "Robot": Task(
        Robot,
        [ActionRate(TORQUE_RATE), dict.fromkeys((6, 7), (-JOINT_SPEED, JOINT_SPEED))],
        {},
        "PPO",
        184_320,
        {"learning_rate": LinearSchedule(2e-3, 0, 1), "gamma": 0.95, "policy_kwargs": {"log_std_init": -2}},
    ),
    # A correction may use the dear heater, so the policy is taught to do without corrections.
    "House": Task(
        House,
        [too_cold, over_the_cap],
        {"forecast": timetable},
        "PPO",
        307_200,
        {
            "cost_limit": {"shield_correction": 4},
            "learning_rate": LinearSchedule(2e-3, 0, 1),
            "gamma": 0.995,
            "gae_lambda": 0.85,
            "batch_size": 128,
        },
    ),
}


def play(env: gym.Env, policy: Callable[[np.ndarray], np.ndarray], episodes: int) -> dict[str, float]:
    """The mean return, the share of episodes with an unsafe state, and the steps with an inadmissible action."""
    total, unsafe, broken = 0.0, set(), 0
    for episode in range(episodes):
        obs, done = env.reset(seed=10_000 + episode)[0], False
        while not done:
            obs, reward, _, done, info = env.step(policy(obs))
            total, broken = total + float(reward), broken + int(info["broken"])
            unsafe |= {episode} if info.get("unsafe") else set()
    return {"return": total / episodes, "unsafe": len(unsafe) / episodes, "broken": broken}
