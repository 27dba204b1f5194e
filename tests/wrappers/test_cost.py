import numpy as np
from toy_envs import Throttle

from sb3_constraints import CostWrapper


class SameArray(Throttle):
    def reset(self, **kwargs):
        super().reset(**kwargs)
        return self.obs, {}

    def step(self, action):
        return self.obs, *super().step(action)[1:]


def test_a_cost_function_gets_what_it_names():
    def cost(obs, action, info, reward, *, truncated, terminated, previous_obs):
        return {"move": obs[0] - previous_obs[0], "paid": reward, "timeout": truncated and not terminated}

    env = CostWrapper(SameArray(), cost)
    for _ in range(2):
        env.reset()
        infos = [env.step([throttle])[4] for throttle in range(5)]
        np.testing.assert_allclose(
            [[info["move"], info["paid"], info["timeout"]] for info in infos],
            [[0.2 * step, step, step == 4] for step in range(5)],
            atol=1e-6,
        )
