"""Moves runs of pixels between an array in any layout and scratch with the channels in its lanes.

A kernel that works on such scratch needs no code for layouts, types or padding. Arrays are
[N, blocks, spatial..., block] (see `layouts.storage`). Channels-first ones are transposed in
registers, a square at a time.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.geometry.epilogue import Epilogue
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.tiles.padded import Padded
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import (
    broadcast_index,
    cdiv,
    each,
    fold,
    lanes_at,
    quotient,
    unravel,
    unsigned,
    within,
)
from jdnn.typing import Index, Ref, Shape

# In pixels. A longer run would only fill the queue of cache misses.
_LONGEST_PREFETCH = 32


def round_up(size: int, step: int) -> int:
    return cdiv(size, step) * step


def even_chunk(size: int, longest: int) -> int:
    """The shortest length that cuts `size` into as few chunks as `longest` does."""
    return cdiv(size, cdiv(size, max(longest, 1)))


def load_lanes(ref: Ref, start: Index, lanes: int, *, may_overhang: bool) -> Array:
    return simd.load(ref, start, lanes) if may_overhang else ref[lanes_at(start, lanes)]


def store_lanes(ref: Ref, start: Index, vector: Array, count: Index | None) -> None:
    """Stores the first `count` lanes. None stands for all, and needs no mask."""
    if count is None:
        ref[lanes_at(start, len(vector))] = vector
    else:
        simd.store(ref, start, vector, count)


def each_index(*counts: Index) -> Callable[[Callable[..., None]], None]:
    """Nested loops. The decorated function takes an index for each count."""
    if not counts:
        return lambda body: body()
    inner = each_index(*counts[1:])
    return lambda body: each(counts[0])(lambda i: inner(functools.partial(body, i)))


def clear_buffer(buffer: Ref) -> None:
    @each_index(*buffer.shape[:-1])
    def store_zeros(*at: Index) -> None:
        buffer[at] = jnp.zeros(buffer.shape[-1], buffer.dtype)


def is_finite(buffer: Ref, pixels: int, width: int) -> Array:
    """Whether all of `buffer[:, :pixels, :width]` is. Zero times anything else is NaN."""

    def add_row(row: Index, total: Array) -> Array:
        return fold(pixels, lambda k, total: total + 0 * buffer[row, k, :width], total)

    return fold(buffer.shape[0], add_row, jnp.zeros(width, buffer.dtype)).sum() == 0


def row_shape(shape: Shape) -> Shape:
    """An array's shape as `Slabs` takes it: with three spatial axes, and no block of 1."""
    images, blocks, *sizes, block = shape
    return images, blocks, *[1] * (3 - len(sizes)), *sizes, *[block] * (block > 1)


class Run(NamedTuple):
    """Some pixels of one row. Any of them may be outside the array."""

    image: Index
    depth: Index
    row: Index
    start: Index
    length: int

    def in_data_of(self, padded: Padded) -> "Run":
        return Run(self.image, *padded.locate(self.depth, self.row, self.start), self.length)


def read_padded(
    padded: Padded,
    run: Run,
    read_run: Callable[[Ref, Run], None],
    read_pixel: Callable[[Ref, Run, Index], None],
) -> None:
    """Reads the run as if its margins were zeros, and then each pixel in them to its place."""
    own = run.in_data_of(padded)
    read_run(padded.data, own)

    @pl.when(within(own.depth, padded.sizes[0], 0) & within(own.row, padded.sizes[1], 0))
    def read_margins() -> None:
        @padded.each_in_margins(run.start, run.length)
        def read_margin(place: Index, column: Index) -> None:
            read_pixel(padded.data, own._replace(start=column, length=1), unsigned(place))


@dataclasses.dataclass(frozen=True)
class Slabs:
    """Cuts each group's `channels` into slabs of `width`. The last of a group may be short."""

    cpu: Cpu
    groups: int
    channels: int
    width: int

    @property
    def per_group(self) -> int:
        return cdiv(self.channels, self.width)

    @property
    def is_ragged(self) -> bool:
        return self.channels % self.width > 0

    def span(self, slab: Index) -> tuple[Index, Index]:
        """A slab's first channel, and how many it has. Slabs are numbered through all groups."""
        group, index = unravel(slab, (self.groups, self.per_group))
        start = index * self.width
        count = jnp.minimum(self.width, self.channels - start) if self.is_ragged else self.width
        return group * self.channels + start, count

    def buffer(self, dtype: jnp.dtype, *rows: int, pixels: int) -> Ref:
        """Scratch for runs of pixels, with room for whole squares, and a vector at any channel.

        A pixel is an odd number of vectors, which spreads a channel over the cache's sets.
        """
        lanes = self.cpu.lanes(dtype)
        vectors = cdiv(self.width, lanes) + 1 | 1
        return scratch(dtype, *rows, round_up(pixels, lanes), vectors * lanes)

    def read(self, array: Ref | Padded, run: Run, slab: Index, buffer: Ref) -> None:
        """Pixels outside the array are 0. Lanes past the slab's channels hold anything."""
        if isinstance(array, Padded):
            return read_padded(
                array,
                run,
                lambda data, run: self.read(data, run, slab, buffer),
                lambda data, run, place: self._read_pixel(data, run, slab, buffer, place),
            )
        first, _ = self.span(slab)
        inside = within(run.depth, array.shape[2], 0) & within(run.row, array.shape[3], 0)
        if len(array.shape) == 5:
            return self._read_planes(array, run, first, inside, buffer)
        low = jnp.where(inside, jnp.clip(-run.start, 0, run.length), run.length)
        high = jnp.clip(array.shape[4] - run.start, low, run.length)

        @each(run.length - (high - low))
        def pad_pixel(i: Index) -> None:
            pixel = jnp.where(i < low, i, i + high - low)
            buffer[pixel, : self.width] = jnp.zeros(self.width, buffer.dtype)

        self._read_inside(array, run, first, (high - low, low), buffer)

    def _read_inside(
        self, array: Ref, run: Run, first: Index, pixels: tuple[Index, Index], buffer: Ref
    ) -> None:
        """Copies channels from `first`, for the count and start of some of the run's `pixels`."""
        piece = self._piece(array)

        @each(self.width // piece)
        def read_piece(k: Index) -> None:
            block, lane = unravel(first + k * piece, (-1, array.shape[-1]))
            row = array.at[run.image, simd.clamped(block), run.depth, run.row]
            may_overhang = self.is_ragged and array.shape[1] == 1

            @each(*pixels)
            def read_pixel(i: Index) -> None:
                pixel = row.at[unsigned(run.start + i)]
                vector = load_lanes(pixel, lane, piece, may_overhang=may_overhang)
                buffer[unsigned(i), lanes_at(k * piece, piece)] = vector.astype(buffer.dtype)

    def _read_pixel(self, array: Ref, run: Run, slab: Index, buffer: Ref, place: Index) -> None:
        """Copies the run's first pixel, which is inside, to one place of the buffer."""
        first, count = self.span(slab)
        if len(array.shape) == 6:
            return self._read_inside(array, run, first, (1, 0), buffer.at[lanes_at(place, 1)])

        @each(count)
        def read_plane(c: Index) -> None:
            value = array[run.image, unsigned(first + c), run.depth, run.row, run.start]
            buffer[place, c] = value.astype(buffer.dtype)

    def _read_planes(self, array: Ref, run: Run, first: Index, inside: Array, buffer: Ref) -> None:
        side = self.cpu.lanes(buffer.dtype)
        squares = cdiv(self.width, side), cdiv(run.length, side)

        @each(math.prod(squares))
        def read_square(index: Index) -> None:
            channel, pixel = (side * k for k in unravel(index, squares))
            start = jnp.where(inside, run.start + pixel, -side)

            def transpose(square: Ref) -> None:
                @each(side, unroll=side)
                def read_plane(c: Index) -> None:
                    at = unsigned(first + channel + c), run.depth, run.row
                    row = array.at[run.image, *map(simd.clamped, at)]
                    square[c] = simd.load(row, start, side).astype(buffer.dtype)

                _store_transposed(_load_square(square, 0, 0, side), buffer, pixel, channel)

            pl.run_scoped(transpose, scratch(buffer.dtype, side, side))

    def prefetch(self, array: Ref | Padded, run: Run, channel: Index) -> None:
        """Fetches the cache lines that hold a vector of channels, if channels are in lanes."""
        if isinstance(array, Padded):
            return self.prefetch(array.data, run.in_data_of(array), channel)
        if len(array.shape) == 6 and run.length <= _LONGEST_PREFETCH:
            block, lane = unravel(channel, (-1, array.shape[-1]))
            length = min(run.length, array.shape[4])
            pixels = lanes_at(unsigned(jnp.maximum(run.start, 0)), length)
            row = array.at[run.image, block, run.depth, run.row, pixels]
            each(length, unroll=length)(lambda i: simd.prefetch(row, i, lane))

    def write(
        self,
        buffer: Ref,
        out: Ref,
        run: Run,
        slab: Index,
        epilogue: Epilogue,
        operands: Sequence[Ref],
        pixels: Index | None = None,
    ) -> None:
        """Runs the epilogue and stores the run, or its first `pixels`, as far as it is inside.

        Its row must be.
        """
        first, count = self.span(slab)
        length = jnp.minimum(run.length if pixels is None else pixels, out.shape[4] - run.start)

        def finish(sums: Array, at: Sequence[Index], start: Index, live: Index | None) -> None:
            values = [_read_operand(ref, at, start, len(sums), live) for ref in operands]
            store_lanes(out.at[*at], start, epilogue.apply(sums, values, out.dtype), live)

        def write_planes(planes: Ref) -> None:
            @each(cdiv(self.width, side) * squares)
            def transpose_square(index: Index) -> None:
                channel, pixel = (side * k for k in unravel(index, (-1, squares)))
                square = _load_square(buffer, pixel, channel, side)
                _store_transposed(square, planes, channel, pixel)

            @each(count)
            def write_plane(c: Index) -> None:
                @each(quotient(length + side - 1, side))
                def write_vector(k: Index) -> None:
                    at = run.image, first + c, run.depth, run.row
                    sums = planes[c, lanes_at(unsigned(k * side), side)]
                    finish(sums, at, run.start + k * side, length - k * side)

        if len(out.shape) == 5:
            side = self.cpu.lanes(buffer.dtype)
            squares = cdiv(run.length, side)
            shape = round_up(self.width, side), (squares | 1) * side
            return pl.run_scoped(write_planes, scratch(buffer.dtype, *shape))
        piece, skipped = self._piece(out), jnp.maximum(-run.start, 0)

        @each(quotient(count + piece - 1, piece))
        def write_piece(k: Index) -> None:
            block, lane = unravel(first + k * piece, (-1, out.shape[-1]))
            live = count - k * piece if self.channels % piece else None

            @each(length - skipped, skipped)
            def write_pixel(i: Index) -> None:
                at = run.image, block, run.depth, run.row, unsigned(run.start + i)
                finish(buffer[unsigned(i), lanes_at(k * piece, piece)], at, lane, live)

    def _piece(self, array: Ref) -> int:
        """The most channels of a slab that are always next to each other in the array."""
        if array.shape[1] == 1:
            return self.width
        return math.gcd(array.shape[-1], self.width, self.channels if self.groups > 1 else 0)


def _load_square(buffer: Ref, row: Index, column: Index, side: int) -> list[Array]:
    rows, is_narrow = buffer.at[lanes_at(row, side)], buffer.shape[-1] % side > 0
    return [load_lanes(rows.at[k], column, side, may_overhang=is_narrow) for k in range(side)]


def _store_transposed(square: Sequence[Array], buffer: Ref, row: Index, column: Index) -> None:
    side = len(square)
    rows, count = buffer.at[lanes_at(row, side)], side if buffer.shape[-1] % side else None
    for k, vector in enumerate(simd.transpose(square)):
        store_lanes(rows.at[k], column, vector, count)


def _read_operand(
    ref: Ref, at: Sequence[Index], start: Index, lanes: int, live: Index | None
) -> Array:
    """An operand has the result's axes or 1 in their place, and perhaps no axis for a block."""
    index = broadcast_index(ref, *at)
    if len(ref.shape) == len(at):
        return ref[*index]
    if ref.shape[-1] == 1:
        return ref[*index, 0]
    return load_lanes(ref.at[*index], start, lanes, may_overhang=live is not None)
