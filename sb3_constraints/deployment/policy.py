"""What a Controller asks of a policy, and a bundle's policy, which runs in onnxruntime."""

from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np

from sb3_constraints.core.errors import InputError

Arrays = dict[str, np.ndarray]


class Policy(Protocol):
    """A function from named arrays to named arrays, each with a batch axis.

    It takes ``obs`` (or ``obs.<key>`` for each part of a Dict), perhaps ``action_masks``, and its memory. It gives
    ``action``, and ``next_<name>`` for each input that is memory.
    """

    blank_inputs: Arrays  # zeros for a batch of one: each input's shape and type, and the memory of a new episode

    def run(self, inputs: Arrays) -> Arrays: ...


def require(*packages: str) -> None:
    """Raise unless these packages of the ``deploy`` extra are installed."""
    if missing := [name for name in packages if find_spec(name) is None]:
        raise InputError(f"Bundles need {' and '.join(missing)}. Run: pip install 'path/to/sb3-constraints[deploy]'")


class OnnxPolicy:
    """A :class:`Policy` from an ONNX graph."""

    def __init__(self, graph: bytes) -> None:
        require("onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # a pool would spin on the cores that the control loop needs
        try:
            self.graph, self._session = graph, onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # its error types share no other base
            raise InputError(
                f"onnxruntime cannot run the policy's graph: {error} If the bundle is damaged, export it anew. "
                "Otherwise upgrade onnxruntime, or deploy the model's zip with Controller.from_model."
            ) from error
        self.inputs: dict[str, dict[str, Any]] = {
            entry.name: {"type": entry.type, "shape": entry.shape} for entry in self._session.get_inputs()
        }
        self.outputs: list[str] = [entry.name for entry in self._session.get_outputs()]
        self.blank_inputs = {name: _zeros(**entry) for name, entry in self.inputs.items()}

    def run(self, inputs: Arrays) -> Arrays:
        return dict(zip(self.outputs, self._session.run(self.outputs, inputs)))


def _zeros(type: str, shape: list[int | str]) -> np.ndarray:
    element = type.removeprefix("tensor(").removesuffix(")")
    return np.zeros([1 if size == "batch" else int(size) for size in shape], "f4" if element == "float" else element)
