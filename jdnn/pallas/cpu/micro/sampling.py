"""What a kernel does with a sample's taps, forward and backward."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.geometry.taps import Tap
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.loops import dot, each, each_block, fold, shifted, within
from jdnn.typing import Index, Lanes, Refs

# A bilinear sample's taps are straight-line code.
UNROLL = 4


def add_up(
    pixel: Callable[[Array], Array],
    pixels: int,
    zeros: Array,
    shape: tuple[int, int],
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


def pull_back(
    cpu: Cpu,
    arrays: Refs,
    gradients: Refs,
    sample: tuple[Index, Index],
    band: tuple[Index, Index],
    channels: tuple[int, Index],
    cotangent: Callable[[Lanes], Array],
    started: Array | None,
) -> None:
    """For a sample's listed taps in the band, computes the `gradients` that are asked for.

    The sample is an image and a place in the lists of taps, and `channels` a count and a start. The
    gradient of "x" is added to. That of "weight" is stored, or added to if other channels have
    `started` it.
    """
    image, (count, start) = sample[0], channels

    @each(arrays["rows"].shape[1], unroll=UNROLL)
    def one_tap(tap: Index) -> None:
        at = image, tap, sample[1]
        row = arrays["rows"][at]

        @pl.when(within(row, *band))
        def in_band() -> None:
            if "weight" in gradients:
                x, result = arrays["x"], gradients["weight"]

                def product(lanes: Lanes) -> Array:
                    pixel = x[image, row, shifted(lanes, start)]
                    return pixel.astype(result.dtype) * cotangent(lanes)

                total = dot(count, cpu.vector_block(result.dtype, 2), product)
                result[at] = total if started is None else total + jnp.where(started, result[at], 0)
            if "x" in gradients:
                result, scale = gradients["x"], arrays["weight"][at]

                @pl.when(scale != 0)
                def scatter() -> None:
                    @each_block(count, cpu.vector_block(result.dtype))
                    def add_block(lanes: Lanes) -> None:
                        result[image, row, shifted(lanes, start)] += scale * cotangent(lanes)
