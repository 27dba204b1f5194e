# rl-zoo hyperparameters for LagrangianTQC.

TerminalNav-v0: &navigation
  policy: MlpPolicy
  n_timesteps: 30_000
  n_envs: 2
  learning_rate: 2.0e-3
  learning_starts: 500
  gamma: 0.98
  n_steps: 3
  policy_kwargs: dict(net_arch=[64, 64])
  cost_limit: {goal_miss: 0.05}
  cost_mode: terminal

ObstacleNav-v0:
  <<: *navigation
  cost_limit: 0.5
  cost_mode: sum
