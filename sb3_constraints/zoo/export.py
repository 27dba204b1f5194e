"""Exporting a run's model: a folder that runs with onnxruntime and ``Shield``, and without torch."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import onnxruntime

from sb3_constraints.core.errors import InputError
from sb3_constraints.core.files import atomic_write
from sb3_constraints.deployment.onnx_policy import to_onnx
from sb3_constraints.zoo.checkpoint import Checkpoint
from sb3_constraints.zoo.hyperparameters import WRAPPER_KEYS
from sb3_constraints.zoo.runs import write_record

_MANIFEST, _POLICY, _SHIELD = "bundle.json", "policy.onnx", "shield.npz"
_COVERED_WRAPPERS = ("CostWrapper", "ResidualShieldWrapper", "VecResidualShield")


def export(path: str | Path, output: str | Path | None = None) -> Path:
    """Write the bundle, and return its folder."""
    checkpoint = Checkpoint(path)
    run, output = checkpoint.run, Path(output or checkpoint.folder / "bundle")
    if output.exists() and not (output / _MANIFEST).exists() and any(output.iterdir()):
        raise FileExistsError(f"{output} holds other files than a bundle's. Name a new folder.")
    if checkpoint.config.get("frame_stack", 1) > 1:
        raise InputError(
            "A policy with frame_stack cannot be exported, since the stack lies between the normalisation and the "
            "policy. Stack with gymnasium.wrappers.FrameStackObservation as an env_wrapper, or use lagrangian_ppo_lstm."
        )
    graph, shield = to_onnx(checkpoint.model, checkpoint.normalizer()), checkpoint.model.shield_state
    session = onnxruntime.InferenceSession(graph)
    evaluation = run["evaluation"] if run["evaluation"] and run["evaluation"]["model"] == checkpoint.path.name else None
    wrappers = [name for name in _wrapper_names(checkpoint.config) if name.rpartition(".")[2] not in _COVERED_WRAPPERS]
    manifest = {
        **{key: run[key] for key in ("algo", "env", "cost_limit", "cost_mode")},
        "model": checkpoint.path.name,
        "policy": _POLICY,
        "shield": _SHIELD if shield else None,
        "inputs": {entry.name: {"type": entry.type, "shape": entry.shape} for entry in session.get_inputs()},
        "outputs": [entry.name for entry in session.get_outputs()],
        "other_wrappers": wrappers,
        "evaluation": evaluation,
    }
    with ExitStack() as files:
        files.enter_context(atomic_write(output / _POLICY)).write(graph)
        if shield:
            files.enter_context(atomic_write(output / _SHIELD)).write(shield)
        write_record(output / _MANIFEST, manifest)
    if not shield:
        (output / _SHIELD).unlink(missing_ok=True)  # an earlier bundle's
    print(f"Wrote {output} from {checkpoint.path}, {'with its' if shield else 'which has no'} shield.")
    print(f"Its verdict: {evaluation['verdict']}." if evaluation else "It has no verdict yet: run `evaluate` on it.")
    if wrappers:
        print(f"The control loop must do the work of these wrappers itself: {', '.join(wrappers)}.")
    return output


def _wrapper_names(config: dict[str, Any]) -> list[str]:
    items = [item for key in WRAPPER_KEYS for item in config.get(key, [])]
    wrappers = [next(iter(item)) if isinstance(item, dict) else item for item in items]
    return [getattr(wrapper, "__name__", wrapper) for wrapper in wrappers]
