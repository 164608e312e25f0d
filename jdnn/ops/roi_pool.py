"""ROI pooling: the maximum over whole pixels, or one bilinear sample per output."""

from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jdnn import checks
from jdnn.geometry.division import divide
from jdnn.geometry.options import RoiMaxOptions, RoiSumOptions
from jdnn.geometry.roi_bins import SampleRun, read_boxes
from jdnn.geometry.window import PerAxis
from jdnn.layouts import Blocked, Tensor
from jdnn.ops._jit import ARRAY, IN_PLACE, operator
from jdnn.ops._roi import BOXES, largest, read_arguments, sum_samples, warn_of_coarse_corners
from jdnn.typing import Implementation, Layout

# Corners are clamped to this, so that a box's length fits in 32 bits.
_FARTHEST_PIXEL = 2**29
_METHODS = "max", "bilinear"


def _warn(*, method: object = "max", spatial_scale: object = 1.0, **arguments: object) -> None:
    is_scaled = checks.method(method, _METHODS) == "max"
    warn_of_coarse_corners(spatial_scale=spatial_scale if is_scaled else 1.0, **arguments)


@operator(x=IN_PLACE, rois=BOXES, spatial_scale=ARRAY, batch_like="rois", warn=_warn)
def roi_pool(
    x: Tensor,
    rois: Tensor | Sequence[Tensor],
    output_size: PerAxis,
    *,
    method: Literal["max", "bilinear", "linear"] = "max",
    spatial_scale: float | Array = 1.0,
    bin_edges: Literal["exact", "float32"] = "exact",
    end_marker: bool = False,
    layout: Layout = "channels_last",
    implementation: Implementation = None,
) -> Array | Blocked:
    """Pools each box to a fixed size, as OpenVINO's ROIPooling and `torchvision.ops.roi_pool`.

    "max": along each axis a box covers the L pixels from a = round(c1·spatial_scale) to
    round(c2·spatial_scale) inclusive, and at least one. Bin k of P covers

        [a + floor(k·L/P), a + ceil((k + 1)·L/P))

    cut to the map. It gives its maximum, NaN if it holds one, or 0 if it is empty. The gradient
    goes to the first maximum in row-major order.

    "bilinear": corners are fractions of the map, and `spatial_scale` is ignored. On an axis of n
    pixels, output k samples (c1 + k·(c2 - c1)/(P - 1))·(n - 1), or the box's centre if P is 1.
    A sample outside [0, n - 1] gives 0. Gradients reach the corners too.

    Args:
      x: `[N, H, W, C]`.
      rois: `[R, 5]`: image index, x1, y1, x2, y2. A box whose index is outside [0, N) is
        padding, with zero output and gradient. Any other box with a NaN corner gives NaN.
        Or, as in torchvision, a list with a `[K, 4]` array of corners for each image.
      output_size: The number of bins: one integer, or (PH, PW).
      method: "max" or "bilinear", which is also called "linear".
      spatial_scale: The size of x relative to the image that the boxes refer to.
      bin_edges: "exact" works out the edges in integers, as OpenVINO. "float32" rounds L/P first,
        as torchvision and ONNX, which can end a bin one pixel late.
      end_marker: Whether the first index of -1 makes all later boxes padding too, as in OpenVINO.
      layout: "channels_last", or "channels_first" for PyTorch's tensors.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[R, PH, PW, C]`, of x's type. Integers become float32, which is exact only up to 2^24.

    Example:
      >>> x = jnp.arange(16.0).reshape(1, 4, 4, 1)
      >>> jdnn.roi_pool(x, jnp.array([[0, 0, 0, 3, 3]]), 2).ravel().tolist()
      [5.0, 7.0, 13.0, 15.0]
    """
    kind = checks.method(method, _METHODS)
    checks.choice("bin_edges", bin_edges, ("exact", "float32"))
    checks.flag("end_marker", end_marker)
    x, storage, rois, bins, scale = read_arguments(
        x, rois, output_size, spatial_scale, layout, (2,)
    )
    boxes = read_boxes(rois, scale if kind == "max" else 1, x.shape[0], end_marker=end_marker)
    axes = zip(boxes.ends, bins, x.shape[2:4], strict=True)
    if kind == "bilinear":
        runs = [_points(*axis) for axis in axes]
        y = sum_samples(x, boxes, runs, [1, 1], RoiSumOptions(max_samples=1), implementation)
    else:
        runs = [_windows(*axis, bin_edges) for axis in axes]
        filled = [run.length > 0 for run in runs]
        options = RoiMaxOptions(max_samples=None, interpolated=False)
        y = largest(x, boxes, runs, filled, options, implementation)
    return storage.restore(y)


def _windows(ends: Array, bins: int, size: int, bin_edges: str) -> SampleRun:
    """The pixels of each bin along one axis."""
    clamped = jnp.clip(lax.stop_gradient(ends), -_FARTHEST_PIXEL, _FARTHEST_PIXEL)
    start, end = lax.round(clamped, lax.RoundingMethod.AWAY_FROM_ZERO).astype(jnp.int32)
    length, k = jnp.maximum(end - start + 1, 1), jnp.arange(bins + 1, dtype=jnp.int32)[None]
    if bin_edges == "exact":
        whole, spare = jnp.divmod(length, bins)
        floor, ceil = k * whole + k * spare // bins, k * whole - (-k * spare // bins)
    else:
        edges = k.astype(jnp.float32) * divide(length.astype(jnp.float32), bins)
        floor, ceil = jnp.floor(edges).astype(jnp.int32), jnp.ceil(edges).astype(jnp.int32)
    low, high = (jnp.clip(start + edge, 0, size) for edge in (floor[:, :-1], ceil[:, 1:]))
    return SampleRun(low.astype(ends.dtype), jnp.ones_like(ends[0]), high - low)


def _points(ends: Array, bins: int, size: int) -> SampleRun:
    """The one sample of each output along one axis. The last is pinned to the box's end."""
    (start, end), k = ends, jnp.arange(bins, dtype=ends.dtype)[None]
    if bins == 1:
        position = 0.5 * (start + end) * (size - 1)
    else:
        position = start * (size - 1) + k * divide((end - start) * (size - 1), bins - 1)
        position = jnp.where(k == bins - 1, end * (size - 1), position)
    inside = (position >= 0) & (position <= size - 1)
    return SampleRun(position, jnp.zeros_like(start), inside.astype(jnp.int32))
