"""ROI Align on pyramids and volumes, as plain float64 loops. Arrays are channels-last."""

import itertools
import math

import numpy as np

from tests.reference import each, f64, per_axis, roi_align, sample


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


def roi_align_3d(
    x, rois, output_size, *, spatial_scale=1.0, sampling_ratio=-1, aligned=False, reduce="mean"
):
    def positions(c1, c2, k, bins, size):
        start, extent = c1 * spatial_scale - 0.5 * aligned, (c2 - c1) * spatial_scale
        width = (extent if aligned else max(extent, 1)) / bins
        count = sampling_ratio if sampling_ratio > 0 else math.ceil(width)
        found = [start + (k + (t + 0.5) / count) * width for t in range(count)]
        return [min(max(p, 0), size - 1) if -1 <= p <= size else -9 for p in found]

    x, rois, bins = f64(x), f64(rois), per_axis(output_size, 3)
    y = np.zeros((len(rois), *bins, x.shape[-1]))
    for r, *at in each(*y.shape[:-1]):
        index, x1, y1, z1, x2, y2, z2 = rois[r]
        if 0 <= round(index) < len(x):
            axes = map(positions, (z1, y1, x1), (z2, y2, x2), at, bins, x.shape[1:])
            samples = [sample(x[round(index)], p) for p in itertools.product(*axes)]
            y[r, *at] = getattr(np, reduce)(samples, axis=0) if samples else 0
    return y
