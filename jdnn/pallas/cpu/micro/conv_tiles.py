"""The GEMMs between a convolution's columns, filters and output, for one tile.

`columns` holds a segment's samples at one kernel position, a row for each point. `out(i)` reads
the cotangent of the i-th point, by output channel or by a slice of them.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.micro.gemm import BLOCK_HEIGHT, gemm, pack, unpacker
from jdnn.pallas.loops import each, each_block, fold, quotient, shifted
from jdnn.typing import Index, Lanes, Ref

Body = Callable[[Index, Lanes], None]
# The index of a ref for the i-th point and some of its channels.
Place = Callable[[Index, Lanes], tuple[object, ...]]
RowReader = Callable[[Index], Callable[[Index | Lanes], Array]]

# Points to a tile: enough to repay fetching a panel of filters, few enough to stay in L2.
TILE = 16 * BLOCK_HEIGHT
# A panel of filters this deep fits in L1.
_LONGEST_SEGMENT = 320


def row_reader(ref: Ref, at: Callable[[Index], tuple[Index, ...]], start: Index) -> RowReader:
    """The `out` of the GEMMs, for the rows `at(i)` of a ref and the channels from `start`."""

    def row(i: Index) -> Callable[[Index | Lanes], Array]:
        index = at(i)
        return lambda o: ref[*index, o + start if isinstance(o, Array | int) else shifted(o, start)]

    return row


class DenseGemm:
    """A segment is a block of channels that shares its taps and its filters."""

    def __init__(self, cpu: Cpu, dtype: DTypeLike, filter_shape: tuple[int, ...], tap_groups: int):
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
        """The place in the lists of taps."""
        group = quotient(segment, self.segments_per_group)
        return (point * self.tap_groups + group) * self.positions + k

    def columns(self, tile: int) -> Ref:
        """The extra cache line keeps rows of a power-of-two length out of each other's sets."""
        return scratch(self.dtype, tile, self.length + 16)

    def block_shape(self) -> tuple[int, int]:
        """The filters of one position and one segment."""
        return self.length, self.outputs

    def arrange(self, filters: Array, *, transposed: bool) -> Array:
        blocks = filters.astype(self.dtype).reshape(self.positions, -1, *self.block_shape())
        return pack(self.cpu, blocks.swapaxes(-1, -2) if transposed else blocks)

    def forward(
        self, count: Index, columns: Ref, filters: Ref, block: tuple[Index, ...], y: Ref, at: Place
    ) -> None:
        """y[at(i, lanes)] += columns[i] @ filters[block]"""
        shape, right = (count, self.length, self.outputs), unpacker(filters, *block)
        gemm(self.cpu, shape, lambda i: lambda d: columns[i, d], right, y, at, add=True)

    def backward(
        self, count: Index, columns: Ref, filters: Ref, block: tuple[Index, ...], out: RowReader
    ) -> None:
        """columns[i] = out(i) @ filters[block].T"""
        shape, right = (count, self.outputs, self.length), unpacker(filters, *block)
        gemm(self.cpu, shape, out, right, columns, lambda i, lanes: (i, lanes), add=False)

    def correlate(
        self, count: Index, columns: Ref, filters: Ref, block: tuple[Index, ...], out: RowReader
    ) -> None:
        """filters[block] += columns.T @ out"""
        gemm(
            self.cpu,
            (self.length, count, self.outputs),
            lambda c: lambda i: columns[i, c],
            lambda i, lanes: out(i)(lanes),
            filters,
            lambda c, lanes: (*block, c, lanes),
            add=True,
            stage=columns.shape[0],
        )


class DepthwiseGemm(DenseGemm):
    """One filter per channel: the GEMMs are elementwise, so a segment spans many filters."""

    def _segment(self, per_tap_group: int, inputs: int, outputs: int) -> tuple[int, int, int]:
        return per_tap_group, per_tap_group, 1

    def block_shape(self) -> tuple[int, int]:
        return 1, self.length

    def arrange(self, filters: Array, *, transposed: bool) -> Array:
        return filters.astype(self.dtype).reshape(self.positions, -1, self.length)

    def _elementwise(self, count: Index) -> Callable[[Body], None]:
        blocks = each_block(self.length, self.cpu.vector_block(self.dtype))
        return lambda body: each(count)(lambda i: blocks(lambda lanes: body(i, lanes)))

    def forward(
        self, count: Index, columns: Ref, filters: Ref, block: tuple[Index, ...], y: Ref, at: Place
    ) -> None:
        @self._elementwise(count)
        def add_product(i: Index, lanes: Lanes) -> None:
            y[at(i, lanes)] += columns[i, lanes] * filters[*block, lanes]

    def backward(
        self, count: Index, columns: Ref, filters: Ref, block: tuple[Index, ...], out: RowReader
    ) -> None:
        @self._elementwise(count)
        def store_product(i: Index, lanes: Lanes) -> None:
            columns[i, lanes] = out(i)(lanes) * filters[*block, lanes]

    def correlate(
        self, count: Index, columns: Ref, filters: Ref, block: tuple[Index, ...], out: RowReader
    ) -> None:
        @each_block(self.length, self.cpu.vector_block(self.dtype))
        def add_sum(lanes: Lanes) -> None:
            zeros = jnp.zeros(lanes.size, self.dtype)
            total = fold(count, lambda i, total: total + columns[i, lanes] * out(i)(lanes), zeros)
            filters[*block, 0, lanes] += total


def gemm_for(
    cpu: Cpu, dtype: DTypeLike, filter_shape: tuple[int, ...], tap_groups: int
) -> DenseGemm:
    kind = DepthwiseGemm if filter_shape[2:] == (1, 1) else DenseGemm
    return kind(cpu, dtype, filter_shape, tap_groups)
