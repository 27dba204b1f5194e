"""Playing episodes, and judging their costs."""
