"""Adds up a sample's taps, with lanes along the channels."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jdnn.geometry.taps import Tap
from jdnn.pallas.loops import fold
from jdnn.typing import Index

# A bilinear sample's taps are straight-line code.
UNROLL = 4


def add_up(
    pixel: Callable[[Array], Array],
    pixels: int,
    zeros: Array,
    shape: tuple[Index, int],
    tap: Callable[[Index, Index], Tap],
) -> Array:
    """The sum of some samples. `shape` counts them and their taps; `tap(k, t)` is a row and weight.

    `pixel(row)` loads the channels to be summed, as many as there are `zeros`, from a map of so
    many `pixels`. Taps are added untested, since a dead one adds 0 unless its pixel is not finite.
    Only a sum that comes out as NaN is taken again without them.
    """
    samples, taps = shape

    def term(row: Array, weight: Array) -> Array:
        return pixel(row).astype(zeros.dtype) * weight

    def add_all(k: Index, total: Array) -> Array:
        return total + functools.reduce(jnp.add, (term(*tap(k, t)) for t in range(taps)))

    def add_live(k: Index, total: Array) -> Array:
        def add(t: Index, total: Array) -> Array:
            row, weight = tap(k, t)
            live = (row < pixels) & (weight != 0) | jnp.isnan(weight)
            return lax.cond(live, lambda: total + term(row, weight), lambda: total)

        return fold(taps, add, total)

    untested = fold(samples, add_all, zeros)
    spoiled = jnp.isnan(untested).any()
    return lax.cond(spoiled, lambda: fold(samples, add_live, zeros), lambda: untested)
