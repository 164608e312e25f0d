"""A deformable convolution's schedules: how a block of samples meets the filters.

A *piece* is a run of channels that shares its taps and its filters. A *block* is some pieces at
some kernel positions. Its samples, side by side, are one row of a GEMM's columns for each point.
So narrow pieces make as deep a GEMM as wide ones.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jdnn.geometry.deformation import Deformation
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.matmul import bfloat16_gemm, gemm
from jdnn.pallas.cpu.matmul.gemm import Rows, unpacker
from jdnn.pallas.cpu.tiles.rows import each_index
from jdnn.pallas.loops import each, each_block, fold, quotient, shifted
from jdnn.typing import Index, Lanes, Ref, Shape

# The first index counts runs of pieces, and the second runs of positions.
Block = tuple[Index, Index]
# From a point, a piece and a position of the block, and some of that piece's channels.
Samples = Callable[[Index, Index, Index, Lanes], Array]

_LONGEST_PIECE = 320


class Task(NamedTuple):
    """A block at so many points. `out` holds their sums, or their cotangents."""

    block: Block
    points: Index
    out: Rows
    columns: Ref


def _largest_divisor(number: int, limit: int) -> int:
    return max(k for k in range(1, max(min(number, limit), 1) + 1) if number % k == 0)


class Gemm:
    """Samples a block into columns, which stay in cache until the GEMM has used them.

    A block is as many positions, and then as many offset groups, as fit in `depth` columns.
    """

    matrices = gemm

    def __init__(self, cpu: Cpu, deformation: Deformation, filters: Shape, depth: int):
        self.cpu, self.dtype = cpu, deformation.sums
        kernel, groups, inputs, self.outputs = filters
        per_group = groups * inputs // deformation.offset_groups
        self.length, self.siblings, self.positions = self._cut(per_group, filters, depth)
        self.pieces_per_group = per_group // self.length
        spans_groups = self.positions == kernel and self.pieces_per_group == 1
        room = depth // (kernel * self.length) if spans_groups else 1
        self.pieces = _largest_divisor(self.siblings, room)
        self.blocks = groups * inputs // self.length // self.pieces, kernel // self.positions
        self.depth = self.pieces * self.positions * self.length

    def _cut(self, per_group: int, filters: Shape, depth: int) -> tuple[int, int, int]:
        """A piece's length, the pieces that may share a block, and a block's positions."""
        kernel, _, inputs, _ = filters
        length = math.gcd(inputs, per_group)
        while length > _LONGEST_PIECE and length % 2 == 0:
            length //= 2
        return length, inputs // length, _largest_divisor(kernel, depth // length)

    def channels(self, block: Block, piece: Index, lanes: Lanes) -> Lanes:
        """Where some lanes of a piece are in x."""
        return shifted(lanes, (block[0] * self.pieces + piece) * self.length)

    def columns(self, points: int) -> Ref:
        """The extra cache line keeps rows of a power-of-two length out of each other's sets."""
        return scratch(self.dtype, points, self.depth + 16)

    def to_blocks(self, filters: Array) -> Array:
        shape = self.blocks[1], self.positions, self.blocks[0], self.pieces, -1
        blocks = filters.astype(self.dtype).reshape(shape).transpose(2, 0, 3, 1, 4)
        return blocks.reshape(*self.blocks, *self.block_shape)

    def from_blocks(self, blocks: Array) -> Array:
        apart = blocks.reshape(*self.blocks, self.pieces, self.positions, -1)
        return apart.transpose(1, 3, 0, 2, 4)

    @property
    def block_shape(self) -> Shape:
        return self.depth, self.outputs

    def pack(self, filters: Array, *, transposed: bool) -> Array:
        blocks = self.to_blocks(filters)
        return self.matrices.pack(self.cpu, blocks.swapaxes(-1, -2) if transposed else blocks)

    def forward(self, task: Task, samples: Samples, filters: Ref) -> None:
        """out += samples @ filters[block]"""
        shape, right = (task.points, self.depth, self.outputs), unpacker(filters, *task.block)
        columns = self._sample(task, samples)
        self.matrices.multiply(self.cpu, shape, columns, right, self._outputs(task), add=True)

    def backward(self, task: Task, filters: Ref) -> Samples:
        """The samples' cotangents, out @ filters[block].T"""
        shape, right = (task.points, self.outputs, self.depth), unpacker(filters, *task.block)
        columns = Rows(task.columns, task.columns.shape[0])
        self.matrices.multiply(self.cpu, shape, self._outputs(task), right, columns, add=False)
        return lambda i, piece, k, lanes: task.columns[i, self._column(piece, k, lanes)]

    def correlate(self, task: Task, samples: Samples, gradient: Ref) -> None:
        """gradient += samples.T @ out"""
        shape, columns = (self.depth, task.points, self.outputs), self._sample(task, samples)
        self.matrices.add_transposed_product(
            self.cpu, shape, columns, self._outputs(task), gradient
        )

    def _outputs(self, task: Task) -> Rows:
        group = quotient(task.block[0], self.siblings // self.pieces)
        return task.out._replace(start=group * self.outputs)

    def _column(self, piece: Index, position: Index, lanes: Lanes) -> Lanes:
        return shifted(lanes, (piece * self.positions + position) * self.length)

    def _sample(self, task: Task, samples: Samples) -> Rows:
        """One piece at a time, so that the pixels around a point are still in L1 for the next."""
        points = task.columns.shape[0]

        def sample_position(piece: Index, i: Index, k: Index) -> None:
            @each_block(self.length, self.cpu.vector_block(self.dtype))
            def store_lanes(lanes: Lanes) -> None:
                task.columns[i, self._column(piece, k, lanes)] = samples(i, piece, k, lanes)

        each_index(self.pieces, points, self.positions)(sample_position)
        return Rows(task.columns, points)


class Bfloat16Gemm(Gemm):
    """The same, with both sides rounded to bfloat16 for the processor's dot product."""

    matrices = bfloat16_gemm


class Depthwise(Gemm):
    """One filter to a channel: there are no columns, and a sum stays in registers until done.

    A piece is an offset group, and a block has all the positions.
    """

    def _cut(self, per_group: int, filters: Shape, depth: int) -> tuple[int, int, int]:
        return per_group, filters[1] // per_group, filters[0]

    def columns(self, points: int) -> Ref:
        return scratch(self.dtype, 1)

    @property
    def block_shape(self) -> Shape:
        return self.pieces * self.positions, self.length

    def pack(self, filters: Array, *, transposed: bool) -> Array:
        return self.to_blocks(filters)

    def forward(self, task: Task, samples: Samples, filters: Ref) -> None:
        def sum_positions(piece: Index, i: Index, lanes: Lanes) -> None:
            def add(k: Index, total: Array) -> Array:
                weights = filters[*task.block, piece * self.positions + k, lanes]
                return total + samples(i, piece, k, lanes) * weights

            total = fold(self.positions, add, jnp.zeros(lanes.size, self.dtype))
            task.out.ref[self._out(task, i, piece, lanes)] = total

        self._each_vector(task.points, sum_positions)

    def backward(self, task: Task, filters: Ref) -> Samples:
        def cotangent(i: Index, piece: Index, k: Index, lanes: Lanes) -> Array:
            weights = filters[*task.block, piece * self.positions + k, lanes]
            return task.out.ref[self._out(task, i, piece, lanes)] * weights

        return cotangent

    def correlate(self, task: Task, samples: Samples, gradient: Ref) -> None:
        def add_point(piece: Index, i: Index, lanes: Lanes) -> None:
            cotangent = task.out.ref[self._out(task, i, piece, lanes)]

            @each(self.positions)
            def add_position(k: Index) -> None:
                product = samples(i, piece, k, lanes) * cotangent
                gradient[piece * self.positions + k, lanes] += product

        self._each_vector(task.points, add_point)

    def _out(self, task: Task, i: Index, piece: Index, lanes: Lanes) -> tuple[object, ...]:
        return task.out.at(i, self.channels(task.block, piece, lanes))

    def _each_vector(self, count: Index, body: Callable[[Index, Index, Lanes], None]) -> None:
        vectors = each_block(self.length, self.cpu.vector_block(self.dtype, 2))
        each_index(self.pieces, count)(lambda j, i: vectors(lambda lanes: body(j, i, lanes)))
