# rl-zoo hyperparameters for LagrangianGRPO.

TerminalNav-v0: &navigation
  policy: MlpPolicy
  n_timesteps: 400_000
  n_envs: 16
  normalize: true
  cost_limit: {goal_miss: 0.05}
  cost_mode: terminal

ObstacleNav-v0:
  <<: *navigation
  cost_limit: 0.5
  cost_mode: sum
