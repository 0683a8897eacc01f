"""A 3x3 convolution of one image by Winograd's F(4x4, 3x3), with channels in the lanes.

A patch of 4x4 outputs costs 36 products for each pair of channels, where the direct sum costs 144.
An image is a matrix (rows, columns x FILTERS), rounded up to whole patches and then framed by one
more pixel. All that is added is zero.
"""

from typing import Any

import numpy as np
from numpy import ndarray as Array

from cllib.kernels import FILTERS
from cllib.kernels.simd import (
    LANES,
    at_least,
    block_product,
    load,
    matrix,
    prefetch,
    store,
    where_positive,
)
from cllib.kernels.tiles import inline, leaf

GROUP = 8  # patches transformed at a time, which stay in the first-level cache
SCRATCH = 2, 36, GROUP, FILTERS

_POINT = GROUP * FILTERS  # a patch's 6x6 points lie this far apart
_GRID = (6, 6 * _POINT), (6 * _POINT, 1)  # shapes and steps of views
_SLOTS = (GROUP, FILTERS), (FILTERS, 1)
_SQUARE = (FILTERS, FILTERS), (FILTERS, 1)

# Three taps at the six points of `_from_window`, and then the same in two dimensions.
_LINE = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
FROM_TAPS = np.kron(_LINE, _LINE).astype(np.float32)

# Products go by whole rows, so they can work in place. With 8 lanes, four rows fill the registers.
_FIRST, _ROWS = (0, FILTERS) if LANES == FILTERS else (4, 4)
_set_first, _set_to_7, _set_to_8 = (
    block_product(rows, FILTERS, add=False, depth=FILTERS)
    for rows in (_FIRST, 7 - _FIRST, 8 - _FIRST)
)
_add_rows = block_product(_ROWS, FILTERS)


@inline
def _from_window(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> tuple:
    """Six inputs, transformed for the points 0, 1, -1, 2, -2 and infinity."""
    even, odd, even_2, odd_2 = e - 4 * c, d - 4 * b, e - c, d - b
    first, last = 4 * a + (e - 5 * c), 4 * b + (f - 5 * d)
    return first, even + odd, even - odd, even_2 + 2 * odd_2, even_2 - 2 * odd_2, last


@inline
def _to_patch(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> tuple:
    """Four outputs, from the products at those six points."""
    even, odd, even_2, odd_2 = b + c, b - c, d + e, d - e
    return a + even + even_2, odd + 2 * odd_2, even + 4 * even_2, odd + f + 8 * odd_2


@inline
def _from_patch(a: Any, b: Any, c: Any, d: Any) -> tuple:
    """The transpose of `_to_patch`."""
    even, odd, even_2, odd_2 = a + c, b + d, a + 4 * c, b + 4 * d
    return a, even + odd, even - odd, even_2 + 2 * odd_2, even_2 - 2 * odd_2, d


@inline
def _four(array: Array, row: int, column: int, step: int) -> tuple:
    a, b = load(array, row, column), load(array, row, column + step)
    return a, b, load(array, row, column + 2 * step), load(array, row, column + 3 * step)


@inline
def _six(array: Array, row: int, column: int, step: int) -> tuple:
    a, b, c, d = _four(array, row, column, step)
    return a, b, c, d, load(array, row, column + 4 * step), load(array, row, column + 5 * step)


@inline
def _put(points: Array, column: int, six: tuple) -> None:
    grid = matrix(points, 0, *_GRID)
    for row in range(6):
        store(grid, row, column, six[row])


@inline
def _read_columns(points: Array, slot: int, x: Array, i: int, at: int, first: int) -> None:
    """Three of a window's six columns of points; the compiler drops what the others need."""
    a, b = _from_window(*_six(x, i, at, FILTERS)), _from_window(*_six(x, i + 1, at, FILTERS))
    c, d = _from_window(*_six(x, i + 2, at, FILTERS)), _from_window(*_six(x, i + 3, at, FILTERS))
    e, f = _from_window(*_six(x, i + 4, at, FILTERS)), _from_window(*_six(x, i + 5, at, FILTERS))
    for k in range(first, first + 3):
        _put(points, k * _POINT + slot, _from_window(a[k], b[k], c[k], d[k], e[k], f[k]))


@inline
def _read_window(points: Array, slot: int, x: Array, i: int, j: int) -> None:
    for lane in range(0, FILTERS, LANES):  # by halves, as all 36 would not fit in the registers
        _read_columns(points, slot * FILTERS + lane, x, i, j * FILTERS + lane, 0)
        _read_columns(points, slot * FILTERS + lane, x, i, j * FILTERS + lane, 3)


@inline
def _read_patch(points: Array, slot: int, x: Array, i: int, j: int) -> None:
    for lane in range(0, FILTERS, LANES):
        at = (j + 1) * FILTERS + lane
        a = _from_patch(*_four(x, i + 1, at, FILTERS))
        b = _from_patch(*_four(x, i + 2, at, FILTERS))
        c = _from_patch(*_four(x, i + 3, at, FILTERS))
        d = _from_patch(*_four(x, i + 4, at, FILTERS))
        for k in range(6):
            six = _from_patch(a[k], b[k], c[k], d[k])
            _put(points, k * _POINT + slot * FILTERS + lane, six)


@inline
def _patch(points: Array, at: int) -> tuple:
    """4x4 outputs, by column and then by row."""
    grid = matrix(points, 0, *_GRID)
    a, b = _to_patch(*_six(grid, 0, at, _POINT)), _to_patch(*_six(grid, 1, at, _POINT))
    c, d = _to_patch(*_six(grid, 2, at, _POINT)), _to_patch(*_six(grid, 3, at, _POINT))
    e, f = _to_patch(*_six(grid, 4, at, _POINT)), _to_patch(*_six(grid, 5, at, _POINT))
    return (
        _to_patch(a[0], b[0], c[0], d[0], e[0], f[0]),
        _to_patch(a[1], b[1], c[1], d[1], e[1], f[1]),
        _to_patch(a[2], b[2], c[2], d[2], e[2], f[2]),
        _to_patch(a[3], b[3], c[3], d[3], e[3], f[3]),
    )


@inline
def _multiply(points: Array, weight: Array, count: int, soon: tuple, done: int) -> None:
    for k in range(36):
        for line in range(4):  # memory is idle now; a framed image has about 20 lines to a patch
            at = 16 * (20 * done + 4 * k + line)
            prefetch(soon[0], 0, at)
            prefetch(soon[1], 0, at)
        a, b = matrix(points, k * _POINT, *_SLOTS), matrix(weight, k * FILTERS**2, *_SQUARE)
        _set_first(a, a, b, 0, 0)
        if count == GROUP:
            _set_to_8(a, a, b, _FIRST, 0)
        else:
            _set_to_7(a, a, b, _FIRST, 0)


@inline
def _add_gradient(d_weight: Array, windows: Array, patches: Array, count: int) -> None:
    for k in range(36):
        c, b = matrix(d_weight, k * FILTERS**2, *_SQUARE), matrix(patches, k * _POINT, *_SLOTS)
        transposed = matrix(windows, k * _POINT, (FILTERS, count), (1, FILTERS))
        for row in range(0, FILTERS, _ROWS):
            _add_rows(c, transposed, b, row, 0)


@inline
def _group(left: int) -> int:
    """Sevens until eights will do, which leaves no slot empty for 28x28 or 14x14 pixels."""
    return min(left, 7) if left % GROUP else GROUP


@inline
def _patches(image: Array) -> int:
    return (image.shape[0] // 4) * (image.shape[1] // FILTERS // 4)


@inline
def _corner(image: Array, number: int) -> tuple[int, int]:
    row, column = divmod(number, image.shape[1] // FILTERS // 4)
    return 4 * row, 4 * column


@leaf
def forward(y: Array, x: Array, weight: Array, bias: Array, scratch: Array, soon: tuple) -> None:
    """y = relu(convolution of x + bias), which may spill into y's frame.

    `bias` is one row. `soon` is two images that the caller needs next, to be fetched meanwhile.
    """
    points, done = scratch[0], 0
    while done < _patches(x):
        count = _group(_patches(x) - done)
        for slot in range(count):
            _read_window(points, slot, x, *_corner(x, done + slot))
        _multiply(points, weight, count, soon, done)
        for slot in range(count):
            i, j = _corner(x, done + slot)
            for lane in range(0, FILTERS, LANES):
                patch, offset = _patch(points, slot * FILTERS + lane), load(bias, 0, lane)
                for q in range(4):
                    for p in range(4):
                        value = at_least(patch[q][p] + offset, 0.0)
                        store(y, i + p + 1, (j + q + 1) * FILTERS + lane, value)
        done += count


@leaf
def backward(
    d_x: Array,
    d_weight: Array,
    d_y: Array,
    x: Array,
    weight: Array,
    relu: bool,
    scratch: Array,
    soon: tuple,
) -> None:
    """d_x is the convolution of d_y by the reversed `weight`, through the `relu` that made x.

    The sum of x * d_x is linear in that weight, so its gradient shares the transform of d_y.
    """
    points, patches, done = scratch[0], scratch[1], 0
    while done < _patches(x):
        count = _group(_patches(x) - done)
        for slot in range(count):
            i, j = _corner(x, done + slot)
            _read_window(points, slot, d_y, i, j)
            _read_patch(patches, slot, x, i, j)
        _add_gradient(d_weight, points, patches, count)
        _multiply(points, weight, count, soon, done)
        for slot in range(count):
            i, j = _corner(x, done + slot)
            for lane in range(0, FILTERS, LANES):
                patch = _patch(points, slot * FILTERS + lane)
                for q in range(4):
                    for p in range(4):
                        row, at, value = i + p + 1, (j + q + 1) * FILTERS + lane, patch[q][p]
                        if relu:
                            value = where_positive(load(x, row, at), value)
                        store(d_x, row, at, value)
        done += count
