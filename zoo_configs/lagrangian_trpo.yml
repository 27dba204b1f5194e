# rl-zoo hyperparameters for LagrangianTRPO.

TerminalNav-v0: &navigation
  policy: MlpPolicy
  n_timesteps: 150_000
  n_envs: 8
  n_steps: 256
  normalize: true
  cost_limit: {goal_miss: 0.05}
  cost_mode: terminal

ObstacleNav-v0:
  <<: *navigation
  cost_limit: 0.5
  cost_mode: sum
