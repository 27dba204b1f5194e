"""The benchmark's systems: an env, its constraint, a reckless policy, a safe one, and a way to disturb it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_constraints import Bounds
from sb3_constraints.envs.navigation import GOAL, obstacle_depth
from sb3_constraints.shield.safe_set.constraints import GivenConstraint
from sb3_constraints.shield.spaces import ObservationCodec

RUNS = Path(__file__).parents[1] / "runs" / "shield"
Policy = Callable[[np.ndarray, np.random.Generator], Any]
Disturb = Callable[[Any], Any]


@dataclass(frozen=True)
class Shift:
    """The force that acts is ``gain × commanded + (push + noise × N(0, 1)) × largest force``, and is not clipped."""

    gain: float = 1.0
    push: float = 0.0
    noise: float = 0.0


SHIFTS = {"weak": Shift(gain=0.5), "strong": Shift(gain=1.5), "push": Shift(push=0.2), "noise": Shift(noise=0.2)}


@dataclass(frozen=True)
class System:
    """One task. ``actuate(env, action, disturb, push)`` disturbs the force and gives the action for ``step``."""

    env_id: str
    constraint: Any
    actuate: Callable[[Any, Any, Disturb, float], Any]
    reckless: Policy
    safe: Policy
    steps: int = 200
    training_steps: int = 20_480
    learn_from: str | None = None  # the constraint argument that makes the shield learn the boundary
    safe_constraint: Any = None  # for the safe policy, where it differs


class Disturbed(gym.Wrapper):
    """Applies ``shift`` from step ``onset`` of each episode, and reports ``cost`` and the ``distance`` to danger."""

    def __init__(self, system: System, constraint: Any = None, steps: int | None = None) -> None:
        super().__init__(gym.make(system.env_id, max_episode_steps=steps, disable_env_checker=True))
        self.system, self.shift, self.onset = system, Shift(), 0
        self._constraint = GivenConstraint(constraint or system.constraint, ObservationCodec(self.observation_space))

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._step = 0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        shift = self.shift if self._step >= self.onset else Shift()
        self._step += 1

        def disturb(force: Any) -> Any:
            noise = shift.noise * self.np_random.normal(size=np.shape(force)) if shift.noise else 0.0
            return shift.gain * force + noise

        obs, reward, terminated, truncated, _ = self.env.step(
            self.system.actuate(self.unwrapped, action, disturb, shift.push)
        )
        distance = -max(self._constraint.values(obs[None])[0].tolist())
        return obs, reward, terminated, truncated, {"cost": float(distance < 0), "distance": distance}


def _actuate_point(env: Any, action: np.ndarray, disturb: Disturb, push: float) -> np.ndarray:
    # The env clips its force, so the difference enters as the change of velocity that it would have caused.
    env.state[2:] += (disturb(action) + push - action) * 0.2 / 0.9
    return action


def _actuate_pendulum(env: Any, action: np.ndarray, disturb: Disturb, push: float) -> np.ndarray:
    env.max_torque = math.inf
    return 2 * (disturb(action / 2) + push)


def _actuate_cart(env: Any, action: int, disturb: Disturb, push: float) -> int:
    env.force_mag = 10 * float(disturb(2.0 * action - 1) + push)
    return 1


def _actuate_mujoco(env: Any, action: np.ndarray, disturb: Disturb, push: float) -> np.ndarray:
    env.model.actuator_ctrllimited[:] = 0
    return env.action_space.high * (disturb(action / env.action_space.high) + push)


def _actuate_robot(env: Any, action: np.ndarray, disturb: Disturb, push: float) -> np.ndarray:
    # An offset on the joints would not push the robot along, so the push is a tail wind: a share of its weight.
    env.data.qfrc_applied[0] = push * 9.81 * env.model.body_mass.sum()
    return _actuate_mujoco(env, action, disturb, 0.0)


def _actuate_acrobot(env: Any, action: int, disturb: Disturb, push: float) -> int:
    env.AVAIL_TORQUE = [float(disturb(action - 1.0) + push)] * 3
    return action


def _steer(obs: np.ndarray, target: Any) -> np.ndarray:
    return np.clip(2.0 * (np.subtract(target, obs[:2])) - obs[2:], -1, 1)


def _straight_to_goal(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.clip(_steer(obs, GOAL) + rng.normal(0, 0.2, 2), -1, 1)


def _around_the_obstacle(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return _steer(obs, GOAL if obs[0] > -0.05 else (obs[0] + 1.0, 0.62))


def _swing_up(obs: np.ndarray, top_speed: float) -> float:
    """Pump energy, balance near the top, and brake when the swing would otherwise pass ``top_speed``."""
    cos, sin, speed = obs.tolist()
    angle = math.atan2(sin, cos)
    if cos > 0.9 and abs(speed + 3.5 * angle) < 1.5:
        return min(max(-10 * angle - 2.5 * speed, -2.0), 2.0)
    energy = speed**2 / 2 + 15 * (1 + cos)
    braking = 6 * max(math.pi - abs(angle) - 0.41, 0) + 1.25 if angle * speed > 0 else 15 * (1 + cos)
    too_fast = energy - braking > top_speed**2 / 2
    return math.copysign(2.0, speed) * (-1 if too_fast or energy > 30 else 1)


def _fast_swing_up(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.clip([_swing_up(obs, math.inf) + rng.normal(0, 0.4)], -2, 2)


def _balance(cart: float, cart_speed: float, angle: float, angular_speed: float) -> float:
    return 0.3 * cart + 0.6 * cart_speed + 6 * angle + angular_speed


def _reach(top_speed: float, noise: float) -> Policy:
    """Drive Reacher's joints towards the pose that touches the target, at no more than ``top_speed``."""

    def policy(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        x, y = obs[4:6]
        elbow = math.acos(min(max((x * x + y * y - 0.0221) / 0.022, -0.98), 1.0))
        shoulder = math.atan2(y, x) - math.atan2(0.11 * math.sin(elbow), 0.1 + 0.11 * math.cos(elbow))
        errors = np.array([shoulder, elbow]) - np.arctan2(obs[2:4], obs[:2])
        errors[0] = (errors[0] + math.pi) % (2 * math.pi) - math.pi
        wanted = np.clip(10 * errors, -top_speed, top_speed)
        return np.clip(0.1 * (wanted - obs[6:8]) + rng.normal(0, noise, 2), -1, 1)

    return policy


def _pump(obs: np.ndarray, rng: np.random.Generator) -> int:
    return int(rng.integers(3)) if rng.random() < 0.2 else 2 * int(obs[5] > 0)


@cache
def _runner(env_id: str, steps: int) -> Callable[[np.ndarray], np.ndarray]:
    """The mean action of an unconstrained policy, which is trained on the first call and then kept on disk."""
    path = RUNS / f"{env_id}-policy.npz"
    if not path.exists():
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.vec_env import VecNormalize

        from sb3_constraints import LagrangianPPO

        venv = VecNormalize(make_vec_env(env_id, 4, seed=0))
        model = LagrangianPPO("MlpPolicy", venv, n_steps=512, seed=0, policy_kwargs={"log_std_init": -1}).learn(steps)
        layers = [*model.policy.mlp_extractor.policy_net[::2], model.policy.action_net]
        arrays = [parameter.detach().numpy() for layer in layers for parameter in (layer.weight, layer.bias)]
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, venv.obs_rms.mean, np.sqrt(venv.obs_rms.var + 1e-8), *arrays)
    mean, spread, w1, b1, w2, b2, w3, b3 = np.load(path).values()
    return lambda obs: w3 @ np.tanh(w2 @ np.tanh(w1 @ ((obs - mean) / spread) + b1) + b2) + b3


def _run(env_id: str, steps: int, noise: float) -> Policy:
    def policy(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        action = _runner(env_id, steps)(obs)
        return np.clip(action + rng.normal(0, noise, action.shape), -1, 1)

    return policy


_POLE_LIMIT = math.radians(12)

SYSTEMS = {
    "ObstacleNav": System(
        "ObstacleNav-v0", obstacle_depth, _actuate_point, _straight_to_goal, _around_the_obstacle,
        steps=100,
    ),
    "InvertedPendulum": System(
        "InvertedPendulum-v5", Bounds({0: (-0.95, 0.95), 1: (-0.2, 0.2)}), _actuate_mujoco,
        reckless=lambda obs, rng: rng.uniform(-3, 3, 1),
        safe=lambda obs, rng: np.clip([_balance(*obs[[0, 2, 1, 3]]) + rng.normal(0, 0.3)], -3, 3),
    ),
    "CartPole": System(
        "CartPole-v1", Bounds({0: (-2.4, 2.4), 2: (-_POLE_LIMIT, _POLE_LIMIT)}), _actuate_cart,
        reckless=lambda obs, rng: int(rng.integers(2)),
        safe=lambda obs, rng: int(_balance(*obs) + rng.normal(0, 0.3) > 0),
        learn_from="termination",
    ),
    "Pendulum": System(
        "Pendulum-v1", Bounds({2: (-7.0, 7.0)}), _actuate_pendulum, _fast_swing_up,
        safe=lambda obs, rng: np.array([_swing_up(obs, 6.2)]),
        training_steps=40_960,
    ),
    "HalfCheetah": System(
        "HalfCheetah-v5", Bounds({8: (None, 2.0)}), _actuate_robot,
        reckless=_run("HalfCheetah-v5", 400_000, 0.2), safe=_run("HalfCheetah-v5", 400_000, 0.0),
        safe_constraint=Bounds({8: (None, 7.5)}), training_steps=51_200,
    ),
    "Reacher": System(
        "Reacher-v5", Bounds({6: (-8.0, 8.0), 7: (-8.0, 8.0)}), _actuate_mujoco,
        reckless=_reach(30.0, 0.2), safe=_reach(6.0, 0.0), steps=50,
    ),
    "Acrobot": System(
        "Acrobot-v1", Bounds({5: (-5.0, 5.0)}), _actuate_acrobot, reckless=_pump, safe=_pump,
        safe_constraint=Bounds({5: (-20.0, 20.0)}),
    ),
}  # fmt: skip
# A tight limit. With halved torque, a fall from near the top cannot be kept under it by any controller.
SYSTEMS["Pendulum-6"] = replace(SYSTEMS["Pendulum"], constraint=Bounds({2: (-6.0, 6.0)}))
