"""Orthogonal weight modification (Zeng et al. 2019, arXiv:1810.01256)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cllib.continual.baselines.network import Network
from cllib.continual.feed import Layout
from cllib.continual.method import method
from cllib.runs.experiment import Positive
from cllib.training.progress import Part


@method
class OWM(Network):
    r"""Each layer's gradient is projected away from the mean inputs of all batches so far.

    The projector is :math:`(I + \sum \bar x \bar x^\top / \alpha)^{-1}`, kept by recursive least
    squares. A bias counts as the weight of an input that is always 1.

    Args:
        alpha: Smaller keeps old tasks better, and larger learns new ones better.
    """

    name = "owm"
    ranges = {"lr": (0.1, 3.0), "alpha": (0.03, 30.0)}

    lr: Positive = 1.0
    alpha: Positive = 1.0

    def start(self, layout: Layout, seeds: Sequence[int], device: torch.device) -> None:
        super().start(layout, seeds, device)
        self.layers_ = [layer for layer in self.network_.children() if isinstance(layer, nn.Linear)]
        self.projectors_ = [
            torch.eye(layer.in_features + 1, device=device) for layer in self.layers_
        ]

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        inputs, outputs = [], []
        for module in self.network_.children():
            before, x = x, module(x)
            if isinstance(module, nn.Linear):
                inputs.append(nn.functional.pad(before.detach(), (0, 1), value=1.0))
                outputs.append(x)
        error = self.error(x, y)
        slopes = torch.autograd.grad(error, outputs)
        for layer, projector, rows, slope in zip(
            self.layers_, self.projectors_, inputs, slopes, strict=True
        ):
            mean = rows.mean(0)
            gain = projector @ mean
            projector.addr_(gain, gain / (self.alpha + mean @ gain), alpha=-1)
            change = slope.T @ (rows @ projector)  # cheaper than projecting the gradient itself
            layer.weight.detach().sub_(change[:, :-1], alpha=self.lr)
            layer.bias.detach().sub_(change[:, -1], alpha=self.lr)
        return error.detach()

    def parts(self) -> dict[str, Part]:
        return super().parts() | {"projectors": self.projectors_}
