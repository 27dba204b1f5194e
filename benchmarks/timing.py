"""What the speed benchmarks share: equal set-ups, interleaved rounds, and rows that survive an interruption."""

import re
import shutil
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from tables import ROOT, collect
from threadpoolctl import threadpool_info

from sb3_constraints import CostWrapper

ROUNDS = 5


def costly(env_id):
    """The env, with a cost that binds."""
    return CostWrapper(gym.make(env_id), lambda obs, action, info: float(obs[1] > 0))


def build(algorithm, env, n_envs=1, policy="MlpPolicy", **options):
    """Every trainer gets the same env, and an on-policy one 2,048 steps a rollout unless told otherwise.

    :param env: an id for :func:`costly`, or a function that makes an env which reports its cost
    """
    if algorithm.__module__.startswith("sb3_constraints"):
        options["cost_limit"] = 1
    if algorithm.__name__.endswith("PPO"):
        options.setdefault("n_steps", 2048 // n_envs)
    make = env if callable(env) else lambda: costly(env)
    return algorithm(policy, make_vec_env(make, n_envs, seed=0), seed=0, **options)


def interleave(calls, rounds=ROUNDS, clock=time.process_time):
    """Seconds of each call in each round, after one round of warming up that takes in all compilation.

    On one thread, CPU time leaves out the time that other programs take.
    """

    def seconds(call):
        start = clock()
        call()
        return round(clock() - start, 5)

    return [[seconds(call) for call in calls] for _ in range(rounds + 1)][1:]


def speedup(seconds, peer=1):
    """How many times as fast the first call was as the ``peer``-th: the median round, and the range."""
    ratios = [times[peer] / times[0] for times in seconds]
    return f"{np.median(ratios):.1f}× ({min(ratios):.1f}–{max(ratios):.1f})"


def measure(name, function, labels):
    """``function(label)`` by label, also kept in ``results/``. An interrupted table resumes; a whole one is redone."""

    def job(label, seed):
        kernels = {library["architecture"] for library in threadpool_info() if "architecture" in library}
        return {"label": label, "figures": function(label), "blas": sorted(kernels)}

    results = collect(name, job, {index: {"label": label} for index, label in enumerate(labels)}, [0])
    shutil.rmtree(ROOT / "benchmarks/runs" / name)
    return {run["label"]: run["figures"] for (run,) in results.values()}


def peak_memory():
    """This program's peak resident MiB, on Linux. ``ru_maxrss`` would count that of the process which started it."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024
