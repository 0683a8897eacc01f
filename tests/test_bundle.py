import copy
import io

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from benchmarks import plain
from cllib import Bioclock, BundleLinear
from cllib.ideas.networks import LAYERS, TwoLayer

sizes = st.integers(1, 41)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def per_sample(layer, x):
    """Eq. 1 for one vector, a term at a time."""
    g = torch.sigmoid(layer.gate.weight @ x + layer.gate.bias) if layer.gate else None
    latent = layer.encoder(x if g is None else g * x)
    w = layer.weight_head(latent).tanh() if layer.tanh else layer.weight_head(latent)
    kept, outs = x if g is None else (1 - g) * x, layer.out_features
    y = sum(kept[i] * w[i * outs : (i + 1) * outs] for i in range(len(x)))
    return y + layer.bias_head(latent) if layer.bias_head else y


def value_and_gradients(model, x):
    x = x.detach().to(next(model.parameters()).dtype).requires_grad_()
    y = model(x)
    slope = torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape)
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], slope)]


def assert_same_function(fast, reference, x, tolerance=2e-5):
    """Values and gradients agree with float64 to this share of their largest entry."""
    reference.load_state_dict(fast.state_dict())
    pairs = zip(
        value_and_gradients(fast, x), value_and_gradients(reference.double(), x), strict=True
    )
    for found, expected in pairs:
        assert_close(
            found.double(), expected, rtol=0, atol=tolerance * (expected.abs().max().item() + 0.1)
        )


@pytest.mark.parametrize("off", [(), ("gate",), ("bias",), ("tanh",), ("gate", "bias", "tanh")])
def test_matches_one_sample_at_a_time(off):
    layer, x = BundleLinear(5, 3, 4, **dict.fromkeys(off, False)), torch.randn(7, 5)
    assert_close(layer(x), torch.stack([per_sample(layer, row) for row in x]))


@given(st.integers(1, 150), sizes, sizes, sizes)
def test_kernel_matches_plain_pytorch(batch, ins, outs, latents):
    torch.manual_seed(batch)
    layers = BundleLinear(ins, outs, latents), plain.Bundle(ins, outs, latents)
    assert "Fused" in layers[0](torch.ones(ins)).grad_fn.name()
    assert_same_function(*layers, torch.randn(batch, ins))


@given(
    st.integers(1, 150),
    sizes,
    st.integers(4, 99),
    sizes,
    st.sampled_from(["mlp", "bundle"]),
    st.booleans(),
)
@example(144, 2, 4, 4, "bundle", True)  # one sample's hidden units are nearly equal
def test_two_layer_kernel_matches_plain_pytorch(batch, ins, hidden, outs, model, norm):
    torch.manual_seed(batch)
    fast = TwoLayer(
        LAYERS[model](ins, hidden), nn.Linear(hidden, outs), nn.LayerNorm(hidden) if norm else None
    )
    for parameter in fast.norm.parameters() if norm else ():
        nn.init.normal_(parameter)
    reference = plain.TwoLayer(model, ins, hidden, outs, norm=norm)
    assert_same_function(fast, reference, torch.randn(batch, ins), tolerance=1e-4)


def test_threads_share_a_large_batch():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_same_function(BundleLinear(16, 64), plain.Bundle(16, 64), torch.randn(1001, 16))
    finally:
        torch.set_num_threads(before)


def test_chunks_match_and_hold_no_weight_matrices():
    layer, x, saved = BundleLinear(16, 128).double(), torch.randn(5000, 16).double(), []
    assert_same_function(layer, plain.Bundle(16, 128), x, tolerance=1e-12)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        layer(x)
    assert sum(saved) < 5000 * 16 * 128 / 10


def test_generated_weights_are_tanh_over_its_whole_range():
    layer = BundleLinear(1, 2001)
    z = torch.cat(
        [
            torch.linspace(-12, 12, 1995),
            torch.tensor([1e-20, 1e-5, 1e30, -1e30, torch.inf, torch.nan]),
        ]
    )
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    layer.weight_head.bias.data = z
    assert_close(layer(torch.tensor([2.0])), z.tanh(), rtol=5e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 3), (2, 1, 3)])
@pytest.mark.parametrize("rank", [None, 2])
def test_leading_dimensions_and_interpreter(shape, rank):
    layer, x = BundleLinear(4, 6, bias=False, rank=rank), torch.randn(*shape, 4)
    kept = (1 - torch.sigmoid(layer.gate(x))) * x
    assert_close(layer(x), torch.einsum("...i,...io->...o", kept, layer.interpreter(x)))


def test_gradcheck():
    x, t = torch.randn(2, 3, dtype=torch.float64, requires_grad=True), torch.tensor([1.0, 7.0])
    for function in (BundleLinear(3, 2).double(), lambda x, c=Bioclock(3, 1, 9).double(): c(x, t)):  # noqa: B008
        assert torch.autograd.gradcheck(function, x)
        assert torch.autograd.gradgradcheck(function, x)


def test_second_derivatives_through_a_layer_used_twice():
    fast, reference, found = BundleLinear(3, 3), plain.Bundle(3, 3), []
    reference.load_state_dict(fast.state_dict())
    x = torch.randn(5, 3)
    for layer in (fast, reference):
        slopes = torch.autograd.grad(
            layer(layer(x)).square().sum(), layer.parameters(), create_graph=True
        )
        found.append(torch.autograd.grad(sum(s.square().sum() for s in slopes), layer.parameters()))
    assert_close(*found, rtol=1e-4, atol=1e-4)


def test_transforms_agree():
    layer, x = BundleLinear(3, 4), torch.randn(5, 3)
    y, jacobian = layer(x), torch.autograd.functional.jacobian(layer, x)
    assert_close(torch.func.vmap(layer)(x), y)
    assert_close(torch.func.jacfwd(layer)(x), jacobian)
    assert_close(torch.autograd.functional.jacobian(layer, x, vectorize=True), jacobian)
    assert_close(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), y)
    with torch.inference_mode():
        assert_close(layer(x), y)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
        assert_close(layer(x).float(), y, atol=0.05, rtol=0.05)


def test_is_an_ordinary_module():
    layer, x, seen = BundleLinear(3, 4), torch.randn(6, 5).T[:, ::2], []
    torch.save(layer, buffer := io.BytesIO())
    for twin in (
        copy.deepcopy(layer),
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=False),
    ):
        assert_close(twin(x), layer(x.contiguous()))
    torch.relu_(layer(x)).sum().backward()
    layer.encoder.register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    layer(x)
    assert seen == [(5, 3)]


def test_bad_sizes_are_refused():
    with pytest.raises(ValueError, match=r"GB.*rank="):
        BundleLinear(100_000, 10_000)
    with pytest.raises(ValueError, match="out_features"):
        BundleLinear(3, 0)
    with pytest.raises(ValueError, match=r"\(\.\.\., 3\)"):
        BundleLinear(3, 2)(torch.ones(4, 5))
    layer = BundleLinear(3, 2)
    layer.encoder = nn.Linear(3, 1)
    with pytest.raises(RuntimeError, match="shapes"):
        layer(torch.ones(4, 3))
    with pytest.raises(ValueError, match="t_min"):
        Bioclock(3, t_min=0)


def test_sizes_at_784_inputs():
    def count(**options):
        return sum(p.numel() for p in BundleLinear(784, 100, device="meta", **options).parameters())

    assert round(count() / 1e6, 1) == 62.9
    assert count(rank=32) < 110_000


def test_bioclock():
    clock, reference, x, t = Bioclock(3), plain.Clock(3), torch.randn(6, 3), torch.arange(6) * 100
    reference.load_state_dict(clock.state_dict())
    assert_close(clock(x, t), reference(x, t[:, None]))
    assert_close(clock(x, t[:, None]), clock(x.view(2, 3, 3), t.view(2, 3)).view(6, 2))
    assert_close(clock(x, clock.period(x) / 4), clock.amplitude * torch.tensor([[1.0, 0]] * 6))
    assert_close(clock(x[0], 100), clock(x[:1], t[1:2])[0])
