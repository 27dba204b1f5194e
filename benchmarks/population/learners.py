"""The default rule behind the other learners."""

from tables import collect, publish

from population.training import TASKS, cell, numbers, random_return, train

SEEDS = (100,)
CONTINUOUS = ["pendulum-torque", "pendulum-speed", "pole-force", "double-pole-track", "hopper-speed", "inventory-stock"]
# GRPO needs a seed to fix the start state.
SEEDED = ["blackjack-busts", "pendulum-torque", "tabular-10", "tabular-12", "pole-force", "cartpole-drift"]
TASKS_OF = {"SAC": CONTINUOUS, "TRPO": CONTINUOUS, "GRPO": SEEDED}


def learners():
    settings = {f"{task}, {name}": {"task": task, "learner": name} for name in TASKS_OF for task in TASKS_OF[name]}
    rows = []
    for label, runs in collect("population-learners", train, settings, SEEDS).items():
        task, learner = settings[label].values()
        limits = numbers(limit.upper for limit in TASKS[task].limits.values())
        rows.append([learner, task, limits, f"{random_return(task, SEEDS[0]):.4g}", cell(runs)])
    publish("population-learners", ["Learner", "Task", "Limit", "Random policy", "Result"], rows)
