"""`roi_lines`: a schedule for narrow blocks, with no lanes along the channels.

A line is one block of one row of a box's bins. A group of lines, one for each lane of a register,
is pooled in two passes. Down: each line reduces its rows of x where they lie, with lanes along
the row, in the segments that some bin reads. Transposes then put a line in each lane. Across: each
bin reduces its columns for all the lines at once, in one register for each channel of a block.
More transposes give the rows of the result. No pass needs a gather.

A grid point owns a box, or some of its groups if boxes are few. The gradient runs the same passes
backwards, into a band of rows (see `roi_bands`).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import RoiSumOptions
from jdnn.geometry.roi_bins import empty_sum, rows_and_columns
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.roi.bands import band_plan, each_box_in_band, fewest_rows
from jdnn.pallas.cpu.roi.launch import Launch
from jdnn.pallas.cpu.roi.lists import AxisLists, Box, Lists, covering, each_entry
from jdnn.pallas.cpu.roi.tiles import Range, transposed
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import (
    cdiv,
    chunk,
    clear,
    each,
    fold,
    lanes_at,
    quotient,
    unravel,
    unsigned,
    within,
)
from jdnn.typing import Arrays, GridPoint, Index, Lanes, Ref, Refs, Result, Shape, Shaped

LINES = "roi_lines"
# Registers in a segment. More would share a row's bookkeeping, but overshoot a narrow box.
_SEGMENT = 2
_BAND_ROWS = 64


def by_rows(shape: Shape) -> Shape:
    """A map's shape with each row's pixels and channels in one axis."""
    rows, columns = rows_and_columns(shape)
    return *shape[:3], rows, columns * shape[-1]


class Columns(NamedTuple):
    """Scratch for a group of lines, in squares of `side` lines by `side` of their elements."""

    squares: Ref
    side: int
    block: int

    @staticmethod
    def scratch(dtype: jnp.dtype, length: int, side: int) -> Ref:
        return scratch(dtype, cdiv(length, _SEGMENT * side) * _SEGMENT * side * side)

    def row(self, square: Index, line: Index) -> Lanes:
        """Where a square has one line, when it is not transposed."""
        return lanes_at((unsigned(square) * self.side + unsigned(line)) * self.side, self.side)

    def column(self, number: Index) -> Lanes:
        """Where the transposed squares have one pixel or bin of all the lines."""
        return lanes_at(number * (self.block * self.side), self.block * self.side)

    def transpose(self, count: Index, first: Index = 0) -> None:
        @each(count)
        def one_square(k: Index) -> None:
            square = lanes_at((unsigned(first) + unsigned(k)) * self.side**2, self.side**2)
            self.squares[square] = transposed(self.squares[square])

    def clear_segment(self, segment: Index) -> None:
        zeros = jnp.zeros(_SEGMENT * self.side, self.squares.dtype)
        each(self.side, unroll=4)(lambda line: self.set_segment(segment, line, zeros))

    def set_segment(self, segment: Index, line: Index, vector: Array) -> None:
        for k, piece in enumerate(jnp.split(vector, _SEGMENT)):
            self.squares[self.row(segment * _SEGMENT + k, line)] = piece

    def get_segment(self, segment: Index, line: Index) -> Array:
        rows = (self.row(segment * _SEGMENT + k, line) for k in range(_SEGMENT))
        return jnp.concatenate([self.squares[row] for row in rows])


def _list_segments(segments: Ref, across: AxisLists, block: int, length: int) -> Array:
    """Marks the segments of this `length` that a box reads, lists them, and gives their count."""
    clear(segments, (), segments.shape[0])

    @each(across.bins)
    def mark_bin(j: Index) -> None:
        @each_entry(across, j)
        def mark_pixel(column: Array, _: Array) -> None:
            for channel in {0, block - 1}:
                segments[quotient(column * block + channel, length)] = jnp.uint32(1)

    def keep(k: Index, count: Array) -> Array:
        marked = segments[k].astype(jnp.int32)
        segments[count] = unsigned(k)
        return count + marked

    return fold(segments.shape[0], keep, jnp.int32(0))


def _scratch(cpu: Cpu, x: Shaped, out: Shaped, options: RoiSumOptions) -> list[object]:
    dtype, length = accumulator_type(x), by_rows(x.shape)[-1]
    side = cpu.lanes(dtype)
    return [
        Lists.scratch(x, out, options.max_samples),
        scratch(jnp.uint32, cdiv(length, _SEGMENT * side)),
        *(Columns.scratch(dtype, by_rows(like.shape)[-1], side) for like in (x, out)),
    ]


def each_group(lines: Range, side: int) -> Callable[[Callable[[Index, Index], None]], None]:
    """Runs the decorated function on the count and the start of each group of these lines."""
    count, start = lines

    def run(body: Callable[[Index, Index], None], group: Index) -> None:
        body(jnp.minimum(count - group * side, side), start + group * side)

    return lambda body: each(quotient(count + side - 1, side))(functools.partial(run, body))


def forward(cpu: Cpu, options: RoiSumOptions, result: Result, arrays: Arrays) -> Launch:
    """A box whose image is negative is skipped."""
    x_like, (sets, boxes, blocks, *_, block) = arrays["x"], result.shape
    dtype, (bins_y, bins_x) = accumulator_type(x_like), rows_and_columns(result.shape)
    side, out_squares = cpu.lanes(dtype), cdiv(bins_x * block, cpu.lanes(dtype))
    length, lines = _SEGMENT * side, bins_y * blocks
    share = side * cpu.chunk_size(cdiv(lines, side), among=sets * boxes, per_thread=2)

    def pool_box(
        ids: GridPoint, refs: Refs, out: Ref, lists: Lists, segments: Ref, *squares: Ref
    ) -> None:
        box, (down, across), mine = (ids[0], ids[1]), lists, chunk(ids[2], share, lines)
        image, (pixels, sums) = refs["image"][box], (Columns(s, side, block) for s in squares)
        lists.fill(refs, box, covering(mine, blocks))
        segment_count = _list_segments(segments, across, block, length)

        @each_group(mine, side)
        def one_group(count: Index, first: Index) -> None:
            @each(count)
            def blend_line(line: Index) -> None:
                i, k = unravel(first + line, (bins_y, blocks))

                @each(segment_count)
                def blend_segment(number: Index) -> None:
                    segment = segments[number]

                    def add_row(row: Array, weight: Array, total: Array) -> Array:
                        values = simd.load(
                            refs["x"].at[box[0], image, k, row], segment * length, length
                        )
                        return total + values.astype(dtype) * weight

                    pixels.set_segment(
                        segment, line, down.fold(i, add_row, jnp.zeros(length, dtype))
                    )

            each(segment_count)(
                lambda number: pixels.transpose(_SEGMENT, segments[number] * _SEGMENT)
            )

            @each(bins_x)
            def sum_bin(j: Index) -> None:
                def add_column(column: Array, weight: Array, total: Array) -> Array:
                    return total + pixels.squares[pixels.column(column)] * weight

                blank = jnp.full(block * side, empty_sum(across.scale(refs, box, j)))
                sums.squares[sums.column(j)] = across.fold(j, add_column, blank)

            sums.transpose(out_squares)

            @each(count)
            def store_line(line: Index) -> None:
                i, k = unravel(first + line, (bins_y, blocks))
                blank = empty_sum(down.scale(refs, box, i))

                @each(out_squares)
                def store_square(square: Index) -> None:
                    values = sums.squares[sums.row(square, line)] + blank
                    simd.store(out.at[*box, k, i], square * side, values.astype(out.dtype))

    def roi_lines_sum(
        ids: GridPoint, refs: Refs, outputs: Refs, lists: Lists, *buffers: Ref
    ) -> None:
        pl.when(refs["image"][ids[0], ids[1]] >= 0)(
            lambda: pool_box(ids, refs, outputs["out"], lists, *buffers)
        )

    arrays = arrays | {"x": x_like.reshape(by_rows(x_like.shape))}
    like, grid = Result(by_rows(result.shape), result.dtype), (sets, boxes, cdiv(lines, share))
    return Launch(
        roi_lines_sum, {"out": like}, grid, [arrays], _scratch(cpu, x_like, result, options)
    )


def input_gradient(cpu: Cpu, options: RoiSumOptions, result: Result, arrays: Arrays) -> Array:
    """Bands are high enough for a box's lines in one to fill most of a group."""
    out_like, (sets, images, blocks, *_, block) = arrays["out"], result.shape
    dtype, (bins_y, bins_x) = accumulator_type(result), rows_and_columns(out_like.shape)
    height, width = rows_and_columns(result.shape)
    side, out_squares = cpu.lanes(dtype), cdiv(bins_x * block, cpu.lanes(dtype))
    length, rows = _SEGMENT * side, cdiv(height, cdiv(height, max(_BAND_ROWS, fewest_rows(result))))
    row_segments = cdiv(width * block, length)

    def roi_lines_spread(
        ids: GridPoint,
        refs: Refs,
        x: Ref,
        totals: Ref,
        lists: Lists,
        segments: Ref,
        *squares: Ref,
    ) -> None:
        image, band, (down, across) = (ids[0], ids[1]), chunk(ids[2], rows, height), lists
        pixels, sums = (Columns(ref, side, block) for ref in squares)

        def each_piece(body: Callable[[Index, Index, Index], None]) -> None:
            each(blocks)(
                lambda k: each(band[0])(
                    lambda row: each(row_segments)(functools.partial(body, k, row))
                )
            )

        @each_piece
        def clear_piece(k: Index, row: Index, segment: Index) -> None:
            totals[k, row, segment] = jnp.zeros(length, dtype)

        @each_box_in_band(refs, image, height, band)
        def add_box(box: Box, bin_rows: Range) -> None:
            lists.fill(refs, box, bin_rows)
            segment_count = _list_segments(segments, across, block, length)

            @each_group((bin_rows[0] * blocks, bin_rows[1] * blocks), side)
            def one_group(count: Index, first: Index) -> None:
                @each(count)
                def load_line(line: Index) -> None:
                    i, k = unravel(first + line, (bins_y, blocks))

                    @each(out_squares)
                    def load_square(square: Index) -> None:
                        values = simd.load(refs["out"].at[*box, k, i], square * side, side)
                        sums.squares[sums.row(square, line)] = values.astype(dtype)

                sums.transpose(out_squares)
                each(segment_count)(lambda number: pixels.clear_segment(segments[number]))

                @each(bins_x)
                def spread_bin(j: Index) -> None:
                    cotangent = sums.squares[sums.column(j)]

                    @each_entry(across, j)
                    def add_column(column: Array, weight: Array) -> None:
                        pixels.squares[pixels.column(column)] += cotangent * weight

                each(segment_count)(
                    lambda number: pixels.transpose(_SEGMENT, segments[number] * _SEGMENT)
                )

                @each(count)
                def spread_line(line: Index) -> None:
                    i, k = unravel(first + line, (bins_y, blocks))

                    @each_entry(down, i)
                    def one_row(row: Array, weight: Array) -> None:
                        def add_segment(number: Index) -> None:
                            segment = segments[number]
                            at = k, row - unsigned(band[1]), segment
                            totals[at] += pixels.get_segment(segment, line) * weight

                        pl.when(within(row, *band))(lambda: each(segment_count)(add_segment))

        @each_piece
        def store_piece(k: Index, row: Index, segment: Index) -> None:
            values = totals[k, row, segment].astype(x.dtype)
            simd.store(x.at[*image, k, band[1] + row], segment * length, values)

    arrays = arrays | band_plan(arrays, result, interpolated=True)
    arrays["out"] = out_like.reshape(by_rows(out_like.shape))
    buffers = [
        scratch(dtype, blocks, rows, row_segments, length),
        *_scratch(cpu, result, out_like, options),
    ]
    like, grid = Result(by_rows(result.shape), result.dtype), (sets, images, cdiv(height, rows))
    return cpu.run(roi_lines_spread, like, grid, [arrays], buffers)
