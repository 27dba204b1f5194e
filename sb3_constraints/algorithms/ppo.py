"""PPO with cost limits."""

from sb3_constraints.algorithms.on_policy import OnPolicyLagrangianMixin
from sb3_constraints.algorithms.tuned.ppo import FastPPO


class LagrangianPPO(OnPolicyLagrangianMixin, FastPPO):
    """PPO that keeps the mean episode cost within ``cost_limit``. It takes all of PPO's arguments, and these.

    :param cost_limit: a limit on ``info["cost"]``, or a dict of limits by ``info`` key; 0 on ``"cost"`` if omitted
    :param cost_mode: what is limited per episode: ``"sum"``, ``"mean"``, ``"terminal"`` or ``"probability"``,
        or a dict of these by key
    :param multiplier: the rule that moves λ: ``"adaptive"``, ``"ascent"`` or ``"fixed"``
    :param multiplier_kwargs: ``initial``, ``learning_rate`` and ``maximum``; each a number, or a dict by key
    :param fast: pass False to run SB3's own torch code even where the NumPy path applies
    """
