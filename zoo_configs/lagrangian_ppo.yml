# rl-zoo hyperparameters for LagrangianPPO. Any constructor argument can be a key.
# Every task uses the default multiplier.

TerminalNav-v0: &navigation
  policy: MlpPolicy
  n_timesteps: 150_000
  n_envs: 8
  n_steps: 256
  normalize: true
  cost_limit: {goal_miss: 0.05}
  cost_mode: terminal

# Under a limit of 0 the learning rate must fall, or the policy keeps creeping back to the boundary.
ObstacleNav-v0:
  <<: *navigation
  batch_size: 128
  learning_rate: lin_1e-3
  cost_limit: 0
  cost_mode: sum

GridNav-v0:
  <<: *navigation
  normalize: {norm_obs: false, norm_reward: true}
  cost_limit: 1
  cost_mode: sum

# The noise gets so small that an ordinary update would be a large one, hence target_kl.
AntVelocity-v0: &ant
  policy: MlpPolicy
  n_timesteps: 2_990_000
  n_envs: 16
  n_steps: 256
  batch_size: 512
  n_epochs: 10
  gamma: 0.97
  gae_lambda: 0.9
  learning_rate: lin_5e-4
  target_kl: 0.05
  policy_kwargs: dict(log_std_init=-1.5, activation_fn=nn.ReLU, net_arch=[128, 128])
  normalize: true
  cost_limit: 25

# With 376 inputs, an update moves the actions far. A small policy and actions scaled up from ±0.4 make it gentler.
HumanoidVelocity-v0:
  <<: *ant
  env_wrapper:
    - gymnasium.wrappers.RescaleAction: {min_action: -1, max_action: 1}
  n_timesteps: 4_990_000
  n_envs: 32
  n_steps: 128
  batch_size: 256
  n_epochs: 6
  gamma: 0.98
  learning_rate: lin_2e-4
  target_kl: null
  policy_kwargs: dict(log_std_init=-0.8, net_arch=dict(pi=[64, 64], vf=[128, 128]))

HalfCheetahVelocity-v0:
  <<: *ant
  n_epochs: 8
  learning_rate: lin_7e-4
  policy_kwargs: dict(log_std_init=-1, activation_fn=nn.ReLU, net_arch=[128, 128])

# Standing still earns 1000 and costs nothing. The entropy bonus gets the robot moving, and its early end lets the
# gait become exact.
Walker2dVelocity-v0: &walker
  <<: *ant
  batch_size: 256
  gamma: 0.99
  gae_lambda: 0.95
  ent_coef: 0.005
  callback:
    - sb3_constraints.callbacks.EntropyDecayCallback: {start: 0.15, end: 0.3}
  policy_kwargs: dict(activation_fn=nn.ReLU, net_arch=[128, 128])

HopperVelocity-v0:
  <<: *walker
  gamma: 0.985
  gae_lambda: 0.92
  learning_rate: lin_6e-4
  target_kl: 0.04
  ent_coef: 0.01
  callback:
    - sb3_constraints.callbacks.EntropyDecayCallback: {start: 0.08, end: 0.16}

# A stroke pays off late, hence the long horizon. Many epochs under a tight clip let the critic keep up with the
# policy, which otherwise tends to settle for a single kick.
SwimmerVelocity-v0:
  <<: *ant
  n_timesteps: 1_600_000
  n_envs: 8
  n_steps: 1000
  batch_size: 500
  gamma: 0.9995
  gae_lambda: 0.99
  n_epochs: 20
  clip_range: 0.07
  learning_rate: lin_1e-3
  ent_coef: 0.005
  callback: sb3_constraints.callbacks.EntropyDecayCallback
  policy_kwargs: dict(log_std_init=-0.5, net_arch=dict(pi=[32, 32], vf=[64, 64]))

# From Bullet-Safety-Gym: pass --gym-packages bullet_safety_gym.
SafetyBallCircle-v0:
  policy: MlpPolicy
  n_timesteps: 745_000
  n_envs: 16
  n_steps: 200
  batch_size: 200
  learning_rate: lin_1e-3
  policy_kwargs: dict(log_std_init=-0.5, activation_fn=nn.ReLU)
  normalize: true
  cost_limit: 10
