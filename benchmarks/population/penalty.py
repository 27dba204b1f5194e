"""The baseline: the best feasible fixed penalty, on a grid that doubles."""

from tables import runs_of

from population.training import TASKS, is_feasible, mean_of, random_return, train

SEEDS = (100, 101)
FURTHEST = 6  # doublings from the first guess


def fixed_runs(name, label, penalties):
    options = {"task": name, "multiplier": "population.rules.Penalty", "multiplier_kwargs": {"initial": penalties}}
    return runs_of("population-penalty", train, f"{name}, {label}", options, SEEDS)


def grid(name):
    """Runs by penalty: none, then from a first guess up or down until feasibility changes."""
    task, runs = TASKS[name], {"PPO": fixed_runs(name, "PPO", 0)}
    if task.kind in ("slack", "impossible") or task.tabular:
        return runs
    reward, costs = (mean_of(runs["PPO"], figure) for figure in ("return", "cost"))
    lengths = [task.make().spec.max_episode_steps if limit.mode == "mean" else 1 for limit in task.limits.values()]
    guess = abs(reward - random_return(name, SEEDS[0])) / (2 * costs * lengths)

    def meets_limits(power):
        runs[power] = fixed_runs(name, f"2^{power}", dict(zip(task.limits, (guess * 2.0**power).tolist())))
        return all(map(is_feasible, runs[power]))

    first = meets_limits(0)
    for distance in range(1, FURTHEST + 1):
        if meets_limits(-distance if first else distance) != first:
            break
    return runs
