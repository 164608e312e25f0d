"""From coordinates to the taps that `core.taps` contracts. JAX differentiates all of this.

It is elementwise, with an array for each axis and each tap, so that a kernel can run it too. XLA's
CPU backend also vectorises poorly over a short last axis, and is slow to reduce over a tap axis.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jdnn.pallas.taps import OUTSIDE, Tap, Taps

# Any coordinate this far out has no neighbour in the map.
FAR_OUTSIDE = -4.0


def linear_taps(position: Array, size: Any) -> list[Tap]:
    """The two neighbours. The floor is held constant, so a whole pixel has its right-hand slope."""
    position = jnp.where((position >= -1) & (position < size), position, FAR_OUTSIDE)
    floor = jnp.floor(position)
    low, fraction = floor.astype(jnp.int32), position - floor
    return [(low, 1 - fraction), (low + 1, fraction)]


def any_nan(coordinates: Sequence[Array]) -> Array:
    return functools.reduce(jnp.logical_or, map(jnp.isnan, coordinates))


def combine(
    axes: Sequence[Sequence[Tap]],
    sizes: Sequence[Any],
    scale: Array,
    undefined: Array,
    first_row: Any = 0,
) -> Taps:
    """The weight, and the row in the flattened map, of every choice of one tap per axis.

    A tap outside the map has weight 0. An `undefined` sample reads nothing, and gives NaN.
    """
    taps = [(jnp.zeros(scale.shape, jnp.int32), scale, ~undefined)]
    for axis, size in zip(axes, sizes, strict=True):
        along = [(at, share.astype(scale.dtype), (at >= 0) & (at < size)) for at, share in axis]
        taps = [
            (row * size + at, weight * share, inside & also)
            for row, weight, inside in taps
            for at, share, also in along
        ]
    blank = jnp.where(undefined, jnp.nan, 0).astype(scale.dtype)
    outside = jnp.full(scale.shape, OUTSIDE)
    weights = [lax.select(inside, weight, blank) for _, weight, inside in taps]
    rows = [
        lax.select(inside, (first_row + row).astype(jnp.uint32), outside) for row, _, inside in taps
    ]
    return weights, rows
