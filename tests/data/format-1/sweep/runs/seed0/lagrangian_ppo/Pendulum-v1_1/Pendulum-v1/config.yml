!!python/object/apply:collections.OrderedDict
- - - cost_limit
    - 4
  - - env_kwargs
    - max_episode_steps: 8
  - - learning_rate
    - lin_1e-3
  - - n_envs
    - 2
  - - n_steps
    - 32
  - - n_timesteps
    - 128
  - - normalize
    - true
  - - policy
    - MlpPolicy
  - - policy_kwargs
    - net_arch:
      - 4
  - - vec_env_wrapper
    - - sb3_constraints.VecResidualShield:
          constraint:
            2:
            - -3
            - 3
