"""`forms.CORRELATION` on the CPU. A grid point owns a band of rows, and lanes run along channels.

Other layouts are copied to channels-last and back.
"""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.correlation import Displacements
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.tiles.bands import Bands
from jdnn.pallas.cpu.tiles.lanes import load_lanes
from jdnn.pallas.cpu.tiles.layouts import with_block
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import (
    Range,
    each,
    each_block,
    fold,
    quotient,
    unravel,
    unsigned,
    within,
)
from jdnn.typing import GridPoint, Index, Kernels, Lanes, Ref, Result


def _by_rows(
    cpu: Cpu, one_row: Callable[..., None], result: Result, maps: Sequence[Array], *tables: Array
) -> Array:
    """Calls `one_row(image, y, *maps, *tables, result)`, with each map as [N, pixels, channels]."""
    images, blocks, height, width, block = result.shape
    bands = Bands.for_threads(cpu, images * height, among=1, per_thread=4)

    def kernel(ids: GridPoint, *refs: Ref) -> None:
        each(*bands.rows(ids[0]))(lambda row: one_row(*unravel(row, (images, height)), *refs))

    kernel.__name__ = one_row.__name__
    maps = [with_block(cpu, lax.collapse(x, 2, 4), x.shape[1] * x.shape[4])[:, 0] for x in maps]
    flat = Result((images, height * width, blocks * block), result.dtype)
    return with_block(cpu, cpu.run(kernel, flat, (bands.count,), [*maps, *tables])[:, None], block)


def _lane_sums(vectors: list[Array]) -> Array:
    """Lane k is the sum of vector k. Each step halves the vectors, at one shuffle for each pair."""
    lanes = len(vectors)
    while half := len(vectors) // 2:
        own = [lane + lanes * bool(lane & half) for lane in range(lanes)]
        partner = [position ^ half for position in own]
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [simd.shuffle(pair, own) + simd.shuffle(pair, partner) for pair in pairs]
    return vectors[0]


def _forward(cpu: Cpu, options: Displacements, result: Result, *, a: Array, b: Array) -> Array:
    """A vector of displacements goes along a row, with a register for each one's dot product.

    So a vector of a is loaded once for all of them, and a pixel of b stays in L1 until each has
    passed it. One that is outside the map reads some other pixel, and its lane is then cleared.
    """
    (_, blocks, height, width, block), dtype = a.shape, accumulator_type(a)
    channels, listed = blocks * block, options.listed((height, width))
    size = min(cpu.lanes(dtype), pl.next_power_of_2(channels))

    def correlate(n: Index, y: Index, a: Ref, b: Ref, steps: Ref, out: Ref) -> None:
        @each_block(listed.shape[1], size)
        def some_displacements(lanes: Lanes) -> None:
            down, across = steps[0, lanes], steps[1, lanes]
            offsets, has_row = jnp.unstack(down * width + across), within(y + down, height, 0)

            @each(width)
            def one_pixel(x: Index) -> None:
                pixel = y * width + x
                # The next row's results, which the processor cannot foresee at this stride.
                simd.prefetch(out, n, unsigned(pixel + width), lanes.start)
                others = [b.at[n, simd.clamped(unsigned(pixel + offset))] for offset in offsets]

                def add(k: Index, sums: list[Array], is_tail: bool = False) -> list[Array]:
                    own, *values = (
                        load_lanes(ref, k * size, size, may_overhang=is_tail).astype(dtype)
                        for ref in (a.at[n, unsigned(pixel)], *others)
                    )
                    return [total + own * v for total, v in zip(sums, values, strict=True)]

                zeros = [jnp.full(size, -0.0, dtype)] * lanes.size  # LLVM need not add this zero.
                sums = fold(channels // size, add, zeros, unroll=4)
                sums = add(channels // size, sums, is_tail=True) if channels % size else sums
                totals = _lane_sums(sums + sums[:1] * (size - lanes.size))[: lanes.size]
                inside = has_row & within(x + across, width, 0)
                means = jnp.where(inside, totals * (1 / channels), 0)
                out[n, unsigned(pixel), lanes] = means.astype(out.dtype)

    return _by_rows(cpu, correlate, result, (a, b), jnp.asarray(listed))


def _steps_inside(at: Index, size: int, radius: int, dilation: int) -> Range:
    """The count and the first of the steps, from -radius to radius, that stay on an axis."""
    back, forth = (jnp.minimum(quotient(room, dilation), radius) for room in (at, size - 1 - at))
    return back + 1 + forth, -back


def _gradient(
    name: str, cpu: Cpu, options: Displacements, result: Result, *, out: Array, **other: Array
) -> Array:
    """A pixel adds up the other map's pixels around it, in up to 8 registers of channels.

    Their weights are its own cotangents for a. For b, they are each neighbour's for the step back.
    """
    (_, blocks, height, width, block), dtype = result.shape, accumulator_type(result)
    radii, channels = options.radii, blocks * block
    dilations = list(map(min, options.dilations, (height, width)))
    centre = options.counts[0] * options.counts[1] // 2

    def weigh_neighbours(n: Index, y: Index, other: Ref, out: Ref, gradient: Ref) -> None:
        rows, top = _steps_inside(y, height, radii[0], dilations[0])

        @each(width)
        def one_pixel(x: Index) -> None:
            pixel, (columns, left) = y * width + x, _steps_inside(x, width, radii[1], dilations[1])

            @each_block(channels, cpu.vector_block(dtype))
            def add_lanes(lanes: Lanes) -> None:
                def add(i: Index, j: Index, total: Array) -> Array:
                    dy, dx = top + i, left + j
                    neighbour = unsigned(pixel + dy * dilations[0] * width + dx * dilations[1])
                    step = dy * options.counts[1] + dx
                    at = (pixel, centre + step) if name == "a" else (neighbour, centre - step)
                    weight = out[n, *map(unsigned, at)].astype(dtype)
                    return total + weight * other[n, neighbour, lanes].astype(dtype)

                def add_row(i: Index, total: Array) -> Array:
                    return fold(columns, functools.partial(add, i), total)

                total = fold(rows, add_row, jnp.zeros(lanes.size, dtype)) * (1 / channels)
                gradient[n, unsigned(pixel), lanes] = total.astype(gradient.dtype)

    return _by_rows(cpu, weigh_neighbours, result, (*other.values(), out))


KERNELS: Kernels = {"out": _forward, **{k: functools.partial(_gradient, k) for k in "ab"}}
