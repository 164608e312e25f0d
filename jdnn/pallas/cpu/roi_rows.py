"""Two schedules for one row of a box's bins, each in both directions (see `cpu.roi`).

A schedule takes x in the shape of its `view`, and an `image` is an index into that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.roi_lists import Lists
from jdnn.pallas.loops import LaneLoop, clear, each, each_block, fold, lanes_at, quotient, within
from jdnn.typing import Index, Lanes, Ref, Refs, Shaped

Blank = Callable[[Index], Array]
Store = Callable[[Index, Lanes, Array], None]
Cotangent = Callable[[Index, Lanes], Array]


class Buffers(NamedTuple):
    """A grid point's scratch: a box's lists, and what `ByLines` adds to them."""

    down: Lists
    across: Lists
    line: Any = None
    blocks: Any = None
    block_count: Any = None


class ByPixels:
    """Vectors run along channels. Each bin reads its own pixels, and its sum stays in registers."""

    def __init__(self, cpu: Cpu, x: Shaped, bins: tuple[int, ...], max_samples: int | None):
        self.cpu, self.dtype, self.bins, self.max_samples = (
            cpu,
            accumulator_type(x),
            bins,
            max_samples,
        )
        *_, self.height, self.width, self.channels = self.view = x.shape

    def scratch(self) -> Buffers:
        axes = zip(self.bins, (self.height, self.width), strict=True)
        return Buffers(*(Lists.scratch(*axis, self.max_samples, self.dtype) for axis in axes))

    def start(self, buffers: Buffers, boxes: Refs, box: tuple[Index, ...]) -> None:
        """Prepares the buffers for a box."""
        buffers.down.fill(boxes["runs_y"], boxes["terms_y"], box, self.height)
        buffers.across.fill(boxes["runs_x"], boxes["terms_x"], box, self.width)

    def clear(self, x: Ref, image: tuple[Index, ...], row: Index) -> None:
        each(self.width)(lambda column: clear(x, (*image, row, column), self.channels))

    def add_up(
        self,
        buffers: Buffers,
        x: Ref,
        image: tuple[Index, ...],
        i: Index,
        blank: Blank,
        store: Store,
    ) -> None:
        """Calls `store(j, lanes, sum)` for every bin j of row i. A sum starts from `blank(j)`."""

        @each(self.bins[1])
        def sum_bin(j: Index) -> None:
            start = blank(j)

            @each_block(self.channels, self.cpu.vector_block(self.dtype))
            def sum_block(lanes: Lanes) -> None:
                def add_row(row: Array, weight_y: Array, total: Array) -> Array:
                    def add(column: Array, weight_x: Array, total: Array) -> Array:
                        pixel = x[*image, row, column, lanes].astype(self.dtype)
                        return total + pixel * (weight_y * weight_x)

                    return buffers.across.fold(j, add, total)

                store(j, lanes, buffers.down.fold(i, add_row, jnp.full(lanes.size, start)))

    def spread(
        self,
        buffers: Buffers,
        x: Ref,
        image: tuple[Index, ...],
        i: Index,
        band: tuple[Index, Index],
        cotangent: Cotangent,
    ) -> None:
        """The transpose of `add_up`, for the rows of x in a band."""

        def add_row(row: Array, weight_y: Array) -> None:
            @each(self.bins[1])
            def spread_bin(j: Index) -> None:
                @each_block(self.channels, self.cpu.vector_block(self.dtype))
                def spread_block(lanes: Lanes) -> None:
                    values = cotangent(j, lanes)

                    @buffers.across.each(j)
                    def add_pixel(column: Array, weight_x: Array) -> None:
                        x[*image, row, column, lanes] += values * (weight_y * weight_x)

        @buffers.down.each(i)
        def one_row(row: Array, weight_y: Array) -> None:
            pl.when(within(row, *band))(lambda: add_row(row, weight_y))


class ByLines(ByPixels):
    """For channels that fit in one vector. Vectors run along a line of pixels and channels.

    The rows under a row of bins are blended into one line, in the blocks that some bin reads, and
    each bin then reads that line alone. The last block overlaps the one before it.
    """

    def __init__(self, cpu: Cpu, x: Shaped, bins: tuple[int, ...], max_samples: int | None):
        super().__init__(cpu, x, bins, max_samples)
        self.length = self.width * self.channels
        self.view = *x.shape[:-2], self.length
        self.block = min(cpu.vector_block(self.dtype, 2), self.length)

    def scratch(self) -> Buffers:
        blocks = scratch(jnp.uint32, pl.cdiv(self.length, self.block))
        line, count = scratch(self.dtype, self.length), scratch(jnp.int32, 1)
        return super().scratch()._replace(line=line, blocks=blocks, block_count=count)

    def start(self, buffers: Buffers, boxes: Refs, box: tuple[Index, ...]) -> None:
        """Also marks the blocks that are read, then turns the marks into a list of starts."""
        super().start(buffers, boxes, box)
        blocks = buffers.blocks
        clear(blocks, (), blocks.shape[0])

        @each(self.bins[1])
        def mark_bin(j: Index) -> None:
            @buffers.across.each(j)
            def mark_pixel(column: Array, _: Array) -> None:
                for channel in (0, self.channels - 1):
                    blocks[quotient(column * self.channels + channel, self.block)] = jnp.uint32(1)

        def keep(k: Index, count: Array) -> Array:
            marked = blocks[k].astype(jnp.int32)
            blocks[count] = jnp.minimum(k * self.block, self.length - self.block).astype(jnp.uint32)
            return count + marked

        buffers.block_count[0] = fold(blocks.shape[0], keep, jnp.int32(0))

    def clear(self, x: Ref, image: tuple[Index, ...], row: Index) -> None:
        clear(x, (*image, row), self.length)

    def _each_block(self, buffers: Buffers) -> LaneLoop:
        count = buffers.block_count[0]
        return lambda body: each(count)(lambda k: body(lanes_at(buffers.blocks[k], self.block)))

    def _pixel(self, column: Array) -> Lanes:
        return lanes_at(column * self.channels, self.channels)

    def add_up(
        self,
        buffers: Buffers,
        x: Ref,
        image: tuple[Index, ...],
        i: Index,
        blank: Blank,
        store: Store,
    ) -> None:
        down, across, line = buffers[:3]

        @self._each_block(buffers)
        def blend_block(lanes: Lanes) -> None:
            def add(row: Array, weight: Array, total: Array) -> Array:
                return total + x[*image, row, lanes].astype(self.dtype) * weight

            line[lanes] = down.fold(i, add, jnp.zeros(self.block, self.dtype))

        @each(self.bins[1])
        def sum_bin(j: Index) -> None:
            def add(column: Array, weight: Array, total: Array) -> Array:
                return total + line[self._pixel(column)] * weight

            total = across.fold(j, add, jnp.full(self.channels, blank(j)))
            store(j, lanes_at(0, self.channels), total)

    def spread(
        self,
        buffers: Buffers,
        x: Ref,
        image: tuple[Index, ...],
        i: Index,
        band: tuple[Index, Index],
        cotangent: Cotangent,
    ) -> None:
        down, across, line = buffers[:3]
        zeros = jnp.zeros(self.block, self.dtype)

        @pl.when(down.fold(i, lambda row, _, hit: hit | within(row, *band), jnp.bool_(False)))
        def in_band() -> None:
            @self._each_block(buffers)
            def clear_block(lanes: Lanes) -> None:
                line[lanes] = zeros

            @each(self.bins[1])
            def spread_bin(j: Index) -> None:
                values = cotangent(j, lanes_at(0, self.channels))

                @across.each(j)
                def add_pixel(column: Array, weight: Array) -> None:
                    line[self._pixel(column)] += values * weight

            @self._each_block(buffers)
            def spread_block(lanes: Lanes) -> None:
                # Taken out, so that an overlap is not added twice.
                values, line[lanes] = line[lanes], zeros

                @down.each(i)
                def one_row(row: Array, weight: Array) -> None:
                    @pl.when(within(row, *band))
                    def add_row() -> None:
                        x[*image, row, lanes] += values * weight


def schedule_for(cpu: Cpu, x: Shaped, out: Shaped, max_samples: int | None) -> ByPixels:
    kind = ByLines if x.shape[-1] <= cpu.lanes(accumulator_type(x)) else ByPixels
    return kind(cpu, x, out.shape[2:4], max_samples)
