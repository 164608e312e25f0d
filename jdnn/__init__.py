"""Fast, differentiable vision operators for JAX."""

from jdnn import post_ops
from jdnn.layouts import Blocked, from_blocked, to_blocked
from jdnn.ops.affine_grid import affine_grid
from jdnn.ops.avg_pool import avg_pool
from jdnn.ops.bias_add import bias_add
from jdnn.ops.binarize import binarize, sign_ste, unpack_bits
from jdnn.ops.binary_conv import binary_conv
from jdnn.ops.box_iou import box_iou
from jdnn.ops.conv import conv
from jdnn.ops.conv_transpose import conv_transpose
from jdnn.ops.correlation import correlation
from jdnn.ops.default_implementation import default_implementation
from jdnn.ops.deform_attention import deform_attention
from jdnn.ops.deform_conv import deform_conv
from jdnn.ops.grid_sample import grid_sample
from jdnn.ops.max_pool import max_pool
from jdnn.ops.multiscale_roi_align import multiscale_roi_align
from jdnn.ops.nms import nms
from jdnn.ops.paste_masks import paste_masks
from jdnn.ops.resample import resample
from jdnn.ops.resize_image import resize_image
from jdnn.ops.roi_align import roi_align
from jdnn.ops.roi_pool import roi_pool
from jdnn.rewrite.accelerate import accelerate

__all__ = [
    "Blocked",
    "accelerate",
    "affine_grid",
    "avg_pool",
    "bias_add",
    "binarize",
    "binary_conv",
    "box_iou",
    "conv",
    "conv_transpose",
    "correlation",
    "default_implementation",
    "deform_attention",
    "deform_conv",
    "from_blocked",
    "grid_sample",
    "max_pool",
    "multiscale_roi_align",
    "nms",
    "paste_masks",
    "post_ops",
    "resample",
    "resize_image",
    "roi_align",
    "roi_pool",
    "sign_ste",
    "to_blocked",
    "unpack_bits",
]
