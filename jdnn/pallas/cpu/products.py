"""The products of a convolution's columns, filters and output, for one tile.

`columns` holds a segment's samples at one kernel position, a row for each point. `out(i)` reads
the cotangent of the i-th point, by output channel or by a slice of them.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.machine import Cpu, scratch
from jdnn.pallas.cpu.matmul import BLOCK_HEIGHT, multiply, pack, unpacker
from jdnn.pallas.loops import Index, each, each_block, fold, quotient, shifted

Body = Callable[[Index, Any], None]

# Points to a tile: enough to repay fetching a panel of filters, few enough to stay in L2.
TILE = 16 * BLOCK_HEIGHT
# A panel of filters this deep fits in L1.
_LONGEST_SEGMENT = 320


def row_reader(ref: Any, at: Callable[[Index], tuple[Any, ...]], start: Index) -> Any:
    """The `out` of the products, for the rows `at(i)` of a ref and the channels from `start`."""

    def row(i: Index) -> Callable[[Any], Array]:
        index = at(i)
        return lambda o: ref[*index, shifted(o, start) if isinstance(o, pl.Slice) else o + start]

    return row


class Dense:
    """A segment is a stretch of channels that shares its taps and its filters."""

    def __init__(self, cpu: Cpu, dtype: Any, filter_shape: tuple[int, ...], tap_groups: int):
        self.cpu, self.dtype, self.tap_groups = cpu, dtype, tap_groups
        self.positions, groups, inputs, outputs = filter_shape
        per_tap_group = groups * inputs // tap_groups
        # Channels in a segment, the outputs that it feeds, and how many segments feed the same.
        self.length, self.outputs, self.sharers = self._segment(per_tap_group, inputs, outputs)
        self.segments_per_group = per_tap_group // self.length
        self.segments = tap_groups * self.segments_per_group

    def _segment(self, per_tap_group: int, inputs: int, outputs: int) -> tuple[int, int, int]:
        length = math.gcd(inputs, per_tap_group)
        while length > _LONGEST_SEGMENT and length % 2 == 0:
            length //= 2
        return length, outputs, inputs // length

    def first_output(self, segment: Index) -> Index:
        return quotient(segment, self.sharers) * self.outputs

    def sample(self, point: Index, segment: Index, k: Index) -> Index:
        """The place in the plan."""
        group = quotient(segment, self.segments_per_group)
        return (point * self.tap_groups + group) * self.positions + k

    def columns(self, tile: int) -> Any:
        """The extra cache line keeps rows of a power-of-two length out of each other's sets."""
        return scratch(self.dtype, tile, self.length + 16)

    def block_shape(self) -> tuple[int, int]:
        """The filters of one position and one segment."""
        return self.length, self.outputs

    def arrange(self, filters: Array, *, transposed: bool) -> Array:
        blocks = filters.astype(self.dtype).reshape(self.positions, -1, *self.block_shape())
        return pack(self.cpu, blocks.swapaxes(-1, -2) if transposed else blocks)

    def forward(
        self, count: Index, columns: Any, filters: Any, block: Any, y: Any, at: Any
    ) -> None:
        """y[at(i, lanes)] += columns[i] @ filters[block]"""
        shape, right = (count, self.length, self.outputs), unpacker(filters, *block)
        multiply(self.cpu, shape, lambda i: lambda d: columns[i, d], right, y, at, add=True)

    def backward(self, count: Index, columns: Any, filters: Any, block: Any, out: Any) -> None:
        """columns[i] = out(i) @ filters[block].T"""
        shape, right = (count, self.outputs, self.length), unpacker(filters, *block)
        multiply(self.cpu, shape, out, right, columns, lambda i, lanes: (i, lanes), add=False)

    def correlate(self, count: Index, columns: Any, filters: Any, block: Any, out: Any) -> None:
        """filters[block] += columns.T @ out"""
        multiply(
            self.cpu,
            (self.length, count, self.outputs),
            lambda c: lambda i: columns[i, c],
            lambda i, lanes: out(i)(lanes),
            filters,
            lambda c, lanes: (*block, c, lanes),
            add=True,
            stage=columns.shape[0],
        )


class Depthwise(Dense):
    """One filter per channel: the products are elementwise, so a segment spans many filters."""

    def _segment(self, per_tap_group: int, inputs: int, outputs: int) -> tuple[int, int, int]:
        return per_tap_group, per_tap_group, 1

    def block_shape(self) -> tuple[int, int]:
        return 1, self.length

    def arrange(self, filters: Array, *, transposed: bool) -> Array:
        return filters.astype(self.dtype).reshape(self.positions, -1, self.length)

    def _elementwise(self, count: Index) -> Callable[[Body], None]:
        blocks = each_block(self.length, self.cpu.width(self.dtype))
        return lambda body: each(count)(lambda i: blocks(lambda lanes: body(i, lanes)))

    def forward(
        self, count: Index, columns: Any, filters: Any, block: Any, y: Any, at: Any
    ) -> None:
        @self._elementwise(count)
        def _(i: Index, lanes: Any) -> None:
            y[at(i, lanes)] += columns[i, lanes] * filters[*block, lanes]

    def backward(self, count: Index, columns: Any, filters: Any, block: Any, out: Any) -> None:
        @self._elementwise(count)
        def _(i: Index, lanes: Any) -> None:
            columns[i, lanes] = out(i)(lanes) * filters[*block, lanes]

    def correlate(self, count: Index, columns: Any, filters: Any, block: Any, out: Any) -> None:
        @each_block(self.length, self.cpu.width(self.dtype))
        def _(lanes: Any) -> None:
            zeros = jnp.zeros(lanes.size, self.dtype)
            total = fold(count, lambda i, total: total + columns[i, lanes] * out(i)(lanes), zeros)
            filters[*block, 0, lanes] += total


def product_for(cpu: Cpu, dtype: Any, filter_shape: tuple[int, ...], tap_groups: int) -> Dense:
    kind = Depthwise if filter_shape[2:] == (1, 1) else Dense
    return kind(cpu, dtype, filter_shape, tap_groups)
