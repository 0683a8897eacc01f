"""BatchNorm and squeeze-and-excitation, from each image's moments.

Together they only scale and shift each map, which the next stage does as it reads it. The arrays
here are tiny, so NumPy is used: autograd's bookkeeping would cost more than the arithmetic.
"""

from typing import Any

import numpy as np
from numpy import ndarray as Array


class Gating:
    """`gain` and `offset`, (images, channels). In training this updates `norm`'s statistics."""

    def __init__(
        self, norm: Any, means: Array, variances: Array, pixels: int, parameters: list[Array]
    ) -> None:
        weight, bias, self.squeeze, squeeze_bias, self.excite, excite_bias = parameters
        self.training, self.means = norm.training, means
        self.mean, variance = norm.running_mean.numpy().copy(), norm.running_var.numpy()
        if self.training:
            self.mean = means.sum(0) / len(means)
            variance = (variances + (means - self.mean) ** 2).sum(0) / len(means)
            count = pixels * len(means)
            _track(norm, self.mean, variance * (count / (count - 1)))
        self.inverse = (variance + norm.eps) ** -0.5
        self.scale = weight * self.inverse
        self.shift = bias - self.mean * self.scale
        self.normalised = means * self.scale + self.shift
        self.hidden = np.maximum(self.normalised @ self.squeeze.T + squeeze_bias, 0)
        self.gate = 0.5 + 0.5 * np.tanh(0.5 * (self.hidden @ self.excite.T + excite_bias))
        self.gain, self.offset = self.gate * self.scale, self.gate * self.shift

    def backward(self, d_gain: Array, d_offset: Array) -> tuple[Array, Array, list[Array]]:
        """The gradients of the means, the variances and the parameters."""
        d_excited = (d_gain * self.gain + d_offset * self.offset) * (1 - self.gate)
        d_hidden = d_excited @ self.excite * (self.hidden > 0)
        d_normalised = d_hidden @ self.squeeze
        d_shift = (d_offset * self.gate + d_normalised).sum(0)
        d_scale = (d_gain * self.gate + d_normalised * self.means).sum(0) - d_shift * self.mean
        d_means, d_variances = d_normalised * self.scale, np.zeros_like(self.means)
        if self.training:
            share = self.scale / len(self.means)
            d_variances -= 0.5 * d_scale * self.inverse**2 * share
            d_means += 2 * d_variances * (self.means - self.mean) - d_shift * share
        d_squeeze, d_excite = d_hidden.T @ self.normalised, d_excited.T @ self.hidden
        d_gate = [d_squeeze, d_hidden.sum(0), d_excite, d_excited.sum(0)]
        return d_means, d_variances, [d_scale * self.inverse, d_shift, *d_gate]


def _track(norm: Any, mean: Array, variance: Array) -> None:
    batches = norm.num_batches_tracked.numpy()
    batches += 1
    share = 1 / int(batches) if norm.momentum is None else norm.momentum
    for running, now in (norm.running_mean.numpy(), mean), (norm.running_var.numpy(), variance):
        running += share * (now - running)
