"""SB3 callbacks, and the evaluation that they share."""

from sb3_constraints.callbacks.lagrangian import LagrangianCallback

__all__ = ["LagrangianCallback"]
