"""Tiles of channels: how a vector of channels is read from any layout, and written to it.

A map is viewed as [B, N or R, blocks, positions, block], where a position is a pixel or a bin. A
tile is part of one wide block, or several narrow ones end to end. Blocks of one channel are planes,
and are moved a square of channels and positions at a time, which is transposed in registers.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.device import scratch
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, chunk, each, lanes_at, quotient, unsigned
from jdnn.typing import Arrays, Index, Lanes, Ref, Refs, Shape, Shaped

_CACHE_LINE = 64
# A count and a start, as `loops.each` takes them.
Range = tuple[Index, Index]


def by_position(shape: Shape) -> Shape:
    """A map's shape with its rows end to end. Planes lose their last axis, of 1."""
    return *shape[:3], math.prod(shape[3:-1]), *[shape[-1]] * (shape[-1] > 1)


@jax.jit
def transposed(square: Array) -> Array:
    """Of a square whose rows lie end to end. It is jitted so that its shuffles are traced once."""
    return jnp.concatenate(simd.transpose(jnp.split(square, math.isqrt(square.size))))


class Tile(NamedTuple):
    """The same `lanes` of so many `blocks`, from block `first`."""

    number: Index
    first: Index
    blocks: int
    lanes: Lanes

    @property
    def size(self) -> int:
        return self.blocks * self.lanes.size

    def _piece(self, ref: Ref, k: int, position: Index) -> tuple[Index | Lanes, ...]:
        block, position = unsigned(self.first + k), unsigned(position)
        return (
            (block, lanes_at(position, 1)) if len(ref.shape) == 4 else (block, position, self.lanes)
        )

    def load(self, ref: Ref, at: tuple[Index, Index], position: Index) -> Array:
        return jnp.concatenate(
            [ref[*at, *self._piece(ref, k, position)] for k in range(self.blocks)]
        )

    def prefetch(self, ref: Ref, at: tuple[Index, Index], position: Index) -> None:
        """Only for part of a wide block. The processor foresees the accesses to narrow ones."""
        if self.blocks == 1 and self.lanes.size * ref.dtype.itemsize > _CACHE_LINE:
            pixel = ref.at[*at, self.first, unsigned(position)]
            for lane in range(0, self.lanes.size, _CACHE_LINE // ref.dtype.itemsize):
                simd.prefetch(pixel, self.lanes.start + lane)

    def store(self, ref: Ref, at: tuple[Index, Index], position: Index, vector: Array) -> None:
        for k, piece in enumerate(jnp.split(vector.astype(ref.dtype), self.blocks)):
            ref[*at, *self._piece(ref, k, position)] = piece


class Tiling(NamedTuple):
    """The channels of so many `blocks`, each a `block` wide, cut into tiles of at most `width`."""

    blocks: int
    block: int
    width: int

    @property
    def _cut(self) -> tuple[int, int]:
        """The axis that is cut, which is a block's lanes or else the blocks, and a tile's share."""
        if self.block >= self.width:
            return self.block, self.width
        return self.blocks, min(self.width // self.block, self.blocks)

    @property
    def size(self) -> int:
        """The channels in the largest tile."""
        return self.width if self.block >= self.width else self._cut[1] * self.block

    @property
    def tiles(self) -> int:
        return cdiv(*self._cut) * (self.blocks if self.block >= self.width else 1)

    def at(self, index: Index, body: Callable[[Tile], None]) -> None:
        """Runs `body` on one tile. A shorter last one has code of its own."""
        (length, share), parts = self._cut, cdiv(*self._cut)
        block = quotient(index, parts)
        part = index - block * parts

        def run(size: int) -> None:
            if self.block >= self.width:
                return body(Tile(index, block, 1, lanes_at(part * share, size)))
            return body(Tile(index, part * share, size, lanes_at(0, self.block)))

        if length % share == 0:
            return run(share)
        pl.when(part < parts - 1)(functools.partial(run, share))
        pl.when(part == parts - 1)(functools.partial(run, length % share))

    def walk(self, tiles: Range, positions: Range, body: Callable[[Range, Tile], None]) -> None:
        """Runs `body` on parts of `positions` for each of these tiles, in the order of memory."""

        def each_tile(some: Range) -> None:
            each(*tiles)(lambda number: self.at(number, functools.partial(body, some)))

        if self.blocks > 1:
            return each_tile(positions)
        each(*positions)(lambda position: each_tile((1, position)))


def stages_for(tiling: Tiling, side: int, maps: Mapping[str, Shaped]) -> Refs:
    """Scratch for `each_position` to transpose each map in, in squares of `side` rows.

    `side` is the number of lanes in a register. Only planes that fill over half of it need any.
    """
    if tiling.block > 1 or 2 * tiling.size <= side:
        return {}
    squares = cdiv(tiling.size, side)
    return {name: scratch(_staged_type(like), squares * side, side) for name, like in maps.items()}


def _staged_type(like: Shaped) -> jnp.dtype:
    """Lanes of 32 bits or more, which every processor transposes well."""
    is_float = jnp.issubdtype(like.dtype, jnp.floating)
    return like.dtype if like.dtype.itemsize >= 4 else jnp.dtype("float32" if is_float else "int32")


def each_position(
    tile: Tile,
    stages: Refs,
    at: tuple[Index, Index],
    positions: Range,
    inputs: Refs,
    outputs: Refs,
    body: Callable[[Index, Arrays], Arrays | None],
) -> None:
    """Calls `body(position, vectors)` with the tile of each input, and stores those it returns."""
    if stages:
        return _through_squares(tile, stages, at, positions, inputs, outputs, body)

    @each(*positions)
    def one_position(position: Index) -> None:
        for ref in (inputs | outputs).values():
            tile.prefetch(ref, at, position + 1)
        found = body(position, {name: tile.load(ref, at, position) for name, ref in inputs.items()})
        for name, vector in (found or {}).items():
            tile.store(outputs[name], at, position, vector)


def _through_squares(
    tile: Tile,
    stages: Refs,
    at: tuple[Index, Index],
    positions: Range,
    inputs: Refs,
    outputs: Refs,
    body: Callable[[Index, Arrays], Arrays | None],
) -> None:
    """`each_position` for planes. A stage holds `side` positions, in a square per register."""
    side, (count, start) = next(iter(stages.values())).shape[1], positions
    squares = cdiv(tile.blocks, side)

    def transpose(stage: Ref, square: Index) -> None:
        rows = lanes_at(square * side, side)
        stage[rows] = transposed(stage[rows].ravel()).reshape(side, side)

    def plane(ref: Ref, k: Index) -> Ref:
        return ref.at[*at, unsigned(tile.first) + unsigned(k)]

    def fetch(ref: Ref, stage: Ref, first: Index, square: Index) -> None:
        @each(*chunk(square, side, tile.blocks))
        def load_plane(k: Index) -> None:
            stage[unsigned(k)] = simd.load(plane(ref, k), first, side).astype(stage.dtype)

        transpose(stage, square)

    def flush(ref: Ref, stage: Ref, first: Index, length: Index, square: Index) -> None:
        transpose(stage, square)

        @each(*chunk(square, side, tile.blocks))
        def store_plane(k: Index) -> None:
            simd.store(plane(ref, k), first, stage[unsigned(k)].astype(ref.dtype), length)

    @each(quotient(count + side - 1, side))
    def some_positions(group: Index) -> None:
        first, length = start + group * side, jnp.minimum(count - group * side, side)
        for name, ref in inputs.items():
            each(squares)(functools.partial(fetch, ref, stages[name], first))

        @each(length)
        def one_position(slot: Index) -> None:
            rows = [unsigned(square * side + slot) for square in range(squares)]
            # The processor cannot follow so many planes. Each slot prefetches for one in a square:
            # the lines that this group will store, and those that the next will load.
            for row in rows:
                for ref in outputs.values():
                    simd.prefetch(plane(ref, row), unsigned(first), ahead=(0, _CACHE_LINE))
                for ref in inputs.values():
                    simd.prefetch(plane(ref, row), unsigned(first + 2 * side - 1))
            given = {k: jnp.concatenate([stages[k][r] for r in rows])[: tile.size] for k in inputs}
            for name, vector in (body(first + slot, given) or {}).items():
                stage, ends = stages[name], [*range(side, tile.size, side)]
                for row, piece in zip(rows, jnp.split(vector, ends), strict=True):
                    stage[row, lanes_at(0, piece.size)] = piece.astype(stage.dtype)

        for name, ref in outputs.items():
            each(squares)(functools.partial(flush, ref, stages[name], first, length))
