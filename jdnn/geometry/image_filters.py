"""Which pixels `resize_image` reads along one axis, and with what weights: Pillow's rules.

Positions are float64 and are rounded at the same steps as Pillow's, since their last bit decides
the ties of "nearest" and "box". So are the weights and sums of integers wider than uint8, whose
results can lie on a half. Call everything here with x64 on.
"""

import functools
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.typing import Index, Shape, Shaped

Method = Literal["nearest", "box", "linear", "cubic", "lanczos"]

# How far each filter reaches from its centre, before it is stretched.
RADIUS = {"nearest": 0.5, "box": 0.5, "linear": 1.0, "cubic": 2.0, "lanczos": 3.0}
# The bits after the point in the weights of a uint8 image.
_FRACTION_BITS = 22


class FilterSpan(NamedTuple):
    """A target's filter, or those of many.

    It covers the crop's pixels from `low` up to `high`. Those of them that are on the canvas are
    the canvas's pixels from `first` up to `stop`. All four rise with the target.
    """

    centre: Array
    low: Array
    high: Array
    first: Array
    stop: Array


class CropAxis(NamedTuple):
    """A crop that starts at `origin` on a canvas of `sources` pixels. Arrays broadcast."""

    method: Method
    sources: int
    origin: Array
    length: Array
    step: Array  # The length over the number of targets.

    def centre(self, target: Array) -> Array:
        """For any method but "nearest"."""
        return _product(target.astype(np.float64) + 0.5, self.step)

    def next_nearest(self, previous: Array | None = None) -> Array:
        """The centres of "nearest": Pillow adds up its steps, and their rounding errors too."""
        return self.step / 2 if previous is None else previous + self.step

    def window(self, centre: Array) -> FilterSpan:
        if self.method == "nearest":
            low = jnp.minimum(centre.astype(np.int32), self.length - 1)
            high = low + 1
        else:
            reach = RADIUS[self.method] * jnp.maximum(self.step, 1)
            low = jnp.maximum((centre - reach + 0.5).astype(np.int32), 0)
            high = jnp.minimum((centre + reach + 0.5).astype(np.int32), self.length)
        first, stop = (jnp.clip(self.origin + edge, 0, self.sources) for edge in (low, high))
        return FilterSpan(centre, low, high, first, stop)

    def response(self, window: FilterSpan, pixel: Array) -> Array:
        """The filter at a pixel of the crop that is not below `low`."""
        squeeze = 1 / jnp.maximum(self.step, 1)
        signed = (pixel.astype(np.float64) - window.centre + 0.5) * squeeze
        return jnp.where(pixel < window.high, _filter(self.method, signed), 0)


def _product(a: Array | float, b: Array) -> Array:
    """The minimum changes nothing, but keeps the product from fusing into a sum unrounded."""
    return jnp.minimum(a * b, np.finfo(np.float64).max)


def add_in_order(total: Array, responses: Array) -> Array:
    """Adds up their first axis from its start, as Pillow does."""
    return functools.reduce(jnp.add, jnp.unstack(responses), total)


def whole(canvas: Shape) -> Array:
    """One crop, [1, 4], that serves every image when none is given."""
    return jnp.array([[0, 0, *canvas]], np.int32)


def readers(first: Array, stop: Array, sources: int) -> tuple[Array, Array]:
    """From each target's pixels, [N, targets], to the targets that read each pixel, likewise."""

    @jax.vmap
    def count_up_to_each_pixel(edges: Array) -> Array:
        pixels = lax.iota(np.int32, sources)
        return jnp.searchsorted(edges, pixels, side="right").astype(np.int32)

    return count_up_to_each_pixel(stop), count_up_to_each_pixel(first)


def _filter(method: Method, signed: Array) -> Array:
    u = jnp.abs(signed)
    match method:
        case "nearest":
            return jnp.ones_like(u)
        case "box":
            return ((signed > -0.5) & (signed <= 0.5)).astype(np.float64)
        case "linear":
            return jnp.where(u < 1, 1 - u, 0)
        case "cubic":
            # `geometry.cubic` has the same values, but rounds them at other steps.
            near = _product((_product(1.5, u) - 2.5) * u, u) + 1
            far = (_product(_product(u - 5, u) + 8, u) - 4) * -0.5
            return jnp.where(u < 1, near, jnp.where(u < 2, far, 0))
        case "lanczos":
            lobes = _sin_pi(u) * _sin_pi(u / 3) / (math.pi**2 / 3 * u * u)
            return jnp.where(u == 0, 1, jnp.where(u < 3, lobes, 0))


def _sin_pi(x: Array) -> Array:
    """sin(πx) by Taylor's series, as kernels have no sine. It is exactly 0 at whole numbers."""
    turns = jnp.floor(x + 0.5)
    angle = math.pi * jnp.where(turns.astype(np.int32) & 1 == 0, x - turns, turns - x)
    square, series = angle * angle, jnp.zeros_like(x)
    for k in reversed(range(11)):
        series = series * square + (-1) ** k / math.factorial(2 * k + 1)
    return angle * series


def sum_type(x: Shaped) -> np.dtype:
    """Fixed point for uint8, and float64 for the other integers."""
    if x.dtype.kind in "iu":
        return np.dtype(np.int32 if x.dtype == np.uint8 else np.float64)
    return accumulator_type(x)


def weighted(pixels: Array, weight: Array, dtype: np.dtype) -> Array:
    """A term of a sum over an image of this type. It has the weight's."""
    if dtype.kind in "iu" and weight.dtype.kind == "f":
        return _product(pixels.astype(weight.dtype), weight)
    return pixels.astype(weight.dtype) * weight


def normalised(value: Array, total: Array, sums: np.dtype) -> Array:
    """A response over its window's total, in the sums' type: fixed point if that is an integer."""
    weight = value / jnp.where(total == 0, 1, total)
    return (lax.round(weight * 2**_FRACTION_BITS) if sums.kind == "i" else weight).astype(sums)


def finished(total: Array, dtype: np.dtype) -> Array:
    """A pass's sums, rounded and clipped if the pixels are integers. Halves go away from 0."""
    if dtype.kind not in "iu":
        return total
    if total.dtype.kind == "i":
        rounded = total + (1 << _FRACTION_BITS - 1) >> _FRACTION_BITS
        return lax.clamp(np.int32(0), rounded, np.int32(255))
    limits = np.iinfo(dtype)
    # The largest whole float64 in the range, which for 64 bits is short of its top.
    top = np.floor(np.nextafter(float(limits.max + 1), 0))
    return lax.clamp(np.float64(limits.min), lax.round(total), top)


def is_height_first(
    method: Method, width_first: bool, x: Shaped, size: Shape, crop: Array | None
) -> Array | bool:
    """The order of the passes over x [N, blocks, H, W, block], for each image or for all.

    It matters only where a pass rounds, and is then Pillow 13's. Elsewhere it is the cheaper.
    """
    canvas = x.shape[2:4]
    is_symbolic = any(map(jax.export.is_symbolic_dim, canvas))
    if x.dtype.kind not in "iu" or method == "nearest":
        return is_symbolic or canvas[0] >= size[0]
    crop = whole(canvas) if crop is None and is_symbolic else crop
    lengths: tuple[Index, ...] = canvas if crop is None else (crop[:, 2], crop[:, 3])
    rows, columns = (length - wanted for length, wanted in zip(lengths, size, strict=True))
    return not width_first and (rows > 0) & (rows > 2 * columns)
