"""The "winograd" schedule: 3x3 of stride 1, and 4x4 or 6x6 of stride 2, transposed or not.

A first kernel transforms the filters. In the second, a grid point owns some strips of tiles in one
row phase, and some slabs of one group's outputs. It transforms the tiles for all inputs. Then for
each slab it makes one GEMM for each point of a transformed tile, with six tiles by a panel of
outputs in registers, and transforms the products back.

The transforms mix a tile's pixels, and so would spread a NaN or an infinity over it. A strip whose
result is not finite is therefore summed again, directly.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.geometry.convolution import Convolution
from jdnn.pallas.cpu.conv_output import Output
from jdnn.pallas.cpu.conv_winograd_tiles import (
    FLOAT,
    Tiling,
    combine,
    each_vector,
    outer_products,
    tile_buffer,
)
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.micro.filter_reader import filter_reader
from jdnn.pallas.cpu.micro.gemm import BLOCK_HEIGHT, panel_width
from jdnn.pallas.cpu.micro.rows import (
    Slabs,
    each_index,
    even_chunk,
    is_finite,
    round_up,
    row_shape,
    store_lanes,
)
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, chunk, each, fold, lanes_at, quotient, within
from jdnn.typing import GridPoint, Index, Lanes, Ref, Result

# In channels. A strip's slab of inputs stays in L1, and its slab of outputs is whole panels.
_INPUT_SLAB, _OUTPUT_SLAB = 32, 64
# Tiles to a grid point. Filters that outgrow L2 need the larger number, to arrive from L3 as fast
# as they are used.
_FEW_TILES, _MANY_TILES = 12, 48
_L2_BYTES = 1 << 20
_LINE = 16  # Floats in a cache line.


@dataclasses.dataclass(frozen=True)
class _Plan:
    tiling: Tiling
    inputs: Slabs
    outputs: Slabs
    panel: int
    strips: int  # To a grid point.
    slabs: int  # Of outputs, to a grid point.

    @classmethod
    def make(cls, cpu: Cpu, tiling: Tiling) -> "_Plan":
        groups, inputs, outputs = tiling.conv.groups, tiling.conv.inputs, tiling.conv.outputs
        lanes, step = cpu.lanes(FLOAT), tiling.target_step
        panel = round_up(even_chunk(outputs, panel_width(cpu, FLOAT)), lanes)
        sources = Slabs(cpu, groups, inputs, round_up(even_chunk(inputs, _INPUT_SLAB), lanes))
        width = even_chunk(cdiv(outputs, panel), _OUTPUT_SLAB // panel) * panel
        targets = Slabs(cpu, groups, outputs, width)
        tile_bytes = 4 * step * tiling.points**2 * (tiling.source_step**2 * inputs + width)
        is_cached = 4 * (tiling.stride * tiling.points) ** 2 * inputs * outputs <= _L2_BYTES
        fewest = cdiv(_FEW_TILES if is_cached else _MANY_TILES, tiling.strip_tiles)
        most = max(_L2_BYTES // 2 // tile_bytes // tiling.strip_tiles, fewest + 1)

        def rows_on_busiest_thread(strips: int) -> int:
            rounds = cdiv(cdiv(tiling.strips, strips) * step * groups, cpu.threads)
            return rounds * (round_up(strips * tiling.strip_tiles, BLOCK_HEIGHT) + 2)

        strips = min(min(range(fewest, most + 1), key=rows_on_busiest_thread), tiling.strips)
        among = cdiv(tiling.strips, strips) * step * groups
        slabs = cpu.chunk_size(targets.per_group, among=among, per_thread=1)
        return cls(tiling, sources, targets, panel, strips, slabs)

    @property
    def depth(self) -> int:
        """Of the GEMMs, which also sum over the source's phases."""
        return self.tiling.source_step**2 * self.inputs.channels

    @property
    def panels(self) -> int:
        return self.outputs.width // self.panel

    def tile_buffer(self, width: int) -> Ref:
        """[column phase, point, tile, channel]"""
        tiling = self.tiling
        tiles = round_up(self.strips * tiling.strip_tiles, BLOCK_HEIGHT)
        return tile_buffer(tiling.target_step, tiling.points**2, tiles=tiles, width=width)

    def copy_tap(self, filters: Ref, tap: Index, part: Index, slab: Index, into: Ref) -> None:
        """A tap's weights from one slab of inputs to one of outputs, as [input, output]."""
        (first, count), (start, _) = self.inputs.span(part), self.outputs.span(slab)

        @each_vector(self.outputs)
        def copy_vectors(lanes: Lanes) -> None:
            read = filter_reader(self.tiling.conv, filters, start + lanes.start, lanes.size, FLOAT)

            @each(count)
            def copy_vector(i: Index) -> None:
                into[i, lanes] = read(tap, first + i)


def _transform_filters(cpu: Cpu, plan: _Plan, filters: Array) -> Array:
    """G·filter·Gᵀ, as [group, row phase, slab, panel in the order of use, depth, output]."""
    tiling, conv, inputs, outputs = plan.tiling, plan.tiling.conv, plan.inputs, plan.outputs
    points, taps, step = tiling.points, range(tiling.taps), tiling.target_step

    def winograd_filters(ids: GridPoint, filters: Ref, matrix: Ref, out: Ref, own: Ref) -> None:
        group, *phases, part, slab = ids
        row_phase, column_phase = phases if conv.transposed else (0, 0)
        source_phase = 0 if conv.transposed else phases[0] * tiling.stride + phases[1]
        first, count = inputs.span(part)

        @each_index(tiling.taps, tiling.taps)
        def copy_tap(a: Index, b: Index) -> None:
            index = group * outputs.per_group + slab
            plan.copy_tap(filters, tiling.tap(phases, (a, b)), part, index, own.at[a, b])

        # A row of points at a time, since the processor follows only a few streams of stores.
        @each_index(points, plan.panels)
        def transform_row(row: Index, panel: Index) -> None:
            start = (column_phase * points + row) * points * plan.panels + panel
            panels = out.at[group, row_phase, slab, lanes_at(start, (points - 1) * plan.panels + 1)]
            factors, weights = matrix.at[row], own.at[..., lanes_at(panel * plan.panel, plan.panel)]

            @each_vector(dataclasses.replace(outputs, width=plan.panel), count)
            def transform_vector(i: Index, lanes: Lanes) -> None:
                terms = [[factors[a] * weights[a, b, i, lanes] for a in taps] for b in taps]
                across = [sum(column[1:], column[0]) for column in terms]
                for k, vector in enumerate(combine(tiling.transforms.taps, across)):
                    panels[k * plan.panels, source_phase * conv.inputs + first + i, lanes] = vector

    panels = step * points**2 * plan.panels
    return cpu.run(
        winograd_filters,
        Result((conv.groups, step, outputs.per_group, panels, plan.depth, plan.panel), FLOAT),
        (conv.groups, tiling.stride, tiling.stride, inputs.per_group, outputs.per_group),
        (filters.ravel(), tiling.transforms.taps.astype(FLOAT)),
        [scratch(FLOAT, tiling.taps, tiling.taps, inputs.width, outputs.width)],
    )


def _multiply(plan: _Plan, count: Index, tiles: Ref, filters: Ref, products: Ref) -> None:
    """Tiles and filters may be as far away as L3, so both are prefetched at an even pace.

    A block fetches the next block's tiles, and its share of the next GEMM's panel.
    """
    step, points, rows_held, depth = tiles.shape
    blocks = quotient(count + BLOCK_HEIGHT - 1, BLOCK_HEIGHT)
    share = min(cdiv(plan.panel, rows_held // BLOCK_HEIGHT), _LINE)
    flat_tiles, flat_filters = (ref.reshape(math.prod(ref.shape)) for ref in (tiles, filters))

    def ahead(flat: Ref, start: Index, pace: int) -> Ref:
        return flat.at[lanes_at(jnp.asarray(start).astype(jnp.uint32), pace * depth)]

    @each_index(step, points, plan.panels, blocks)
    def multiply_block(phase: Index, point: Index, panel: Index, block: Index) -> None:
        rows, index = lanes_at(block * BLOCK_HEIGHT, BLOCK_HEIGHT), phase * points + point
        left, right = tiles.at[phase, point, rows], filters.at[index * plan.panels + panel]
        following = jnp.where(block + 1 < blocks, rows.start + BLOCK_HEIGHT, rows_held)
        next_tiles = ahead(flat_tiles, (index * rows_held + following) * depth, BLOCK_HEIGHT)
        next_panel = (index * plan.panels + panel + 1) * plan.panel
        next_filters = ahead(flat_filters, (next_panel + block * share) * depth, share)

        def row(d: Index) -> Array:
            simd.prefetch(next_tiles, d * BLOCK_HEIGHT)
            simd.prefetch(next_filters, d * share)
            return right[d]

        zeros = [jnp.zeros(plan.panel, FLOAT)] * BLOCK_HEIGHT
        column = lambda d: [left[i, d] for i in range(BLOCK_HEIGHT)]  # noqa: E731
        into = products.at[phase, point, rows, lanes_at(panel * plan.panel, plan.panel)]
        for i, total in enumerate(outer_products(plan.depth, column, row, zeros)):
            into[i] = total


def _transform_products(plan: _Plan, products: Ref, bias: Ref, half: Ref, sums: Ref) -> None:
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
    plan: _Plan, source: Ref, filters: Ref, at: Sequence[Index], bias: Ref, buffers: Sequence[Ref]
) -> None:
    """One strip and slab, from only the pairs of taps and pixels that the convolution has."""
    tiling, width, (strip, row_phase, group, slab) = plan.tiling, plan.outputs.width, at
    step, inputs, (pixels, weights, sums) = tiling.target_step, plan.inputs, buffers

    @each_index(tiling.size, tiling.target_pixels)
    def start_pixel(row: Index, pixel: Index) -> None:
        sums[row, pixel, :width] = bias[:width]

    @each_index(tiling.source_step, inputs.per_group, tiling.taps, tiling.stride, tiling.taps)
    def add_tap(source_phase: Index, part: Index, a: Index, phase: Index, b: Index) -> None:
        tap = tiling.tap((row_phase + source_phase, phase), (a, b))
        plan.copy_tap(filters, tap, part, group * plan.outputs.per_group + slab, weights)
        (_, count), (height, length) = inputs.span(part), tiling.conv.source

        @each(tiling.size)
        def add_row(row: Index) -> None:
            run = tiling.source_run(strip, row_phase + source_phase, row + a)
            inputs.read(source, run, group * inputs.per_group + part, pixels)

            @each(tiling.size * tiling.strip_tiles)
            def add_pixel(pixel: Index) -> None:
                column = tiling.source_column(phase, pixel + b)
                is_pair = within(run.row, height, 0) & within(run.start + column, length, 0)
                place = row, pixel * step + phase % step, lanes_at(0, width)
                add_input = lambda i, total: total + pixels[column, i] * weights[i]  # noqa: E731
                sums[place] = fold(jnp.where(is_pair, count, 0), add_input, sums[place])


def convolve(cpu: Cpu, conv: Convolution, source: Array, filters: Array, output: Output) -> Array:
    tiling, result = Tiling.cheapest(conv, len(source)), output.result
    plan = _Plan.make(cpu, tiling)
    inputs, outputs, across = plan.inputs, plan.outputs, tiling.strip_tiles

    def winograd(
        ids: GridPoint,
        source: Ref,
        filters: tuple[Ref, Ref],
        biases: Ref,
        operands: list[Ref],
        out: Ref,
        *buffers: Ref,
    ) -> None:
        (group, row_phase, part, strips), (plain, transformed) = ids, filters
        rows, tiles, products, half, weights, sums = buffers
        count, first = chunk(strips, plan.strips, tiling.strips)

        @each_index(count, tiling.source_step, inputs.per_group)
        def transform_strip(strip: Index, source_phase: Index, slab: Index) -> None:
            start, channels = inputs.span(slab)
            own = tiles.at[:, :, lanes_at(strip * across, across)]

            def store(phase: Index, a: Index, b: int, tile: Index, lanes: Lanes, v: Array) -> None:
                into = own.at[phase if tiling.conv.transposed else 0, a * tiling.points + b, tile]
                summed = 0 if tiling.conv.transposed else source_phase * tiling.stride + phase
                live = channels - lanes.start if inputs.is_ragged else None
                channel = summed * inputs.channels + start + lanes.start
                simd.prefetch(into, channel, ahead=[2 * plan.depth * FLOAT.itemsize])  # Two tiles.
                store_lanes(into, channel, v, live)

            at = first + strip, row_phase + source_phase, group * inputs.per_group + slab
            tiling.transform_source(inputs, source, at, rows, store)

        @each(*chunk(part, plan.slabs, outputs.per_group))
        def compute_slab(slab: Index) -> None:
            panels = transformed.at[group, row_phase, slab]
            simd.outline(lambda: _multiply(plan, count * across, tiles, panels, products))
            bias = biases.at[group, lanes_at(slab * outputs.width, outputs.width)]

            @each(count)
            def finish_strip(strip: Index) -> None:
                own = products.at[:, :, lanes_at(strip * across, across)]
                _transform_products(plan, own, bias, half, sums)

                @pl.when(~is_finite(sums, tiling.target_pixels, outputs.width))
                def repair() -> None:
                    at = first + strip, row_phase, group, slab
                    _sum_directly(plan, source, plain, at, bias, (rows.at[0], weights, sums))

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
    parts = cdiv(outputs.per_group, plan.slabs)
    return cpu.run(
        winograd,
        Result(row_shape(result.shape), result.dtype),
        (outputs.groups, tiling.target_step, parts, cdiv(tiling.strips, plan.strips)),
        (source, (filters.ravel(), _transform_filters(cpu, plan, filters)), biases, operands),
        [
            inputs.buffer(FLOAT, tiling.points, pixels=tiling.source_pixels),
            plan.tile_buffer(plan.depth),
            plan.tile_buffer(outputs.width),
            scratch(FLOAT, tiling.size, tiling.points, outputs.width),
            scratch(FLOAT, inputs.width, outputs.width),
            outputs.buffer(FLOAT, tiling.size, pixels=tiling.target_pixels),
        ],
    ).reshape(result.shape)
