"""The "winograd" schedule: 3x3 of stride 1, and 3x3, 4x4 or 6x6 of stride 2.

A grid point owns some strips of tiles in one row phase, and some slabs of one group's outputs. It
transforms the tiles for all inputs. Then for each slab it transforms the filters, makes one GEMM
for each point of a transformed tile (`conv_winograd_products`), and transforms the products back.

The transforms mix a tile's pixels, and so would spread a large one's rounding error over it, or a
NaN. `conv_winograd_guard` replaces the outputs that this would harm, every strip that is not
finite, and everything if the filters are masked: a causal one must not see later pixels at all.
"""

import math
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.geometry.convolution import Convolution
from jdnn.pallas.cpu.conv.output import Output
from jdnn.pallas.cpu.conv.winograd import guard
from jdnn.pallas.cpu.conv.winograd.direct import sum_directly
from jdnn.pallas.cpu.conv.winograd.peaks import each_peak, larger
from jdnn.pallas.cpu.conv.winograd.plan import Plan, plan_for
from jdnn.pallas.cpu.conv.winograd.products import FilterBuffers, SlabFilters, multiply
from jdnn.pallas.cpu.conv.winograd.tiles import FLOAT, combine, each_vector
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.matmul.filter_panels import in_cheapest_order
from jdnn.pallas.cpu.tiles.read import read_run
from jdnn.pallas.cpu.tiles.runs import row_shape
from jdnn.pallas.cpu.tiles.write import write_run
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import (
    chunk,
    clear_buffer,
    each,
    each_index,
    fold,
    is_finite,
    lanes_at,
    quotient,
)
from jdnn.typing import GridPoint, Index, Lanes, Ref, Result


def _transform_products(plan: Plan, products: Ref, bias: Ref, half: Ref, sums: Ref) -> None:
    """Aᵀ·tile·A for a strip. `half` holds a tile between the two passes."""
    tiling = plan.tiling
    points, step, matrix = tiling.points, tiling.target_step, tiling.transforms.outputs

    @each_index(step, tiling.strip_tiles)
    def transform_tile(phase: Index, tile: Index) -> None:
        @each_vector(plan.outputs, points)
        def transform_down(column: Index, lanes: Lanes) -> None:
            vectors = [products[phase, k * points + column, tile, lanes] for k in range(points)]
            for row, vector in enumerate(combine(matrix, vectors)):
                half[row, column, lanes] = vector

        @each_vector(plan.outputs, tiling.size)
        def transform_across(row: Index, lanes: Lanes) -> None:
            vectors, start = [half[row, k, lanes] for k in range(points)], bias[lanes]
            for k, vector in enumerate(combine(matrix, vectors)):
                sums[row, (tile * tiling.size + k) * step + phase, lanes] = vector + start


def _transform_strip(
    plan: Plan, source: Ref, at: tuple[Index, Index, Index], rows: Ref, tiles: Ref, peaks: Ref
) -> None:
    """Fills `tiles` and `peaks` for the strip, row phase and group `at`."""
    tiling, inputs, (strip, row_phase, group) = plan.tiling, plan.inputs, at
    clear_buffer(peaks)

    @each_index(tiling.source_step, inputs.per_group)
    def transform_chunk(source_phase: Index, chunk: Index) -> None:
        slab = group * inputs.per_group + chunk

        @each(tiling.points)
        def read_row(row: Index) -> None:
            run = tiling.source_run(strip, row_phase + source_phase, row)
            read_run(inputs, source, run, slab, rows.at[row])
            line = peaks.at[row * tiling.source_step + source_phase]

            @each_peak(inputs, slab, rows.at[row], run.length)
            def raise_peaks(pixels: Lanes, own: Array) -> None:
                line[pixels] = larger(line[pixels], own)

        def store(phase: Index, a: Index, b: int, tile: Index, lanes: Lanes, v: Array) -> None:
            stage = (source_phase * tiling.stride + phase) * inputs.per_group + chunk
            into = tiles.at[stage, a * tiling.points + b, tile]
            two_tiles = 2 * into.shape[0] * FLOAT.itemsize
            simd.prefetch(into, lanes.start, ahead=[two_tiles])
            into[lanes] = v

        tiling.transform_source(inputs, rows, store)


def convolve(cpu: Cpu, conv: Convolution, source: Array, filters: Array, output: Output) -> Array:
    conv, filters = in_cheapest_order(conv, filters, len(source))
    plan = plan_for(cpu, conv, len(source))
    tiling, result = plan.tiling, output.result
    inputs, outputs, across = plan.inputs, plan.outputs, tiling.strip_tiles

    def winograd(
        ids: GridPoint,
        source: Ref,
        filters: Ref,
        matrix: Ref,
        biases: Ref,
        operands: list[Ref],
        out: Ref,
        filter_buffers: FilterBuffers,
        repairs: guard.Repairs,
        *buffers: Ref,
    ) -> None:
        group, row_phase, part, strips = ids
        rows, peaks, tiles, products, half, sums = buffers
        count, first = chunk(strips, plan.strips, tiling.strips)
        is_masked = guard.has_zero_tap(cpu, conv, filters, group)

        @each(jnp.where(is_masked, jnp.int32(0), count))
        def transform_strip(strip: Index) -> None:
            own, origins = tiles.at[:, :, lanes_at(strip * across, across)], repairs.origins
            _transform_strip(plan, source, (first + strip, row_phase, group), rows, own, peaks)
            costliest = guard.judge(tiling, first + strip, row_phase, peaks, origins.at[strip])
            repairs.costliest[strip] = costliest

        @each(*chunk(part, plan.slabs, outputs.per_group))
        def compute_slab(slab: Index) -> None:
            own_filters = SlabFilters(plan, filters, filter_buffers, group, row_phase, slab)
            bias = biases.at[group, lanes_at(slab * outputs.width, outputs.width)]

            @pl.when(~is_masked)
            def multiply_tiles() -> None:
                simd.outline(lambda: multiply(own_filters, matrix, count * across, tiles, products))

            def transform_back(strip: Index) -> Array:
                """Fills `sums`, and says whether they are finite."""
                own = products.at[:, :, lanes_at(strip * across, across)]
                _transform_products(plan, own, bias, half, sums)
                return is_finite(sums, tiling.target_pixels, outputs.width)

            def write_strip(strip: Index) -> None:
                needs_repair = repairs.origin(strip) != guard.TRANSFORM
                pl.when(needs_repair)(lambda: repairs.apply(tiling, strip, bias, sums))
                top = tiling.target_run(first + strip, row_phase, 0).row
                inside = quotient(conv.target[0] - top + tiling.target_step - 1, tiling.target_step)

                @each(jnp.minimum(inside, tiling.size))
                def write_row(row: Index) -> None:
                    run = tiling.target_run(first + strip, row_phase, row)
                    index = group * outputs.per_group + slab
                    write_run(outputs, sums.at[row], out, run, index, output.epilogue, operands)

            def take_turn(turn: Index, any_waits: Array) -> Array:
                """Strips that need direct sums wait for the second, and have them made together."""
                together = partial(sum_directly, own_filters, source, (count, first), repairs, rows)
                pl.when(any_waits)(together)

                def finish_strip(strip: Index, any_waits: Array) -> Array:
                    @pl.when((turn == 0) | (repairs.origin(strip) == guard.DIRECT))
                    def prepare_sums() -> None:
                        is_sound = lax.cond(is_masked, lambda: False, lambda: transform_back(strip))
                        repairs.is_spoilt[strip] = (~is_sound).astype(jnp.int32)

                    waits = repairs.origin(strip) == guard.DIRECT
                    pl.when(waits == (turn == 1))(lambda: write_strip(strip))
                    return any_waits | waits

                return fold(count, finish_strip, any_waits)

            fold(2, take_turn, jnp.bool(False))

    spare = outputs.per_group * outputs.width - outputs.channels
    biases = jnp.pad(output.bias.astype(FLOAT).reshape(outputs.groups, -1), [(0, 0), (0, spare)])
    source, *operands = (a.reshape(row_shape(a.shape)) for a in (source, *output.operands))
    matrix = tiling.transforms.taps.astype(FLOAT)
    return cpu.run(
        winograd,
        Result(row_shape(result.shape), result.dtype),
        plan.grid,
        (source, plan.panels.arrange(filters), matrix, biases, operands),
        [
            FilterBuffers.of(plan),
            guard.Repairs.of(plan),
            inputs.buffer(FLOAT, tiling.points, pixels=tiling.source_pixels),
            scratch(FLOAT, tiling.source_step * tiling.points, tiling.source_pixels),
            plan.tile_buffer(math.prod(plan.stages), width=inputs.width),
            plan.tile_buffer(tiling.target_step, width=outputs.width),
            scratch(FLOAT, tiling.size, tiling.points, outputs.width),
            outputs.buffer(FLOAT, tiling.size, pixels=tiling.target_pixels),
        ],
    ).reshape(result.shape)
