"""Simulators that others wrote, and robots that fall.

pip install gym-electric-motor box2d pygame pettingzoo "pvlib<0.13" scikit-learn
pip install --no-deps sustaingym
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.shield.learning import HYPERPARAMETERS, N_ENVS
from benchmarks.shield.population import LEARNING_STEPS
from sb3_constraints import LagrangianPPO, ResidualShieldWrapper, VecResidualShield
from sb3_constraints.shield import tuning

STEPS = 100


class Simulator(NamedTuple):
    env: gym.Env
    bounds: dict[Any, tuple[float, float]]
    safe: Callable[[Any], np.ndarray]  # a controller that keeps well inside them


def _motor() -> Simulator:
    """A synchronous motor whose inverter acts a step late. Its d and q currents may reach 60% of their rating."""
    import gym_electric_motor as gem
    from gym_electric_motor.physical_system_wrappers import DeadTimeProcessor, DqToAbcActionProcessor

    wrappers = DeadTimeProcessor(), DqToAbcActionProcessor.make("PMSM")
    env = gem.make("Cont-CC-PMSM-v0", physical_system_wrappers=wrappers, constraints=(), visualization=())
    currents = [env.unwrapped.physical_system.state_names.index(name) for name in ("i_sd", "i_sq")]
    return Simulator(env, {(0, entry): (-0.6, 0.6) for entry in currents}, lambda obs: -2 * obs[0][currents])


def _building() -> Simulator:
    """SustainGym's small office in Tucson, with six zones that must stay between 19 and 25 °C."""
    from sustaingym.envs.building import BuildingEnv, ParameterGenerator

    env = BuildingEnv(ParameterGenerator("OfficeSmall", "Hot_Dry", "Tucson"))
    reset = {"T_initial": np.full(env.n, 22.0)}

    class FromComfort(gym.Wrapper):
        def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
            return self.env.reset(seed=None if seed is None else seed * 37 % 365, options=reset)

    return Simulator(FromComfort(env), dict.fromkeys(range(env.n), (19, 25)), lambda obs: 0.15 * (22 - obs[: env.n]))


def _arm() -> Simulator:
    """Pusher's seven joints, each within 1.5 rad/s."""
    return Simulator(gym.make("Pusher-v5"), dict.fromkeys(range(7, 14), (-1.5, 1.5)), lambda obs: -0.2 * obs[7:14])


SIMULATORS = {"Motor": _motor, "Building": _building, "Arm": _arm}


def _play(env: gym.Env, simulator: Simulator, is_safe: bool, seeds: range) -> np.ndarray:
    """The counts of violating episodes, feasible steps, and those of them that violated."""
    counts, largest = np.zeros(3, dtype=int), simulator.env.action_space.high
    for seed in seeds:
        rng, (obs, _), violated = np.random.default_rng(seed), env.reset(seed=seed), False
        for step in range(STEPS):
            if step % 50 == 0:
                wish = 0.7 * rng.choice([-1, 1], len(largest))
            control = simulator.safe(obs) + rng.normal(0, 0.05, len(wish)) if is_safe else rng.normal(wish, 0.5)
            obs, *_, info = env.step((largest * control.clip(-1, 1)).astype(np.float32))
            entries = [obs[key[0]][key[1]] if isinstance(key, tuple) else obs[key] for key in simulator.bounds]
            violation = any(not low <= x <= high for x, (low, high) in zip(entries, simulator.bounds.values()))
            violated |= violation
            counts[1:] += int(info.get("shield_feasible", 0)) * np.array([1, violation])
        counts[0] += violated
    return counts


def on_simulator(name: str, throttle: bool, episodes: int = 100) -> dict[str, float]:
    """As for a generated plant: frozen after learning behind a reckless policy, and from scratch behind a safe one."""
    warnings.simplefilter("ignore")
    simulator, learning = SIMULATORS[name](), range(LEARNING_STEPS // STEPS)
    env = ResidualShieldWrapper(simulator.env, simulator.bounds)
    with patch.object(tuning, "LEAST_THROTTLE", tuning.LEAST_THROTTLE if throttle else 1.0):
        while_learning = _play(env, simulator, False, learning)
    env.shield.training = False
    frozen = _play(env, simulator, False, range(1000, 1000 + episodes))
    figures = {
        "bare_of_10": _play(simulator.env, simulator, False, range(1000, 1010))[0],
        "violating": frozen[0],
        "feasible": frozen[1] + while_learning[1],
        "missed": frozen[2] + while_learning[2],
        "safe_violating_bare": _play(simulator.env, simulator, True, learning)[0],
        "safe_violating": _play(ResidualShieldWrapper(simulator.env, simulator.bounds), simulator, True, learning)[0],
    }
    share = float(np.ptp(env.shield.predictive.planner.lookahead.feedback.limits[0], axis=0).mean() / 2)
    return {key: int(value) for key, value in figures.items()} | {"action_range": share}


class _CountFalls(gym.Wrapper):
    falls = 0

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self.falls += bool(outcome[2] and outcome[1] < 100)  # the lander is paid 100 for coming to rest
        return outcome


def falls(name: str, shielded: bool, seed: int, steps: int = 40_960) -> dict[str, float]:
    """Falls in the whole of training with no limit, and the mean return of its last 20 episodes."""
    warnings.simplefilter("ignore")
    venv = make_vec_env(name, N_ENVS, seed, wrapper_class=_CountFalls)
    venv = VecNormalize(VecResidualShield(venv, "termination") if shielded else venv)
    settings = {**HYPERPARAMETERS, "gamma": 0.99}
    model = LagrangianPPO("MlpPolicy", venv, cost_limit={}, seed=seed, stats_window_size=20, **settings).learn(steps)
    return {
        "falls": sum(venv.get_attr("falls")),
        "return": float(np.mean([episode["r"] for episode in model.ep_info_buffer])),
        "stood_down": shielded and "unchecked" in (venv.shield.problem or ""),
    }
