"""Every operator as plain float64 loops, written from its definition. Arrays are channels-last."""

from tests.reference.common import cubic, each, f64, pairs, per_axis, sample
from tests.reference.convolution import (
    binarize,
    binary_conv,
    conv,
    conv_transpose,
    convolve,
    deform_conv,
    pack,
    signs,
)
from tests.reference.correlation import correlation
from tests.reference.instances import box_iou, crowd, nms, paste_masks, rotated_crowd
from tests.reference.pooling import avg_pool, avg_pool_gradient, max_pool, max_pool_gradient
from tests.reference.resampling import area_matrix, resample, resize_image
from tests.reference.roi import multiscale_roi_align, roi_align, roi_pool
from tests.reference.sampling import affine_grid, deform_attention, grid_sample, nearest_attention

__all__ = [
    "affine_grid",
    "area_matrix",
    "avg_pool",
    "avg_pool_gradient",
    "binarize",
    "binary_conv",
    "box_iou",
    "conv",
    "conv_transpose",
    "convolve",
    "correlation",
    "crowd",
    "cubic",
    "deform_attention",
    "deform_conv",
    "each",
    "f64",
    "grid_sample",
    "max_pool",
    "max_pool_gradient",
    "multiscale_roi_align",
    "nearest_attention",
    "nms",
    "pack",
    "pairs",
    "paste_masks",
    "per_axis",
    "resample",
    "resize_image",
    "roi_align",
    "roi_pool",
    "rotated_crowd",
    "sample",
    "signs",
]
