"""Time a Controller's ``act``, from a model and from its bundle, and ``save`` and ``load``.

python benchmarks/deployment.py
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import subprocess
import sys
import tempfile
import time
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from tables import publish
from timing import interleave, measure

from sb3_constraints import Controller, CostWrapper, LagrangianPPO, LagrangianSAC, VecResidualShield

STEPS = 2000
CASES = {
    "PPO, 64 × 64": (LagrangianPPO, False, 1),
    "PPO, 64 × 64, behind a shield": (LagrangianPPO, True, 8192),
    "SAC, 256 × 256": (LagrangianSAC, False, 200),
}


def pendulum():
    return CostWrapper(gym.make("Pendulum-v1"), lambda obs, action, info: float(obs[1] > 0))


def drive(controller, spent):
    """Only ``act`` is timed, and the env's own steps are left out."""
    env, seconds = pendulum(), 0.0
    for episode in range(STEPS // 200):
        obs, _ = env.reset(seed=episode)
        controller.reset()
        for _ in range(200):
            start = time.process_time()
            action = controller.act(obs)
            seconds += time.process_time() - start
            obs, *_ = env.step(action)
    spent.append(seconds / STEPS)


def row(label):
    algorithm, shielded, steps = CASES[label]
    env = make_vec_env(pendulum, seed=0)
    env = VecNormalize(VecResidualShield(env, {2: (-6, 6)}) if shielded else env)
    controller = Controller.from_model(algorithm("MlpPolicy", env, cost_limit=100, seed=0).learn(steps))
    with tempfile.TemporaryDirectory() as folder:
        saves = interleave([partial(controller.save, folder)], 3)
        script = (
            "import time, sb3_constraints\n"
            f"sb3_constraints.Controller.load({folder!r}).act([1, 0, 0])\n"
            "print(time.process_time())"
        )
        starts = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3)]
        from_model, from_bundle = [], []
        interleave([partial(drive, controller, from_model), partial(drive, Controller.load(folder), from_bundle)])
    acts = [round(np.median(spent[1:]) * 1e6) for spent in (from_model, from_bundle)]
    return [*acts, *(round(float(np.median(seconds)), 1) for seconds in (saves, starts))]


if __name__ == "__main__":
    header = [
        "Policy",
        "`act` from a model (µs)",
        "`act` from a bundle (µs)",
        "`save` (s)",
        "Start to first action (s)",
    ]
    publish("deployment", header, [[label, *figures] for label, figures in measure("deployment", row, CASES).items()])
