"""One stage of the convolutional network, an image at a time, so that its layers stay in the cache.

A stage is entered by a cheap linear map of x, which the backward pass computes again. For grey
images, which come with a frame, that is the first convolution: `gain` holds its nine taps. For
feature maps it is the last stage's BatchNorm and gate: one row of `gain` and `offset` an image.
"""

from numpy import ndarray as Array

from cllib.kernels import FILTERS, winograd
from cllib.kernels.simd import LANES, at_least, load, store, where_positive
from cllib.kernels.tiles import kernel, leaf


@leaf
def _clear_frame(image: Array, height: int, width: int) -> None:
    for i in range(image.shape[0]):
        for at in range(0, FILTERS, LANES):
            store(image, i, at, 0.0)
        for at in range((width + 1) * FILTERS if 0 < i <= height else 0, image.shape[1], LANES):
            store(image, i, at, 0.0)


@leaf
def _taps(array: Array, lane: int) -> tuple:
    return (
        (load(array, 0, lane), load(array, 1, lane), load(array, 2, lane)),
        (load(array, 3, lane), load(array, 4, lane), load(array, 5, lane)),
        (load(array, 6, lane), load(array, 7, lane), load(array, 8, lane)),
    )


@leaf
def _enter(entry: Array, x: Array, gain: Array, offset: Array, n: int, grey: bool) -> None:
    for lane in range(0, FILTERS, LANES):
        if grey:
            taps, bias = _taps(gain, lane), load(offset, 0, lane)
            for i in range(x.shape[0] - 2):
                for j in range(x.shape[1] - 2):
                    value = bias
                    for p in range(3):
                        for q in range(3):
                            value = value + taps[p][q] * x[i + p, j + q]
                    store(entry, i + 1, (j + 1) * FILTERS + lane, at_least(value, 0.0))
        else:
            scale, shift = load(gain, n, lane), load(offset, n, lane)
            for i in range(x.shape[0]):
                for at in range(lane, x.shape[1], FILTERS):
                    store(entry, i + 1, at + FILTERS, load(x, i, at) * scale + shift)


@leaf
def _add_taps_gradient(d_taps: Array, d_entry: Array, x: Array) -> None:
    for lane in range(0, FILTERS, LANES):
        (a, b, c), (d, e, f), (g, h, k) = _taps(d_taps, lane)
        for i in range(x.shape[0] - 2):
            top, middle, low = x[i], x[i + 1], x[i + 2]
            for j in range(x.shape[1] - 2):
                v = load(d_entry, i + 1, (j + 1) * FILTERS + lane)
                a, b, c = a + v * top[j], b + v * top[j + 1], c + v * top[j + 2]
                d, e, f = d + v * middle[j], e + v * middle[j + 1], f + v * middle[j + 2]
                g, h, k = g + v * low[j], h + v * low[j + 1], k + v * low[j + 2]
        for tap, total in enumerate((a, b, c, d, e, f, g, h, k)):
            store(d_taps, tap, lane, total)


@leaf
def _add_sum(sums: Array, n: int, image: Array, height: int, width: int) -> None:
    for lane in range(0, FILTERS, LANES):
        for i in range(1, height + 1):
            row = load(image, i, FILTERS + lane)
            for j in range(2, width + 1):
                row = row + load(image, i, j * FILTERS + lane)
            store(sums, n, lane, load(sums, n, lane) + row)


@leaf
def _leave(y: Array, mean: Array, var: Array, n: int, top: Array, size: tuple, pool: int) -> None:
    height, width = size
    _add_sum(mean, n, top, height, width)
    for lane in range(0, FILTERS, LANES):
        centre, squares = load(mean, n, lane) / (height * width), load(var, n, lane)
        for i in range(height):
            row = centre * 0
            for j in range(width):
                value = load(top, i + 1, (j + 1) * FILTERS + lane)
                row = row + (value - centre) * (value - centre)
                if pool == 1:
                    store(y, i, j * FILTERS + lane, value)
            squares = squares + row
        store(mean, n, lane, centre)
        store(var, n, lane, squares / (height * width))
        for i in range(len(y) if pool == 2 else 0):
            for j in range(width // 2):
                at = (2 * j + 1) * FILTERS + lane
                upper = load(top, 2 * i + 1, at) + load(top, 2 * i + 1, at + FILTERS)
                lower = load(top, 2 * i + 2, at) + load(top, 2 * i + 2, at + FILTERS)
                store(y, i, j * FILTERS + lane, (upper + lower) * 0.25)


@kernel
def forward(
    outputs: tuple, saved: Array, inputs: tuple, size: tuple, pool: int, spare: tuple
) -> None:
    """Fill y, averaged over `pool` x `pool` pixels, and each image's mean and variance.

    `saved` (images, layers) gets each layer's output. It may have room for one image alone.
    """
    (y, mean, var), (x, gain, offset, weights, biases), (images, scratch) = outputs, inputs, spare
    grey = x.shape[1] > size[0]
    for n in range(len(x)):
        below, layers = images[0], saved[n % len(saved)]
        _enter(below, x[n], gain, offset, n, grey)
        for k, above in enumerate(layers):
            soon = layers[k + 1] if k + 1 < len(layers) else saved[(n + 1) % len(saved), 0]
            also = y[n] if k + 1 < len(layers) else x[(n + 1) % len(x)]
            winograd.forward(above, below, weights[k], biases[k : k + 1], scratch, (soon, also))
            _clear_frame(above, *size)
            below = above
        _leave(y[n], mean, var, n, below, size, pool)


@leaf
def _leave_backward(
    d_top: Array, d_outputs: tuple, mean: Array, n: int, top: Array, size: tuple, pool: int
) -> None:
    """The gradient of `_leave`, and of the ReLU before it."""
    (d_y, d_mean, d_var), (height, width), halve = d_outputs, size, pool - 1
    d_image = d_y[n]
    for lane in range(0, FILTERS, LANES):
        slope, centre = load(d_var, n, lane) * (2 / (height * width)), load(mean, n, lane)
        level = load(d_mean, n, lane) / (height * width)
        for i in range(height):
            for j in range(width):
                value = load(top, i + 1, (j + 1) * FILTERS + lane)
                d_value = level + slope * (value - centre)
                if i >> halve < height >> halve and j >> halve < width >> halve:
                    d_pooled = load(d_image, i >> halve, (j >> halve) * FILTERS + lane)
                    d_value = d_value + d_pooled * (1 / pool**2)
                store(d_top, i + 1, (j + 1) * FILTERS + lane, where_positive(value, d_value))


@leaf
def _scale_backward(
    d_x: Array, d_gain: Array, d_entry: Array, x: Array, gain: Array, n: int
) -> None:
    for lane in range(0, FILTERS, LANES):
        scale, total = load(gain, n, lane), load(d_gain, n, lane)
        for i in range(x.shape[0]):
            row = scale * 0
            for at in range(lane, x.shape[1], FILTERS):
                d_value = load(d_entry, i + 1, at + FILTERS)
                row = row + d_value * load(x, i, at)
                store(d_x, i, at, d_value * scale)
            total = total + row
        store(d_gain, n, lane, total)


@kernel
def backward(
    d_inputs: tuple,
    d_outputs: tuple,
    saved: Array,
    mean: Array,
    inputs: tuple,
    size: tuple,
    pool: int,
    spare: tuple,
) -> None:
    """Add to the gradients of the inputs, whose weights are reversed. Grey images get none."""
    d_x, d_gain, d_offset, d_weights, d_biases = d_inputs
    (x, gain, offset, weights), (images, scratch) = inputs, spare
    grey = x.shape[1] > size[0]
    for n in range(len(x) - 1, -1, -1):  # the last images are the likeliest to be in the cache
        entry, d_above, d_below, layers = images[0], images[1], images[2], saved[n]
        _leave_backward(d_above, d_outputs, mean, n, layers[-1], size, pool)
        for k in range(len(layers) - 1, -1, -1):
            if not k:
                _enter(entry, x[n], gain, offset, n, grey)
            _clear_frame(d_above, *size)
            _add_sum(d_biases, k, d_above, *size)
            below = layers[k - 1] if k else entry
            soon = layers[k - 2] if k > 1 else saved[n - 1, k - 2]
            also = d_outputs[0][n - 1] if k == len(layers) - 1 else x[n] if k else d_x[n]
            relu = grey or k > 0
            winograd.backward(
                d_below, d_weights[k], d_above, below, weights[k], relu, scratch, (soon, also)
            )
            d_above, d_below = d_below, d_above
        _add_sum(d_offset, 0 if grey else n, d_above, *size)
        if grey:
            _add_taps_gradient(d_gain, d_above, x[n])
        else:
            _scale_backward(d_x[n], d_gain, d_above, x[n], gain, n)
