# rl-zoo hyperparameters for LagrangianSAC.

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
  n_timesteps: 90_000
  learning_rate: lin_2e-3
  cost_limit: 0.5
  cost_mode: sum

# Safety-Gymnasium's navigation tasks. n_timesteps counts decisions, and each is 4 steps of the simulator.
# An episode's cost is noisy, and the more envs measure it, the smaller the multiplier's margin.
SafetyPointGoal1-v0: &lidar
  policy: MlpPolicy
  env_wrapper:
    - sb3_constraints.ActionRepeat: {n: 4}
  n_timesteps: 496_000
  n_envs: 32
  gradient_steps: 8
  learning_rate: lin_7e-4
  learning_starts: 5000
  gamma: 0.97
  n_steps: 7
  tau: 0.01
  ent_coef: auto_0.02
  target_entropy: -4
  policy_kwargs: dict(net_arch=[128, 128])
  normalize: {norm_obs: true, norm_reward: false}
  cost_limit: 25

SafetyPointGoal2-v0:
  <<: *lidar
  n_timesteps: 1_000_000

SafetyPointCircle1-v0: *lidar
