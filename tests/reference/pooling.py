"""Max and average pooling."""

import math

import numpy as np

from tests.reference.common import each, f64, pairs, per_axis


def _windows(sizes, window, stride, padding, dilation, ceil_mode):
    """For each axis and window: the pixels under its taps, and how many taps are on padding."""
    rank = len(sizes)
    kernel = per_axis(window, rank)
    steps = kernel if stride is None else per_axis(stride, rank)
    for size, taps, step, gap, (low, high) in zip(
        sizes, kernel, steps, per_axis(dilation, rank), pairs(padding, rank), strict=True
    ):
        starts = list(range(-low, size + high - (taps - 1) * gap, step))
        extra = starts[-1] + step if starts else -low
        if ceil_mode and extra < size and extra - step + (taps - 1) * gap < size + high - 1:
            starts.append(extra)
        places = [[start + k * gap for k in range(taps)] for start in starts]
        yield [
            ([p for p in at if 0 <= p < size], sum(p < 0 or size <= p < size + high for p in at))
            for at in places
        ]


def _each_window(x, *options):
    """The result's shape, and for each window its place, its pixels' numbers and its two counts."""
    axes, sizes = list(_windows(x.shape[1:-1], *options)), x.shape[1:-1]
    numbers, found = np.arange(math.prod(sizes)).reshape(sizes), []
    for at in each(*map(len, axes)):
        own = [axis[j] for axis, j in zip(axes, at, strict=True)]
        pixels = numbers[np.ix_(*(np.array(inside, int) for inside, _ in own))].ravel()
        found.append((at, pixels, math.prod(len(inside) + padded for inside, padded in own)))
    return (len(x), *map(len, axes), x.shape[-1]), found


def max_pool(x, window, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False):
    x = f64(x)
    shape, windows = _each_window(x, window, stride, padding, dilation, ceil_mode)
    y, indices, flat = np.full(shape, -np.inf), np.full(shape, -1), x.reshape(len(x), -1, shape[-1])
    for at, pixels, _ in windows:
        if len(pixels):
            y[:, *at], indices[:, *at] = flat[:, pixels].max(1), pixels[flat[:, pixels].argmax(1)]
    return (y, indices) if return_indices else y


def max_pool_gradient(x, cotangent, **options):
    _, indices = max_pool(x, **options, return_indices=True)
    gradient = np.zeros((len(x), math.prod(x.shape[1:-1]), x.shape[-1]))
    at = np.nonzero(indices >= 0)
    np.add.at(gradient, (at[0], indices[at], at[-1]), f64(cotangent)[at])
    return gradient.reshape(x.shape)


def avg_pool(x, window, stride=None, padding=0, ceil_mode=False, count_include_pad=True):
    x = f64(x)
    shape, windows = _each_window(x, window, stride, padding, 1, ceil_mode)
    y, flat = np.zeros(shape), x.reshape(len(x), -1, shape[-1])
    for at, pixels, with_padding in windows:
        if len(pixels):
            y[:, *at] = flat[:, pixels].sum(1) / (
                with_padding if count_include_pad else len(pixels)
            )
    return y


def avg_pool_gradient(
    x, cotangent, window, stride=None, padding=0, ceil_mode=False, count_include_pad=True
):
    gradient = np.zeros((len(x), math.prod(x.shape[1:-1]), x.shape[-1]))
    for at, pixels, with_padding in _each_window(x, window, stride, padding, 1, ceil_mode)[1]:
        if len(pixels):
            count = with_padding if count_include_pad else len(pixels)
            gradient[:, pixels] += f64(cotangent)[:, *at, None] / count
    return gradient.reshape(x.shape)
