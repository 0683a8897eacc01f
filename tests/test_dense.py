import pytest
import torch
from torch.testing import assert_close

from cllib.continual import dense
from cllib.training.seeds import stack


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("seeds", [(), (3,)])
def test_onednn_gives_the_values_and_gradients_of_float64(monkeypatch, seeds):
    monkeypatch.setattr(dense, "_ONEDNN_IS_FASTER", True)
    torch.manual_seed(0)
    layer = stack(lambda: dense.Dense(300, 90), range(3)) if seeds else dense.Dense(300, 90)
    x, slope = torch.randn(*seeds, 80, 300, requires_grad=True), torch.randn(*seeds, 80, 90)
    y = layer(x)
    assert "_Linear" in y.grad_fn.name()

    sources = x, layer.weight, layer.bias
    rows, weight, bias = (tensor.double() for tensor in sources)
    exact = (rows @ weight.mT + bias.unsqueeze(-2)).float()
    found, expected = ([out, *torch.autograd.grad(out, sources, slope)] for out in (y, exact))
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
