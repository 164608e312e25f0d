"""ROI Align."""

import math
from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jdnn import checks
from jdnn.geometry.options import RoiMaxOptions, RoiSumOptions
from jdnn.geometry.roi_align import aligned_runs
from jdnn.geometry.roi_bins import longest_run, read_boxes
from jdnn.geometry.window import PerAxis
from jdnn.layouts import Blocked, Tensor
from jdnn.ops._corners import ROTATED, read_format
from jdnn.ops._jit import ARRAY, IN_PLACE, operator
from jdnn.ops._roi import (
    BOXES,
    largest,
    read_arguments,
    read_sampling,
    sum_samples,
    warn_of_coarse_corners,
)
from jdnn.ops._rotated_roi import align_rotated, read_rotated_boxes
from jdnn.typing import BoxFormat, Implementation, Layout


@operator(
    x=IN_PLACE, rois=BOXES, spatial_scale=ARRAY, batch_like="rois", warn=warn_of_coarse_corners
)
def roi_align(
    x: Tensor,
    rois: Tensor | Sequence[Tensor],
    output_size: PerAxis,
    *,
    spatial_scale: float | Array = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    reduce: Literal["mean", "max"] = "mean",
    fmt: BoxFormat = "xyxy",
    layout: Layout = "channels_last",
    implementation: Implementation = None,
) -> Array | Blocked:
    """Averages bilinear samples over each bin of each box, as `torchvision.ops.roi_align`.

    Along an axis of n pixels, a box's ends are u = c·spatial_scale, less 0.5 if `aligned`. It is
    cut into P bins of size z, and sample t of the g in bin k lies at

        p = u1 + k·z + (t + 0.5)·z/g

    A sample counts as 0 unless -1 <= p <= n on every axis; p is then clamped to [0, n - 1].
    Gradients reach x, the corners and the scale. Sums are at least float32, so integers are exact
    only up to 2^24. A volume is pooled in the same way, with trilinear samples.

    A rotated box's samples are turned about its centre, and its angle has a gradient too. With
    `aligned` that is Detectron2's `ROIAlignRotated`. Without, a side under a pixel grows to one
    about the centre.

    Args:
      x: `[N, H, W, C]`, or a volume `[N, D, H, W, C]`.
      rois: `[R, 5]`: image index, x1, y1, x2, y2. A box whose index is outside [0, N) is
        padding, with zero output and gradient. Any other box with a NaN corner gives NaN.
        Or, as in torchvision, a list with a `[K, 4]` array of corners for each image.
        A volume's boxes are `[R, 7]`: image index, x1, y1, z1, x2, y2, z2, with z along D.
        Rotated boxes are `[R, 6]`: image index, cx, cy, w, h, degrees.
      output_size: The number of bins: one integer, (PH, PW) or (PD, PH, PW).
      spatial_scale: The size of x relative to the image that the boxes refer to.
      sampling_ratio: g. If it is not positive, g = ceil(z) for each box and axis, with no cap.
      aligned: Whether pixel centres are at half-integers. If not, a box spans at least a pixel.
      reduce: "mean", or "max" for the largest sample, as in mmcv. Rotated boxes take "mean".
      fmt: "xyxy", or in 2-D "xywh", "cxcywh", or "cxcywhr" for rotated boxes, as in `box_iou`.
      layout: "channels_last", or "channels_first" for PyTorch's tensors.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[R, PH, PW, C]` or `[R, PD, PH, PW, C]`, of x's type. Integers become float32.

    Example:
      >>> x = jnp.arange(16.0).reshape(1, 4, 4, 1)
      >>> jdnn.roi_align(x, jnp.array([[0, 0, 0, 4, 4]]), 2, aligned=True).ravel().tolist()
      [2.5, 4.5, 10.5, 12.5]
    """
    checks.choice("reduce", reduce, ("mean", "max"))
    max_samples, fmt = read_sampling(sampling_ratio, aligned), read_format(fmt)
    x, storage, rois, bins, scale = read_arguments(
        x, rois, output_size, spatial_scale, layout, (2, 3), fmt
    )
    if fmt == ROTATED:
        if reduce != "mean":
            raise ValueError(f'reduce is "{reduce}", but must be "mean" when fmt is "{fmt}"')
        boxes, degrees = read_rotated_boxes(rois, scale, x.shape[0]), rois[:, 5:]
        level = jnp.zeros_like(degrees, jnp.int32)
        y = align_rotated([x], level, boxes, degrees, bins, max_samples, aligned, implementation)
        return storage.restore(y)
    most = math.prod(longest_run(size, max_samples) for size in x.shape[2:-1])
    checks.count("the number of samples that x and sampling_ratio allow a bin", most)
    boxes = read_boxes(rois, scale, x.shape[0])
    runs, per_bin = aligned_runs(boxes, bins, x.shape[2:-1], max_samples, aligned)
    if reduce == "mean":
        scales = [1 / g for g in per_bin]
        y = sum_samples(x, boxes, runs, scales, RoiSumOptions(max_samples), implementation)
    else:
        whole = [run.length == g for run, g in zip(runs, per_bin, strict=True)]
        options = RoiMaxOptions(max_samples, interpolated=True)
        y = largest(x, boxes, runs, whole, options, implementation)
    return storage.restore(y)
