"""`forms.RESIZE_IMAGE` in XLA: a pass for each axis, which loops over the taps that the crops have.

Each tap's weights are worked out as the loop reaches it, so no table bounds a crop's size.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.geometry import image_filters as filters
from jdnn.geometry.image_filters import CropAxis, FilterSpan, Method
from jdnn.geometry.options import ResizeImageOptions
from jdnn.typing import Kernels, Result, Shape

# A step of a loop takes so many taps of the image, which XLA fuses, or of the filter alone.
_FUSED_TAPS, _SUMMED_TAPS = 4, 16


def _fold_taps(
    first: Array, stop: Array, width: int, step: Callable[[Array, Array], Array], total: Array
) -> Array:
    """Folds over blocks of pixels, [width, N, targets], until every target has reached its stop."""
    pixels = first + lax.broadcasted_iota(np.int32, (width, 1, 1), 0)
    blocks = lax.div((stop - first).max() + (width - 1), np.int32(width))
    return lax.fori_loop(np.int32(0), blocks, lambda k, t: step(pixels + k * width, t), total)


class _Filters(NamedTuple):
    """Those of one axis, as arrays [1, N, targets]. The first axis is for several taps."""

    axis: CropAxis
    window: FilterSpan
    totals: Array


def _filters(method: Method, canvas: Shape, size: Shape, crop: Array | None, k: int) -> _Filters:
    crop = filters.whole(canvas) if crop is None else crop
    origin, length = crop[None, :, k, None], crop[None, :, k + 2, None]
    # XLA would multiply by the reciprocal of a constant or a broadcast, and regroup constant sums.
    targets = jnp.full(length.shape, size[k], np.float64)
    extent, targets = lax.optimization_barrier((length.astype(np.float64), targets))
    axis = CropAxis(method, canvas[k], origin, length, extent / targets)
    if method == "nearest":
        _, centres = lax.scan(
            lambda at, _: (axis.next_nearest(at), at), axis.next_nearest(), length=size[k]
        )
        window = axis.window(centres[..., 0].transpose(1, 2, 0))
        return _Filters(axis, window, jnp.ones_like(window.centre))
    window = axis.window(axis.centre(lax.broadcasted_iota(np.int32, (1, 1, size[k]), 2)))

    def add(pixels: Array, total: Array) -> Array:
        return filters.add_in_order(total[0], axis.response(window, pixels))[None]

    zeros = jnp.zeros_like(window.centre)
    return _Filters(axis, window, _fold_taps(window.low, window.high, _SUMMED_TAPS, add, zeros))


def _along(table: Array, axis: int) -> Array:
    """[N, targets], to broadcast against [N, blocks, H, W, block]."""
    return jnp.expand_dims(table, [k for k in range(1, 5) if k != axis])


def _take(x: Array, pixels: Array, axis: int) -> Array:
    return jnp.take_along_axis(x, _along(pixels, axis), axis, mode="clip")


def _weighted_sum(
    x: Array, axis: int, first: Array, stop: Array, weigh: Callable[[Array], Array]
) -> Array:
    """Over each target's pixels. A weight of 0 hides a NaN."""
    sums = filters.sum_type(x)

    def add(pixels: Array, total: Array) -> Array:
        weights = jnp.where(pixels < stop, weigh(pixels), 0)
        for pixel, weight in zip(pixels, weights, strict=True):
            factor = _along(weight, axis)
            total += jnp.where(
                factor == 0, 0, filters.weighted(_take(x, pixel, axis), factor, x.dtype)
            )
        return total

    shape = *x.shape[:axis], first.shape[-1], *x.shape[axis + 1 :]
    return _fold_taps(first, stop, _FUSED_TAPS, add, jnp.zeros(shape, sums))


def _resize_axis(x: Array, k: int, its: _Filters) -> Array:
    (axis, window, totals), sums = its, filters.sum_type(x)
    if axis.method == "nearest":
        is_on_canvas = _along((window.first < window.stop)[0], k)
        return jnp.where(is_on_canvas, _take(x, window.first[0], k), 0)

    def weigh(pixels: Array) -> Array:
        responses = axis.response(window, pixels - axis.origin)
        each = lax.optimization_barrier(jnp.broadcast_to(totals, responses.shape))  # As above.
        return filters.normalised(responses, each, sums)

    y = filters.finished(_weighted_sum(x, k, window.first, window.stop, weigh), x.dtype)
    return y.astype(x.dtype) if x.dtype.kind in "iu" else y


def _transpose_axis(cotangent: Array, k: int, its: _Filters) -> Array:
    """Each pixel gathers from the targets that read it, so nothing scatters."""
    (axis, window, totals), sums = its, filters.sum_type(cotangent)
    pixels = lax.broadcasted_iota(np.int32, (1, 1, axis.sources), 2) - axis.origin

    def weigh(targets: Array) -> Array:
        pick = functools.partial(jnp.take_along_axis, indices=targets, axis=2, mode="clip")
        return filters.normalised(
            axis.response(jax.tree.map(pick, window), pixels), pick(totals), sums
        )

    first, stop = filters.readers(window.first[0], window.stop[0], axis.sources)
    return _weighted_sum(cotangent, k, first[None], stop[None], weigh)


@jax.enable_x64(True)
def _forward(
    options: ResizeImageOptions, result: Result, *, x: Array, crop: Array | None = None
) -> Array:
    canvas, size = x.shape[2:4], result.shape[2:4]
    by_axis = [_filters(options.method, canvas, size, crop, k) for k in (0, 1)]

    def in_order(axes: Sequence[int]) -> Array:
        y = x
        for k in axes:
            y = _resize_axis(y, k + 2, by_axis[k])
        return y

    def if_any(images: Array, axes: Sequence[int]) -> Array:
        return lax.cond(images.any(), lambda: in_order(axes), lambda: jnp.zeros_like(result))

    height_first = filters.is_height_first(options.method, options.width_first, x, size, crop)
    if isinstance(height_first, bool):
        return in_order((0, 1) if height_first else (1, 0))
    both = if_any(height_first, (0, 1)), if_any(~height_first, (1, 0))
    return jnp.where(jnp.expand_dims(height_first, range(1, 5)), *both)


@jax.enable_x64(True)
def _backward(
    options: ResizeImageOptions, result: Result, *, out: Array, crop: Array | None = None
) -> Array:
    canvas, size = result.shape[2:4], out.shape[2:4]
    for k in (1, 0):
        out = _transpose_axis(out, k + 2, _filters(options.method, canvas, size, crop, k))
    return out


KERNELS: Kernels = {"out": _forward, "x": _backward}
