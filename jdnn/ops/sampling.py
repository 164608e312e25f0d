"""From coordinates to the taps that `core.taps` contracts. JAX differentiates all of this.

Coordinates are flat, [N, M], and each tap is an array of its own until the end. XLA's CPU backend
vectorises poorly over a short last axis, and is thirty times slower to reduce over a tap axis.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jdnn.pallas.runs import OUTSIDE, Tap

# Any coordinate this far out has no neighbour in the map.
FAR_OUTSIDE = -4.0


def linear_taps(position: Array, size: Any) -> list[Tap]:
    """The two neighbours. The floor is held constant, so a whole pixel has its right-hand slope."""
    position = jnp.where((position >= -1) & (position < size), position, FAR_OUTSIDE)
    floor = jnp.floor(position)
    low, fraction = floor.astype(jnp.int32), position - floor
    return [(low, 1 - fraction), (low + 1, fraction)]


def combine(
    axes: Sequence[Sequence[Tap]],
    sizes: Sequence[Any],
    scale: Array,
    undefined: Array,
    first_row: Any = 0,
) -> tuple[Array, Array]:
    """The rows in the flattened map, and the weights, of every choice of one tap per axis.

    They are stacked after the batch axis. A tap outside the map has weight 0. An `undefined`
    sample reads nothing, and gives NaN.
    """
    rows, weights = [], []
    for taps in itertools.product(*axes):
        row, weight, inside = jnp.int32(0), scale, ~undefined
        for (pixel, share), size in zip(taps, sizes, strict=True):
            row, weight = row * size + pixel, weight * share.astype(scale.dtype)
            inside &= (pixel >= 0) & (pixel < size)
        rows.append(jnp.where(inside, (first_row + row).astype(jnp.uint32), OUTSIDE))
        weights.append(jnp.where(undefined, jnp.nan, jnp.where(inside, weight, 0)))
    return jnp.stack(rows, axis=1), jnp.stack(weights, axis=1)
