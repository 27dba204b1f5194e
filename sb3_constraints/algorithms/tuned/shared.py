"""Torch's parameters and Adam's state, moved into flat NumPy vectors whose memory torch then shares.

Off-policy learners update at nearly every step, so copying in and out would cost more than the update.
"""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch as th

from sb3_constraints.algorithms.tuned.stock import _ADAM_VARIANTS, _BACKWARD_HOOKS, NotStock, _hooks, all_optimizers
from sb3_constraints.networks.mlp import Adam, flat_views

_GRADIENT_SETTINGS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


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


class TrainingSnapshot:
    """What :func:`require_plain_training` read of some optimisers, and where their state lies. Quick to compare."""

    def __init__(self, root: th.nn.Module, optimizers: Sequence[Any]) -> None:
        self._optimizers = optimizers
        self._hooks = _hooks(list(root.modules()), _BACKWARD_HOOKS)
        self._hooks += [all_optimizers._global_optimizer_pre_hooks, all_optimizers._global_optimizer_post_hooks]
        for optimizer in optimizers:
            self._hooks += [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
        self._parameters = [parameter for optimizer in optimizers for parameter in optimizer.param_groups[0]["params"]]
        # A parameter's hooks are None until it has had one, and a dict that changes in place from then on.
        self._hooks += [hooks for p in self._parameters for hooks in _GRADIENT_SETTINGS(p)[1:] if hooks is not None]
        self._expected = self._present()

    def _present(self) -> list[Any]:
        present: list[Any] = [*map(_GRADIENT_SETTINGS, self._parameters)]
        for optimizer in self._optimizers:
            group, *others = optimizer.param_groups
            present += [type(optimizer), len(vars(optimizer)), id(group), others, *map(group.get, _ADAM_VARIANTS)]
            tensors = chain(group["params"], *map(dict.values, optimizer.state.values()))
            present += map(th.Tensor.data_ptr, tensors)
        return present

    def holds(self) -> bool:
        try:
            return not any(self._hooks) and self._present() == self._expected
        except TypeError:  # its state holds more than tensors
            return False
