"""The convolutional network's kernels, against PyTorch's layers in float64."""

import copy

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from cllib.kernels import FILTERS
from cllib.training.classifiers import ConvNet


def twins(shape, seed):
    torch.manual_seed(seed)
    model = ConvNet(shape, FILTERS, 5).to(memory_format=torch.channels_last)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases that matter, and BatchNorm scales of both signs
            nn.init.normal_(parameter, std=0.3)
    return model, copy.deepcopy(model).double()


def gradients(model, x, direction):
    scores = model(x)
    return scores, *torch.autograd.grad(scores, list(model.parameters()), direction)


def assert_alike(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max() + 1e-7


def is_fused(scores):
    node = scores.grad_fn
    while node.next_functions and "Stages" not in node.name():
        node = next(filter(None, (parent for parent, _ in node.next_functions)))
    return "Stages" in node.name()


@given(st.integers(4, 13), st.integers(4, 13), st.integers(1, 3), st.booleans(), st.integers(0, 99))
def test_values_gradients_and_statistics(height, width, count, training, seed):
    model, exact = (net.train(training) for net in twins((height, width), seed))
    x, direction, margins = torch.rand(count, height * width), torch.randn(count, 5), []
    for layer in exact.modules():
        if isinstance(layer, nn.ReLU):
            layer.register_forward_pre_hook(lambda _, z: margins.append(z[0].abs().min()))
    expected = gradients(exact, x.double(), direction.double())
    assume(min(margins) > 1e-5)  # or rounding decides which side of a ReLU a unit is on
    found = gradients(model, x, direction)
    assert is_fused(found[0]) and not is_fused(expected[0])
    assert_alike(found, expected, 1e-3)
    assert_alike(model.buffers(), exact.buffers(), 1e-5)


def test_digits_on_a_flat_background():
    """Many pixels then tie for a map's maximum, and only one may take its gradient."""
    model, exact = twins((28, 28), 0)
    x, direction = torch.zeros(8, 28, 28), torch.randn(8, 5)
    x[:, 12:15, 12:15] = torch.rand(8, 3, 3)
    found = gradients(model, x.flatten(1), direction)
    assert_alike(found, gradients(exact, x.flatten(1).double(), direction.double()), 1e-2)


def test_statistics_measured_afresh_and_then_used():
    model, exact = twins((9, 8), 1)
    x = torch.rand(12, 72)
    with torch.no_grad():
        for net, data in (model, x), (exact, x.double()):
            torch.optim.swa_utils.update_bn(data.split(4), net)
        assert_alike(model.buffers(), exact.buffers(), 1e-5)
        assert_alike([model.eval()(x)], [exact.eval()(x.double())], 1e-4)


def test_two_passes_before_a_backward_and_two_backwards():
    model, _ = twins((6, 6), 2)
    x, weight = torch.rand(2, 3, 36), model.blocks[2].weight
    (alone,) = torch.autograd.grad(model(x[0]).sum(), weight)
    first, _ = model(x[0]).sum(), model(x[1])
    for _ in range(2):
        assert_close(
            torch.autograd.grad(first, weight, retain_graph=True)[0], alone, rtol=0, atol=0
        )


def test_images_that_need_a_gradient_get_one():
    model, _ = twins((6, 6), 3)
    x = torch.rand(3, 36, requires_grad=True)
    model(x)[0, 0].backward()
    assert x.grad.abs().sum() > 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layer", [0, 2, 8, 21])
def test_a_diverged_weight_shows_in_the_scores(layer):
    model, _ = twins((6, 6), 4)
    model.blocks[layer].weight.data[3, 0, 1, 1] = torch.nan
    assert model(torch.rand(3, 36)).isnan().all()
