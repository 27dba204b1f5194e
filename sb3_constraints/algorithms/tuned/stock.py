"""Deciding whether torch modules and their optimiser are exactly the stock ones, and noticing when they change.

Every use of torch's private attributes is here.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter, getitem
from typing import Any

import torch as th
from torch import nn
from torch.optim import optimizer as all_optimizers

from sb3_constraints.networks.mlp import Activation

_ACTIVATIONS: dict[type, Activation] = {nn.Tanh: "tanh", nn.ReLU: "relu"}
_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
_GRADIENT_SETTINGS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_ADAM_VARIANTS = ("weight_decay", "amsgrad", "maximize", "capturable", "differentiable", "fused")
_SETTINGS = ("action_dist", "observation_space", "action_space", "normalize_images", "_squash_output")


class NotStock(Exception):
    """The model needs SB3's own code. The message says why."""


def read_network(layers: Sequence[nn.Module]) -> tuple[list[nn.Parameter], Activation]:
    """The weight, bias, weight, bias, ... of linear layers with one kind of activation between them."""
    if len(layers) % 2 == 0:
        raise NotStock("a layer was added or removed")
    for linear in layers[::2]:
        require_type(linear, nn.Linear)
    for activation in layers[1::2]:
        require_type(activation, *_ACTIVATIONS)
    activation_type, *others = {type(activation) for activation in layers[1::2]} or {nn.Tanh}
    if others:
        raise NotStock("it mixes activations")
    parameters: list[Any] = [parameter for linear in layers[::2] for parameter in (linear.weight, linear.bias)]
    require_readable(parameters)
    return parameters, _ACTIVATIONS[activation_type]


def require_type(part: Any, *types: type) -> None:
    if type(part) not in types:
        raise NotStock(f"it uses {type(part).__name__}")


def require_readable(parameters: Iterable[Any]) -> None:
    """The kernels can read these where they lie."""
    for parameter in parameters:
        if type(parameter) is not nn.Parameter:
            raise NotStock("a parameter is missing or computed")
        if not parameter.is_cpu or parameter.dtype != th.float32 or not parameter.is_contiguous():
            raise NotStock("it is not contiguous float32 on the CPU")


def require_unpatched(part: Any) -> None:
    if any(callable(value) and hasattr(type(part), name) for name, value in vars(part).items()):
        raise NotStock(f"a method of its {type(part).__name__} was replaced")


def require_plain_forward(root: nn.Module) -> None:
    """No hook or replaced method has a say in the output."""
    modules = list(root.modules())
    if any(_hooks(modules, _FORWARD_HOOKS)):
        raise NotStock("a layer has a hook")
    for module in modules:
        require_unpatched(module)


def require_plain_training(root: nn.Module, optimizer: Any, parameters: Sequence[nn.Parameter]) -> None:
    """``optimizer`` is plain Adam on just these parameters, and nothing in ``root`` alters their gradients."""
    if any(_hooks(list(root.modules()), _BACKWARD_HOOKS)):
        raise NotStock("a layer has a hook")
    for is_trained, *hooks in map(_GRADIENT_SETTINGS, parameters):
        if not is_trained:
            raise NotStock("a parameter is frozen")
        if any(hooks):
            raise NotStock("a parameter has a hook")
    require_type(optimizer, th.optim.Adam)
    require_unpatched(optimizer)
    group, *other_groups = optimizer.param_groups
    if other_groups or any(_step_hooks([optimizer])) or any(group.get(variant) for variant in _ADAM_VARIANTS):
        raise NotStock("its optimiser is not plain Adam")
    if not sorted(map(id, parameters)) == sorted(map(id, group["params"])) == sorted(set(map(id, parameters))):
        raise NotStock("its parameters are shared, added or not all optimised")
    if len({float(optimizer.state.get(parameter, {}).get("step", 0)) for parameter in parameters}) > 1:
        raise NotStock("its parameters have had different numbers of updates")


def _hooks(modules: list[nn.Module], kinds: tuple[str, ...]) -> list[dict[int, Any]]:
    everywhere = [getattr(nn.modules.module, f"_global{kind}") for kind in kinds]
    return everywhere + [getattr(module, kind) for module in modules for kind in kinds]


def _step_hooks(optimizers: Sequence[Any]) -> list[dict[int, Any]]:
    own = [hooks for each in optimizers for hooks in (each._optimizer_step_pre_hooks, each._optimizer_step_post_hooks)]
    return [all_optimizers._global_optimizer_pre_hooks, all_optimizers._global_optimizer_post_hooks, *own]


class Snapshot:
    """What a policy's forward pass is made of, in a form that takes about 3 µs to compare with the present.

    It notices a new hook, method, class, layer, space or parameter, and weights that have moved in memory. Weights
    that change in place need no notice, since the kernels read that very memory.
    """

    def __init__(self, policy: nn.Module) -> None:
        self.policy = policy
        modules = list(policy.modules())
        self._parts = [*modules, *(module.action_dist for module in modules if hasattr(module, "action_dist"))]
        self._attributes = [vars(part) for part in self._parts]
        self._hooks = _hooks(modules, _FORWARD_HOOKS)
        self._children = [module._modules for module in modules if module._modules]
        slots = [(m._parameters, name) for m in modules for name, value in m._parameters.items() if value is not None]
        self._parameter_slots = tuple(zip(*slots)) or ((), ())
        slots = [(attributes, name) for attributes in self._attributes for name in _SETTINGS if name in attributes]
        self._setting_slots = tuple(zip(*slots)) or ((), ())
        # While the old weights are held, no new ones can take their addresses.
        self._held = [parameter.detach() for parameter in policy.parameters()]
        self._expected = (*self._present(), [dict(children) for children in self._children])

    def _present(self) -> tuple[Any, ...]:
        parameters: list[Any] = [*map(getitem, *self._parameter_slots)]
        return (
            any(self._hooks),
            sum(map(len, self._attributes)),
            [*map(type, self._parts)],
            [*map(getitem, *self._setting_slots)],
            [*map(th.Tensor.data_ptr, parameters)],
            all(map(th.Tensor.is_contiguous, parameters)),
        )

    def describes(self, policy: nn.Module) -> bool:
        try:
            return policy is self.policy and (*self._present(), self._children) == self._expected
        except (KeyError, TypeError):  # a parameter was deleted, or set to None
            return False


class TrainingSnapshot:
    """What :func:`require_plain_training` read of some optimisers, and where their state lies. Quick to compare."""

    def __init__(self, root: nn.Module, optimizers: Sequence[Any]) -> None:
        self._optimizers = optimizers
        self._hooks = _hooks(list(root.modules()), _BACKWARD_HOOKS) + _step_hooks(optimizers)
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
