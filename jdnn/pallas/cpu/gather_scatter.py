"""The gradient of x: each tap adds its share of the cotangent to a pixel."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.device import scratch
from jdnn.pallas.cpu.gather_bands import each_vector, sort_by_band
from jdnn.pallas.cpu.gather_taps import (
    Gather,
    Samples,
    Vector,
    numbers,
    unsigned,
    widened,
    window,
    window_length,
)
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import each, lanes_at, quotient
from jdnn.typing import GridPoint, Index, Ref, Refs, Result

# Points to prefetch ahead, which take about as long as a load from memory.
_AHEAD = 4
_CACHE_LINE = 64


class Slice(NamedTuple):
    """The channels that a grid point owns in a group: `width` in each of so many `blocks`."""

    blocks: int
    width: int
    lanes: int  # All of them, padded to whole vectors or a power of two.
    per_group: tuple[int, int]  # How many such slices cover the blocks, and the depth.

    @classmethod
    def of(cls, call: Gather) -> "Slice":
        """Up to 8 registers, from at most 8 blocks: as many streams as a set of L1 has lines."""
        most = call.cpu.vector_block(call.dtype)
        width = window_length(call.depth, most, call.cpu.lanes(call.dtype))
        blocks = window_length(call.blocks, min(max(most // 2 // width, 1), 8))
        multiple = min(pl.next_power_of_2(blocks * width), call.cpu.lanes(call.dtype))
        lanes = pl.cdiv(blocks * width, multiple) * multiple
        return cls(blocks, width, lanes, (pl.cdiv(call.blocks, blocks), pl.cdiv(call.depth, width)))


def scatter(call: Gather, bands: int, result: Result, cotangent: Array) -> Array:
    """A grid point owns a slice of channels in a band of rows, so it needs no atomics.

    It adds them up in scratch, where a pixel's channels are one vector whatever x's layout, and
    where no other head or thread shares their cache lines. A sample's cotangent stays in registers
    for all its taps. A tap that is outside the band or has no weight goes to a spare row.
    """
    own, height = Slice.of(call), call.pixels // bands
    tallest = call.pixels - (bands - 1) * height
    # Narrow pixels are cleared and stored several at a time.
    step = call.cpu.lanes(call.dtype) // pl.next_power_of_2(call.depth) if call.groups == 1 else 1
    step = min(max(step, 1), height)

    def scatter_taps(
        ids: GridPoint,
        cotangent: Ref,
        samples: Samples,
        lists: Refs,
        gradient: Ref,
        totals: Ref,
        rows: Ref,
        weights: Ref,
        sums: Ref,
    ) -> None:
        image, group, of_blocks, of_depth, band = ids
        first_block = window(of_blocks, own.blocks, call.blocks).start
        channels = window(of_depth, own.width, call.depth)
        top, count = unsigned(band * height), jnp.where(band == bands - 1, tallest, height)
        count = count.astype(jnp.int32)

        @each(pl.cdiv(tallest + call.taps, step))
        def clear(k: Index) -> None:
            totals[window(k, step, totals.shape[0])] = jnp.zeros((step, own.lanes), call.dtype)

        @each_vector(call, lists, image, group, band)
        def add_vector(vector: Vector) -> None:
            if call.groups > 1:  # A group's stretches are too short for the processor's prefetcher.
                ahead = numbers(vector.which)[0] + _AHEAD * call.groups * call.positions
                call.prefetch(samples, image, ahead)
                for k in range(0, own.width, _CACHE_LINE // cotangent.dtype.itemsize):
                    at = image, first_block, quotient(ahead, call.positions), channels.start + k
                    simd.prefetch(cotangent, *at)
            listed = call.taps_of(samples, image, vector.which)
            for t, (weight, row) in enumerate(zip(*listed, strict=True)):
                live = (row - top < unsigned(count)) & (weight != 0)
                rows[t], weights[t] = jnp.where(live, row - top, tallest + t), weight
            sums[...] = quotient(numbers(vector.which), call.positions)

            @each(*vector.live)
            def add_sample(i: Index) -> None:
                i, number = unsigned(i), sums[unsigned(i)]
                parts = [
                    cotangent[image, first_block + b, number, channels] for b in range(own.blocks)
                ]
                values = widened(jnp.concatenate(parts).astype(call.dtype), own.lanes)

                @each(call.taps, unroll=4)
                def add_tap(t: Index) -> None:
                    totals[rows[t, i]] += weights[t, i] * values

        @each(quotient(count + step - 1, step))
        def store(k: Index) -> None:
            start = unsigned(jnp.minimum(k * step, count - step))
            values = totals[lanes_at(start, step)].astype(gradient.dtype)
            for b in range(own.blocks):
                at = image, first_block + b, lanes_at(top + start, step), group, channels
                gradient[at] = values[:, b * own.width : (b + 1) * own.width]

    buffers = [
        scratch(call.dtype, tallest + call.taps, own.lanes),
        scratch(jnp.uint32, call.taps, call.lanes),
        scratch(call.dtype, call.taps, call.lanes),
        scratch(jnp.uint32, call.lanes),
    ]
    by_sum = cotangent.reshape(call.images, call.blocks, call.sums, call.depth)
    arrays = by_sum, call.samples, sort_by_band(call, bands) if bands > 1 else {}
    grouped = Result((*result.shape[:3], call.groups, call.depth), result.dtype)
    grid = call.images, call.groups, *own.per_group, bands
    return call.cpu.run(scatter_taps, grouped, grid, arrays, buffers)
