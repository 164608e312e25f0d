"""From coordinates to the taps that `core.taps` contracts. JAX differentiates all of this.

It is elementwise, with an array for each axis and each tap, so that a kernel can run it too. XLA's
CPU backend also vectorises poorly over a short last axis, and is slow to reduce over a tap axis.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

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
    rows, weights = [], []
    for taps in itertools.product(*axes):
        row, weight, inside = jnp.int32(0), scale, ~undefined
        for (pixel, share), size in zip(taps, sizes, strict=True):
            row, weight = row * size + pixel, weight * share.astype(scale.dtype)
            inside &= (pixel >= 0) & (pixel < size)
        rows.append(jnp.where(inside, (first_row + row).astype(jnp.uint32), OUTSIDE))
        weights.append(jnp.where(undefined, jnp.nan, jnp.where(inside, weight, 0)))
    return weights, rows
