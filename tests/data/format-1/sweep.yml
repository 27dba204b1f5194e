Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 128
  n_envs: 2
  n_steps: 32
  learning_rate: lin_1e-3
  policy_kwargs: {net_arch: [4]}
  normalize: true
  env_kwargs: {max_episode_steps: 8}
  vec_env_wrapper:
    - sb3_constraints.VecResidualShield: {constraint: {2: [-3, 3]}}
  cost_limit: 4
