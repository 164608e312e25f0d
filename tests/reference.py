"""Every operator as plain float64 loops, written from its definition. Arrays are channels-last."""

import itertools
import math
from fractions import Fraction

import numpy as np

from tests.image_reference import resize_image  # noqa: F401
from tests.reference_instances import nms, paste_masks  # noqa: F401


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


def deform_conv(x, offset, weight, bias=None, mask=None, *, border="zeros", **window):
    x, offset, weight = map(f64, (x, offset, weight))
    *kernel, inputs, features = weight.shape
    rank, channels, positions = len(kernel), x.shape[-1], math.prod(kernel)
    stride, dilation = (per_axis(window.get(key, 1), rank) for key in ("stride", "dilation"))
    low = [pair[0] for pair in pairs(window.get("padding", 0), rank)]
    offset_groups = offset.shape[-1] // (rank * positions)
    outputs, share = features // (channels // inputs), channels // offset_groups
    y = np.zeros((*offset.shape[:-1], features)) + (0 if bias is None else f64(bias))
    for at, (k, tap) in itertools.product(each(*offset.shape[:-1]), enumerate(each(*kernel))):
        column, origin = np.zeros(channels), np.multiply(at[1:], stride) - low
        for g in range(offset_groups):
            q = g * positions + k
            p = origin + np.multiply(tap, dilation) + offset[at][rank * q : rank * (q + 1)]
            if border == "legacy":
                if not ((p >= 0) & (p < x.shape[1:-1])).all():
                    continue
                p = np.minimum(p, np.subtract(x.shape[1:-1], 1))
            mine = slice(g * share, (g + 1) * share)
            column[mine] = sample(x[at[0], ..., mine], p) * (
                1 if mask is None else float(mask[at][q])
            )
        for g in range(channels // inputs):
            mine = slice(g * outputs, (g + 1) * outputs)
            y[at][mine] += column[g * inputs : (g + 1) * inputs] @ weight[tap][:, mine]
    return y


def _each_bin(x, rois, output_size, value):
    """`value(image, axes)`, where an axis is (c1, c2, bin, bins, size)."""
    x, rois, bins = f64(x), f64(rois), per_axis(output_size, np.ndim(x) - 2)
    y = np.zeros((len(rois), *bins, x.shape[-1]))
    for r, *at in each(*y.shape[:-1]):
        index, ends = np.round(rois[r, 0]), rois[r, 1:].reshape(2, -1)[:, ::-1]
        if 0 <= index < len(x):
            y[r, *at] = value(x[int(index)], list(zip(*ends, at, bins, x.shape[1:-1], strict=True)))
    return y


def roi_align(
    x, rois, output_size, *, spatial_scale=1.0, sampling_ratio=-1, aligned=False, reduce="mean"
):
    def positions(c1, c2, k, bins, size):
        start, extent = c1 * spatial_scale - 0.5 * aligned, (c2 - c1) * spatial_scale
        z = (extent if aligned else max(extent, 1)) / bins
        count = sampling_ratio if sampling_ratio > 0 else math.ceil(z)
        found = [start + k * z + (t + 0.5) * z / count for t in range(count)]
        return [min(max(p, 0), size - 1) if -1 <= p <= size else -9 for p in found]

    def value(image, axes):
        samples = [sample(image, p) for p in itertools.product(*(positions(*a) for a in axes))]
        return getattr(np, reduce)(samples, axis=0) if samples else 0

    return _each_bin(x, rois, output_size, value)


def multiscale_roi_align(
    levels, rois, output_size, *, spatial_scales, canonical_size=224, canonical_level=4, **options
):
    y = np.zeros((len(rois), *per_axis(output_size, 2), levels[0].shape[-1]))
    finest = round(-math.log2(spatial_scales[0]))
    for r, box in enumerate(f64(rois)):
        area = (box[3] - box[1]) * (box[4] - box[2])
        if area >= 0 or len(levels) == 1:
            octaves = math.log2(math.sqrt(area) / canonical_size) if area > 0 else -1e9
            k = min(max(math.floor(canonical_level + octaves + 1e-6) - finest, 0), len(levels) - 1)
            scale = spatial_scales[k]
            y[r] = roi_align(levels[k], box[None], output_size, spatial_scale=scale, **options)[0]
    return y


def roi_pool(x, rois, output_size, *, method="max", spatial_scale=1.0, bin_edges="exact"):
    def window(c1, c2, k, bins, size):
        a, b = (int(math.copysign(math.floor(abs(c * spatial_scale) + 0.5), c)) for c in (c1, c2))
        length = max(b - a + 1, 1)
        z = (
            Fraction(length, bins)
            if bin_edges == "exact"
            else np.float32(length) / np.float32(bins)
        )
        return slice(*np.clip([a + math.floor(k * z), a + math.ceil((k + 1) * z)], 0, size))

    def point(c1, c2, k, bins, size):
        share = k / (bins - 1) if bins > 1 else 0.5
        p = (c1 * (1 - share) + c2 * share) * (size - 1)
        return p if 0 <= p <= size - 1 else -9

    def value(image, axes):
        if method == "bilinear":
            return sample(image, [point(*axis) for axis in axes])
        pixels = image[tuple(window(*axis) for axis in axes)]
        return pixels.max((0, 1)) if pixels.size else 0

    return _each_bin(x, rois, output_size, value)


def conv_transpose(x, weight, bias=None, *, groups=1, padding=0, output_padding=0, **steps):
    x, weight, rank = f64(x), f64(weight), np.ndim(x) - 2
    stride, dilation = (np.array(per_axis(steps.get(k, 1), rank)) for k in ("stride", "dilation"))
    low, high = np.transpose(pairs(padding, rank))
    *kernel, outputs, channels = weight.shape
    full = np.subtract(x.shape[1:-1], 1) * stride + np.subtract(kernel, 1) * dilation + 1
    size, inputs = full - low - high + per_axis(output_padding, rank), channels // groups
    y = np.zeros((len(x), *size, groups * outputs)) + (0 if bias is None else f64(bias))
    for pixel, tap in itertools.product(each(*x.shape[1:-1]), each(*kernel)):
        at = pixel * stride + tap * dilation - low
        if ((at >= 0) & (at < size)).all():
            for g in range(groups):
                mine = slice(g * inputs, (g + 1) * inputs)
                y[:, *at, g * outputs : (g + 1) * outputs] += (
                    x[:, *pixel, mine] @ weight[*tap, :, mine].T
                )
    return y


def convolve(x, weight, *, groups=1, padding=0, pad_value=0, **steps):
    x, weight, rank = f64(x), f64(weight), np.ndim(x) - 2
    stride, dilation = (np.array(per_axis(steps.get(k, 1), rank)) for k in ("stride", "dilation"))
    x = np.pad(x, [(0, 0), *pairs(padding, rank), (0, 0)], constant_values=pad_value)
    *kernel, inputs, features = weight.shape
    size = (x.shape[1:-1] - np.subtract(kernel, 1) * dilation - 1) // stride + 1
    y, outputs = np.zeros((len(x), *size, features)), features // groups
    for at, tap, g in itertools.product(each(*size), each(*kernel), range(groups)):
        pixel, mine = at * stride + tap * dilation, slice(g * outputs, (g + 1) * outputs)
        y[:, *at, mine] += x[:, *pixel, g * inputs : (g + 1) * inputs] @ weight[*tap, :, mine]
    return y


def conv(x, weight, bias=None, **options):
    return convolve(x, weight, **options) + (0 if bias is None else f64(bias))


def cubic(u, a):
    if u <= 1:
        return (a + 2) * u**3 - (a + 3) * u**2 + 1
    return a * (u**3 - 5 * u**2 + 8 * u - 4) if u < 2 else 0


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


def grid_sample(x, grid, *, method="linear", padding_mode="zeros", align_corners=False):
    x, grid = f64(x), f64(grid)
    sizes = np.array(x.shape[1:-1])
    low, span = (0, sizes - 1) if align_corners else (-0.5, sizes)

    def pad(p):
        if padding_mode == "reflection":
            turn = np.abs(p - low) % np.maximum(2 * span, 1)
            p = low + np.minimum(turn, 2 * span - turn)
        return p if padding_mode == "zeros" else np.clip(p, 0, sizes - 1)

    y = np.zeros((*grid.shape[:-1], x.shape[-1]))
    for at in each(*grid.shape[:-1]):
        p, image = low + (grid[at][::-1] + 1) / 2 * span, x[at[0]]
        if method != "cubic":
            y[at] = sample(image, np.round(pad(p)) if method == "nearest" else pad(p))
            continue
        for step in each(4, 4):
            pixel = np.floor(p) + step - 1
            y[at] += math.prod(cubic(u, -0.75) for u in abs(pixel - p)) * sample(image, pad(pixel))
    return y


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


def pack(flags, axis=-1):
    return np.packbits(flags, axis, bitorder="little")


def signs(bits, count, axis=-1):
    return 2.0 * np.unpackbits(np.asarray(bits), axis, count, bitorder="little") - 1


def binary_conv(x_bits, weight_bits, *, channels, groups=1, **options):
    x, weight = signs(x_bits, channels), signs(weight_bits, channels // groups, -2)
    return convolve(x, weight, groups=groups, **options)


def binarize(x, threshold, axis=-1):
    return np.moveaxis(pack(np.moveaxis(f64(x), axis, -1) > f64(threshold)), -1, axis)
