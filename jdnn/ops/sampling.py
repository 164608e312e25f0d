"""From coordinates to the taps that `core.taps` contracts. JAX differentiates all of this."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

# Any coordinate this far out has no neighbour in the map.
FAR_OUTSIDE = -4.0


class AxisTaps(NamedTuple):
    """The pixels along one axis that each of [N, M] samples reads, and their weights: [N, T, M]."""

    pixels: Array
    weights: Array


def linear_taps(position: Array, size: int) -> AxisTaps:
    """The two neighbours. The floor is held constant, so a whole pixel has its right-hand slope."""
    position = jnp.where((position >= -1) & (position < size), position, FAR_OUTSIDE)[:, None]
    floor, side = jnp.floor(position), jnp.arange(2, dtype=jnp.int32)[None, :, None]
    fraction = position - floor
    return AxisTaps(floor.astype(jnp.int32) + side, jnp.where(side == 1, fraction, 1 - fraction))


def combine(
    axes: Sequence[AxisTaps], sizes: Sequence[int], scale: Array, undefined: Array
) -> tuple[Array, Array]:
    """The rows in the flattened map, and the weights, of every choice of one tap per axis.

    A tap outside the map has weight 0. An `undefined` sample reads nothing, and gives NaN.
    """
    (images, samples), rank = scale.shape, len(axes)

    def on_axes(array: Array, *taken: int) -> Array:
        return jnp.expand_dims(array, [1 + k for k in range(rank) if k not in taken])

    rows, weights, inside = jnp.int32(0), on_axes(scale), ~on_axes(undefined)
    for axis, (taps, size) in enumerate(zip(axes, sizes, strict=True)):
        pixels = on_axes(taps.pixels, axis)
        rows = rows * size + pixels
        weights *= on_axes(taps.weights, axis).astype(scale.dtype)
        inside &= (pixels >= 0) & (pixels < size)
    rows = jnp.where(inside, rows, 2**31 - 1).astype(jnp.uint32)
    weights = jnp.where(on_axes(undefined), jnp.nan, jnp.where(inside, weights, 0))
    shape = images, math.prod(rows.shape[1:-1]), samples
    return rows.reshape(shape), weights.reshape(shape)
