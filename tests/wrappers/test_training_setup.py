"""A model brings its statistics and its shield to any env that can take them, and refuses any other."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize
from toy_envs import Scripted, Throttle

from sb3_constraints import ActionRepeat, CostWrapper, LagrangianPPO, ResidualShieldWrapper, VecResidualShield
from sb3_constraints import evaluate_constrained_policy as evaluate
from sb3_constraints.wrappers.training_setup import setup_of

SMALL = {"n_steps": 64, "n_epochs": 1, "seed": 0, "cost_limit": 1}


def throttles(n_envs=1, **options):
    return make_vec_env(Throttle, n_envs, seed=7, **options)


def costs(model, env, **options):
    env.seed(7)
    return evaluate(model, env, 3, **options).episode_costs["cost"]


@pytest.fixture(scope="module")
def normalised(tmp_path_factory):
    """The path of a zip, with the statistics beside it, and the costs that SB3's own flow gives."""
    path = tmp_path_factory.mktemp("model") / "model.zip"
    model = LagrangianPPO("MlpPolicy", VecNormalize(throttles(2), clip_obs=1.5), **SMALL).learn(256)
    model.save(path)
    model.env.save(path.with_suffix(".pkl"))
    env = VecNormalize.load(path.with_suffix(".pkl"), throttles())
    env.training, steps = False, []
    obs = env.reset()
    for _ in range(15):
        obs, _, _, infos = env.step(model.predict(obs, deterministic=True)[0])
        steps.append(infos[0]["cost"])
    return path, pytest.approx(np.reshape(steps, (3, 5)).sum(1), abs=1e-6)


def used():
    env = VecNormalize(throttles())
    env.obs_rms.update(np.full((9, 2), 30.0))
    return env


ENVS = {"bare": throttles, "fresh": lambda: VecNormalize(throttles()), "used": used}


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("route", ["evaluate", "load", "set_env", "saved again", "parent"])
def test_the_statistics_follow_the_model(normalised, env, route, tmp_path):
    (path, expected), env = normalised, ENVS[env]()
    model = (PPO if route == "parent" else LagrangianPPO).load(path, env if route == "load" else None)
    if route == "set_env":
        model = LagrangianPPO.load(path, throttles())
        model.set_env(env)
    elif route == "saved again":
        model.save(tmp_path / "again")
        model = LagrangianPPO.load(tmp_path / "again")
    assert costs(model, model.env or env) == expected


def test_resuming_goes_on_from_the_saved_statistics(normalised):
    saved = VecNormalize.load(normalised[0].with_suffix(".pkl"), throttles())
    resumed = LagrangianPPO.load(normalised[0], Throttle()).learn(64).get_vec_normalize_env()
    assert resumed.obs_rms.count == pytest.approx(saved.obs_rms.count + 65)
    assert resumed.ret_rms.count == pytest.approx(saved.ret_rms.count + 64)


def test_sb3s_own_flow_keeps_its_settings(normalised):
    env = VecNormalize.load(normalised[0].with_suffix(".pkl"), throttles())
    env.training = env.norm_reward = False
    model = LagrangianPPO.load(normalised[0], env)
    assert (model.env, env.training, env.norm_reward, costs(model, env)) == (env, False, False, normalised[1])


def test_an_evaluation_puts_back_what_the_env_had_learned_itself(normalised):
    env = used()
    before = env.obs_rms.mean.copy()
    assert "other statistics" in str(evaluate(LagrangianPPO.load(normalised[0]), env, 1))
    np.testing.assert_array_equal(env.obs_rms.mean, before)


def test_the_record_lapses_when_the_parent_algorithm_trains_on(normalised, tmp_path):
    PPO.load(normalised[0], used()).learn(64).save(tmp_path / "plain")
    for algorithm in (PPO, LagrangianPPO):
        with pytest.raises(ValueError, match="without their statistics"):
            evaluate(algorithm.load(tmp_path / "plain"), throttles())


def stacked(venv):
    return VecFrameStack(venv, 2)


def by_gymnasium(n_envs=1):
    return throttles(n_envs, wrapper_class=gym.wrappers.NormalizeObservation)


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (lambda: stacked(VecNormalize(throttles())), lambda: stacked(throttles())),
        (lambda: VecNormalize(stacked(throttles())), lambda: stacked(throttles())),
        (lambda: VecMonitor(VecNormalize(throttles())), throttles),
        (lambda: VecNormalize(throttles(), norm_obs=False), throttles),
        (by_gymnasium, by_gymnasium),
    ],
)
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_the_normaliser_goes_where_it_stood(trained, given, tmp_path):
    model = LagrangianPPO("MlpPolicy", trained(), **SMALL).learn(128)
    model.save(tmp_path / "model")
    expected = pytest.approx(costs(model, model.env), abs=1e-6)
    assert costs(LagrangianPPO.load(tmp_path / "model"), given()) == expected
    loaded = LagrangianPPO.load(tmp_path / "model", given())
    assert costs(loaded, loaded.env) == expected


def test_a_dict_with_an_image_gets_its_normaliser_inside_the_transposition(tmp_path):
    def env():
        space = gym.spaces.Dict(image=gym.spaces.Box(0, 255, (36, 36, 1), np.uint8), x=gym.spaces.Box(5, 9, (2,)))
        return make_vec_env(lambda: CostWrapper(Scripted(observation_space=space), lambda obs, action, info: action[0]))

    model = LagrangianPPO("MultiInputPolicy", VecNormalize(env(), norm_obs_keys=["x"]), **SMALL).learn(64)
    model.save(tmp_path / "model")
    assert costs(LagrangianPPO.load(tmp_path / "model"), env()) == pytest.approx(costs(model, model.env), abs=1e-6)


@pytest.mark.parametrize(
    ("trained", "given", "remedy"),
    [
        (throttles, used, "Remove that wrapper"),
        (throttles, by_gymnasium, "Remove that wrapper"),
        (by_gymnasium, throttles, "Add that wrapper"),
        (used, lambda: VecNormalize(throttles(), norm_obs=False), "same norm_obs"),
        (lambda: stacked(used()), lambda: VecNormalize(stacked(throttles())), "same place"),
        (lambda: VecNormalize(stacked(throttles())), throttles, "Wrap the env as in training"),
        (lambda: VecResidualShield(throttles(), {0: (-1, 1)}), throttles, "require_shield=False"),
    ],
)
def test_what_cannot_be_matched_is_an_error(trained, given, remedy, tmp_path):
    model = LagrangianPPO("MlpPolicy", trained(), **SMALL).learn(64)
    model.save(tmp_path / "model")
    for use in (
        lambda env: evaluate(model, env),
        model.set_env,
        lambda env: LagrangianPPO.load(tmp_path / "model", env),
    ):
        with pytest.raises(ValueError, match=remedy):
            use(given())


@pytest.mark.parametrize("algorithm", [PPO, LagrangianPPO])
def test_an_env_built_the_same_way_gets_the_trained_shield(algorithm):
    def env():
        return VecResidualShield(throttles(), {0: (-0.3, 0.3)})

    model = algorithm("MlpPolicy", env(), n_steps=512, n_epochs=1, seed=0).learn(512)
    model.policy.action_net.bias.data.fill_(1.0)
    result = evaluate(model, env(), 3, cost_limit={"shield_correction": 0.1})
    assert (result.feasible, result.mean_cost["shield_violation"]) == (False, 0)
    assert evaluate(model, throttles(), 1, cost_limit=9, require_shield=False).mean_cost["cost"] > 4


def test_the_record_names_the_wrappers_that_a_control_loop_must_stand_in_for():
    inner = make_vec_env(lambda: ActionRepeat(CostWrapper(Throttle(), lambda *_: 0), 2))
    setup = setup_of(PPO("MlpPolicy", stacked(VecNormalize(VecResidualShield(inner, {0: (-1, 1)})))))
    assert (setup.other_wrappers, setup.outside_shield, setup.frame_stack, setup.frame_shape) == (
        ["ActionRepeat"],
        [],
        2,
        (2,),
    )
    setup = setup_of(PPO("MlpPolicy", VecNormalize(stacked(VecResidualShield(throttles(), {0: (-1, 1)})))))
    assert (setup.outside_shield, setup.frame_stack) == (["VecFrameStack"], 1)


def test_loading_a_checkpoint_onto_the_training_env_leaves_the_live_model_whole(normalised, tmp_path):
    env = used()
    model = LagrangianPPO("MlpPolicy", env, **SMALL).learn(64)
    own, expected = env.obs_rms.copy(), costs(model, throttles())
    assert costs(LagrangianPPO.load(normalised[0], env), throttles()) == normalised[1]
    model.save(tmp_path / "model")
    assert costs(LagrangianPPO.load(tmp_path / "model"), throttles()) == expected
    assert model.learn(64).env.obs_rms.count == pytest.approx(own.count + 65)


def test_weights_from_a_zip_bring_their_statistics(normalised):
    model = LagrangianPPO("MlpPolicy", VecNormalize(throttles()), **SMALL)
    model.set_parameters(normalised[0])
    assert costs(model, throttles()) == normalised[1]


def test_an_env_that_a_model_has_only_been_loaded_onto_says_nothing_of_its_training(tmp_path):
    PPO("MlpPolicy", env := used(), n_steps=64).learn(64).save(tmp_path / "plain")
    model = PPO.load(tmp_path / "plain", throttles())
    assert all("no record" in str(evaluate(model, each, 1)) for each in (throttles(), env))


def test_gymnasiums_normaliser_learns_nothing_from_an_evaluation():
    inner = gym.wrappers.NormalizeObservation(Throttle())
    model = LagrangianPPO("MlpPolicy", gym.wrappers.NormalizeReward(inner), **SMALL).learn(64)
    count = inner.obs_rms.count
    evaluate(model, model.env, 2)
    assert (inner.obs_rms.count, inner.update_running_mean) == (count, True)


class Halved(gym.ObservationWrapper):
    def observation(self, obs):
        return obs / 2

    def __str__(self):
        return "half of it"


def test_wrappers_in_workers_are_known_whatever_they_print():
    def make():
        return Halved(CostWrapper(Throttle(), lambda *_: {"wear": 1}))

    env = SubprocVecEnv([make], start_method="fork")
    model = LagrangianPPO("MlpPolicy", env, **SMALL).learn(64)
    assert setup_of(model).layers == ["Throttle", "CostWrapper:lambda_wear", "Halved"]
    env.close()
    with pytest.raises(ValueError, match="trained behind Halved"):
        evaluate(model, make().env, 1)


def test_a_model_whose_workers_have_died_is_saved_and_told_of_its_stale_shield(tmp_path):
    env = SubprocVecEnv([lambda: ResidualShieldWrapper(Throttle(), {0: (-1, 1)})], start_method="fork")
    model = LagrangianPPO("MlpPolicy", env, **SMALL).learn(64)
    model.num_timesteps += 1
    env.processes[0].kill()
    env.processes[0].join()
    with pytest.warns(UserWarning, match="as they were at step 64"):
        model.save(tmp_path / "model")
    assert LagrangianPPO.load(tmp_path / "model").shield_state is not None
