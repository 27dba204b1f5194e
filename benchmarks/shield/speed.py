"""Timings. All are CPU time of this thread, with the peers interleaved, because the machine is never idle."""

import time
import warnings
from collections.abc import Callable
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from scipy.optimize import minimize
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.shield.episodes import warmed_up
from benchmarks.shield.systems import SYSTEMS, Disturbed
from sb3_constraints import LagrangianPPO, ResidualShieldWrapper, Shield
from sb3_constraints.core.errors import ConstraintWarning
from sb3_constraints.shield.differentiable import project_with_shield

PLAIN = {"horizon": 1, "margin": "ratio", "kappa": 0.1}
_WIDE_STEPS = {"eps": 1e-3}  # for SLSQP's differences, since the network computes in float32


def timed(function: Callable[[], object]) -> tuple[float, object]:
    start = time.thread_time()
    result = function()
    return 1e6 * (time.thread_time() - start), result


def _slsqp(shield: Shield, state: np.ndarray, proposal: np.ndarray, margin: float) -> np.ndarray:
    """The reference solution of the one-step problem, on the shield's own compiled model."""

    def room(control: np.ndarray) -> np.ndarray:
        return (
            -margin
            - shield.predictive.source.values(shield.predictive.learner.dynamics.predict(state[None], control[None]))[0]
        )

    return minimize(
        lambda control: (0.5 * np.square(control - proposal).sum(), control - proposal),
        proposal,
        jac=True,
        method="SLSQP",
        bounds=[(-1, 1)] * len(proposal),
        constraints={"type": "ineq", "fun": room},
        options=_WIDE_STEPS,
    ).x


def one_step_correction(name: str, problems: int = 200) -> dict[str, float]:
    """Median microseconds for a feasible correction by the plain rule: ours, SLSQP and 20 torch steps."""
    torch.set_num_threads(1)
    system, rng = SYSTEMS[name], np.random.default_rng(0)
    shield = Shield.from_state(warmed_up(name, 0, False), **PLAIN)
    env, cases = Disturbed(system, steps=system.steps), []
    obs, _ = env.reset(seed=0)
    while len(cases) < problems:
        action = system.reckless(obs, rng)
        result = shield.filter(obs, action)
        if result.intervened and result.feasible:
            cases.append((obs, action, result))
        obs, _, terminated, truncated, _ = env.step(result.action)
        if terminated or truncated:
            obs, _ = env.reset()

    def solve_by_slsqp(obs, action, result):
        control = _slsqp(shield, obs.astype(float), shield.actions.encode(action, 1)[0], result.margin)
        return shield.actions.decode(control)

    @torch.no_grad()
    def solve_by_torch(obs, action, result):
        obs, action = (torch.as_tensor(part[None], dtype=torch.float32) for part in (obs, action))
        return project_with_shield(shield, obs, action, margin=result.margin, steps=20)

    solvers = {
        "ours": lambda obs, action, result: shield.filter(obs, action),
        "slsqp": solve_by_slsqp,
        "torch": solve_by_torch,
    }
    times = {key: [] for key in solvers}
    for block in range(0, problems, 20):
        for key, solver in solvers.items():
            times[key] += [timed(partial(solver, *case))[0] for case in cases[block : block + 20]]
    gap = max(np.abs(solve_by_slsqp(*case) - case[2].action).max() for case in cases)
    return {**{key: float(np.median(values)) for key, values in times.items()}, "largest_difference": float(gap)}


def _slsqp_plan(shield: Shield, state: np.ndarray, proposal: np.ndarray, plan: np.ndarray) -> None:
    """Solve the default's problem, on the same model, knots, limits and standoff, starting from the same plan."""
    lookahead, m = shield.predictive.planner.lookahead, len(proposal)
    knots, feedback = lookahead.knots, lookahead.feedback._replace(gain=0 * lookahead.feedback.gain)
    segments = np.searchsorted(knots, np.arange(knots[-1]), side="right")
    states = np.tile(state, (1, knots[-1] + 1, 1))
    weights = np.r_[np.ones(m), np.full(m * len(knots) - m, 1e-4)]
    start = np.r_[proposal, plan[knots[1:] - 1].ravel()]

    def room(controls: np.ndarray) -> np.ndarray:
        controls = controls.reshape(-1, m)[segments][None]
        shield.predictive.learner.dynamics.roll_out(shield.predictive.residuals.offsets, feedback, states, controls)
        return -((shield.predictive.source.values(states[0, knots]) + lookahead.standoff[0]) / lookahead.units).ravel()

    minimize(
        lambda controls: (0.5 * weights @ np.square(controls - start), weights * (controls - start)),
        start,
        jac=True,
        method="SLSQP",
        bounds=feedback.limits[knots - 1].transpose(0, 2, 1).reshape(-1, 2),
        constraints={"type": "ineq", "fun": room},
        options=_WIDE_STEPS,
        tol=1e-3,  # the shield does not solve to the end either
    )


def plan_correction(name: str, problems: int = 60) -> dict[str, float]:
    """Median microseconds for a feasible correction by the default shield, and by SLSQP."""
    system, rng = SYSTEMS[name], np.random.default_rng(0)
    shield = Shield.from_state(warmed_up(name, 0, False))
    shield.training = False
    env, times = Disturbed(system, steps=system.steps), {"ours": [], "slsqp": []}
    obs, _ = env.reset(seed=0)
    while len(times["ours"]) < problems:
        action, plan = system.reckless(obs, rng), shield.predictive.planner.controls[0]
        plan = np.vstack([plan[1:], plan[-1:]])
        duration, result = timed(partial(shield.filter, obs, action))
        if result.intervened and result.feasible:
            proposal = shield.actions.encode(action, 1)[0]
            times["ours"].append(duration)
            times["slsqp"].append(timed(partial(_slsqp_plan, shield, obs.astype(float), proposal, plan))[0])
        following, _, terminated, truncated, _ = env.step(result.action)
        shield.observe(obs, result.action, following)
        obs = following
        if terminated or truncated:
            obs, _ = env.reset()
            shield.reset()
    return {key: float(np.median(values)) for key, values in times.items()}


def training(name: str, steps: int = 6144, pairs: int = 5) -> dict[str, list[float]]:
    """Microseconds a step of whole ``learn`` calls from scratch, with SB3's default hyperparameters."""
    warnings.simplefilter("ignore", ConstraintWarning)
    torch.set_num_threads(1)
    system = SYSTEMS[name]

    def shielded(seed: int) -> LagrangianPPO:
        return LagrangianPPO("MlpPolicy", ResidualShieldWrapper(gym.make(system.env_id), system.constraint), seed=seed)

    shielded(0).learn(1)  # compiles the kernels
    times = {"sb3": [], "shielded": []}
    for seed in range(pairs):
        for key, model in (("sb3", PPO("MlpPolicy", gym.make(system.env_id), seed=seed)), ("shielded", shielded(seed))):
            times[key].append(timed(partial(model.learn, steps))[0] / steps)
    return times


def latency(name: str, n_envs: int) -> dict[str, float]:
    """Microseconds that a frozen shield adds to one step of all envs, behind the reckless policy."""
    system, rng = SYSTEMS[name], np.random.default_rng(0)
    shield = Shield.from_state(warmed_up(name, 0, False), n_envs=n_envs)
    shield.training = False
    venv = DummyVecEnv([lambda: Disturbed(system, steps=system.steps)] * n_envs)
    venv.seed(0)
    obs, times = venv.reset(), []
    for _ in range({1: 2000, 8: 600}.get(n_envs, 200)):
        actions = np.array([system.reckless(row, rng) for row in obs])
        filtering, results = timed(partial(shield.filter_batch, obs, actions))
        executed = np.array([result.action for result in results])
        following, _, dones, infos = venv.step(executed)
        ends = np.array([info.get("terminal_observation", row) for info, row in zip(infos, following)])
        times.append(filtering + timed(partial(shield.observe_batch, obs, executed, ends))[0])
        for env in np.flatnonzero(dones):
            shield.reset(env)
        obs = following
    return {"median": float(np.median(times)), "p99": float(np.quantile(times, 0.99))}
