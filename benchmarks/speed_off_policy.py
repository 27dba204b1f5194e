"""SAC and TQC: speed beside SB3 and SBX, memory, and whether both paths learn alike. ``speed.py`` runs it."""

import os
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TransformAction, TransformObservation
from sb3_contrib import TQC
from scipy.stats import permutation_test
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from tables import collect, publish, spread
from timing import build, costly, interleave, measure, speedup

from sb3_constraints import CostWrapper, LagrangianSAC, LagrangianTQC, evaluate_constrained_policy

LEARNERS = {"SAC": (LagrangianSAC, SAC), "TQC": (LagrangianTQC, TQC)}


def network(*widths, **options):
    return {"policy_kwargs": {"net_arch": list(widths), **options}}


def learning(algorithms, steps, policy_kwargs=None, **options):
    """Each call goes on from the last, so that all of its steps come after ``learning_starts``."""
    options = {"env": "Pendulum-v1"} | options
    models = [build(each, policy_kwargs=dict(policy_kwargs or {}), **options).learn(100) for each in algorithms]
    return interleave([partial(model.learn, steps, reset_num_timesteps=False) for model in models])


def beside_sbx():
    import sbx

    cases = {f"{name}, {width} × {width}": (name, width) for name in LEARNERS for width in (64, 256)}
    steps = {label: 1000 if width == 64 else 300 for label, (_, width) in cases.items()}

    def row(label):
        name, width = cases[label]
        return learning([*LEARNERS[name], getattr(sbx, name)], steps[label], **network(width, width))

    rows = [
        [label, f"{steps[label] / np.median(seconds, axis=0)[0]:,.0f}", speedup(seconds, 1), speedup(seconds, 2)]
        for label, seconds in measure("speed-off-policy", row, cases).items()
    ]
    publish("speed-off-policy", ["On Pendulum", "Steps a second", "Against SB3", "Against SBX"], rows)


def large():
    """Pendulum with as many observations and motors as Humanoid."""
    mixing = np.random.default_rng(0).normal(0, 0.2, (348, 3)).astype(np.float32)
    env = TransformObservation(costly("Pendulum-v1"), mixing.dot, gym.spaces.Box(-np.inf, np.inf, (348,)))
    return TransformAction(env, lambda action: action.mean(keepdims=True), gym.spaces.Box(-2, 2, (17,)))


def in_a_dict():
    space = gym.spaces.Dict(angle=gym.spaces.Box(-1, 1, (2,)), speed=gym.spaces.Box(-8, 8, (1,)))
    return TransformObservation(costly("Pendulum-v1"), lambda obs: {"angle": obs[:2], "speed": obs[2:]}, space)


SHAPES = {
    "SAC, 3-step returns, 64 × 64": (50, {"n_steps": 3, **network(64, 64)}),
    "SAC, Dict observations, 64 × 64": (50, {"env": in_a_dict, "policy": "MultiInputPolicy", **network(64, 64)}),
    "SAC, 348 observations, 17 actions": (30, {"env": large}),
    "SAC, 37 × 101 × 19, batch 100, 8 envs": (400, {"n_envs": 8, "batch_size": 100, **network(37, 101, 19)}),
    "SAC, 400 × 300, batch 8": (50, {"batch_size": 8, **network(400, 300)}),
    "SAC, 512 × 512 × 512, batch 1,024": (5, {"batch_size": 1024, **network(512, 512, 512)}),
    "TQC, 5 critics of 512 × 512": (5, network(512, 512, n_critics=5)),
    "SAC with gSDE, which runs SB3's code": (50, {"use_sde": True}),
}


def other_shapes():
    def row(label):
        if label in SHAPES:
            return learning(LEARNERS[label[:3]], SHAPES[label][0], **SHAPES[label][1])
        models, obs = [build(algorithm, "Pendulum-v1") for algorithm in LEARNERS["SAC"]], np.zeros(3, np.float32)
        return interleave([lambda model=model: [model.predict(obs) for _ in range(1000)] for model in models])

    results = measure("speed-off-policy-shapes", row, [*SHAPES, "SAC's `predict`, one observation"])
    rows = [[label, speedup(seconds)] for label, seconds in results.items()]
    publish("speed-off-policy-shapes", ["Shape", "Against SB3"], rows)


def memory():
    def peak(steps):
        script = (
            "import sb3_constraints, timing\n"
            "options = dict(buffer_size=4000, policy_kwargs={'net_arch': [64, 64]})\n"
            f"timing.build(sb3_constraints.LagrangianSAC, 'Pendulum-v1', **options).learn({steps})\n"
            "print(timing.peak_memory())"
        )
        command = [sys.executable, "-W", "ignore", "-c", script]
        return int(subprocess.check_output(command, cwd=os.path.dirname(os.path.abspath(__file__))))

    peak(101)  # fills the kernels' cache
    rows = [[f"{steps:,}", size] for steps, size in measure("speed-off-policy-memory", peak, [4000, 40_000]).items()]
    publish("speed-off-policy-memory", ["SAC's steps, with a buffer of 4,000", "Peak memory (MiB)"], rows)


def learn(name, fast, seed):
    """A short run on Pendulum, in which at most 40 steps of an episode may have a torque above 1."""

    def make():
        return CostWrapper(gym.make("Pendulum-v1"), lambda obs, action, info: float(abs(action[0]) > 1))

    options = {"learning_rate": 3e-3, "n_steps": 3, "batch_size": 64, "gamma": 0.98, **network(32, 32)}
    model = LEARNERS[name][0]("MlpPolicy", make_vec_env(make, 2, seed), cost_limit=40, fast=fast, seed=seed, **options)
    result = evaluate_constrained_policy(model.learn(8000), make_vec_env(make, 10, seed + 100), 50)
    return {"return": round(result.mean_reward, 1), "cost": round(result.mean_cost["cost"], 2)}


def both_paths():
    settings = {f"{name}-{fast}": {"name": name, "fast": fast} for name in LEARNERS for fast in (True, False)}
    results, rows = collect("off-policy-paths", learn, settings, range(8)), []
    for name in LEARNERS:
        for figure in ("return", "cost"):
            pair = [[run[figure] for run in results[f"{name}-{fast}"]] for fast in (True, False)]
            test = permutation_test(pair, lambda a, b: np.mean(a) - np.mean(b), permutation_type="samples")
            worst = [f"{(min if figure == 'return' else max)(values):.0f}" for values in pair]
            rows.append([name, figure, *map("{} ({})".format, map(spread, pair), worst), f"{test.pvalue:.2f}"])
    publish("off-policy-paths", ["Learner", "Figure", "Tuned path (worst seed)", "SB3's code (worst seed)", "p"], rows)


def off_policy():
    for part in (beside_sbx, other_shapes, memory, both_paths):
        part()
