"""Where ``device="auto"`` puts a model. Torch's "meta" device, which holds no numbers, plays the GPU."""

import pytest
import torch
from stable_baselines3.common import base_class
from toy_envs import Scripted

from sb3_constraints import LagrangianGRPO, LagrangianPPO

pytestmark = pytest.mark.filterwarnings("ignore:You are trying to run")


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    monkeypatch.setattr(base_class, "get_device", lambda name: torch.device("meta" if name == "auto" else name))


@pytest.mark.parametrize(
    ("options", "device"),
    [
        ({}, "cpu"),
        ({"policy_kwargs": {"net_arch": [256, 256]}}, "cpu"),
        ({"policy_kwargs": {"net_arch": [512, 512], "ortho_init": False}, "batch_size": 2048}, "meta"),
        ({"policy_kwargs": {"activation_fn": torch.nn.ELU}}, "meta"),
        ({"fast": False}, "meta"),
        ({"device": "meta"}, "meta"),
    ],
)
def test_auto_takes_the_cpu_only_for_a_small_stock_policy(options, device):
    model = LagrangianPPO("MlpPolicy", Scripted(), **options)
    assert model.device.type == model.policy.device.type == model.rollout_buffer.device.type == device
    assert (model.code_path == "numpy") == (device == "cpu")


@pytest.mark.parametrize("algorithm", [LagrangianPPO, LagrangianGRPO])
def test_loading_chooses_again(algorithm, tmp_path):
    algorithm("MlpPolicy", Scripted(), device="cpu").save(tmp_path / "model")
    assert algorithm.load(tmp_path / "model").code_path == "numpy"
