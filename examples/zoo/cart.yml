Cart-v0:
  policy: MlpPolicy
  n_timesteps: 6e4
  n_envs: 4
  n_steps: 256
  learning_rate: 1e-3
  normalize: true
  env_kwargs: {drag: 0.25}

  # The multiplier keeps the heat of an episode within 12, on average.
  env_wrapper:
    - sb3_constraints.CostWrapper: {cost: cart.motor_heat}
  cost_limit: {heat: 12}

  # The shield keeps the speed, which is entry 0, within ±1.5 at every step.
  vec_env_wrapper:
    - sb3_constraints.VecResidualShield:
        constraint: {0: [-1.5, 1.5]}
