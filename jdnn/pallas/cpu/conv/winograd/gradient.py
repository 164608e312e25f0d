"""Winograd's gradient of the filters."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.geometry.boxes import largest_divisor
from jdnn.geometry.convolution import Convolution
from jdnn.pallas.cpu.conv.winograd.gradient_guard import GuardedStrip
from jdnn.pallas.cpu.conv.winograd.tiling import (
    FLOAT,
    WinogradTiling,
    combine,
    cut_outputs,
    each_vector,
    tiles_shape,
)
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.matmul.split_k import add_partial_sums, tiles_per_part
from jdnn.pallas.cpu.tiles.lanes import store_lanes
from jdnn.pallas.cpu.tiles.runs import ChannelTiles, row_shape
from jdnn.pallas.cpu.tuning import winograd as tuning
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
)
from jdnn.typing import GridPoint, Index, Lanes, Ref, Result


def gradient_pays(cpu: Cpu, conv: Convolution, images: int) -> bool:
    tiling = WinogradTiling.cheapest(cpu, conv, images, tuning.SUM_COST)
    return tiling.beats_direct(tiling.cost(tuning.SUM_COST))


def correlate(cpu: Cpu, conv: Convolution, source: Array, cotangent: Array) -> Array:
    """Gᵀ[Σ (Bᵀ·tile·B) ⊙ (A·cotangent·Aᵀ)]G, where the sum over tiles is a GEMM for each point.

    A grid point owns a channel tile of inputs by one of outputs in one row phase, summed over its
    own span of the strips. Those that `gradient_guard` refuses are summed directly. With many
    threads it owns only a share of those inputs, but the guard still judges them all.
    """
    most_points = math.isqrt(tuning.GRADIENT_POINTS // conv.axes[0].stride)
    tiling = WinogradTiling.cheapest(cpu, conv, len(source), tuning.SUM_COST, most_points)
    phases, points, across = tiling.stride, tiling.points, tiling.strip_tiles
    outputs, kernel = cut_outputs(cpu, conv)
    vectors = cdiv(even_chunk(conv.inputs, tuning.CHANNEL_TILE), kernel.lanes)
    inputs = ChannelTiles(cpu, conv.groups, conv.inputs, vectors * kernel.lanes)
    blocks = conv.groups, phases, inputs.per_group, outputs.per_group
    copies = tiling.strips * across // tuning.TILES_PER_PART
    span = tiles_per_part(tiling.strips, math.prod(blocks) * tuning.MOST_SHARES, copies)
    parts, batch = cdiv(tiling.strips, span), even_chunk(span, cdiv(tuning.BATCH_TILES, across))
    wanted = min(cdiv(cpu.threads, parts * math.prod(blocks)), tuning.MOST_SHARES)
    shares = largest_divisor(vectors, wanted)
    width, panel = inputs.width // shares, kernel.width
    height = largest_divisor(width, kernel.height)
    kernel = kernel.with_height(height)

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
        ids: GridPoint, source: Ref, cotangent: Ref, out: Ref, strip: GuardedStrip, *buffers: Ref
    ) -> None:
        part, group, row_phase, of_inputs, of_outputs, share = ids
        tiles, cotangents, sums, taps, *pairs = buffers
        count, first = chunk(part, span, tiling.strips)
        channel_tiles = group * inputs.per_group + of_inputs, group * outputs.per_group + of_outputs
        shared = strip._replace(pixels=strip.pixels.at[:, :, lanes_at(share * width, width)])
        clear_buffer(sums)
        clear_buffer(strip.cotangent_peaks)

        def transform_strip(slot: Index) -> None:
            own = lanes_at(slot * across, across)

            def store(phase: Index, a: Index, b: int, tile: Index, at: Lanes, v: Array) -> None:
                place = lanes_at(phase * width + at.start, at.size)
                tiles.at[:, own][a * points + b, tile, place] = v

            tiling.transform_source(dataclasses.replace(inputs, width=width), shared.pixels, store)
            _transform_cotangent(tiling, outputs, strip.cotangents, cotangents.at[:, own])

        def sum_directly(index: Index, has_direct_sums: Array) -> None:
            pl.when(~has_direct_sums)(lambda: clear_buffer(taps))

            @each_index(tiling.taps, tiling.taps, phases)
            def add_tap(a: Index, b: Index, phase: Index) -> None:
                depth = shared.copy_pairs(tiling, (index, row_phase), (a, b, phase), *pairs)
                into = taps.at[a * tiling.taps + b, lanes_at(phase * width, width)]
                pl.when(depth > 0)(lambda: simd.outline(lambda: add_products(into, depth, *pairs)))

        def add_batch(index: Index, has_direct_sums: Array) -> Array:
            def add_strip(k: Index, state: tuple[Array, Array]) -> tuple[Array, Array]:
                (filled, has_direct_sums), at = state, first + index * batch + k
                place = at, row_phase, *channel_tiles
                strip.read(tiling, (inputs, outputs), (source, cotangent), place)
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

        low = of_inputs * inputs.width + share * width
        start, real_outputs = outputs.span(channel_tiles[1])

        @each_index(tiling.taps, tiling.taps, phases, jnp.clip(conv.inputs - low, 0, width))
        def write_row(a: Index, b: Index, phase: Index, i: Index) -> None:
            into = out.at[part, tiling.tap((row_phase, phase), (a, b)), low + i]
            live = real_outputs if outputs.is_ragged else None
            store_lanes(into, start, taps[a * tiling.taps + b, phase * width + i], live)

    sums = cpu.run(
        winograd_dfilters,
        Result((parts, conv.taps, conv.inputs, conv.groups * conv.outputs), FLOAT),
        (parts, *blocks, shares),
        [array.reshape(row_shape(array.shape)) for array in (source, cotangent)],
        [
            GuardedStrip.of(tiling, inputs, outputs),
            scratch(FLOAT, *tiles_shape(tiling, batch * across, phases * width)),
            scratch(FLOAT, *tiles_shape(tiling, batch * across, outputs.width)),
            scratch(FLOAT, *tiles_shape(tiling, phases * width, outputs.width)),
            scratch(FLOAT, tiling.taps**2, phases * width, outputs.width),
            scratch(FLOAT, tiling.size * tiling.target_pixels, width),
            scratch(FLOAT, tiling.size * tiling.target_pixels, outputs.width),
        ],
    )
    total = add_partial_sums(sums).reshape(conv.taps, conv.inputs, conv.groups, conv.outputs)
    return conv.write_filters(total.swapaxes(1, 2))


def _transform_cotangent(
    tiling: WinogradTiling, outputs: ChannelTiles, rows: Ref, tiles: Ref
) -> None:
    """A·cotangent·Aᵀ for a strip."""
    matrix, size = tiling.transforms.outputs.T, range(tiling.size)

    @each_vector(outputs, tiling.target_pixels)
    def transform_down(pixel: Index, lanes: Lanes) -> None:
        for row, vector in enumerate(combine(matrix, [rows[k, pixel, lanes] for k in size])):
            rows[row, pixel, lanes] = vector

    @each_vector(outputs, tiling.points, tiling.strip_tiles)
    def transform_across(row: Index, tile: Index, lanes: Lanes) -> None:
        pixels = [rows[row, tile * tiling.size + k, lanes] for k in size]
        for column, vector in enumerate(combine(matrix, pixels)):
            tiles[row * tiling.points + column, tile, lanes] = vector


def _transform_sums(
    tiling: WinogradTiling, outputs: ChannelTiles, sums: Ref, taps: Ref, *, adds: Array
) -> None:
    """Stores Gᵀ·sums·G in `taps`, or `adds` it. The first pass is made in place."""
    matrix, points = tiling.transforms.taps.T, tiling.points

    @each_vector(outputs, points, taps.shape[1])
    def transform_down(column: Index, i: Index, lanes: Lanes) -> None:
        vectors = [sums[k * points + column, i, lanes] for k in range(points)]
        for a, vector in enumerate(combine(matrix, vectors)):
            sums[a * points + column, i, lanes] = vector

    @each_vector(outputs, tiling.taps, taps.shape[1])
    def transform_across(a: Index, i: Index, lanes: Lanes) -> None:
        vectors = [sums[a * points + k, i, lanes] for k in range(points)]
        for b, vector in enumerate(combine(matrix, vectors)):
            into = taps.at[a * tiling.taps + b, i]
            into[lanes] = jnp.where(adds, into[lanes] + vector, vector)
