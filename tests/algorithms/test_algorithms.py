"""One contract for every algorithm, then what is particular to each."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from rl_zoo3.callbacks import ParallelTrainCallback
from sb3_contrib import TQC, TRPO, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from toy_envs import Cue, Quadratic, Scripted, Throttle, Wanderer

import sb3_constraints as ours
from sb3_constraints import evaluate_constrained_policy
from sb3_constraints.cli.main import main


class LagrangianA2C(ours.OnPolicyLagrangianMixin, A2C):
    pass


TINY = {"net_arch": [16]}
ON = {"n_steps": 16, "batch_size": 128, "learning_rate": 3e-3, "policy_kwargs": TINY}
OFF = {"batch_size": 64, "learning_rate": 1e-2, "train_freq": 4, "policy_kwargs": TINY}
# Name in the zoo: our class, its parent, and settings for tiny problems.
ALGORITHMS = {
    "ppo": (ours.LagrangianPPO, PPO, ON),
    "trpo": (ours.LagrangianTRPO, TRPO, ON),
    "ppo_lstm": (
        ours.LagrangianRecurrentPPO,
        RecurrentPPO,
        ON | {"n_epochs": 4, "policy_kwargs": TINY | {"lstm_hidden_size": 16}},
    ),
    "ppo_mask": (ours.LagrangianMaskablePPO, MaskablePPO, ON),
    "sac": (ours.LagrangianSAC, SAC, OFF),
    "tqc": (ours.LagrangianTQC, TQC, OFF),
    "grpo": (ours.LagrangianGRPO, None, {"n_groups": 16, "learning_rate": 3e-3, "policy_kwargs": TINY}),
    "a2c": (LagrangianA2C, A2C, {"n_steps": 16, "learning_rate": 3e-3, "policy_kwargs": TINY}),
}
OFF_POLICY = ["sac", "tqc"]
UNPENALISED = {"multiplier": "fixed", "multiplier_kwargs": {"initial": 0}}


def build(name, env, parent=False, **options):
    constrained, plain, settings = ALGORITHMS[name]
    policy = "MlpLstmPolicy" if name == "ppo_lstm" else "MlpPolicy"
    if isinstance(env.observation_space, spaces.Dict):
        policy = "MultiInputPolicy"
    settings = settings | {"policy_kwargs": dict(settings["policy_kwargs"]), "seed": 0, "device": "cpu"}
    return (plain if parent else constrained)(policy, env, **settings | options)


def wanderers(name, n_envs=8):
    return make_vec_env(lambda: Wanderer(spaces.Discrete(3) if name == "ppo_mask" else None), n_envs)


def weights(model):
    return model.policy.parameters_to_vector()


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name != "grpo"])
def test_it_equals_its_parent_at_zero_multiplier(name):
    exact = {"fast": False} if name in ("ppo", "ppo_mask", *OFF_POLICY) else {}
    constrained = build(name, wanderers(name), cost_limit=1, **UNPENALISED, **exact).learn(640)
    np.testing.assert_array_equal(weights(constrained), weights(build(name, wanderers(name), parent=True).learn(640)))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_it_reaches_the_closed_form_optimum(name):
    env = make_vec_env(lambda: Quadratic(discrete=name == "ppo_mask"), 8)
    model = build(name, env, cost_limit=0.5).learn(30_000 if name in (*OFF_POLICY, "a2c") else 12_000)
    result = evaluate_constrained_policy(model, env, 8)
    # The optimum is a = 0.5, and the default rule aims a little inside the limit. Unconstrained, a = 1.
    least = 0.25 if name in OFF_POLICY else 0.35  # over seeds these end between 0.27 and 0.44, on either path
    assert least <= result.mean_cost["cost"] <= 0.5
    assert result.mean_reward >= -((1 - least) ** 2)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_it_keeps_its_state_through_save_load_and_resume(name, tmp_path):
    model = build(name, wanderers(name), cost_limit={"cost": 1, "heat": 0.1}, cost_mode={"heat": "mean"}).learn(1024)
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model", wanderers(name))
    assert min(model.multipliers.values()) > 0
    assert [c.state() for c in loaded.constraints.values()] == [c.state() for c in model.constraints.values()]
    np.testing.assert_array_equal(weights(loaded), weights(model))
    loaded.learn(1024, reset_num_timesteps=False)
    before, after = model.constraints["cost"].history, loaded.constraints["cost"].history
    assert after[: len(before)] == before
    assert len(after) > len(before)


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name != "a2c"])
def test_it_runs_from_a_shipped_zoo_config(name, tmp_path):
    env_id = "GridNav-v0" if name == "ppo_mask" else "TerminalNav-v0"
    short = ["--hyperparams", "n_steps:16"] if name in ("ppo_lstm", "ppo_mask", "trpo") else []
    status = main(
        [
            "train",
            "--algo",
            f"lagrangian_{name}",
            "--env",
            env_id,
            "-n",
            "200",
            "-f",
            str(tmp_path),
            "--eval-freq",
            "-1",
            *short,
        ]
    )
    model = ALGORITHMS[name][0].load(next(tmp_path.rglob(f"{env_id}.zip")))
    assert status == 0
    assert model.num_timesteps >= 200
    assert model.cost_limit is not None


def test_the_recurrent_one_solves_a_task_that_needs_memory():
    env = make_vec_env(Cue, 8)
    model = build("ppo_lstm", env, cost_limit=0.1, learning_rate=1e-2, ent_coef=0.02).learn(8000)
    result = evaluate_constrained_policy(model, env, 100)
    assert result.feasible
    assert result.mean_reward > 0.9


class Penalised(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward - 2 * info["cost"], terminated, truncated, info


def dict_env():
    return Scripted(lambda step: {"cost": step / 3}, observation_space=spaces.Dict(x=spaces.Box(-1, 1, (2,))))


@pytest.mark.parametrize("name", OFF_POLICY)
@pytest.mark.parametrize(
    ("make", "options"), [(Wanderer, {}), (Wanderer, {"n_steps": 3, "buffer_size": 150}), (dict_env, {})]
)
def test_off_policy_samples_equal_those_of_a_penalised_env(name, make, options):
    fixed = {"multiplier": "fixed", "multiplier_kwargs": {"initial": 2}}
    constrained = build(name, make_vec_env(make, 3), cost_limit=1, **fixed, **options).learn(240)
    reference = build(name, make_vec_env(make, 3, wrapper_class=Penalised), parent=True, **options).learn(240)
    np.testing.assert_allclose(weights(constrained), weights(reference), atol=1e-4)


def test_old_transitions_are_shaped_with_the_current_multiplier_after_normalisation():
    env = VecNormalize(make_vec_env(Scripted, 2))
    model = build("sac", env, cost_limit=1, multiplier="fixed").learn(120)
    buffer, samples = model.replay_buffer, []
    sample = buffer.sample
    buffer.sample = lambda *args, **kwargs: samples.append(sample(*args, **kwargs)) or samples[-1]
    model.multiplier_kwargs = {"initial": 500}
    model.learn(8, reset_num_timesteps=False)
    assert samples[-1].rewards.numpy() == pytest.approx((1 - 500) / np.sqrt(env.ret_rms.var), rel=1e-4)
    assert (
        set(buffer.rewards[: buffer.pos].flat)
        == set(buffer.constraint_costs["costs"]["cost"][: buffer.pos].flat)
        == {1}
    )


def test_a_saved_replay_buffer_keeps_its_costs_and_one_without_is_refused(tmp_path):
    model = build("sac", wanderers("sac"), cost_limit=1, buffer_size=400).learn(96)
    model.save_replay_buffer(tmp_path / "ours")
    build("sac", wanderers("sac"), parent=True, buffer_size=400).learn(96).save_replay_buffer(tmp_path / "plain")
    fresh = build("sac", wanderers("sac"), cost_limit=1)
    fresh.load_replay_buffer(tmp_path / "ours")
    with pytest.raises(ValueError, match="holds the costs"):
        fresh.load_replay_buffer(tmp_path / "plain")
    stored = [each.replay_buffer.constraint_costs["costs"]["cost"][:12] for each in (model, fresh.learn(64))]
    assert stored[0].all()
    np.testing.assert_array_equal(*stored)


def test_a_buffer_that_cannot_be_shaped_is_refused_at_construction():
    with pytest.raises(ValueError, match="Prioritised builds its samples"):
        build("sac", dict_env(), replay_buffer_class=type("Prioritised", (HerReplayBuffer,), {}))


@pytest.mark.parametrize("n_envs", [1, 3, 8])
def test_grpo_groups_share_a_start_and_are_scored_with_the_multiplier(n_envs):
    class Starts(Scripted):
        def step(self, action):
            obs, _, terminated, truncated, _ = super().step(action)
            return obs, float(action[0]), terminated, truncated, {"cost": float(action[0])}

    fixed = {"multiplier": "fixed", "multiplier_kwargs": {"initial": 3}}
    env = make_vec_env(lambda: Starts(length=1), n_envs)
    buffer = build("grpo", env, group_size=4, n_groups=2, cost_limit=9, **fixed).learn(1).rollout_buffer
    starts = buffer.observations.reshape(2, 4, 2)
    assert (starts == starts[:, :1]).all()
    assert (starts[0] != starts[1]).all()
    scores = (1 - 3) * buffer.actions.clip(-1, 1).reshape(2, 4)
    ranks = buffer.advantages.reshape(2, 4).argsort(kind="stable")
    np.testing.assert_array_equal(ranks, scores.argsort(kind="stable"))


def test_grpo_counts_only_its_groups_episodes():
    model = build("grpo", wanderers("grpo", 3), group_size=4, n_groups=2, cost_limit=1).learn(1)
    assert model.constraints.ledger.episodes == len(model.ep_info_buffer) == 8
    assert len(model.rollout_buffer.advantages) == sum(episode["l"] for episode in model.ep_info_buffer)


@pytest.mark.parametrize("make", [Scripted, dict_env])
def test_grpo_makes_no_update_from_equal_scores(make):
    model = build("grpo", make_vec_env(make, 4), cost_limit=1, ent_coef=0.1)
    before = weights(model)
    np.testing.assert_array_equal(weights(model.learn(1000)), before)


def test_grpo_refuses_endless_episodes_and_unseeded_starts():
    with pytest.raises(RuntimeError, match="TimeLimit"):
        build("grpo", Scripted(length=None), max_episode_steps=50).learn(1)
    unseeded = Scripted()
    unseeded.reset = lambda **_: Scripted.reset(unseeded)
    with pytest.raises(ValueError, match="different start states"):
        build("grpo", unseeded).learn(1)


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name not in ("grpo", "a2c")])
def test_a_constructor_shows_its_parents_arguments(name):
    constrained, parent = (inspect.signature(each).parameters.values() for each in ALGORITHMS[name][:2])
    positional = [(each.name, each.default) for each in constrained if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert positional == [(each.name, each.default) for each in parent]
    assert {each.name for each in constrained if each.kind is each.KEYWORD_ONLY} >= {"cost_limit", "multiplier"}


def test_a_reset_in_mid_episode_leaves_no_false_transition_in_a_buffer_that_saves_memory():
    options = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    model = build("sac", Throttle(), cost_limit=1, learning_starts=99, train_freq=1, **options).learn(3)
    model._restart_episodes()
    samples = model.learn(3, reset_num_timesteps=False).replay_buffer.sample(200)
    assert (samples.observations[:, 1] == samples.next_observations[:, 1]).all()  # it is drawn once an episode
    assert len(samples.actions.unique()) == 5


def test_a_callback_that_trains_a_plain_copy_is_refused():
    with pytest.raises(ValueError, match="ParallelTrainCallback"):
        build("sac", Scripted(), cost_limit=1).learn(8, ParallelTrainCallback())
