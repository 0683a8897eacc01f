"""A linear layer that takes oneDNN's products where they are the faster ones.

PyTorch sends float32 products to MKL, which makes no use of AVX-512 on an AMD processor. oneDNN
does, at twice the speed. Without AVX-512 it is the slower.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable

from cllib.ideas.layers import linear
from cllib.kernels.operator import are_ordinary

_LARGE = 2**21  # multiply-adds that repay a call of oneDNN
_ONEDNN_IS_FASTER = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
)


class Dense(nn.Linear):
    """`nn.Linear`, alone or stacked. It has no second derivatives."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == self.weight.ndim and _suits_onednn(x, self.weight):
            return _Linear.apply(x, self.weight, self.bias)
        return linear(x, self.weight, self.bias)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    work = left.shape[-2] * left.shape[-1] * right.shape[-2]
    return _ONEDNN_IS_FASTER and work >= _LARGE and are_ordinary(left, [right])


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT`, by the operator that PyTorch's own compiler uses for linear layers."""
    if left.ndim == 3:
        return torch.stack([_product(*pair) for pair in zip(left, right, strict=True)])
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


class _Context(FunctionCtx):
    saved_tensors: Sequence[Tensor]
    needs_input_grad: Sequence[bool]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight).add_(bias.unsqueeze(-2))

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_y: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        d_x = _product(d_y, weight.mT) if ctx.needs_input_grad[0] else None
        return d_x, _product(d_y.mT, x.mT), d_y.sum(-2)
