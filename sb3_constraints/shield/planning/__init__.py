"""The search for a safe plan, and for the nearest action that has one."""
