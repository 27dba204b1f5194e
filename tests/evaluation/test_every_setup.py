"""Wrappers × learners × exploration × live, loaded and exported: the reported cost is the innermost env's own count."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from rl_zoo3.wrappers import FrameSkip
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize

import sb3_constraints as ours
from sb3_constraints import (
    ActionRepeat,
    Controller,
    CostWrapper,
    ResidualShieldWrapper,
    VecCostWrapper,
    VecResidualShield,
)
from sb3_constraints import evaluate_constrained_policy as evaluate
from sb3_constraints.core.errors import CostError

SPEED, EPISODES = {0: (-0.4, 0.4)}, 3


class Cart(gym.Env):
    """Keeps its own count of each episode's heat, and of its steps beyond the speed limit. A gust beats any shield."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def __init__(self, counts, discrete, key="heat"):
        self.counts, self.discrete, self.key = counts, discrete, key
        self.action_space = gym.spaces.Discrete(3) if discrete else gym.spaces.Box(-1, 1, (1,), np.float32)

    def action_masks(self):
        return np.array([True, False, True])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.speed, self.count = 0, self.np_random.uniform(-0.1, 0.1), np.zeros(2)
        return self.observe(), {}

    def observe(self):
        return np.float32([self.speed, 40 + self.steps])

    def step(self, action):
        push = float(action) - 0.8 if self.discrete else float(action[0])
        self.steps += 1
        self.speed = 0.9 * self.speed + 0.1 * push + 0.7 * (self.steps == 9)
        heat = push**2 + abs(self.speed)
        self.count += heat, abs(self.observe()[0]) > 0.4
        if self.steps == 12:
            self.counts.append(self.count)
        return self.observe(), push, False, self.steps == 12, {self.key: heat}


def single(*wrappers, key="heat"):
    def wrapped(make):
        env = make(key=key)
        for wrapper in wrappers:
            env = wrapper(env)
        return env

    return lambda make, n_envs: make_vec_env(lambda: wrapped(make), n_envs)


def around(inner, *wrappers):
    def wrapped(make, n_envs):
        env = inner(make, n_envs)
        for wrapper in wrappers:
            env = wrapper(env)
        return env

    return wrapped


def named(env):
    return CostWrapper(env, lambda obs, action, info: {"heat": info["raw"]})


def held(env):
    return ActionRepeat(env, 3)


def batched(make, n_envs):
    return VecCostWrapper(
        gym.vector.SyncVectorEnv([lambda: make(key="raw")] * n_envs), lambda obs, actions, infos: {"heat": infos["raw"]}
    )


plain = single()
# The env for training and evaluating, and the raw one for a Controller.
STACKS = {
    "plain": (plain, plain),
    "named and normalised": (around(single(named, key="raw"), VecNormalize), single(named, key="raw")),
    "stacked": (around(plain, VecNormalize, lambda env: VecFrameStack(env, 2)), plain),
    "held": (around(single(held), VecNormalize), single(held)),
    "shielded": (around(single(lambda env: ResidualShieldWrapper(env, SPEED)), VecNormalize), plain),
    "shielded together": (around(plain, lambda env: VecResidualShield(env, SPEED), VecNormalize), plain),
    "batched": (around(batched, VecMonitor, VecNormalize), batched),
    "skipped": (single(lambda env: FrameSkip(env, 3)), None),
}
TINY = {"policy_kwargs": {"net_arch": [8]}}
ON = {"n_steps": 48, "batch_size": 96, **TINY}
OFF = {"learning_starts": 64, "batch_size": 16, "train_freq": 8, "buffer_size": 200, **TINY}
LEARNERS = {
    "ppo": (ours.LagrangianPPO, ON),
    "ppo with gsde": (ours.LagrangianPPO, ON | {"use_sde": True, "sde_sample_freq": 2, "n_epochs": 1}),
    "trpo": (ours.LagrangianTRPO, ON | {"n_critic_updates": 1, "cg_max_steps": 2}),
    "lstm": (
        ours.LagrangianRecurrentPPO,
        ON | {"n_epochs": 1, "policy_kwargs": {"net_arch": [8], "lstm_hidden_size": 4}},
    ),
    "masked": (ours.LagrangianMaskablePPO, ON),
    "sac": (ours.LagrangianSAC, OFF),
    "tqc": (ours.LagrangianTQC, OFF),
    "grpo": (ours.LagrangianGRPO, {"group_size": 2, "n_groups": 4, **TINY}),
}


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("learner", LEARNERS)
def test_the_reported_cost_is_the_envs_own_count(learner, stack, tmp_path):
    (wrapped, raw), (algorithm, options), counts = STACKS[stack], LEARNERS[learner], []

    if stack == "stacked" and options is OFF:  # SB3's replay buffers cannot take a stack around the normaliser
        wrapped = around(plain, lambda env: VecFrameStack(env, 2))

    def make(key):
        return Cart(counts, learner == "masked", key)

    def judged(policy, build, deterministic=True):
        env = build(make, 1)
        env.seed(5)
        counts.clear()
        result = evaluate(policy, env, EPISODES, deterministic)
        heats, violations = np.transpose(counts)
        assert result.episode_costs["heat"] == pytest.approx(heats)
        if stack.startswith("shielded"):
            assert result.episode_costs["shield_violation"] == violations.tolist()
            assert not result.feasible
        return heats

    policy = "MlpLstmPolicy" if learner == "lstm" else "MlpPolicy"
    model = algorithm(policy, wrapped(make, 2), cost_limit={"heat": 100}, seed=0, **copy.deepcopy(options))
    if raw is None:
        for use in (lambda: model.learn(96), lambda: judged(model, wrapped)):
            with pytest.raises(CostError, match="ActionRepeat"):
                use()
        return
    model.learn(96).save(tmp_path / "model")
    loaded, live = algorithm.load(tmp_path / "model"), judged(model, wrapped)
    assert judged(loaded, wrapped) == pytest.approx(live)
    for each in (model, loaded):
        judged(each, wrapped, deterministic=False)
    applies = {"loop_applies": ["ActionRepeat"]} if stack == "held" else {}
    controller = Controller.from_model(loaded, **applies)
    # Exporting is slow, so each learner and each stack takes part once.
    if list(LEARNERS).index(learner) % 7 == list(STACKS).index(stack):
        controller.save(tmp_path / "bundle")
        controller = Controller.load(tmp_path / "bundle", **applies)
    # A Controller is not shown an episode's last observation, so its shield tracks other errors from then on.
    alike = slice(1 if stack.startswith("shielded") else None)
    assert judged(controller, raw)[alike] == pytest.approx(live[alike], rel=1e-3)
