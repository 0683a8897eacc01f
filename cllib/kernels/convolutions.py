"""The autograd operator for all of `ConvNet` but its head: three stages and the global pooling."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor, nn

from cllib.kernels import FILTERS, pooling, stage
from cllib.kernels.gating import Gating
from cllib.kernels.winograd import FROM_TAPS, SCRATCH

_FROM_REVERSED_TAPS = FROM_TAPS[:, ::-1].copy()
_GATING = 6  # parameters of BatchNorm and of the gate, after those of the three convolutions
_IN_STAGE = 2 * 3 + _GATING


def _empty(*shape: int) -> Array:
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()  # aligned, unlike NumPy's


def _zeros(*shape: int) -> Array:
    array = _empty(*shape)
    array.fill(0)
    return array


def _points(transform: Array, weights: Array) -> Array:
    """(layers, 36, channel pairs), from (layers, channels, channels, 3, 3)."""
    taps = weights.reshape(len(weights), FILTERS**2, 9).swapaxes(1, 2)
    return np.matmul(transform, taps, out=_empty(len(weights), 36, FILTERS**2))


class _Stage:
    """One pass of a batch through a stage. Its arguments are described in `stage`."""

    def __init__(
        self, entry: tuple, size: tuple, pool: int, parameters: list[Array], norm: Any, learn: bool
    ) -> None:
        layers, count, (height, width) = parameters[:-_GATING], len(entry[0]), size
        self.entry, self.weights = entry, np.array(layers[0::2])
        framed = height + -height % 4 + 2, (width + -width % 4 + 2) * FILTERS
        self.settings = size, pool, (_zeros(3, *framed), _zeros(*SCRATCH))
        self.saved = _empty(count if learn else 1, len(self.weights), *framed)
        self.y = _empty(count, height // pool, width // pool * FILTERS)
        moments, points = _zeros(2, count, FILTERS), _points(FROM_TAPS, self.weights.swapaxes(1, 2))
        inputs = *entry, points, np.array(layers[1::2])
        stage.forward((self.y, *moments), self.saved, inputs, *self.settings)
        self.gating = Gating(norm, moments[0], moments[1], height * width, parameters[-_GATING:])

    def backward(self, d_y: Array, d_gain: Array, d_offset: Array) -> tuple[tuple, list[Array]]:
        """The gradients of x, its gain and its offset, and those of the parameters."""
        d_means, d_variances, d_gating = self.gating.backward(d_gain, d_offset)
        x, gain, offset = self.entry
        points = _points(_FROM_REVERSED_TAPS, self.weights)
        d_entry = _empty(*x.shape), _zeros(*gain.shape), _zeros(*offset.shape)
        d_points, d_biases = _zeros(*points.shape), _zeros(len(points), FILTERS)
        stage.backward(
            (*d_entry, d_points, d_biases),
            (d_y, d_means, d_variances),
            self.saved,
            self.gating.means,
            (*self.entry, points),
            *self.settings,
        )
        d_weights = (d_points.swapaxes(1, 2) @ _FROM_REVERSED_TAPS).reshape(self.weights.shape)
        d_layers = [d for pair in zip(d_weights, d_biases, strict=True) for d in pair]
        return d_entry, d_layers + d_gating


class _Stages(torch.autograd.Function):
    @staticmethod
    @np.errstate(all="ignore")  # a run may diverge
    def forward(ctx: Any, images: Tensor, norms: list, learn: bool, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(*parameters)  # so that a change to them before backward is an error
        arrays = [p.numpy() for p in parameters]
        x = nn.functional.pad(images[:, 0], (1, 1, 1, 1)).contiguous().numpy()
        entry = x, arrays[0].reshape(-1, 9).T.copy(), arrays[1][None]
        ctx.stages, (height, width) = [], images.shape[2:]
        for number, (norm, pool) in enumerate(zip(norms, (1, 2, 2), strict=True)):
            # The very first convolution is in the first stage's entry.
            own = arrays[max(2, _IN_STAGE * number) : _IN_STAGE * (number + 1)]
            ctx.stages.append(done := _Stage(entry, (height, width), pool, own, norm, learn))
            entry = done.y, done.gating.gain, done.gating.offset
            height, width = height // pool, width // pool
        pooled = _empty(len(x), 2 * FILTERS)
        pooling.forward(pooled, entry[0].reshape(len(x), -1), *entry[1:])
        return torch.from_numpy(pooled)

    @staticmethod
    @torch.autograd.function.once_differentiable
    @np.errstate(all="ignore")
    def backward(ctx: Any, d_pooled: Tensor) -> tuple:
        parameters, last = ctx.saved_tensors, ctx.stages[-1]
        x, gain = last.y, last.gating.gain
        d_entry = _empty(*x.shape), _empty(*gain.shape), _empty(*gain.shape)
        d_rows, rows = d_entry[0].reshape(len(x), -1), x.reshape(len(x), -1)
        pooling.backward(d_rows, *d_entry[1:], d_pooled.contiguous().numpy(), rows, gain)
        found: list[Array] = []
        for done in ctx.stages[::-1]:
            d_entry, d_own = done.backward(*d_entry)
            found = d_own + found
        found = [d_entry[1].T.reshape(parameters[0].shape), d_entry[2][0], *found]
        return None, None, None, *map(torch.from_numpy, found)


def pooled_features(images: Tensor, parameters: Sequence[Tensor], norms: list) -> Tensor:
    """Each final map's maximum, and then each one's mean. The images get no gradient."""
    return _Stages.apply(images, norms, torch.is_grad_enabled(), *parameters)
