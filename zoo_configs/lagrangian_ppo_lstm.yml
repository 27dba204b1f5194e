# rl-zoo hyperparameters for LagrangianRecurrentPPO.

TerminalNav-v0: &navigation
  policy: MlpLstmPolicy
  n_timesteps: 150_000
  n_envs: 8
  n_steps: 256
  batch_size: 256
  learning_rate: 1.0e-3
  policy_kwargs: dict(lstm_hidden_size=32)
  normalize: true
  cost_limit: {goal_miss: 0.05}
  cost_mode: terminal

ObstacleNav-v0:
  <<: *navigation
  cost_limit: 0.5
  cost_mode: sum
