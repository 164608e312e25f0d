"""The "winograd" schedule: 3x3 of stride 1, and 3x3, 4x4 or 6x6 of stride 2.

A grid point owns some strips of tiles in one row phase, and some slabs of one group's outputs. It
transforms the tiles for all inputs. Then for each slab it transforms the filters, makes one GEMM
for each point of a transformed tile (`conv_winograd_products`), and transforms the products back.

The transforms mix a tile's pixels, and so would spread a NaN or an infinity over it. A strip whose
result is not finite is therefore summed again, directly.
"""

import math

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.geometry.convolution import Convolution
from jdnn.pallas.cpu.conv_output import Output
from jdnn.pallas.cpu.conv_panels import in_cheapest_order
from jdnn.pallas.cpu.conv_winograd_plan import Plan, plan_for
from jdnn.pallas.cpu.conv_winograd_products import FilterBuffers, SlabFilters, multiply
from jdnn.pallas.cpu.conv_winograd_tiles import FLOAT, combine, each_vector
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.micro.rows import each_index, is_finite, row_shape
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import chunk, each, fold, lanes_at, quotient, unravel, within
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


def _sum_directly(
    source: Ref, strip: Index, filters: SlabFilters, bias: Ref, pixels: Ref, sums: Ref
) -> None:
    """One strip and slab, from only the pairs of taps and pixels that the convolution has."""
    plan = filters.plan
    tiling, inputs, width = plan.tiling, plan.inputs, plan.outputs.width
    step, (height, length) = tiling.target_step, tiling.conv.source

    @each_index(tiling.size, tiling.target_pixels)
    def start_pixel(row: Index, pixel: Index) -> None:
        sums[row, pixel, :width] = bias[:width]

    @each_index(math.prod(plan.stages), tiling.taps, tiling.taps)
    def add_tap(stage: Index, a: Index, b: Index) -> None:
        source_phase, phase, part = unravel(stage, plan.stages)
        filters.copy(stage, a, b)
        weights = filters.buffers.plain.at[a, b]

        @each(jnp.where(filters.has_tap(stage, a, b), jnp.int32(tiling.size), 0))
        def add_row(row: Index) -> None:
            run = tiling.source_run(strip, filters.row_phase + source_phase, row + a)
            inputs.read(source, run, filters.group * inputs.per_group + part, pixels)

            @each(tiling.size * tiling.strip_tiles)
            def add_pixel(pixel: Index) -> None:
                column = tiling.source_column(phase, pixel + b)
                is_pair = within(run.row, height, 0) & within(run.start + column, length, 0)
                place = row, pixel * step + phase % step, lanes_at(0, width)
                add_input = lambda i, total: total + pixels[column, i] * weights[i]  # noqa: E731
                sums[place] = fold(jnp.where(is_pair, inputs.width, 0), add_input, sums[place])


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
        *buffers: Ref,
    ) -> None:
        group, row_phase, part, strips = ids
        rows, tiles, products, half, sums = buffers
        count, first = chunk(strips, plan.strips, tiling.strips)

        @each_index(count, tiling.source_step, inputs.per_group)
        def transform_strip(strip: Index, source_phase: Index, slab: Index) -> None:
            own = tiles.at[:, :, lanes_at(strip * across, across)]

            def store(phase: Index, a: Index, b: int, tile: Index, lanes: Lanes, v: Array) -> None:
                stage = (source_phase * tiling.stride + phase) * inputs.per_group + slab
                into = own.at[stage, a * tiling.points + b, tile]
                two_tiles = 2 * into.shape[0] * FLOAT.itemsize
                simd.prefetch(into, lanes.start, ahead=[two_tiles])
                into[lanes] = v

            at = first + strip, row_phase + source_phase, group * inputs.per_group + slab
            tiling.transform_source(inputs, source, at, rows, store)

        @each(*chunk(part, plan.slabs, outputs.per_group))
        def compute_slab(slab: Index) -> None:
            own_filters = SlabFilters(plan, filters, filter_buffers, group, row_phase, slab)
            simd.outline(lambda: multiply(own_filters, matrix, count * across, tiles, products))
            bias = biases.at[group, lanes_at(slab * outputs.width, outputs.width)]

            @each(count)
            def finish_strip(strip: Index) -> None:
                own = products.at[:, :, lanes_at(strip * across, across)]
                _transform_products(plan, own, bias, half, sums)

                @pl.when(~is_finite(sums, tiling.target_pixels, outputs.width))
                def repair() -> None:
                    _sum_directly(source, first + strip, own_filters, bias, rows.at[0], sums)

                top = tiling.target_run(first + strip, row_phase, 0).row
                inside = quotient(conv.target[0] - top + tiling.target_step - 1, tiling.target_step)

                @each(jnp.minimum(inside, tiling.size))
                def write_row(row: Index) -> None:
                    run = tiling.target_run(first + strip, row_phase, row)
                    index = group * outputs.per_group + slab
                    outputs.write(sums.at[row], out, run, index, output.epilogue, operands)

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
            inputs.buffer(FLOAT, tiling.points, pixels=tiling.source_pixels),
            plan.tile_buffer(math.prod(plan.stages), width=inputs.width),
            plan.tile_buffer(tiling.target_step, width=outputs.width),
            scratch(FLOAT, tiling.size, tiling.points, outputs.width),
            outputs.buffer(FLOAT, tiling.size, pixels=tiling.target_pixels),
        ],
    ).reshape(result.shape)
