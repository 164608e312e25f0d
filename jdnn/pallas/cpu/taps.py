"""The three things that a kernel does with one sample's taps (see `core.taps`).

A sample is named by (image, point, group, position), and `start` is its first channel in x.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.loops import Index, each, each_block, fold_blocks, shifted, within
from jdnn.pallas.cpu.machine import Cpu

Sample = tuple[Index, Index, Index, Index]


def of_sample(ref: Any, sample: Sample) -> list[Array]:
    """A sample's rows or weights."""
    return [ref[sample[0], tap, *sample[1:]] for tap in range(ref.shape[1])]


def _read(x: Any, image: Index, row: Array, lanes: Any, live: Array, dtype: Any) -> Array:
    pixel = x[image, row, lanes].astype(dtype)
    return lax.select(lax.broadcast(live, pixel.shape), pixel, lax.full_like(pixel, 0))


def interpolator(x: Any, rows: Any, weight: Any, sample: Sample) -> Callable[[Any], Array]:
    """Loads the taps once, and returns the function from channels to the sample's values."""
    taps = [
        (row, scale, (row < x.shape[1]) & (scale != 0))
        for row, scale in zip(of_sample(rows, sample), of_sample(weight, sample), strict=True)
    ]

    def interpolate(lanes: Any) -> Array:
        parts = [_read(x, sample[0], row, lanes, live, w.dtype) * w for row, w, live in taps]
        return sum(parts[1:], parts[0])

    return interpolate


def scatter(
    cpu: Cpu,
    x: Any,
    rows: Any,
    weight: Any,
    sample: Sample,
    band: tuple[Index, Index],
    channels: tuple[int, Index],
    value: Callable[[Any], Array],
) -> None:
    """Adds the sample's cotangent to those of its rows that are in the band."""
    image, (count, start) = sample[0], channels

    @each(rows.shape[1])
    def _(tap: Index) -> None:
        row, scale = (ref[image, tap, *sample[1:]] for ref in (rows, weight))

        @pl.when(within(row, *band) & (scale != 0))
        def _() -> None:
            @each_block(count, cpu.width(x.dtype))
            def _(lanes: Any) -> None:
                x[image, row, shifted(lanes, start)] += scale * value(lanes)


def dots(
    cpu: Cpu,
    x: Any,
    rows: Any,
    sample: Sample,
    channels: tuple[int, Index],
    value: Callable[[Any], Array],
    dtype: Any,
) -> list[Array]:
    """The product of the sample's cotangent with each of its rows."""
    (count, start), sample_rows = channels, of_sample(rows, sample)
    width = min(cpu.width(dtype, len(sample_rows)), count)
    whole = count // width * width

    def products(lanes: Any) -> list[Array]:
        cotangent, at = value(lanes), shifted(lanes, start)
        return [x[sample[0], row, at].astype(dtype) * cotangent for row in sample_rows]

    def step(lanes: Any, sums: list[Array]) -> list[Array]:
        return [total + part for total, part in zip(sums, products(lanes), strict=True)]

    zeros = [jnp.zeros(width, dtype)] * len(sample_rows)
    totals = [vector.sum() for vector in fold_blocks(whole, width, step, zeros)]
    if whole < count:
        tails = products(pl.ds(whole, count - whole))
        totals = [total + tail.sum() for total, tail in zip(totals, tails, strict=True)]
    return [jnp.where(row < x.shape[1], t, 0) for row, t in zip(sample_rows, totals, strict=True)]
