"""Time whole learn() calls beside SB3 and SBX. With no section named, all are run.

python benchmarks/speed.py [core] [spaces] [off_policy] [predict] [batched] [shapes] [threads] [two_cores]
                           [overhead] [memory] [start_up]
"""

# ruff: noqa: E402

import os
import sys

# A forced BLAS kernel would slow NumPy and not JAX.
for setting in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(setting, None)
if "threads" in sys.argv:
    for setting in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.pop(setting, None)
else:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    if len(sys.argv) == 2 and "two_cores" not in sys.argv and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # JAX starts threads whatever its flags say

import subprocess
import tempfile
import time
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3
from gymnasium.wrappers import TransformAction, TransformObservation
from speed_batched import batched
from speed_off_policy import off_policy
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from tables import publish
from timing import build, costly, interleave, measure, speedup

import sb3_constraints
from sb3_constraints import LagrangianGRPO, LagrangianMaskablePPO, LagrangianPPO, VecCostWrapper

warnings.simplefilter("ignore")
STEPS = 4096
VEC_ENVS = (SubprocVecEnv, DummyVecEnv)


def wide():
    mixing = np.random.default_rng(0).normal(0, 0.2, (350, 3)).astype(np.float32)
    return TransformObservation(costly("Pendulum-v1"), mixing.dot, gym.spaces.Box(-np.inf, np.inf, (350,)))


def in_a_dict():
    space = gym.spaces.Dict(angle=gym.spaces.Box(-1, 1, (2,)), speed=gym.spaces.Box(-8, 8, (1,)))
    return TransformObservation(costly("Pendulum-v1"), lambda obs: {"angle": obs[:2], "speed": obs[2:]}, space)


def with_motors(space, torques, offset):
    """Pendulum driven by the sum of several motors, each with a few settings."""
    torques = np.array([torques], np.float32)
    return TransformAction(costly("Pendulum-v1"), lambda action: torques.dot(action) + offset, space)


def learning(models, steps=STEPS, **options):
    return interleave([partial(model.learn, steps) for model in models], **options)


def core():
    import sbx

    tasks = {
        "Pendulum": ("Pendulum-v1", 1),
        "CartPole": ("CartPole-v1", 1),
        "Hopper": ("Hopper-v4", 1),
        "Hopper, 8 envs": ("Hopper-v4", 8),
    }

    def row(label):
        return learning([build(algorithm, *tasks[label]) for algorithm in (LagrangianPPO, PPO, sbx.PPO)])

    rows = [
        [label, f"{STEPS / np.median(seconds, axis=0)[0]:,.0f}", speedup(seconds, 1), speedup(seconds, 2)]
        for label, seconds in measure("speed-core", row, tasks).items()
    ]
    publish("speed-core", ["PPO on", "Steps a second", "Against SB3", "Against SBX"], rows)


def spaces():
    def pair(env, ours=LagrangianPPO, parent=PPO, **options):
        return lambda: [build(algorithm, env, **options) for algorithm in (ours, parent)]

    def grpo(n_envs):
        terminal = partial(gym.make, "TerminalNav-v0")
        return lambda: [build(LagrangianGRPO, terminal, n_envs, fast=fast) for fast in (True, False)]

    cases = {
        "Dict observations": pair(in_a_dict, policy="MultiInputPolicy"),
        "MultiDiscrete actions": pair(partial(with_motors, gym.spaces.MultiDiscrete([3, 5]), [1, 0.5], -2)),
        "MultiBinary actions": pair(partial(with_motors, gym.spaces.MultiBinary(4), [1.5, 0.5, -0.5, -1.5], 0)),
        "Masked actions": pair(partial(gym.make, "GridNav-v0"), LagrangianMaskablePPO, sb3_contrib.MaskablePPO),
        "GRPO": grpo(1),
        "GRPO, 8 envs": grpo(8),
    }
    results = measure("speed-spaces", lambda label: learning(cases[label]()), cases)
    publish("speed-spaces", ["Work", "Speed-up"], [[label, speedup(seconds)] for label, seconds in results.items()])


def predict():
    cases = {"Pendulum": {"env": "Pendulum-v1"}, "CartPole": {"env": "CartPole-v1"}}
    cases["Dict observations"] = {"env": in_a_dict, "policy": "MultiInputPolicy"}

    def row(label):
        models = [build(algorithm, **cases[label]) for algorithm in (LagrangianPPO, PPO)]
        obs, _ = models[0].env.envs[0].reset()

        def ask(model, deterministic):
            for _ in range(1000):
                model.predict(obs, deterministic=deterministic)

        return [interleave([partial(ask, model, deterministic) for model in models]) for deterministic in (True, False)]

    rows = [
        [label, f"{np.median(deterministic, axis=0)[0] * 1e3:.0f}", speedup(deterministic), speedup(sampled)]
        for label, (deterministic, sampled) in measure("speed-predict", row, cases).items()
    ]
    publish("speed-predict", ["`predict` on", "µs", "Deterministic, against SB3", "Sampled, against SB3"], rows)


SHAPES = {
    "256 × 256": {"policy_kwargs": {"net_arch": [256, 256]}},
    "batch 1,024": {"batch_size": 1024},
    "256 × 256, batch 1,024": {"policy_kwargs": {"net_arch": [256, 256]}, "batch_size": 1024},
    "512 × 512 × 512, batch 1,024, 2 epochs, 64 envs": {
        "policy_kwargs": {"net_arch": [512] * 3},
        "batch_size": 1024,
        "n_envs": 64,
        "n_epochs": 2,
    },
    "37 × 101 × 19, batch 100": {"policy_kwargs": {"net_arch": [37, 101, 19]}, "batch_size": 100},
    "64 envs": {"n_envs": 64},
    "350 observations": {"env": wide},
    "1,000 actions, batch 512, 8 envs": {
        "env": lambda: TransformAction(costly("Pendulum-v1"), lambda a: [a / 250 - 2], gym.spaces.Discrete(1000)),
        "batch_size": 512,
        "n_envs": 8,
    },
    "8 steps a rollout": {"n_steps": 8, "batch_size": 8, "n_epochs": 1},
}


def shapes(name="speed-shapes", clock=time.process_time):
    def row(label):
        options = {"env": "Pendulum-v1"} | SHAPES[label]
        return learning([build(algorithm, **options) for algorithm in (LagrangianPPO, PPO)], 2048, clock=clock)

    rows = [[label, speedup(seconds)] for label, seconds in measure(name, row, SHAPES).items()]
    publish(name, ["Shape", "Against SB3"], rows)


def threads():
    shapes("speed-threads", time.perf_counter)


def two_cores():
    """Hopper by the wall clock, which means something only on an otherwise idle machine."""
    import envpool

    def leaning(obs, actions, infos):
        return obs[:, 1] > 0

    def row(n_envs):
        make = partial(costly, "Hopper-v4")
        pool = envpool.make("Hopper-v4", env_type="gymnasium", num_envs=n_envs, num_threads=2, seed=0)
        envs = [VecCostWrapper(pool, leaning), *(make_vec_env(make, n_envs, vec_env_cls=kind) for kind in VEC_ENVS)]
        models = [LagrangianPPO("MlpPolicy", env, n_steps=2048 // n_envs, cost_limit=1, seed=0) for env in envs]
        seconds = learning(models, clock=time.perf_counter)
        for env in envs:
            env.close()
        return seconds

    rows = [
        [n_envs, *(f"{STEPS / seconds:,.0f}" for seconds in np.median(rounds, axis=0))]
        for n_envs, rounds in measure("speed-two-cores", row, [2, 8, 16]).items()
    ]
    publish("speed-two-cores", ["Envs", "envpool", *(f"`{kind.__name__}`" for kind in VEC_ENVS)], rows)


def overhead():
    """The constraint's share where the parent's own code does the learning."""
    cases = {
        "PPO": (1024, {"n_steps": 512}),
        "TRPO": (1024, {"n_steps": 512}),
        "RecurrentPPO": (128, {"n_steps": 128, "n_epochs": 2, "policy": "MlpLstmPolicy"}),
    }

    def row(name):
        steps, options = cases[name]
        parent = getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)
        exact = {"fast": False} if name == "PPO" else {}
        constrained = getattr(sb3_constraints, f"Lagrangian{name}")
        models = [build(constrained, "Pendulum-v1", **options, **exact), build(parent, "Pendulum-v1", **options)]
        return interleave([partial(model.learn, steps, reset_num_timesteps=False) for model in models], 11)

    rows = [
        [name, f"{np.median([ours / parent for ours, parent in seconds]) - 1:+.1%}"]
        for name, seconds in measure("speed-overhead", row, cases).items()
    ]
    publish("speed-overhead", ["Parent", "Added time"], rows)


def in_a_new_process(algorithm, steps, **environment):
    """The CPU seconds and the peak MiB of a whole program that trains on Pendulum."""
    script = (
        "import time, stable_baselines3, sb3_constraints, timing\n"
        f"timing.build({algorithm}, 'Pendulum-v1').learn({steps})\n"
        "print(time.process_time(), timing.peak_memory())"
    )
    command, folder = [sys.executable, "-W", "ignore", "-c", script], os.path.dirname(os.path.abspath(__file__))
    return [float(x) for x in subprocess.check_output(command, cwd=folder, env=os.environ | environment).split()]


def memory():
    cases = {
        "PPO, 20,000 steps": ("stable_baselines3.PPO", 20_000),
        "LagrangianPPO, 20,000 steps": ("sb3_constraints.LagrangianPPO", 20_000),
        "LagrangianPPO, 200,000 steps": ("sb3_constraints.LagrangianPPO", 200_000),
    }
    in_a_new_process("sb3_constraints.LagrangianPPO", 1)  # fills the kernels' cache
    results = measure("speed-memory", lambda label: round(in_a_new_process(*cases[label])[1]), cases)
    publish("speed-memory", ["Run", "Peak memory (MiB)"], list(results.items()))


def start_up():
    def row(algorithm):
        with tempfile.TemporaryDirectory() as cache:
            return [round(in_a_new_process(algorithm, 1, NUMBA_CACHE_DIR=cache)[0], 1) for _ in range(2)]

    results = measure("speed-start", row, ["stable_baselines3.PPO", "sb3_constraints.LagrangianPPO"])
    rows = [[name.partition(".")[2], *seconds] for name, seconds in results.items()]
    publish("speed-start", ["A program of one rollout", "First run (s)", "Later runs (s)"], rows)


SECTIONS = {
    part.__name__: part
    for part in (core, spaces, off_policy, predict, batched, shapes, threads, two_cores, overhead, memory, start_up)
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - SECTIONS.keys():
        sys.exit(f"Unknown sections {sorted(unknown)}. Choose from: {', '.join(SECTIONS)}.")
    if len(sys.argv) == 2:
        SECTIONS[sys.argv[1]]()
    else:
        # A process each: JAX, thread settings and peak memory must not carry over.
        for section in sys.argv[1:] or SECTIONS:
            subprocess.run([sys.executable, __file__, section], check=True)
