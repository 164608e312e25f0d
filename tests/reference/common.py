"""What the references share."""

import itertools
import math

import numpy as np


def f64(array):
    return np.asarray(array).astype(np.float64)


def each(*sizes):
    return itertools.product(*map(range, sizes))


def per_axis(value, rank):
    return list(value) if isinstance(value, tuple | list) else [value] * rank


def pairs(padding, rank):
    return [per_axis(entry, 2) for entry in per_axis(padding, rank)]


def sample(image, position):
    """Linear interpolation, with zeros outside."""
    total = np.zeros(image.shape[-1])
    for corner in each(*[2] * len(position)):
        pixel = [math.floor(p) + k for p, k in zip(position, corner, strict=True)]
        weight = math.prod(1 - abs(p - i) for p, i in zip(position, pixel, strict=True))
        if weight and all(0 <= i < n for i, n in zip(pixel, image.shape, strict=False)):
            total += weight * image[tuple(pixel)]
    return total


def cubic(u, a):
    if u <= 1:
        return (a + 2) * u**3 - (a + 3) * u**2 + 1
    return a * (u**3 - 5 * u**2 + 8 * u - 4) if u < 2 else 0
