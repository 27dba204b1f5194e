"""The admissible actions: constraints on the action itself, which need no model."""
