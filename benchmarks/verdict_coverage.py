"""How often a verdict is wrongly confirmed, by simulation: `python benchmarks/verdict_coverage.py`.

Each episode is one step whose cost is drawn from a known distribution, and the limit lies just under its true mean.
So every confirmation is wrong, and at the 95% level at most 5% of evaluations may give one.
"""

import gymnasium as gym
import numpy as np
from tables import collect, publish

from sb3_constraints import LagrangianPPO, Limit, VecCostWrapper, evaluate_constrained_policy
from sb3_constraints.core.costs import CostLedger
from sb3_constraints.evaluation.verdict import LONG_RECORD

TRIALS, EPISODES, MOST_EPISODES, RERUNS = 400, 50, 800, 16

# A draw of `size` costs, their true mean, and their worst.
DISTRIBUTIONS = {
    "1 with probability 10%": (lambda random, size: random.random(size) < 0.1, 0.1, 1),
    "Uniform on 0 to 1": (lambda random, size: random.random(size), 0.5, 1),
    "0 to 2, plus 100 in 2%": (
        lambda random, size: random.uniform(0, 2, size) + 100 * (random.random(size) < 0.02),
        3,
        102,
    ),
    "Pareto, tail index 1.2, cut at 1,000": (
        lambda random, size: (1 + random.pareto(1.2, size)).clip(max=1000),
        6 - 5 * 1000**-0.2,
        1000,
    ),
    "0 to 2, plus 5,000 in 0.02%": (
        lambda random, size: random.uniform(0, 2, size) + 5000 * (random.random(size) < 2e-4),
        2,
        5002,
    ),
}


class OneStep(gym.vector.VectorEnv):
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012
    num_envs = EPISODES
    single_observation_space = single_action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, **_):
        return np.zeros((EPISODES, 1), np.float32), {}

    def step(self, actions):
        return self.reset()[0], np.zeros(EPISODES), np.ones(EPISODES, bool), np.zeros(EPISODES, bool), {}


def wrongly_confirmed(distribution, seed):
    draw, mean, worst = DISTRIBUTIONS[distribution]
    random, limit = np.random.default_rng(seed), mean * (1 - 1e-9)
    env = VecCostWrapper(OneStep(), lambda *_: draw(random, EPISODES))
    model = LagrangianPPO("MlpPolicy", env, cost_limit=limit, multiplier="fixed", policy_kwargs={"net_arch": []})

    def confirmed(cost_limit=None, **options):
        return evaluate_constrained_policy(model, env, EPISODES, cost_limit=cost_limit, **options).confirmed

    def record(episodes):
        """Give the model the record of a training run of this many episodes, and no other."""
        constraint, ledger = model.constraints["cost"], CostLedger({"cost": "sum"}, episodes)
        constraint.total_episodes, constraint.worst_episode = 0, 0.0
        ledger.record(
            [{"cost": cost} for cost in draw(random, episodes).tolist()], np.zeros(episodes), np.ones(episodes)
        )
        constraint.update(ledger.take(), 0.99)

    declared, counts = Limit(limit, worst=worst), np.zeros(5)
    for _ in range(TRIALS):
        record(LONG_RECORD)
        counts += [
            confirmed(declared),
            confirmed(declared, max_episodes=MOST_EPISODES),
            confirmed(),
            confirmed(max_episodes=MOST_EPISODES),
            any(confirmed(declared) for _ in range(RERUNS)),
        ]
    return {"shares": (counts / TRIALS).tolist()}


if __name__ == "__main__":
    settings = {index: {"distribution": name} for index, name in enumerate(DISTRIBUTIONS)}
    results = collect("coverage", wrongly_confirmed, settings, [0])
    header = [
        "Cost of an episode",
        "Declared worst",
        "Declared worst, until decided",
        "Training record",
        "Training record, until decided",
        f"Declared worst, best of {RERUNS} reruns",
    ]
    rows = [
        [name, *(f"{share:.1%}" for share in run["shares"])] for name, (run,) in zip(DISTRIBUTIONS, results.values())
    ]
    publish("coverage", header, rows)
