"""The "winograd" schedule's gradient of the filters."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.geometry.boxes import divisors
from jdnn.geometry.convolution import Convolution
from jdnn.pallas.cpu.conv.winograd.gradient_guard import Strip
from jdnn.pallas.cpu.conv.winograd.tiles import (
    FLOAT,
    Tiling,
    beats_direct,
    combine,
    each_vector,
    output_slabs,
    tile_buffer,
)
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.matmul.microkernel import microkernel
from jdnn.pallas.cpu.matmul.split_k import add_partial_sums, tiles_per_part
from jdnn.pallas.cpu.tiles.lanes import store_lanes
from jdnn.pallas.cpu.tiles.runs import ChannelTiles, row_shape
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import (
    cdiv,
    chunk,
    clear_buffer,
    each,
    each_index,
    even_chunk,
    fold,
    lanes_at,
    round_up,
)
from jdnn.typing import GridPoint, Index, Lanes, Ref, Result

# The sums for a slab of inputs by a slab of outputs, at this many points in all column phases,
# share L2 with a batch of tiles. Narrower slabs would be read from memory in too short runs.
_SLAB, _MOST_POINTS, _BATCH_TILES = 64, 36, 24
# With fewer tiles, clearing a partial sum and transforming it back would take a tenth of the time.
_FEWEST_TILES = 128
# What it takes to clear one sum, transform it back and add it to others, in multiply-adds.
_FILTER_COST = 80


def pays(cpu: Cpu, conv: Convolution, images: int) -> bool:
    return beats_direct(
        conv, images, Tiling.cheapest(conv, images, _FILTER_COST).cost(_FILTER_COST)
    )


def correlate(cpu: Cpu, conv: Convolution, source: Array, cotangent: Array) -> Array:
    """Gᵀ[Σ (Bᵀ·tile·B) ⊙ (A·cotangent·Aᵀ)]G, where the sum over tiles is a GEMM for each point.

    A grid point owns a slab of inputs by a slab of outputs in one row phase, summed over its own
    span of the strips. Those that `conv_winograd_gradient_guard` refuses are summed directly.
    """
    most_points = math.isqrt(_MOST_POINTS // conv.axes[0].stride)
    tiling = Tiling.cheapest(conv, len(source), _FILTER_COST, most_points)
    phases, points, across = tiling.stride, tiling.points, tiling.strip_tiles
    width = round_up(even_chunk(conv.inputs, _SLAB), cpu.lanes(FLOAT))
    inputs = ChannelTiles(cpu, conv.groups, conv.inputs, width)
    outputs, panel = output_slabs(cpu, conv)
    kernel = microkernel(cpu, FLOAT).with_width(panel)
    height = max(rows for rows in divisors(width) if rows <= kernel.height)
    kernel = kernel.with_height(height)
    blocks, batch = (
        (conv.groups, phases, inputs.per_group, outputs.per_group),
        cdiv(_BATCH_TILES, across),
    )
    copies = tiling.strips * across // _FEWEST_TILES
    span = tiles_per_part(tiling.strips, math.prod(blocks), copies)
    batch = even_chunk(span, batch)

    def add_products(sums: Ref, depth: Index, left: Ref, right: Ref) -> None:
        """sums += left.T @ right"""

        @each_index(outputs.width // panel, left.shape[1] // height)
        def add_block(index: Index, block: Index) -> None:
            rows, columns = lanes_at(block * height, height), lanes_at(index * panel, panel)
            own, scalars, vectors = sums.at[rows, columns], left.at[:, rows], right.at[:, columns]
            totals = kernel.add_transposed_products(
                kernel.zeros(), depth, scalars.at.__getitem__, vectors.__getitem__
            )
            for i, total in enumerate(kernel.read(totals)):
                own[i] += total

    def winograd_dfilters(
        ids: GridPoint, source: Ref, cotangent: Ref, out: Ref, strip: Strip, *buffers: Ref
    ) -> None:
        part, group, row_phase, input_slab, output_slab = ids
        tiles, cotangents, sums, taps, *pairs = buffers
        count, first = chunk(part, span, tiling.strips)
        slabs = group * inputs.per_group + input_slab, group * outputs.per_group + output_slab
        clear_buffer(sums)
        clear_buffer(strip.cotangent_peaks)

        def transform_strip(slot: Index) -> None:
            own = lanes_at(slot * across, across)

            def store(phase: Index, a: Index, b: int, tile: Index, at: Lanes, v: Array) -> None:
                place = lanes_at(phase * width + at.start, at.size)
                tiles.at[:, own][a * points + b, tile, place] = v

            tiling.transform_source(inputs, strip.pixels, store)
            _transform_cotangent(tiling, outputs, strip.cotangents, cotangents.at[:, own])

        def sum_directly(index: Index, has_direct_sums: Array) -> None:
            pl.when(~has_direct_sums)(lambda: clear_buffer(taps))

            @each_index(tiling.taps, tiling.taps, phases)
            def add_tap(a: Index, b: Index, phase: Index) -> None:
                depth = strip.copy_pairs(tiling, (index, row_phase), (a, b, phase), *pairs)
                into = taps.at[a * tiling.taps + b, lanes_at(phase * width, width)]
                pl.when(depth > 0)(lambda: simd.outline(lambda: add_products(into, depth, *pairs)))

        def add_batch(index: Index, has_direct_sums: Array) -> Array:
            def add_strip(k: Index, state: tuple[Array, Array]) -> tuple[Array, Array]:
                (filled, has_direct_sums), at = state, first + index * batch + k
                strip.read(tiling, (inputs, outputs), (source, cotangent), (at, row_phase, *slabs))
                is_safe = strip.is_safe(tiling)
                lax.cond(
                    is_safe,
                    lambda: transform_strip(filled),
                    lambda: sum_directly(at, has_direct_sums),
                )
                return filled + is_safe.astype(jnp.int32), has_direct_sums | ~is_safe

            strips = jnp.minimum(batch, count - index * batch)
            filled, has_direct_sums = fold(strips, add_strip, (jnp.int32(0), has_direct_sums))

            def add_point(point: Index) -> None:
                add_products(sums.at[point], filled * across, tiles.at[point], cotangents.at[point])

            pl.when(filled > 0)(lambda: simd.outline(lambda: each(points**2)(add_point)))
            return has_direct_sums

        has_direct_sums = fold(cdiv(count, batch), add_batch, jnp.bool(False))
        _transform_sums(tiling, outputs, sums, taps, adds=has_direct_sums)

        (low, real_inputs), (start, real_outputs) = inputs.span(input_slab), outputs.span(slabs[1])

        @each_index(tiling.taps, tiling.taps, phases, real_inputs)
        def write_row(a: Index, b: Index, phase: Index, i: Index) -> None:
            into = out.at[part, tiling.tap((row_phase, phase), (a, b)), low + i]
            live = real_outputs if outputs.is_ragged else None
            store_lanes(into, start, taps[a * tiling.taps + b, phase * width + i], live)

    parts = cdiv(tiling.strips, span)
    sums = cpu.run(
        winograd_dfilters,
        Result((parts, conv.taps, conv.inputs, conv.groups * conv.outputs), FLOAT),
        (parts, *blocks),
        [array.reshape(row_shape(array.shape)) for array in (source, cotangent)],
        [
            Strip.of(tiling, inputs, outputs),
            tile_buffer(points**2, tiles=batch * across, width=phases * width),
            tile_buffer(points**2, tiles=batch * across, width=outputs.width),
            tile_buffer(points**2, tiles=phases * width, width=outputs.width),
            scratch(FLOAT, tiling.taps**2, phases * width, outputs.width),
            scratch(FLOAT, tiling.size * tiling.target_pixels, width),
            scratch(FLOAT, tiling.size * tiling.target_pixels, outputs.width),
        ],
    )
    total = add_partial_sums(sums).reshape(conv.taps, conv.inputs, conv.groups, conv.outputs)
    return conv.write_filters(total.swapaxes(1, 2))


def _transform_cotangent(tiling: Tiling, slabs: ChannelTiles, rows: Ref, tiles: Ref) -> None:
    """A·cotangent·Aᵀ for a strip."""
    matrix, size = tiling.transforms.outputs.T, range(tiling.size)

    @each_vector(slabs, tiling.target_pixels)
    def transform_down(pixel: Index, lanes: Lanes) -> None:
        for row, vector in enumerate(combine(matrix, [rows[k, pixel, lanes] for k in size])):
            rows[row, pixel, lanes] = vector

    @each_vector(slabs, tiling.points, tiling.strip_tiles)
    def transform_across(row: Index, tile: Index, lanes: Lanes) -> None:
        pixels = [rows[row, tile * tiling.size + k, lanes] for k in size]
        for column, vector in enumerate(combine(matrix, pixels)):
            tiles[row * tiling.points + column, tile, lanes] = vector


def _transform_sums(
    tiling: Tiling, slabs: ChannelTiles, sums: Ref, taps: Ref, *, adds: Array
) -> None:
    """Stores Gᵀ·sums·G in `taps`, or `adds` it. The first pass is made in place."""
    matrix, points = tiling.transforms.taps.T, tiling.points

    @each_vector(slabs, points, taps.shape[1])
    def transform_down(column: Index, i: Index, lanes: Lanes) -> None:
        vectors = [sums[k * points + column, i, lanes] for k in range(points)]
        for a, vector in enumerate(combine(matrix, vectors)):
            sums[a * points + column, i, lanes] = vector

    @each_vector(slabs, tiling.taps, taps.shape[1])
    def transform_across(a: Index, i: Index, lanes: Lanes) -> None:
        vectors = [sums[a * points + k, i, lanes] for k in range(points)]
        for b, vector in enumerate(combine(matrix, vectors)):
            into = taps.at[a * tiling.taps + b, i]
            into[lanes] = jnp.where(adds, into[lanes] + vector, vector)
