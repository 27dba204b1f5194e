"""The one-step projection as a torch function, so that a policy can be trained through it."""

from collections.abc import Callable

import torch as th
from torch.nn.functional import linear, softplus

from sb3_constraints.core.errors import InputError
from sb3_constraints.shield.engine import Shield
from sb3_constraints.shield.model.learned import LearnedDynamics
from sb3_constraints.shield.safe_set.constraints import BoundsConstraint

TensorFunction = Callable[[th.Tensor], th.Tensor]


def project_action(
    action: th.Tensor,
    excess: TensorFunction,
    low: th.Tensor | float,
    high: th.Tensor | float,
    *,
    steps: int = 10,
    penalty: float = 1000.0,
    sharpness: float = 50.0,
) -> th.Tensor:
    """Take projected gradient steps from ``action`` on ½ ‖a − action‖² + ρ Σ softplus(excess(a))².

    The result is differentiable in ``action`` and in whatever ``excess`` depends on.

    :param action: ``(batch, m)``
    :param excess: maps actions to h(f(obs, a)) + κ r, ``(batch, p)``; each row depends on its own action only
    :param low: the lower bound of an action
    :param high: the upper bound of an action
    :param steps: number of gradient steps
    :param penalty: ρ
    :param sharpness: β in softplus(z) = log(1 + exp(β z)) / β, in the inverse of h's units
    """
    differentiate = th.is_grad_enabled()
    low, high = (th.as_tensor(bound, dtype=action.dtype, device=action.device) for bound in (low, high))
    with th.enable_grad():
        current = action.clamp(low, high)
        if not current.requires_grad:
            current.requires_grad_()

        def gradient_of(value: th.Tensor) -> th.Tensor:
            return th.autograd.grad(value.sum(), current, create_graph=differentiate, retain_graph=True)[0]

        # A bound on the objective's curvature. Its inverse is a step size that needs no tuning.
        slopes = th.stack([gradient_of(column) for column in excess(current).reshape(len(action), -1).unbind(1)])
        curvature = 1 + 2 * penalty * slopes.square().sum(dim=(0, 2))[:, None]
        for _ in range(steps):
            gradient = current - action + penalty * gradient_of(softplus(excess(current), sharpness).square())
            current = (current - gradient / curvature).clamp(low, high)
    return current if differentiate else current.detach()


def project_with_shield(
    shield: Shield,
    obs: th.Tensor,
    action: th.Tensor,
    h: TensorFunction | None = None,
    margin: th.Tensor | float = 0.0,
    **settings: float,
) -> th.Tensor:
    """:func:`project_action` with a shield's learned model, as it is now, and its action bounds.

    :param shield: a fitted shield with Box actions and a learned model
    :param obs: ``(batch, n)``; the parts of a Dict are concatenated in the order of their sorted keys
    :param action: ``(batch, m)``
    :param h: the constraint in torch, from ``(batch, n)`` to ``(batch, p)``. Not needed if the shield has ``Bounds``
    :param margin: κ r, for example a step's ``shield_margin``
    :param settings: ``steps``, ``penalty`` and ``sharpness``
    """
    predictive, actions = shield.predictive, shield.actions
    dynamics = predictive and predictive.learner.memoryless
    if (
        predictive is None
        or actions.is_discrete
        or not isinstance(dynamics, LearnedDynamics)
        or dynamics.summary is None
    ):
        raise InputError(
            "project_with_shield needs Box actions and a learned model that is fitted. "
            "For a model of your own, call project_action."
        )

    def tensor(array: object) -> th.Tensor:
        return th.tensor(array, dtype=action.dtype, device=action.device)  # a copy, since a refit changes the weights

    if h is None:
        parts = [] if isinstance(predictive.source, str) else predictive.source.parts
        bounds = [part for part in parts if isinstance(part, BoundsConstraint)]
        if not bounds or len(bounds) < len(parts):
            raise InputError("torch cannot differentiate this shield's constraint. Pass it as `h`, written in torch.")
        rows = [(part.entries, tensor(part.limits), tensor(part.signs)) for part in bounds]

        def h(states: th.Tensor) -> th.Tensor:
            return th.cat([(states[:, entries] - limits) * signs for entries, limits, signs in rows], dim=1)

    (centre, inverse_spread), line, scale = map(tensor, dynamics.weights[:3])
    *layers, last = zip(*[map(tensor, dynamics.network.parameters)] * 2)
    middle, half_range, obs = tensor(actions.centre), tensor(actions.half_range), obs.to(action.dtype)
    normalized = (obs - centre) * inverse_spread

    def excess(candidate: th.Tensor) -> th.Tensor:
        # torch must differentiate this twice, so it cannot call the compiled model.
        hidden = inputs = th.cat([normalized, (candidate - middle) / half_range], dim=1)
        for layer in layers:
            hidden = linear(hidden, *layer).tanh()
        return h(obs + linear(inputs, line[:, :-1], line[:, -1]) + scale * linear(hidden, *last)) + margin

    low, high = (middle + half_range * tensor(bound) for bound in (actions.low, actions.high))
    return project_action(action, excess, low, high, **settings)  # type: ignore[arg-type]
