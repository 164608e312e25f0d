"""The ROI operators."""

import itertools
import math
from fractions import Fraction

import numpy as np

from tests.reference.common import each, f64, per_axis, sample
from tests.reference.instances import to_corners


def _each_bin(x, rois, output_size, value):
    """`value(image, axes)`, where an axis is (c1, c2, bin, bins, size)."""
    x, rois, bins = f64(x), f64(rois), per_axis(output_size, np.ndim(x) - 2)
    y = np.zeros((len(rois), *bins, x.shape[-1]))
    for r, *at in each(*y.shape[:-1]):
        index, ends = np.round(rois[r, 0]), rois[r, 1:].reshape(2, -1)[:, ::-1]
        if 0 <= index < len(x):
            y[r, *at] = value(x[int(index)], list(zip(*ends, at, bins, x.shape[1:-1], strict=True)))
    return y


def _align_rotated(x, rois, output_size, scale, sampling_ratio, aligned):
    x, bins = f64(x), per_axis(output_size, 2)
    y = np.zeros((len(rois), *bins, x.shape[-1]))
    for r, *at in each(*y.shape[:-1]):
        index, cx, cy, width, height, degrees = f64(rois)[r]
        if not 0 <= round(index) < len(x):
            continue
        offsets = []
        for side, k, count in zip((height * scale, width * scale), at, bins, strict=True):
            side = side if aligned else max(side, 1)
            g = sampling_ratio if sampling_ratio > 0 else math.ceil(side / count)
            offsets.append([side * ((k + (t + 0.5) / g) / count - 0.5) for t in range(g)])
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        for v, u in itertools.product(*offsets):
            point = np.array([cy * scale + v * cos - u * sin, cx * scale + v * sin + u * cos])
            point, sizes = point - 0.5 * aligned, np.array(x.shape[1:3])
            if ((point >= -1) & (point <= sizes)).all():
                value = sample(x[round(index)], point.clip(0, sizes - 1))
                y[r, *at] += value / math.prod(map(len, offsets))
    return y


def roi_align(
    x,
    rois,
    output_size,
    *,
    spatial_scale=1.0,
    sampling_ratio=-1,
    aligned=False,
    reduce="mean",
    fmt="xyxy",
):
    if fmt == "cxcywhr":
        return _align_rotated(x, rois, output_size, spatial_scale, sampling_ratio, aligned)
    rois = np.c_[f64(rois)[:, 0], to_corners(f64(rois)[:, 1:], fmt)]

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
        area = math.prod(box[3:5] - box[1:3] * (options.get("fmt", "xyxy") == "xyxy"))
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
