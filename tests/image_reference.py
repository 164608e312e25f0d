"""Plain loops for `resize_image` and for `resample(method="area")`, in Python's own numbers."""

import math

import numpy as np

RADII = {"box": 0.5, "linear": 1, "cubic": 2, "lanczos": 3}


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
