"""Train a policy by gradient descent through the shield's differentiable projection.

The policy should bring Pendulum's speed to 3 rad/s in one step, but the shield allows only 2. The loss is taken on
the projected action, and a second term keeps the policy's own action near it. So it learns to stop at the limit.
"""

import gymnasium as gym
import numpy as np
import torch as th

from sb3_constraints import Bounds, Shield
from sb3_constraints.shield.differentiable import project_with_shield

LIMIT, WISH = 2.0, 3.0
rng = np.random.default_rng(0)
th.manual_seed(0)


def random_observations(count: int) -> np.ndarray:
    """Near the bottom and near the limit, where the choice of torque decides."""
    angle, speed = np.pi + rng.uniform(-0.1, 0.1, count), rng.uniform(1.5, 2.2, count)
    return np.stack([np.cos(angle), np.sin(angle), speed], axis=1).astype(np.float32)


def next_speed(obs: th.Tensor, torque: th.Tensor) -> th.Tensor:
    return obs[:, 2] + 0.05 * (15 * obs[:, 1] + 3 * torque[:, 0])


env = gym.make("Pendulum-v1").unwrapped
observations, torques, following = random_observations(500), rng.uniform(-2, 2, (500, 1)), []
for (cos, sin, speed), torque in zip(observations, torques):
    env.state = np.array([np.arctan2(sin, cos), speed])
    following.append(env.step(torque)[0])
shield = Shield(env.observation_space, env.action_space, Bounds({2: (-LIMIT, LIMIT)}))
shield.fit(observations, torques, following)

network = th.nn.Sequential(th.nn.Linear(3, 32), th.nn.Tanh(), th.nn.Linear(32, 1), th.nn.Tanh())
optimizer = th.optim.Adam(network.parameters(), lr=1e-2)


def policy(obs: th.Tensor) -> th.Tensor:
    return 2 * network(5 * (obs - th.tensor([-1.0, 0.0, 1.85])))


def report(when: str) -> None:
    with th.no_grad():
        obs = th.as_tensor(random_observations(1000))
        proposed = policy(obs)
        best = next_speed(obs, th.full((1000, 1), 2.0)).clamp(max=LIMIT)
        error = (next_speed(obs, proposed) - best).abs().mean()
        correction = (project_with_shield(shield, obs, proposed) - proposed).abs().mean()
    print(f"{when}: tracking error {error:.3f}, correction {correction:.3f}")


report("Before")
for _ in range(200):
    obs = th.as_tensor(random_observations(128))
    proposed = policy(obs)
    safe = project_with_shield(shield, obs, proposed)
    loss = (next_speed(obs, safe) - WISH).square().mean() + (safe - proposed).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
report("After")
