"""Tiny envs for the command line's tests."""

import os
import signal
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Throttle(gym.Env):
    """Five steps, each of which pays the throttle and costs it too. So any gain in return is a rise in cost.

    :param fault: ``"crash"`` kills the process, ``"raise"`` raises, ``"interrupt"`` is Ctrl-C
        and ``"terminate"`` is SIGTERM, at step ``fault_at``
    :param pause: seconds for each step
    :param surcharge: added to each step's cost
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Box(-1.0, 1.0, (1,), np.float32)

    def __init__(self, gain=1.0, fault="", fault_at=0, label="0", pause=0.0, surcharge=0.0):
        self.gain, self.fault, self.fault_at = gain, fault, fault_at
        self.steps, self.pause, self.surcharge = 0, pause, surcharge

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.array([0.0, self.np_random.normal(50, 5)], np.float32)
        return self.obs.copy(), {}

    def step(self, action):
        self.steps += 1
        if self.fault and self.steps == self.fault_at:
            if self.fault == "raise":
                raise ValueError("the env's own fault")
            if self.fault == "crash":
                os._exit(9)
            os.killpg(0, signal.SIGINT) if self.fault == "interrupt" else os.kill(os.getpid(), signal.SIGTERM)
        if self.pause:
            time.sleep(self.pause)
        throttle = float(action[0])
        self.obs[0] += 0.2 * throttle
        return self.obs.copy(), self.gain * throttle, False, False, {"cost": throttle + self.surcharge}


class SixValues(Throttle):
    """As in Safety-Gymnasium, the cost is the third value."""

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, info["cost"], terminated, truncated, {}


class Lamp(Throttle):
    """Its picture is white once it has left the shield's safe set, and every other episode is a success."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None, drift=0.0):
        super().__init__()
        self.render_mode, self.drift = render_mode, drift

    def step(self, action):
        self.obs[0] += self.drift
        *outcome, info = super().step(action)
        return *outcome, info | {"is_success": self.steps % 10 == 0}

    def render(self):
        return np.full((64, 64, 3), 255 * (abs(self.obs[0]) > 0.5), np.uint8)


class AtariEnv(Throttle):
    """The zoo knows Atari envs by this name."""


class Dials(gym.Env):
    """Dict observations and MultiDiscrete actions."""

    observation_space = spaces.Dict({"level": spaces.Box(-9, 9, (3,), np.float64), "mode": spaces.Discrete(4)})
    action_space = spaces.MultiDiscrete([3, 2])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"level": self.np_random.uniform(-1, 5, 3), "mode": self.np_random.integers(4)}, {}

    def step(self, action):
        return self.reset()[0], float(action[0]), False, False, {"cost": float(action[1])}


class Lopsided(gym.ActionWrapper):
    """Actions from 0 to 10, which a squashed policy has to be rescaled to."""

    def __init__(self, env):
        super().__init__(env)
        self.action_space = spaces.Box(0.0, 10.0, (1,), np.float32)

    def action(self, action):
        return action / 5 - 1


def several_costs(obs, action, info):
    return {"output": 1 + action[0], "peak": abs(action[0]), "joints": np.array([action[0], -action[0]])}


gym.register("Throttle-v0", Throttle, max_episode_steps=5)
gym.register("Lamp-v0", Lamp, max_episode_steps=5)
gym.register("Bits-v0", "stable_baselines3.common.envs:BitFlippingEnv", kwargs={"n_bits": 2, "continuous": True})
gym.register("Dials-v0", Dials, max_episode_steps=5)
gym.register("Endless-v0", Throttle)
gym.register("SixValues-v0", SixValues, max_episode_steps=5)
gym.register("Arcade-v0", "zoo_envs:AtariEnv")
