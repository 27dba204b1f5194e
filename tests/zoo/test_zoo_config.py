from pathlib import Path

import pytest
import yaml
import zoo_envs  # noqa: F401
from zoo_helpers import FLAGS, record, train, write_config

from sb3_constraints import LagrangianPPO
from sb3_constraints.cli.main import main
from sb3_constraints.zoo.algorithms import algorithm_class
from sb3_constraints.zoo.checkpoint import Checkpoint
from sb3_constraints.zoo.config import read_entry, shipped_config
from sb3_constraints.zoo.hyperparameters import clean_hyperparameters

CLEAN = """\
Throttle-v0:
  policy: MlpPolicy
  n_timesteps: 200
  n_steps: 100
  batch_size: 50
  learning_rate: 0.001
  target_kl: null
  use_sde: false
  normalize: true
  cost_limit: 0.5
  multiplier_kwargs: {initial: 0.01}
  policy_kwargs: {net_arch: [8, 8]}
  env_kwargs: {gain: 2.0}
"""
TYPED = """\
\ufeff# Größe
Throttle-v0:
  policy: 'MlpPolicy'
  n_timesteps: 2e2
  n_steps: !!float 1e2
  batch_size: "50"
  learning_rate: 1e-3
  target_kl: None
  use_sde: "False"
  normalize: "true"
  cost_limit: '.5'
  multiplier_kwargs: {initial: 1E-2}
  policy_kwargs: {net_arch: ["8", '8']}
  env_kwargs: {gain: "2.0"}
""".replace("\n", "\r\n")


def test_a_config_as_people_type_it_gives_the_same_run():
    models = []
    for number, text in enumerate((CLEAN, TYPED), 1):
        Path("config.yml").write_bytes(text.encode())
        assert main(["train", *FLAGS, "--seed", "0", "--eval-episodes", "0"]) == 0
        models.append(Checkpoint(Path(f"logs/lagrangian_ppo/Throttle-v0_{number}")))
    clean, typed = models
    assert clean.config == typed.config
    assert (clean.model.policy.parameters_to_vector() == typed.model.policy.parameters_to_vector()).all()


def test_a_python_config_may_hold_classes_and_objects():
    Path("config.py").write_text(
        "from stable_baselines3.common.policies import ActorCriticPolicy\n"
        "from sb3_constraints import Limit\n"
        "from sb3_constraints.callbacks import EntropyDecayCallback as Decay\n"
        "entry = dict(policy=ActorCriticPolicy, n_timesteps=64, n_steps=64, cost_limit=Limit(4, worst=5))\n"
        "hyperparams = {'default': entry | {'callback': [Decay, Decay(0.1, 0.2)]}}\n"
    )
    assert record(train("-conf", "config.py"))["limits"] == {"cost": {"upper": 4, "mode": "sum", "worst": 5}}


def test_the_suffix_may_be_in_capitals_and_atari_envs_have_their_own_entry():
    Path("c.YML").write_text("atari: {n_envs: 8}\ndefault: {n_envs: 1}")
    assert [read_entry("c.YML", env)["n_envs"] for env in ("Arcade-v0", "Throttle-v0")] == [8, 1]


def test_an_empty_normalize_means_on_for_every_command():
    empty, true = (record(train(normalize=value))["evaluation"] for value in ({}, True))
    assert empty["deterministic"] == true["deterministic"]


def test_a_six_value_env_is_adapted_inside_its_time_limit():
    adapted = record(train("--env", "SixValues-v0", env_wrapper="sb3_constraints.CostWrapper"))
    assert adapted["evaluation"]["sampled"] == record(train())["evaluation"]["sampled"]


def test_an_argument_that_asks_for_text_keeps_it():
    written = {"policy": "MlpPolicy", "n_timesteps": 1, "env_kwargs": {"label": "12", "gain": "12"}}
    assert clean_hyperparameters(written, LagrangianPPO, "Throttle-v0")["env_kwargs"] == {"label": "12", "gain": 12}


def test_flags_add_to_the_config():
    flags = ["-params", "cost_mode:mean", "cost_limit:1e-1", "--env-kwargs", "label:x"]
    run = Checkpoint(train(*flags, env_kwargs={"gain": 0}))
    assert (run.run["cost_mode"], run.run["cost_limit"]) == ({"cost": "mean"}, {"cost": 0.1})
    assert run.config["env_kwargs"] == {"gain": 0, "label": "x"}
    assert not run.run["evaluation"]["sampled"]["mean_reward"]


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"cost_limt": 1}, [], "Did you mean 'cost_limit'"),
        ({"normalise": True}, [], "Did you mean 'normalize'"),
        ({"multiplier_kwargs": {"inital": 1}}, [], "Did you mean 'initial'"),
        ({"env_kwargs": {"gian": 1}}, [], "Did you mean 'gain'"),
        ({"policy": "MLPPolicy"}, [], "Unknown policy 'MLPPolicy'"),
        ({"policy_kwargs": {"net_arc": [8]}}, [], "'net_arc'"),
        ({"batch_size": 1}, [], "`batch_size` must be greater than 1"),
        ({"env_wrapper": "sb3_constraints.VecResidualShield"}, [], "belongs under vec_env_wrapper"),
        ({"gamma": "0,99"}, [], "gamma must be a number"),
        ({"learning_rate": "fast"}, [], "learning_rate must be a number"),
        ({"n_envs": 0.5}, [], "n_envs must be a whole number"),
        ({"n_timesteps": ...}, [], "no 'n_timesteps'"),
        ({"seed": 1}, [], "Use the flag --seed"),
        ({"env_wrapper": "sb3_constraints.CostWraper"}, [], "Cannot import the env_wrapper"),
        ({"env_wrapper": [{"sb3_constraints.CostWrapper": None, "cost": "a.b"}]}, [], "Indent the arguments"),
        ({"vec_env_wrapper": {"sb3_constraints.VecResidualShield": {"horizont": 3}}}, [], "Did you mean 'horizon'"),
        ({}, ["--env", "Throtle-v0"], "Did you mean 'Throttle-v0'"),
        ({}, ["--algo", "ppo"], "Unknown algorithm 'ppo'"),
        ({}, ["--gym-packages", "no_such_module"], "No module named 'no_such_module'"),
        ({}, ["-conf", "absent.yml"], "absent.yml"),
        ({}, ["-params", "gamma=0.9"], "KEY:VALUE"),
        ({}, ["-params", "learning_rate:lambda _: 0.1"], "cannot be kept with the run"),
        ({}, ["-i", "absent.zip"], "absent.zip"),
        ({}, ["--resume", "absent"], "absent does not exist"),
        ({"n_steps": "1e9"}, [], "n_steps × n_envs may be at most"),
        ({"n_envs": "1e6"}, [], "n_envs may be at most"),
        ({}, ["--eval-episodes", "1000000000"], "episodes may be at most"),
        ({"callback": "rl_zoo3.callbacks.ParallelTrainCallback"}, [], "ignores the limits"),
        ({"policy_kwargs": "dict(net_arch=[8]"}, [], "policy_kwargs must be"),
        ({"normalize": {"norm_ob": False}}, [], "Did you mean 'norm_obs'"),
        ({"cost_limit": {"cost": {"upper": 1, "wrost": 5}}}, [], "Did you mean 'worst'"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_no_run(changes, flags, message, capsys):
    write_config(**changes)
    assert main(["train", *FLAGS, *flags]) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().glob("logs/*/*"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "  cost_limit: 9\n", "'cost_limit' is given twice"),
        (CLEAN + "cost_limit: {cost: 9}\n", "Indent it"),
        (CLEAN.replace("  n_steps", "\tn_steps"), "line 4"),
        (CLEAN.replace("Throttle", "Other"), "no entry for Throttle-v0"),
        ("", "must map each env id"),
    ],
)
def test_a_malformed_file_is_refused(text, message):
    Path("config.yml").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_entry("config.yml", "Throttle-v0")


@pytest.mark.parametrize("algo", sorted(path.stem for path in shipped_config("lagrangian_ppo").parent.glob("*.yml")))
def test_shipped_configs_are_valid_and_set_a_limit(algo):
    for env_id in yaml.safe_load(shipped_config(algo).read_bytes()):
        entry = read_entry(str(shipped_config(algo)), env_id)
        assert "cost_limit" in clean_hyperparameters(entry, algorithm_class(algo), env_id)
