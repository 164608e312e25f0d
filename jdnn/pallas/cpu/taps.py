"""What `deform` does with one sample's listed taps, forward and backward (see `core.taps`).

A sample is named by its image and its place in the plan.
"""

from collections.abc import Callable
from functools import reduce
from operator import add, and_
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.machine import Cpu
from jdnn.pallas.loops import Index, dot, each, each_block, fold, shifted, within

Sample = tuple[Index, Index]
Values = Callable[[Any], Array]
Result = TypeVar("Result")


def of_sample(ref: Any, sample: Sample) -> list[Array]:
    """A sample's rows or weights."""
    return [ref[sample[0], tap, sample[1]] for tap in range(ref.shape[1])]


def interpolate(arrays: Any, sample: Sample, use: Callable[[Values], Result]) -> Result:
    """Calls `use` with the function from channels to the sample's values.

    Most samples have every tap live, and take straight-line code. The rest test each tap.
    """
    x, rows, weight = arrays["x"], arrays["rows"], arrays["weight"]
    image, dtype = sample[0], weight.dtype
    taps = list(zip(of_sample(rows, sample), of_sample(weight, sample), strict=True))

    def live(row: Array, scale: Array) -> Array:
        return (row < x.shape[1]) & (scale != 0)

    def all_taps(lanes: Any) -> Array:
        return reduce(add, (x[image, row, lanes].astype(dtype) * scale for row, scale in taps))

    def live_taps(lanes: Any) -> Array:
        def add_tap(tap: Index, total: Array) -> Array:
            row, scale = (ref[image, tap, sample[1]] for ref in (rows, weight))
            return lax.cond(
                live(row, scale) | (scale != scale),
                lambda: total + x[image, row, lanes].astype(dtype) * scale,
                lambda: total,
            )

        return fold(len(taps), add_tap, jnp.zeros(lanes.size, dtype))

    plain = reduce(and_, (live(*tap) for tap in taps))
    return lax.cond(plain, lambda: use(all_taps), lambda: use(live_taps))


def pull_back(
    cpu: Cpu,
    arrays: Any,
    gradients: Any,
    sample: Sample,
    band: tuple[Index, Index],
    channels: tuple[int, Index],
    cotangent: Values,
    started: Array | None,
) -> None:
    """For the sample's taps in the band, computes the `gradients` that are asked for.

    `channels` is a count and a start. The gradient of "x" is added to. That of "weight" is
    stored, or added to if other channels have `started` it.
    """
    image, (count, start) = sample[0], channels

    @each(arrays["rows"].shape[1])
    def _(tap: Index) -> None:
        at = image, tap, sample[1]
        row = arrays["rows"][at]

        @pl.when(within(row, *band))
        def _() -> None:
            if "weight" in gradients:
                x, result = arrays["x"], gradients["weight"]

                def product(lanes: Any) -> Array:
                    pixel = x[image, row, shifted(lanes, start)]
                    return pixel.astype(result.dtype) * cotangent(lanes)

                total = dot(count, cpu.width(result.dtype, 4), product)
                result[at] = total if started is None else total + jnp.where(started, result[at], 0)
            if "x" in gradients:
                result, scale = gradients["x"], arrays["weight"][at]

                @pl.when(scale != 0)
                def _() -> None:
                    @each_block(count, cpu.width(result.dtype))
                    def _(lanes: Any) -> None:
                        result[image, row, shifted(lanes, start)] += scale * cotangent(lanes)
