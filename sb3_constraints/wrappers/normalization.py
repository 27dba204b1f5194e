"""Working beside ``VecNormalize``."""

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize


def reward_scale(normalizer: VecNormalize | None) -> float:
    """What it divides rewards by. Penalties are divided likewise, so that λ stays in the user's units."""
    if normalizer is None or not normalizer.norm_reward:
        return 1.0
    return float(np.sqrt(normalizer.ret_rms.var + normalizer.epsilon))
