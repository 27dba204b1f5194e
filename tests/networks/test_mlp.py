import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

from sb3_constraints.networks import kernels
from sb3_constraints.networks.mlp import Adam, Mlp, flat_views, layer_shapes


def twins(sizes, activation):
    torch.manual_seed(0)
    hidden = {"tanh": nn.Tanh, "relu": nn.ReLU}[activation]
    reference = nn.Sequential(*[part for pair in pairwise(sizes) for part in (nn.Linear(*pair), hidden())][:-1])
    flat, weights = flat_views(layer_shapes(sizes))
    flat[:] = nn.utils.parameters_to_vector(reference.parameters()).detach().numpy()
    return reference, Mlp(weights, activation), flat


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("sizes", [[3, 2], [1, 1, 1], [3, 8, 1], [5, 70, 3, 33, 4]])
@pytest.mark.parametrize("rows", [1, 3, 37])
def test_outputs_and_gradients_are_torchs(activation, sizes, rows):
    reference, network, _ = twins(sizes, activation)
    x, delta = torch.randn(rows, sizes[0], requires_grad=True), torch.randn(rows, sizes[-1])
    reference(x).backward(delta)
    _, gradients = flat_views(layer_shapes(sizes))
    for wanted in (None, gradients):
        np.testing.assert_allclose(network.forward(x.detach().numpy()), reference(x).detach(), atol=1e-6)
        np.testing.assert_allclose(network.backward(delta.numpy(), wanted, to_input=True), x.grad, atol=1e-6)
    for gradient, parameter in zip(gradients, reference.parameters()):
        np.testing.assert_allclose(gradient, parameter.grad, atol=1e-5)


def test_a_narrowed_pass_gives_the_gradient_of_its_rows_alone():
    reference, network, _ = twins([3, 8, 5, 2], "tanh")
    x, rows = torch.randn(9, 3, requires_grad=True), np.array([7, 0, 4])
    reference(x)[rows].sum().backward()
    network.forward(x.detach().numpy())
    network.keep_rows(rows)
    np.testing.assert_allclose(network.backward(np.ones((3, 2)), None, to_input=True), x.grad[rows], atol=1e-6)


@pytest.mark.parametrize("max_norm", [0.1, np.inf])
def test_training_follows_torch(max_norm):
    reference, network, flat = twins([3, 8, 2], "tanh")
    optimizer, adam = torch.optim.Adam(reference.parameters(), 0.01, (0.8, 0.9), 1e-3), Adam(flat, (0.8, 0.9), 1e-3)
    (gradient, gradients), x = flat_views(layer_shapes([3, 8, 2])), torch.randn(16, 3)
    for _ in range(10):
        optimizer.zero_grad()
        reference(x).square().sum().backward()
        nn.utils.clip_grad_norm_(reference.parameters(), max_norm)
        optimizer.step()
        network.backward(2 * network.forward(x.numpy()), gradients)
        adam.step(gradient, 0.01, max_norm)
    np.testing.assert_allclose(flat, nn.utils.parameters_to_vector(reference.parameters()).detach(), atol=1e-6)


def test_tanh_is_as_exact_as_float32():
    one, zero = np.ones((1, 1), np.float32), np.zeros(1, np.float32)
    x = np.r_[np.linspace(-12, 12, 100_001), np.geomspace(1e-30, 1e30, 1000), np.inf, -np.inf, np.nan]
    x = x.astype(np.float32)[:, None]
    expected = np.tanh(x.astype(float))
    np.testing.assert_allclose(Mlp([one, zero, one, zero]).forward(x), expected, rtol=4 * np.finfo(np.float32).eps)


def test_relu_does_not_hide_nan():
    assert np.isnan(twins([2, 8, 1], "relu")[1].forward(np.array([[np.nan, 0]]))).all()


def test_no_layout_of_the_input_is_compiled_afresh():
    network, x = twins([3, 8, 2], "tanh")[1], np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
    expected, signatures, frozen = network.forward(x), kernels.forward.signatures, x.copy()
    frozen.flags.writeable = False
    for variant in (x.astype(float), np.asfortranarray(x), np.repeat(x, 2, 1)[:, ::2], frozen):
        np.testing.assert_array_equal(network.forward(variant), expected)
    assert kernels.forward.signatures == signatures


def test_a_copy_reads_its_own_weights():
    _, network, flat = twins([3, 8, 2], "tanh")
    duplicate, expected = copy.deepcopy(network), network.forward(np.ones((1, 3)))
    flat[:] = 0
    np.testing.assert_array_equal(duplicate.forward(np.ones((1, 3))), expected)


def test_shapes_that_would_run_past_an_array_are_refused():
    _, network, flat = twins([3, 8, 2], "tanh")
    weights = network.parameters

    def backward(delta, gradients):
        network.forward(np.ones((4, 3)))
        network.backward(delta, gradients)

    for mistake in (
        lambda: network.forward(np.ones((1, 2))),
        lambda: backward(np.ones((3, 2)), None),
        lambda: backward(np.ones((4, 1)), None),
        lambda: backward(np.ones((4, 2)), weights[:2]),
        lambda: Mlp(weights[:2] * 2),
        lambda: Mlp([weight.astype(np.float16) for weight in weights]),
        lambda: Adam(flat).step(np.ones(999, np.float32), 0.1),
    ):
        with pytest.raises(ValueError):
            mistake()
