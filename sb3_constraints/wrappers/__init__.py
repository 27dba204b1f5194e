"""Thin adapters between envs and the cost and shield machinery."""
