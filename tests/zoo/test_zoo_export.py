import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from zoo_helpers import train

from sb3_constraints.cli.main import main
from sb3_constraints.deployment import onnx_policy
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
def test_every_algorithm_is_played_and_exported_with_the_same_actions(algo, env_id, changes, capsys):
    run = train("--algo", algo, "--env", env_id, "--eval-episodes", "1", **changes)
    assert main(["enjoy", "--algo", algo, "--env", env_id, "-n", "50"]) == 0
    assert "Episode cost" in capsys.readouterr().out
    assert main(["report", str(run)]) == 0
    assert (run / "report.html").read_text().count("<img") >= (1 if "buffer_size" in changes else 4)
    assert main(["export", str(run), "-o", "bundle"]) == 0

    checkpoint, session = Checkpoint(run), onnxruntime.InferenceSession("bundle/policy.onnx")
    env = checkpoint.make_env(3, seed=0)
    obs, state = env.reset(), None
    memory = dict.fromkeys(["lstm_h", "lstm_c"] if "lstm" in algo else [], np.zeros((1, 3, 8), np.float32))
    for _ in range(8):
        masks = {"action_masks": np.stack(env.env_method("action_masks"))} if "mask" in algo else {}
        raw = env.get_original_obs() if checkpoint.normalizer() else obs
        inputs = {f"obs.{key}": part for key, part in raw.items()} if isinstance(raw, dict) else {"obs": raw}
        action, *remembered = session.run(None, inputs | masks | memory)
        memory = dict(zip(memory, remembered))
        expected, state = checkpoint.model.predict(obs, state, deterministic=True, **masks)
        np.testing.assert_allclose(action, expected, atol=1e-5)
        obs, *_ = env.step(action)

    manifest = json.loads(Path("bundle/bundle.json").read_text())
    assert manifest["format"] == 1 and manifest["evaluation"]["model"] == "best_model.zip"
    assert manifest["other_wrappers"] == (["zoo_envs.Lopsided"] if algo == "lagrangian_sac" else [])


def test_what_cannot_be_exported_faithfully_is_refused(monkeypatch, capsys):
    assert main(["export", str(train("--eval-episodes", "0", frame_stack=2)), "-o", "bundle"]) == 2
    assert "frame_stack" in capsys.readouterr().err
    run = str(train("--eval-episodes", "0"))
    assert main(["export", run, "-o", "logs"]) == 2
    assert "other files" in capsys.readouterr().err
    monkeypatch.setattr(onnx_policy._Graph, "_normalized", lambda self, key, part: part)
    assert main(["export", run, "-o", "bundle"]) == 2
    assert "does not give this policy's actions" in capsys.readouterr().err
    assert not Path("bundle").exists()
