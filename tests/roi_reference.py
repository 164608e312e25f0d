"""ROI Align on pyramids and volumes, as plain float64 loops. Arrays are channels-last."""

import math

import numpy as np

from tests.reference import f64, per_axis, roi_align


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
