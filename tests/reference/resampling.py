"""`resample`, and `resize_image` in Python's own numbers."""

import math
from fractions import Fraction

import numpy as np

from tests.reference.common import cubic, f64, per_axis

RADII = {"box": 0.5, "linear": 1, "cubic": 2, "lanczos": 3}


def resample(x, size, *, scale=None, method="linear", coordinates="half_pixel", **options):
    y, half = f64(x), Fraction(1, 2)
    for axis, output in enumerate(per_axis(size, y.ndim - 2), 1):
        n = y.shape[axis]
        r = (
            Fraction(output, n)
            if scale is None
            else Fraction(str(per_axis(scale, y.ndim - 2)[axis - 1]))
        )
        squeeze = min(r, 1) if options.get("antialias") else 1
        matrix = np.zeros((output, n))
        for o in range(output):
            p = {
                "half_pixel": (o + half) / r - half,
                "pytorch_half_pixel": (o + half) / r - half if output > 1 else 0,
                "half_pixel_symmetric": (o + half) / r - half + n * half * (1 - output / (n * r)),
                "align_corners": Fraction(o * (n - 1), max(output - 1, 1)),
                "asymmetric": o / r,
            }[coordinates]
            nearest = {
                "half_up": math.floor(p + half),
                "half_down": math.ceil(p - half),
                "floor": math.floor(p),
                "ceil": math.ceil(p),
            }[options.get("rounding", "half_up")]
            for j in range(math.floor(p - 2 / squeeze), math.ceil(p + 2 / squeeze) + 1):
                u = float(abs(j - p) * squeeze)
                weight = {
                    "nearest": j == nearest,
                    "linear": max(1 - u, 0),
                    "cubic": cubic(u, options.get("cubic_a", -0.75)),
                }[method]
                if method == "nearest" or 0 <= j < n or not options.get("exclude_outside"):
                    matrix[o, min(max(j, 0), n - 1)] += weight
        y = np.moveaxis(np.tensordot(matrix / matrix.sum(1, keepdims=True), y, (1, axis)), 0, axis)
    return y


def area_matrix(size, output):
    matrix = np.zeros((output, size))
    for o in range(output):
        start, stop = o * size // output, -(-(o + 1) * size // output)
        matrix[o, start:stop] = 1 / (stop - start)
    return matrix


def _filter(method, signed):
    u = abs(signed)
    if method == "box":
        return float(-0.5 < signed <= 0.5)
    if u >= RADII[method] or (u and u == int(u)):
        return 0.0
    if method == "linear":
        return 1 - u
    if method == "cubic":
        return 1.5 * u**3 - 2.5 * u**2 + 1 if u < 1 else -0.5 * u**3 + 2.5 * u**2 - 4 * u + 2
    return 3 * math.sin(math.pi * u) * math.sin(math.pi * u / 3) / (math.pi * u) ** 2 if u else 1.0


def _taps(method, size, output):
    """For each output, its pixels and their weights."""
    step = size / output
    stretch, summed = max(step, 1), step / 2
    for o in range(output):
        if method == "nearest":
            yield np.array([int(summed)]), np.ones(1)
            summed += step
            continue
        centre, reach = (o + 0.5) * step, RADII[method] * stretch
        pixels = range(max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), size))
        weights = np.array([_filter(method, (i - centre + 0.5) * (1 / stretch)) for i in pixels])
        yield np.array(pixels)[weights != 0], weights[weights != 0] / (weights.sum() or 1)


def _resize_first_axis(image, output, method):
    rows = []
    for pixels, weights in _taps(method, len(image), output):
        if image.dtype == np.uint8:
            fixed = np.trunc(weights * 2**22 + np.copysign(0.5, weights)).astype(np.int64)
            total = np.einsum("t,t...", fixed, image[pixels].astype(np.int64))
            rows.append(((total + 2**21) >> 22).clip(0, 255).astype(np.uint8))
        else:
            rows.append(np.einsum("t,t...", weights, image[pixels]))
    return np.stack(rows)


def _cut(image, top, left, height, width):
    cut = np.zeros((height, width, image.shape[-1]), image.dtype)
    rows, columns = (
        np.array([i for i in range(length) if 0 <= start + i < size], int)
        for start, length, size in zip((top, left), (height, width), image.shape, strict=False)
    )
    cut[np.ix_(rows, columns)] = image[np.ix_(rows + top, columns + left)]
    return cut


def resize_image(x, size, *, method="cubic", crop=None, width_first=False):
    x, size = np.asarray(x), np.broadcast_to(size, 2).tolist()
    x = x if x.dtype == np.uint8 else x.astype(np.float64)
    crops = np.broadcast_to([0, 0, *x.shape[1:3]] if crop is None else crop, (len(x), 4))
    y = np.zeros((len(x), *size, x.shape[-1]), x.dtype)
    for n, (top, left, height, width) in enumerate(crops.tolist()):
        if min(height, width) >= 1 and max(height, width) <= 2**22:
            image = _cut(x[n], top, left, height, width)
            is_tall = not width_first and height - size[0] > max(2 * (width - size[1]), 0)
            for axis in (0, 1) if is_tall else (1, 0):
                image = _resize_first_axis(image.swapaxes(0, axis), size[axis], method)
                image = image.swapaxes(0, axis)
            y[n] = image
    return y
