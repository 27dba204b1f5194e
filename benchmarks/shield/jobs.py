"""Every job of the benchmark, by part."""

from collections.abc import Callable
from itertools import product
from typing import Any

from benchmarks.shield import ablation, actions, outside, population, remedies, speed
from benchmarks.shield.action_tasks import TASKS as ACTION_TASKS
from benchmarks.shield.episodes import under_shift, with_safe_policy
from benchmarks.shield.learning import train
from benchmarks.shield.systems import SYSTEMS

SEEDS = range(100, 108)  # the defaults were tuned on seeds 0 to 5
FEW_SEEDS = SEEDS[:3]
FINAL_PLANTS = range(2000, 2200)  # the defaults were tuned on plants 0 to 59 and 1000 to 1199
HARD_PLANTS = [1000 + index for index in (5, 17, 20, 25, 28, 31, 45, 54, 63, 73, 80, 83, 106, 107, 116, 119, 149, 155)]
HARD_PLANTS += [1159, 1161, 1167, 1188]
TASKS = [name for name in SYSTEMS if name != "Pendulum-6"]
SMALL_TASKS = ["ObstacleNav", "InvertedPendulum", "CartPole", "Pendulum"]
FALLERS = ["Hopper-v5", "Walker2d-v5", "LunarLander-v3"]
SHIFT_EPISODES, SAFE_EPISODES = 5, 10


def _jobs(function: Callable[..., Any], arguments: list[dict[str, Any]]) -> tuple[Callable[..., Any], dict[str, Any]]:
    return function, {"_".join(map(str, each.values())) or "run": each for each in arguments}


def _grid(names: list[str], methods: list[str], seeds: range = SEEDS, **fixed: Any) -> list[dict[str, Any]]:
    return [{"name": n, "method": method, "seed": seed, **fixed} for n in names for seed in seeds for method in methods]


PARTS = {
    "shift": _jobs(under_shift, _grid(list(SYSTEMS), ["none", "ours"], episodes=SHIFT_EPISODES)),
    "safe": _jobs(with_safe_policy, [{"name": n, "seed": s, "episodes": SAFE_EPISODES} for n in TASKS for s in SEEDS]),
    "correction": _jobs(speed.one_step_correction, [{"name": name} for name in ("Pendulum", "Reacher", "HalfCheetah")]),
    "plan-correction": _jobs(speed.plan_correction, [{"name": n} for n in ("ObstacleNav", "Pendulum", "HalfCheetah")]),
    "latency": _jobs(
        speed.latency, [{"name": name, "n_envs": n} for name in [*SMALL_TASKS, "HalfCheetah"] for n in (1, 8, 64)]
    ),
    "training-speed": _jobs(speed.training, [{"name": name} for name in SMALL_TASKS]),
    "learning": _jobs(
        train, _grid(TASKS, ["ppo", "lagrangian", "shield"], FEW_SEEDS) + _grid(TASKS, ["learned"], SEEDS[:1])
    ),
    "plants": _jobs(population.on_plant, [{"seed": seed} for seed in FINAL_PLANTS]),
    "ablation-plants": _jobs(ablation.on_plant, [{"seed": seed, "episodes": 40} for seed in HARD_PLANTS]),
    "ablation-tasks": _jobs(
        ablation.on_task, [{"name": n, "seed": 0, "episodes": 3} for n in [*SMALL_TASKS, "Reacher"]]
    ),
    "outside": _jobs(
        outside.on_simulator,
        [*({"name": name, "throttle": True} for name in outside.SIMULATORS), {"name": "Arm", "throttle": False}],
    ),
    "falls": _jobs(
        outside.falls,
        [{"name": n, "shielded": on, "seed": seed} for seed in FEW_SEEDS for n in FALLERS for on in (False, True)],
    ),
    "actions": _jobs(actions.train, [{"name": name, "seed": seed} for name in ACTION_TASKS for seed in SEEDS[:2]]),
    "by-hand": _jobs(actions.by_hand, [{"name": name} for name in ACTION_TASKS]),
    "remedies": _jobs(
        remedies.train_with,
        [
            {"name": name, "learner": learner, "remedy": remedy, "seed": seed}
            for learner, tried, seeds in (
                ("PPO", remedies.ON_POLICY, SEEDS[:4]),
                ("SAC", remedies.OFF_POLICY, SEEDS[:2]),
            )
            for name, remedy, seed in product(("Portfolio", "Robot"), tried, seeds)
        ],
    ),
    "projection": _jobs(
        actions.projection, [{"size": size, "kind": kind} for kind in ("ActionSum", "function") for size in (10, 1000)]
    ),
}
