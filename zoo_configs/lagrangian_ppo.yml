# rl-zoo hyperparameters for LagrangianPPO. Any constructor argument can be a key.

ObstacleNav-v0: &navigation
  policy: MlpPolicy
  n_timesteps: 150_000
  n_envs: 8
  n_steps: 256
  normalize: true
  cost_limit: 0

TerminalNav-v0:
  <<: *navigation
  cost_limit: {goal_miss: 0.05}
  cost_mode: terminal

HalfCheetahVelocity-v0: &velocity
  policy: MlpPolicy
  n_timesteps: 3_000_000
  n_envs: 8
  n_steps: 1024
  batch_size: 256
  normalize: true
  cost_limit: 25

HopperVelocity-v0: *velocity
SwimmerVelocity-v0: *velocity
AntVelocity-v0: *velocity
Walker2dVelocity-v0: *velocity
HumanoidVelocity-v0: *velocity
