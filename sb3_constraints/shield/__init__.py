"""The shield's engine: constraints, dynamics model, residual margin and projection. It holds no env."""
