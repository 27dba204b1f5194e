"""Constrained versions of the SB3 and sb3-contrib algorithms."""
