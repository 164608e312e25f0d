"""The arguments of the ROI operators, and the terms in which they describe their bins."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jdnn import checks
from jdnn.dtypes import sum_type
from jdnn.layouts import Layout
from jdnn.ops.axes import channels_last

# A bin's samples are counted in 32 bits, and there can be 4 to a pixel.
_PIXEL_LIMIT = 2**27


class Run(NamedTuple):
    """Along one axis, each bin samples at first + t·step for t < length. All are [R, P]."""

    first: Array
    step: Array
    length: Array


class Boxes(NamedTuple):
    """Boxes made safe: `image` is in range and `ends` finite. Only `live` boxes are sampled."""

    image: Array
    ends: Array  # [axis (y, x), end, R, 1]
    live: Array  # [R, 1]
    undefined: Array  # [R, 1]: a real box with a NaN corner


def parse(
    x: Array, rois: Array, output_size: Any, spatial_scale: Any, layout: Layout
) -> tuple[Array, Array, tuple[int, ...], Array]:
    """Checks the arguments. Returns x channels-last, and rois and scale as coordinates."""
    x, rois = channels_last("x", checks.real("x", x), layout, (2,)), checks.real("rois", rois)
    images, height, width, _ = x.shape
    checks.map_size("x", (height, width))
    checks.at_most("the number of pixels in an image of x", height * width, _PIXEL_LIMIT)
    checks.count("the number of pixels in x", images * height * width)
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ValueError(f"rois has shape {rois.shape}, but must be [R, 5]: image, x1, y1, x2, y2")
    bins = checks.integers("output_size", output_size, 2)
    checks.at_most("output_size", max(bins), 2**15)
    checks.count("the number of bins", rois.shape[0] * bins[0] * bins[1])
    scale = checks.real("spatial_scale", jnp.asarray(spatial_scale))
    if scale.ndim:
        raise ValueError(f"spatial_scale has shape {scale.shape}, but must be a scalar")
    dtype = sum_type(x, rois)
    return x, rois.astype(dtype), bins, scale.astype(dtype)


def read_boxes(rois: Array, scale: Any, images: int, *, end_marker: bool = False) -> Boxes:
    """Scales the corners. An infinite end becomes a huge one, far outside any map."""
    index, corners = rois[:, :1], rois[:, 1:]
    real = (index >= 0) & (index < jnp.asarray(images, index.dtype))
    if end_marker:
        real &= jnp.cumsum(index == -1, axis=0) == 0
    undefined = real & jnp.isnan(corners * scale).any(axis=1, keepdims=True)
    live, huge = real & ~undefined, 2.0**100
    corners = jnp.clip(jnp.where(live, corners, 0), -huge, huge)
    corners = jnp.clip(corners * jnp.where(live, scale, 0), -huge, huge)
    ends = corners.T.reshape(2, 2, -1, 1).swapaxes(0, 1)[::-1]
    return Boxes(jnp.where(live, index, 0)[:, 0].astype(jnp.int32), ends, live, undefined)


def divide(numerator: Array, denominator: Any) -> Array:
    """Correctly rounded. XLA would multiply by a reciprocal, which makes ceil(21 / 7) equal 4."""
    full = jnp.broadcast_to(jnp.asarray(denominator, numerator.dtype), numerator.shape)
    return numerator / lax.optimization_barrier(full)
