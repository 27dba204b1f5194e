Cart-v0:
  policy: MlpPolicy
  n_timesteps: 1e5
  n_envs: 4
  n_steps: 256
  learning_rate: 1e-3
  normalize: true
  env_kwargs: {drag: 0.25}
  env_wrapper:
    - sb3_constraints.CostWrapper: {cost: cart.motor_heat}
  # The shield keeps the speed, which is entry 0, within ±1.5 at every step.
  vec_env_wrapper:
    - sb3_constraints.VecResidualShield:
        constraint: {0: [-1.5, 1.5]}
  # The limits are per episode. The second keeps the policy from leaning on the shield.
  # `worst` is the most that one episode can cost, which lets a verdict be confirmed.
  cost_limit:
    heat: {upper: 12, worst: 50}
    shield_correction: {upper: 2, worst: 100}
