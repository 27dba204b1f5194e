"""Every job of the benchmark, by part."""

from collections.abc import Callable
from typing import Any

from benchmarks.shield import ablation, outside, population, speed
from benchmarks.shield.episodes import under_shift, with_safe_policy
from benchmarks.shield.learning import train
from benchmarks.shield.systems import SYSTEMS

SEEDS = range(100, 108)  # the defaults were tuned on seeds 0 to 5
FINAL_PLANTS = range(2000, 2200)  # the defaults were tuned on plants 0 to 59 and 1000 to 1199
SHIFTING_PLANTS = [2, 8, 14, 17, 18, 19, 20, 22, 23, 24, 25, 28]  # the first of those that shift
TASKS = [name for name in SYSTEMS if name != "Pendulum-6"]
SMALL_TASKS = ["ObstacleNav", "InvertedPendulum", "CartPole", "Pendulum"]
FALLERS = ["Hopper-v5", "Walker2d-v5", "LunarLander-v3", "InvertedDoublePendulum-v5"]
SHIFT_EPISODES, SAFE_EPISODES = 5, 10


def _jobs(function: Callable[..., Any], arguments: list[dict[str, Any]]) -> tuple[Callable[..., Any], dict[str, Any]]:
    return function, {"_".join(map(str, each.values())) or "run": each for each in arguments}


def _grid(names: list[str], methods: list[str], **fixed: Any) -> list[dict[str, Any]]:
    return [{"name": n, "method": method, "seed": seed, **fixed} for n in names for seed in SEEDS for method in methods]


PARTS = {
    "shift": _jobs(under_shift, _grid(list(SYSTEMS), ["none", "ours"], episodes=SHIFT_EPISODES)),
    "safe": _jobs(with_safe_policy, [{"name": n, "seed": s, "episodes": SAFE_EPISODES} for n in TASKS for s in SEEDS]),
    "correction": _jobs(speed.one_step_correction, [{"name": name} for name in ("Pendulum", "Reacher", "HalfCheetah")]),
    "plan-correction": _jobs(speed.plan_correction, [{"name": n} for n in ("ObstacleNav", "Pendulum", "HalfCheetah")]),
    "latency": _jobs(
        speed.latency, [{"name": name, "n_envs": n} for name in [*SMALL_TASKS, "HalfCheetah"] for n in (1, 8, 64)]
    ),
    "training-speed": _jobs(speed.training, [{"name": name} for name in SMALL_TASKS]),
    "learning": _jobs(train, _grid(TASKS, ["ppo", "lagrangian", "shield", "learned"])),
    "fixed": _jobs(
        under_shift, _grid(TASKS, ["plain", *(f"fixed-{index}" for index in range(4))], episodes=SHIFT_EPISODES)
    ),
    "plants": _jobs(population.on_plant, [{"seed": seed} for seed in FINAL_PLANTS]),
    "ablation-plants": _jobs(ablation.on_plant, [{"seed": seed, "episodes": 20} for seed in SHIFTING_PLANTS]),
    "ablation-tasks": _jobs(
        ablation.on_task, [{"name": n, "seed": 0, "episodes": 3} for n in [*SMALL_TASKS, "Reacher"]]
    ),
    "outside": _jobs(outside.on_simulator, [{"name": name} for name in outside.SIMULATORS]),
    "falls": _jobs(
        outside.falls,
        [
            {"name": name, "shielded": shielded, "seed": seed}
            for seed in SEEDS[:2]
            for name in FALLERS
            for shielded in (False, True)
        ],
    ),
    "long-run": _jobs(speed.long_run, [{}]),
}
