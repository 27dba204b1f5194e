"""Every job of the benchmark, by part."""

from collections.abc import Callable
from typing import Any

from benchmarks.shield import speed
from benchmarks.shield.episodes import under_shift, with_safe_policy
from benchmarks.shield.learning import train
from benchmarks.shield.systems import SYSTEMS

SEEDS = range(100, 108)  # the defaults were tuned on seeds 0 to 5
TASKS = [name for name in SYSTEMS if name != "Pendulum-6"]
SMALL_TASKS = ["ObstacleNav", "InvertedPendulum", "CartPole", "Pendulum"]
SHIFT_EPISODES, SAFE_EPISODES = 5, 10


def _jobs(function: Callable[..., Any], arguments: list[dict[str, Any]]) -> tuple[Callable[..., Any], dict[str, Any]]:
    return function, {"_".join(map(str, each.values())) or "run": each for each in arguments}


def _grid(names: list[str], methods: list[str], **fixed: Any) -> list[dict[str, Any]]:
    return [{"name": n, "method": method, "seed": seed, **fixed} for n in names for seed in SEEDS for method in methods]


PARTS = {
    "shift": _jobs(under_shift, _grid(list(SYSTEMS), ["none", "plain", "ours"], episodes=SHIFT_EPISODES)),
    "safe": _jobs(with_safe_policy, [{"name": n, "seed": s, "episodes": SAFE_EPISODES} for n in TASKS for s in SEEDS]),
    "correction": _jobs(speed.one_step_correction, [{"name": name} for name in ("Pendulum", "Reacher", "HalfCheetah")]),
    "plan-correction": _jobs(speed.plan_correction, [{"name": n} for n in ("ObstacleNav", "Pendulum", "HalfCheetah")]),
    "latency": _jobs(
        speed.latency, [{"name": name, "n_envs": n} for name in [*SMALL_TASKS, "HalfCheetah"] for n in (1, 8, 64)]
    ),
    "training-speed": _jobs(speed.training, [{"name": name} for name in SMALL_TASKS]),
    "learning": _jobs(train, _grid(TASKS, ["ppo", "lagrangian", "shield", "learned"])),
    "fixed": _jobs(under_shift, _grid(TASKS, [f"fixed-{index}" for index in range(4)], episodes=SHIFT_EPISODES)),
    "long-run": _jobs(speed.long_run, [{}]),
}
