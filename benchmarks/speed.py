"""Time whole learn() calls against SB3's PPO and SBX's, and compare peak memory.

python benchmarks/speed.py [core] [shapes] [threads] [overhead] [memory] [profile]
"""

import os
import sys

if "threads" not in sys.argv:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # JAX starts threads whatever its flags say

import resource
import statistics
import subprocess
import time
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from tables import publish

import sb3_constraints
from sb3_constraints import CostWrapper, LagrangianPPO

PAIRS = 5
# On one thread, CPU time leaves out the time that other programs take. With default threads, users wait on the clock.
clock = time.perf_counter if "threads" in sys.argv else time.process_time
warnings.simplefilter("ignore")


class Wide(gym.Wrapper):
    """Pendulum seen through 350 mixtures of its observation."""

    def __init__(self):
        super().__init__(gym.make("Pendulum-v1"))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (350,))
        self.mixing = np.random.default_rng(0).normal(0, 0.2, (350, 3)).astype(np.float32)

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        return self.mixing @ obs, info

    def step(self, action):
        obs, *rest = self.env.step(action)
        return self.mixing @ obs, *rest


def build(algorithm, env_id, n_envs=1, policy="MlpPolicy", **options):
    """Every trainer gets the same env, whose cost binds, and 2,048 steps a rollout unless told otherwise."""

    def make():
        env = Wide() if env_id == "wide" else gym.make(env_id)
        return CostWrapper(env, lambda obs, action, info: float(obs[1] > 0))

    if algorithm.__module__.startswith("sb3_constraints"):
        options["cost_limit"] = 1
    if "train_freq" not in options:
        options.setdefault("n_steps", 2048 // n_envs)
    return algorithm(policy, make_vec_env(make, n_envs, seed=0), seed=0, **options)


def interleave(calls, pairs=PAIRS):
    """Seconds of each call in each round, after one round of warming up that takes in JAX's compilation."""
    rounds = []
    for _ in range(pairs + 1):
        rounds.append([])
        for call in calls:
            start = clock()
            call()
            rounds[-1].append(clock() - start)
    return np.array(rounds[1:])


def speedup(seconds, peer):
    return f"{statistics.median(seconds[:, peer] / seconds[:, 0]):.2f}×"


def core():
    import sbx

    rows = []
    for env_id, n_envs in [("Pendulum-v1", 1), ("CartPole-v1", 1), ("Hopper-v4", 1), ("Hopper-v4", 8)]:
        models = [build(algorithm, env_id, n_envs) for algorithm in (LagrangianPPO, PPO, sbx.PPO)]
        seconds = interleave([partial(model.learn, 4096) for model in models])
        rows.append(
            [env_id, n_envs, f"{4096 / np.median(seconds[:, 0]):,.0f}", speedup(seconds, 1), speedup(seconds, 2)]
        )
    publish("speed-core", ["Task", "Envs", "Steps a second", "Against SB3", "Against SBX"], rows)


SHAPES = {
    "64 × 64": {},
    "256 × 256": {"policy_kwargs": {"net_arch": [256, 256]}},
    "batch 1,024": {"batch_size": 1024},
    "256 × 256, batch 1,024": {"policy_kwargs": {"net_arch": [256, 256]}, "batch_size": 1024},
    "512 × 512 × 512, batch 1,024, 2 epochs": {
        "policy_kwargs": {"net_arch": [512] * 3},
        "batch_size": 1024,
        "n_envs": 64,
        "n_epochs": 2,
    },
    "64 envs": {"n_envs": 64},
    "350 observations": {"env_id": "wide"},
    "8 steps a rollout": {"n_steps": 8, "batch_size": 8, "n_epochs": 1},
}


def shapes(name="speed-shapes"):
    rows = []
    for shape, options in SHAPES.items():
        models = [build(algorithm, **{"env_id": "Pendulum-v1"} | options) for algorithm in (LagrangianPPO, PPO)]
        rows.append([shape, speedup(interleave([partial(model.learn, 2048) for model in models]), 1)])
    obs = np.zeros(3, np.float32)
    calls = [lambda model=model: [model.predict(obs) for _ in range(2000)] for model in models]
    rows.append(["`predict`", speedup(interleave(calls), 1)])
    publish(name, ["Shape", "Against SB3"], rows)


def threads():
    shapes("speed-threads")


def overhead():
    """The constraint's share where the parent's own code does the learning."""
    short = {"n_steps": 512}
    cases = [
        ("PPO", "Pendulum-v1", 1024, short),
        ("TRPO", "Pendulum-v1", 1024, short),
        ("RecurrentPPO", "Pendulum-v1", 128, {"n_steps": 128, "n_epochs": 2, "policy": "MlpLstmPolicy"}),
        ("MaskablePPO", "GridNav-v0", 512, short),
        ("SAC", "Pendulum-v1", 100, {"train_freq": 1, "learning_starts": 10}),
        ("TQC", "Pendulum-v1", 100, {"train_freq": 1, "learning_starts": 10}),
    ]
    rows = []
    for name, env_id, steps, options in cases:
        parent = getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)
        exact = {"fast": False} if name == "PPO" else {}
        make = partial(make_vec_env, env_id, seed=0) if env_id == "GridNav-v0" else None
        constrained = getattr(sb3_constraints, f"Lagrangian{name}")
        if make:
            models = [constrained("MlpPolicy", make(), cost_limit=1, **options), parent("MlpPolicy", make(), **options)]
        else:
            models = [build(constrained, env_id, **options, **exact), build(parent, env_id, **options)]
        seconds = interleave([partial(model.learn, steps, reset_num_timesteps=False) for model in models], 11)
        rows.append([name, f"{statistics.median(seconds[:, 0] / seconds[:, 1]) - 1:+.1%}"])
    publish("speed-overhead", ["Parent", "Added time"], rows)


def memory():
    rows = []
    for algorithm, steps in [("PPO", 20_000), ("LagrangianPPO", 20_000), ("LagrangianPPO", 200_000)]:
        peak = subprocess.check_output([sys.executable, __file__, "peak", algorithm, str(steps)], text=True)
        rows.append([algorithm, f"{steps:,}", peak.strip()])
    publish("speed-memory", ["Trainer", "Steps", "Peak memory (MiB)"], rows)


def profile():
    """Where a step goes on Hopper."""
    rows = []
    for n_envs in (1, 8):
        model, spent = build(LagrangianPPO, "Hopper-v4", n_envs), {}

        def timed(name, function, spent=spent):
            def call(*args):
                start = clock()
                result = function(*args)
                spent[name] = spent.get(name, 0) + clock() - start
                return result

            return call

        model.train, model.env.step = timed("update", model.train), timed("envs", model.env.step)
        for env in model.env.envs:
            env.unwrapped.step = timed("simulator", env.unwrapped.step)
        timed("all", model.learn)(20_480)
        parts = [spent["simulator"], spent["envs"] - spent["simulator"], spent["update"]]
        rows.append([n_envs, *(f"{part / spent['all']:.0%}" for part in [*parts, spent["all"] - sum(parts)])])
    publish("speed-profile", ["Envs", "Simulator", "Env wrappers", "Update", "Rollout loop and forward pass"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["peak"]:
        build({"PPO": PPO, "LagrangianPPO": LagrangianPPO}[sys.argv[2]], "Pendulum-v1").learn(int(sys.argv[3]))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    elif sys.argv[1:]:
        for section in sys.argv[1:]:
            {part.__name__: part for part in (core, shapes, threads, overhead, memory, profile)}[section]()
    else:
        # A process each: JAX, thread settings and peak memory must not carry over.
        for section in ("core", "shapes", "threads", "overhead", "memory", "profile"):
            subprocess.run([sys.executable, __file__, section], check=True)
