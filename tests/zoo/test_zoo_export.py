import numpy as np
import pytest
from zoo_helpers import train

from sb3_constraints import Controller
from sb3_constraints.cli.main import main
from sb3_constraints.zoo.checkpoint import Checkpoint

OFF_POLICY = {
    "n_steps": ...,
    "n_timesteps": 120,
    "batch_size": 16,
    "buffer_size": 200,
    "policy_kwargs": {"net_arch": [8]},
}
DICT_STATISTICS = {"norm_obs_keys": ["level"]}
CASES = {
    "ppo": ("lagrangian_ppo", "Throttle-v0", {"learning_rate": 0.03}),
    "sde": ("lagrangian_ppo", "Throttle-v0", {"use_sde": True, "normalize": False}),
    "dict": ("lagrangian_ppo", "Dials-v0", {"policy": "MultiInputPolicy", "normalize": DICT_STATISTICS}),
    "trpo": ("lagrangian_trpo", "Throttle-v0", {}),
    "grpo": ("lagrangian_grpo", "Throttle-v0", {"n_steps": ...}),
    "lstm": (
        "lagrangian_ppo_lstm",
        "Throttle-v0",
        {"policy": "MlpLstmPolicy", "n_epochs": 1, "policy_kwargs": {"lstm_hidden_size": 8}},
    ),
    "mask": ("lagrangian_ppo_mask", "GridNav-v0", {"normalize": False, "n_epochs": 1}),
    "sac": ("lagrangian_sac", "Throttle-v0", OFF_POLICY | {"env_wrapper": "zoo_envs.Lopsided"}),
    "tqc": ("lagrangian_tqc", "Throttle-v0", OFF_POLICY),
}


@pytest.mark.parametrize(("algo", "env_id", "changes"), CASES.values(), ids=CASES)
def test_every_algorithm_is_played_and_reported(algo, env_id, changes, capsys):
    run = train("--algo", algo, "--env", env_id, "--eval-episodes", "1", **changes)
    assert main(["enjoy", "--algo", algo, "--env", env_id, "-n", "50"]) == 0
    assert "Episode cost" in capsys.readouterr().out
    assert main(["report", str(run)]) == 0
    assert (run / "report.html").read_text().count("<img") >= (1 if "buffer_size" in changes else 4)


def test_the_bundle_acts_as_the_runs_model_and_names_its_run(capsys):
    run = train(learning_rate=0.03, frame_stack=2, cost_limit=6)
    assert main(["export", str(run), "-o", "logs"]) == 2 and "other files" in capsys.readouterr().err
    assert main(["export", str(run)]) == 0
    controller, checkpoint = Controller.load(run / "bundle"), Checkpoint(run)
    assert (controller.about["env"], controller.about["model"]) == ("Throttle-v0", "best_model.zip")
    assert controller.about["evaluation"]["feasible"] and not controller.about["forced"]
    env = checkpoint.make_env(1, seed=0)
    obs = env.reset()
    for _ in range(4):
        expected = checkpoint.model.predict(obs, deterministic=True)[0]
        np.testing.assert_allclose(controller.act(env.get_original_obs()[0]), expected[0], atol=1e-5)
        obs, *_ = env.step(expected)
