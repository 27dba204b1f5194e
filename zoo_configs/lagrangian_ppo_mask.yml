# rl-zoo hyperparameters for LagrangianMaskablePPO.

GridNav-v0:
  policy: MlpPolicy
  n_timesteps: 100_000
  n_envs: 8
  n_steps: 128
  batch_size: 256
  ent_coef: 0.01
  normalize: {norm_obs: false, norm_reward: true}
  cost_limit: 1
