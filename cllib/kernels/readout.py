"""An optional linear layer, tanh, optional division by the spread, then a linear layer.

The arguments are laid out as in `cllib.kernels.bundle`. `w` and `b` hold the last layer alone, or
both layers. An `eps` of zero turns the division off.
"""

import numpy as np
from numpy import ndarray as Array

from cllib.kernels.simd import LANES, load, store
from cllib.kernels.tiles import (
    BLOCK,
    TILE,
    add_linear_gradients,
    add_product,
    add_row_sums,
    blank,
    clear,
    kernel,
    leaf,
    linear,
    padded,
    read,
    tanh,
    write,
)

MEAN, SCALE, SLOPE, PIVOT = range(4)  # the rows of `stats`, which has a column for each sample


@leaf
def _project(
    out: Array,
    hidden: Array,
    stats: Array,
    inputs: Array,
    x: Array,
    w: tuple,
    b: tuple,
    s: int,
    eps: float,
) -> int:
    """From samples x, fill the hidden units, their statistics and the last weight's product."""
    n = read(inputs if len(w) == 2 else hidden, x)
    clear(out)
    clear(stats)
    for m in range(0, len(hidden), BLOCK):
        block = hidden[m : m + BLOCK]
        if len(w) == 2:
            linear(block, w[0][s][m : m + BLOCK], b[0][s][m : m + BLOCK], inputs, n)
        for j in range(0, n, LANES):
            if m == 0:  # moments about the first unit, or nearly equal units would cancel
                store(stats, PIVOT, j, tanh(load(block, 0, j)))
            first, second, pivot = (
                load(stats, MEAN, j),
                load(stats, SCALE, j),
                load(stats, PIVOT, j),
            )
            for row in range(len(block)):
                unit = tanh(load(block, row, j))
                store(block, row, j, unit)
                offset = unit - pivot
                first, second = first + offset, second + offset * offset
            store(stats, MEAN, j, first)
            store(stats, SCALE, j, second)
        add_product(out, w[-1][s][:, m : m + BLOCK], block, n)
    for j in range(n):
        stats[MEAN, j] /= len(hidden)
        variance = abs(stats[SCALE, j] / len(hidden) - stats[MEAN, j] * stats[MEAN, j])
        stats[MEAN, j] += stats[PIVOT, j]
        stats[SCALE, j] = 1 / np.sqrt(variance + eps) if eps else 1.0
    return n


@kernel
def forward(y: Array, x: Array, w: tuple, b: tuple, eps: float) -> None:
    outs, width = w[-1].shape[1:]
    inputs, hidden = blank(x.shape[2] if len(w) == 2 else 0, TILE), blank(width, TILE)
    out, stats = blank(outs, TILE), blank(4, TILE)
    for s in range(len(x)):
        for start in range(0, x.shape[1], TILE):
            samples = x[s][start : start + TILE]
            _project(out, hidden, stats, inputs, samples, w, b, s, eps)
            for j in range(len(samples)):
                for k in range(outs):
                    y[s, start + j, k] = out[k, j] * stats[SCALE, j] + b[-1][s, k]


@kernel
def backward(
    d_x: Array,
    d_w: tuple,
    d_b: tuple,
    d_y: Array,
    x: Array,
    w: tuple,
    b: tuple,
    learn: bool,
    eps: float,
) -> None:
    """As the bundle's `backward`, but the last weight's gradient is transposed."""
    outs, width = w[-1].shape[1:]
    ins = x.shape[2] if len(w) == 2 else 0
    inputs, d_inputs, input_rows = blank(ins, TILE), blank(ins, TILE), blank(TILE, padded(ins))
    out, d_out, d_out_rows = blank(outs, TILE), blank(outs, TILE), blank(TILE, padded(outs))
    hidden, stats, d_block = blank(width, TILE), blank(4, TILE), blank(BLOCK, TILE)
    for s in range(len(x)):
        for start in range(0, x.shape[1], TILE):
            n = _project(out, hidden, stats, inputs, x[s][start : start + TILE], w, b, s, eps)
            read(d_out, d_y[s][start : start + TILE])
            add_row_sums(d_b[-1][s], d_out, n)
            for k in range(outs):
                for j in range(n):
                    scale = stats[SCALE, j]
                    d_out[k, j] *= scale
                    if eps:  # each unit also acts through the spread
                        stats[SLOPE, j] -= d_out[k, j] * out[k, j] * scale * scale / width
            write(d_out_rows[:n], d_out)
            write(input_rows[:n], inputs)
            clear(d_inputs)

            for m in range(0, width, BLOCK):
                part = slice(m, m + BLOCK)
                block = hidden[part]
                if learn:
                    add_product(d_w[-1][s][part], block[:, :n], d_out_rows, padded(outs))
                clear(d_block)
                add_product(d_block, w[-1][s][:, part].T, d_out, n)
                for j in range(0, n, LANES):
                    mean, slope = load(stats, MEAN, j), load(stats, SLOPE, j)
                    for row in range(len(block)):
                        unit = load(block, row, j)
                        d_unit = load(d_block, row, j) + slope * (unit - mean)
                        store(block, row, j, d_unit * (1.0 - unit * unit))
                if len(w) == 2:
                    if len(d_x):
                        add_product(d_inputs, w[0][s][part].T, block, n)
                    if learn:
                        add_linear_gradients(d_w[0][s][part], d_b[0][s][part], block, input_rows, n)
            if len(d_x):
                write(d_x[s][start : start + TILE], d_inputs if len(w) == 2 else hidden)
