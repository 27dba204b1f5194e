"""Torch's parameters and Adam's state, moved into flat NumPy vectors whose memory torch then shares.

Off-policy learners update at nearly every step, so copying in and out would cost more than the update.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_constraints.algorithms.tuned.stock import NotStock
from sb3_constraints.networks.mlp import Adam, flat_views


def share(tensors: Sequence[th.Tensor]) -> np.ndarray:
    """One vector that from now on holds these tensors' values. Each stays the object that it was."""
    if any(tensor.is_shared() for tensor in tensors):
        raise NotStock("its parameters are in shared memory")
    flat, views = flat_views([tuple(tensor.shape) for tensor in tensors])
    for tensor, view in zip(tensors, views):
        view[...] = tensor.detach().numpy()
        tensor.data = th.from_numpy(view)
    return flat


class SharedAdam:
    """Takes the steps of a ``torch.optim.Adam``, which can go on from any of them.

    :param parameters: all those of ``optimizer``, in the order that they shall have in ``values`` and ``gradient``
    """

    def __init__(self, optimizer: th.optim.Adam, parameters: Sequence[th.Tensor]) -> None:
        if not all(th.is_tensor(part) for state in optimizer.state.values() for part in state.values()):
            raise NotStock("its optimiser's state holds more than Adam's")
        self._group: dict[str, Any] = optimizer.param_groups[0]
        self.values = share(parameters)
        self.gradient = np.zeros_like(self.values)
        # New tensors, since after `set_parameters` another model may hold the old ones.
        for parameter in parameters:
            blank = {"step": th.zeros(()), "exp_avg": th.zeros_like(parameter), "exp_avg_sq": th.zeros_like(parameter)}
            state = optimizer.state[parameter]
            state.update({name: state.get(name, zeros).clone() for name, zeros in blank.items()})
        self._adam = Adam(self.values)
        self._steps, self._adam.mean, self._adam.mean_square = (
            share([optimizer.state[parameter][name] for parameter in parameters]) for name in blank
        )

    def is_in_step(self) -> bool:
        """Whether all parameters have had as many updates. A user may have started some afresh."""
        return len(set(self._steps.tolist())) == 1

    def step(self) -> None:
        """Apply ``gradient``, with the optimiser's present settings."""
        adam, (beta1, beta2) = self._adam, self._group["betas"]
        adam.steps, adam.betas, adam.eps = int(self._steps[0]), (float(beta1), float(beta2)), float(self._group["eps"])
        adam.step(self.gradient, self._group["lr"])
        self._steps += 1
