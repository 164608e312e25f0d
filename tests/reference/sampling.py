"""Sampling at given points."""

import math

import numpy as np

from tests.reference.common import cubic, each, f64, sample


def grid_sample(
    x,
    grid,
    *,
    method="linear",
    padding_mode="zeros",
    align_corners=False,
    coordinates="normalized",
    fill=0.0,
):
    x, grid = f64(x), np.broadcast_to(f64(grid), (len(x), *grid.shape[1:]))
    sizes = np.array(x.shape[1:-1])
    low, span = (0, sizes - 1) if align_corners else (-0.5, sizes)

    def pad(p):
        if padding_mode == "reflection":
            turn = np.abs(p - low) % np.maximum(2 * span, 1)
            p = low + np.minimum(turn, 2 * span - turn)
        return p if padding_mode == "zeros" else np.clip(p, 0, sizes - 1)

    def taps(p):
        if method == "nearest":
            return [(np.round(pad(p)), 1)]
        if method == "linear":
            pixels = [np.floor(pad(p)) + step for step in each(*[2] * len(p))]
            return [(pixel, math.prod(1 - abs(pixel - pad(p)))) for pixel in pixels]
        pixels = [np.floor(p) + step - 1 for step in each(4, 4)]
        return [(pad(q), math.prod(cubic(u, -0.75) for u in abs(q - p))) for q in pixels]

    y = np.zeros((*grid.shape[:-1], x.shape[-1]))
    for at in each(*grid.shape[:-1]):
        values = grid[at][::-1]
        position = values if coordinates == "pixels" else low + (values + 1) / 2 * span
        for pixel, weight in taps(position):
            if weight:
                is_inside = ((pixel >= 0) & (pixel < sizes)).all()
                y[at] += weight * (x[at[0], *pixel.astype(int)] if is_inside else f64(fill))
    return y


def affine_grid(theta, size, *, align_corners=False):
    def centre(k, n):
        return 0 if n == 1 else 2 * k / (n - 1) - 1 if align_corners else (2 * k + 1) / n - 1

    grid = np.zeros((len(theta), *size, len(size)))
    for n, *pixel in each(*grid.shape[:-1]):
        grid[n, *pixel] = f64(theta[n]) @ [*map(centre, pixel[::-1], size[::-1]), 1]
    return grid


def deform_attention(value, spatial_shapes, locations, weights):
    value, locations, weights = map(f64, (value, locations, weights))
    levels = np.split(value, np.cumsum([h * w for h, w in spatial_shapes])[:-1], axis=1)
    y = np.zeros((*weights.shape[:3], value.shape[-1]))
    for n, q, head, level, k in each(*weights.shape):
        shape = spatial_shapes[level]
        p = locations[n, q, head, level, k, ::-1] * shape - 0.5
        image = levels[level][n, :, head].reshape(*shape, -1)
        y[n, q, head] += weights[n, q, head, level, k] * sample(image, p)
    return y.reshape(*y.shape[:2], -1)


def nearest_attention(value, spatial_shapes, locations, weights):
    value, locations, weights = map(f64, (value, locations, weights))
    levels = np.split(value, np.cumsum([h * w for h, w in spatial_shapes])[:-1], axis=1)
    y = np.zeros((*weights.shape[:3], value.shape[-1]))
    for at in each(*weights.shape):
        n, q, head, level, _ = at
        (height, width), (u, v) = spatial_shapes[level], locations[at]
        if 0 <= u < 1 and 0 <= v < 1:
            pixel = math.floor(v * height) * width + math.floor(u * width)
            y[n, q, head] += weights[at] * levels[level][n, pixel, head]
    return y.reshape(*y.shape[:2], -1)
