"""rl_zoo3 under limits: configs, training, tuning, sweeps, run folders and the report."""
