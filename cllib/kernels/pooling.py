"""The maximum and the mean of each scaled and shifted map. A row of x is a whole image."""

from typing import Any

from numpy import ndarray as Array

from cllib.kernels import FILTERS
from cllib.kernels.simd import LANES, at_least, load, store, where_positive
from cllib.kernels.tiles import kernel, leaf


@leaf
def _scan(x: Array, n: int, lane: int, scale: Any) -> tuple:
    """The scale's sign, the value that is largest once scaled, and the mean."""
    sign, total = where_positive(scale, 2.0) - 1, load(x, n, lane)
    most = total * sign
    for at in range(lane + FILTERS, x.shape[1], FILTERS):
        most, total = at_least(most, load(x, n, at) * sign), total + load(x, n, at)
    return sign, most * sign, total * (FILTERS / x.shape[1])


@kernel
def forward(pooled: Array, x: Array, gain: Array, offset: Array) -> None:
    for n in range(len(x)):
        for lane in range(0, FILTERS, LANES):
            scale, shift = load(gain, n, lane), load(offset, n, lane)
            _, extreme, mean = _scan(x, n, lane, scale)
            store(pooled, n, lane, extreme * scale + shift)
            store(pooled, n, FILTERS + lane, mean * scale + shift)


@kernel
def backward(
    d_x: Array, d_gain: Array, d_offset: Array, d_pooled: Array, x: Array, gain: Array
) -> None:
    for n in range(len(x)):
        for lane in range(0, FILTERS, LANES):
            scale = load(gain, n, lane)
            sign, extreme, mean = _scan(x, n, lane, scale)
            d_most, d_mean = load(d_pooled, n, lane), load(d_pooled, n, FILTERS + lane)
            store(d_gain, n, lane, d_most * extreme + d_mean * mean)
            store(d_offset, n, lane, d_most + d_mean)
            share = d_mean * (FILTERS / x.shape[1])
            for at in range(lane, x.shape[1], FILTERS):
                # The first pixel that reaches the maximum takes its gradient.
                passed_on = where_positive((extreme - load(x, n, at)) * sign, d_most)
                store(d_x, n, at, (d_most - passed_on + share) * scale)
                d_most = passed_on
