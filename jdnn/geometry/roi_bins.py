"""Boxes, their bins, and runs: the evenly spaced samples that a bin takes along one axis.

A run is (first, step, count), with step >= 0. Positions are clamped to the map: an operator
leaves out of the run any sample that its border rule rejects.

A sample is piecewise linear in its position, so three `terms` per run carry its derivatives of
every order: a scale, and the scaled tangents of `first` and of `step`, whose values are 0.

A volume is read as a tall image, its slices one below the other, and so are a box's bins. A "row"
of either counts through all the slices.

These rules take scalars or arrays, and serve the kernels and the XLA forms alike.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import jax.numpy as jnp
from jax import Array, lax

from jdnn.geometry.taps import Tap
from jdnn.typing import Index, Shape

# A run's first, step and count, or its three terms, as scalars or as arrays that broadcast.
Triple = Sequence[Array] | Array
Size = TypeVar("Size", bound=Index)


class SampleRun(NamedTuple):
    """Along one axis, each bin samples at first + t·step for t < length. All are [R, P]."""

    first: Array
    step: Array
    length: Array


class Boxes(NamedTuple):
    """Boxes made safe: `image` is in range and `ends` finite. Only `live` boxes are sampled."""

    image: Array
    ends: Array  # [axis (z, y, x), end, R, 1]
    live: Array  # [R, 1]
    undefined: Array  # [R, 1]: a real box with a NaN corner


def axis_names(rank: int) -> str:
    """The letters that end the names of each axis's runs and terms."""
    return "zyx"[-rank:]


def rows_and_columns(shape: Shape) -> tuple[int, int]:
    """Of a map that is [B, N or R, blocks, spatial..., block]."""
    return math.prod(shape[3:-2]), shape[-2]


def read_boxes(rois: Array, scale: Array | int, images: int, *, end_marker: bool = False) -> Boxes:
    """Scales the corners. An infinite end becomes a huge one, far outside any map."""
    index, corners = rois[:, :1], rois[:, 1:]
    real = (index >= 0) & (index < jnp.asarray(images, index.dtype))
    if end_marker:
        real &= jnp.cumsum(index == -1, axis=0) == 0
    undefined = real & jnp.isnan(corners * scale).any(axis=1, keepdims=True)
    live, huge = real & ~undefined, 2.0**100
    corners = jnp.clip(jnp.where(live, corners, 0), -huge, huge)
    corners = jnp.clip(corners * jnp.where(live, scale, 0), -huge, huge)
    ends = corners.T.reshape(2, corners.shape[1] // 2, rois.shape[0], 1).swapaxes(0, 1)[::-1]
    return Boxes(jnp.where(live, index, 0)[:, 0].astype(jnp.int32), ends, live, undefined)


def neighbours(run: Triple, terms: Triple, t: Index, size: Index) -> tuple[Tap, Tap]:
    """The (pixel, weight) pairs on either side of sample `t`."""
    scale, first_tangent, step_tangent = terms
    dtype = jnp.result_type(scale)
    position = run[0] + lax.convert_element_type(t, run[1].dtype) * run[1]
    last = lax.convert_element_type(size - 1, position.dtype)
    sloped = (position >= 0) & (position < last)
    position = jnp.where(sloped, position, (position > 0).astype(position.dtype) * last)
    floor = lax.floor(position)
    tangent = jnp.where(
        sloped, first_tangent + lax.convert_element_type(t, dtype) * step_tangent, 0
    )
    upper = scale * (position - floor).astype(dtype) + tangent
    low = floor.astype(jnp.int32)
    return (low, scale - upper), (jnp.minimum(low + 1, size - 1), upper)


def down_and_across(axes: Sequence[Sequence[Tap]], sizes: Sequence[Index]) -> list[Sequence[Tap]]:
    """From the taps along each axis to those of rows and of columns."""
    if len(axes) == 2:
        return list(axes)
    deep, down, across = axes
    return [[(z * sizes[1] + y, front * top) for z, front in deep for y, top in down], across]


def along_axis(values: Array, axis: int, rank: int, start: int) -> Array:
    """Lets values for the bins of one axis, which are along `start`, broadcast over all bins."""
    return jnp.expand_dims(values, [start + k for k in range(rank) if k != axis])


def bilinear(read: Callable[..., Array], down: Sequence[Tap], across: Sequence[Tap]) -> Array:
    """Blends `read(row, column)` over the taps of both axes."""
    parts = [read(y, x) * (weight_y * weight_x) for y, weight_y in down for x, weight_x in across]
    return sum(parts[1:], parts[0])


def empty_sum(*scales: Array) -> Array:
    """What a bin's sum starts from: 0, or NaN if the scale along an axis is."""
    scale = functools.reduce(jnp.multiply, scales)
    return jnp.where(jnp.isnan(scale), scale, 0)


def unit_terms(one: Array) -> list[list[Array]]:
    """Each term's gradient is the sum taken with that term at 1 and the other two at 0."""
    return [[one * float(k == term) for k in range(3)] for term in range(3)]


def has_slope(taps: Sequence[Tap]) -> Array:
    """A clamped sample has none, even on a pixel that is not finite."""
    return functools.reduce(jnp.logical_or, (weight != 0 for _, weight in taps))


def longest_run(size: Size, max_samples: int | None) -> Size | int:
    """The most samples in a run. Adaptive ones are over half a pixel apart."""
    return max_samples or cast(Size, 2 * size + 3)
