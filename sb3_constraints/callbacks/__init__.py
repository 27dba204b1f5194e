"""SB3 callbacks, and the evaluation that they share."""

from sb3_constraints.callbacks.constrained_eval import ConstrainedEvalCallback
from sb3_constraints.callbacks.entropy import EntropyDecayCallback
from sb3_constraints.callbacks.lagrangian import LagrangianCallback

__all__ = ["ConstrainedEvalCallback", "EntropyDecayCallback", "LagrangianCallback"]
