"""Teach HalfCheetah to run, above 3.2 m/s on at most 25 of an episode's 1,000 steps. Needs the mujoco extra."""

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_constraints import LagrangianPPO, evaluate_constrained_policy

env = VecNormalize(make_vec_env("HalfCheetahVelocity-v0", n_envs=8), gamma=0.98)
model = LagrangianPPO(
    "MlpPolicy",
    env,
    cost_limit=25,
    n_steps=256,
    batch_size=128,
    gamma=0.98,
    gae_lambda=0.9,
    learning_rate=LinearSchedule(5e-4, 0, 1),
    policy_kwargs={"log_std_init": -1},
    seed=100,
    device="cpu",
)
model.learn(1_000_000, progress_bar=True)

print("sampled:      ", evaluate_constrained_policy(model, env, deterministic=False))
print("deterministic:", evaluate_constrained_policy(model, env))
