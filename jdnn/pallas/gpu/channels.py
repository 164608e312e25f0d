"""How threads share out the channels of an array [blocks, pixel..., block], in any layout."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jdnn.pallas.gpu.device import Gpu
from jdnn.pallas.llvm.intrinsics import atomic_add
from jdnn.pallas.loops import Carry, broadcast_index, cdiv, fold, lanes_at
from jdnn.typing import Index, Lanes, Ref

# What a GPU's cache moves, or adds to, at once.
SECTOR_BYTES = 32


@dataclasses.dataclass(frozen=True)
class Channels:
    """What a thread holds as one vector: equally long pieces, each some lanes of a block."""

    pieces: list[tuple[Index, Lanes]]

    @property
    def size(self) -> int:
        return sum(lanes.size for _, lanes in self.pieces)

    def load(self, ref: Ref, *pixel: Index) -> Array:
        """An axis of length 1 is broadcast."""

        def load_piece(block: Index, lanes: Lanes) -> Array:
            at = broadcast_index(ref, block, *pixel)
            piece = ref[*at, lanes if ref.shape[-1] > 1 else lanes_at(0, 1)]
            return jnp.broadcast_to(piece, lanes.size)

        return jnp.concatenate([load_piece(*piece) for piece in self.pieces])

    def store(self, ref: Ref, *pixel: Index, value: Array) -> None:
        for (block, lanes), part in self._with_parts(value):
            ref[block, *pixel, lanes] = part

    def add(self, ref: Ref, *pixel: Index, value: Array) -> None:
        """Atomically."""
        for (block, lanes), part in self._with_parts(value):
            atomic_add(ref, (block, *pixel, lanes), part)

    def _with_parts(self, value: Array) -> list[tuple[tuple[Index, Lanes], Array]]:
        return list(zip(self.pieces, jnp.split(value, len(self.pieces)), strict=True))


@dataclasses.dataclass(frozen=True)
class Split:
    """Cuts blocks into stacks of `height`, and a group's `depth` channels into chunks.

    A chunk is `pieces` runs of `width` channels, spread evenly over the group, so that the same run
    of neighbouring chunks lies together. All divide evenly, so no thread has a tail. Put `stacks`
    before the pixels in a grid and `chunks` after them: a warp then reads consecutive addresses in
    every layout.
    """

    blocks: int
    depth: int
    height: int = 1
    width: int = 1
    pieces: int = 1

    @classmethod
    def for_loads(cls, gpu: Gpu, blocks: int, depth: int, dtype: np.dtype) -> "Split":
        """`gpu.loads` times 16 bytes at most: of one block if it is deep, and else of several."""
        lanes = gpu.target.vector_bytes // dtype.itemsize
        # A run is loaded in parts of its largest power of two, so 4 is better than 6.
        width = max(_divisors(depth, lanes), key=lambda width: width * (width & -width))
        # The same run of all chunks should still fill a sector.
        sectors = max(depth * dtype.itemsize // SECTOR_BYTES, 1)
        pieces = max(_divisors(depth // width, min(gpu.loads, sectors)))
        most = min(gpu.loads * lanes // (width * pieces), gpu.most_blocks)
        return cls(blocks, depth, max(_divisors(blocks, most)), width, pieces)

    @classmethod
    def for_atomics(cls, gpu: Gpu, blocks: int, depth: int, dtype: np.dtype) -> "Split":
        """One instruction's worth to a thread, so that a warp adds to consecutive addresses."""
        lanes = gpu.target.atomic_lanes(dtype)
        return cls(blocks, depth, width=math.gcd(depth, lanes))

    @property
    def stacks(self) -> int:
        return self.blocks // self.height

    @property
    def chunks(self) -> int:
        return self.depth // (self.width * self.pieces)

    def channels(self, stack: Index, chunk: Index, group: Index = 0) -> Channels:
        runs = [(group * self.pieces + k) * self.chunks + chunk for k in range(self.pieces)]
        blocks = [stack * self.height + k for k in range(self.height)]
        return Channels(
            [(b, lanes_at(run * self.width, self.width)) for b in blocks for run in runs]
        )

    def fold(
        self,
        member: Index,
        team: int,
        step: Callable[[Channels, Carry], Carry],
        carry: Carry,
        group: Index = 0,
    ) -> Carry:
        """Folds over one member's share of a group's channels, in every stack."""

        def one_stack(stack: Index, carry: Carry) -> Carry:
            return self.fold_stack(stack, member, team, step, carry, group)

        return fold(self.stacks, one_stack, carry)

    def fold_stack(
        self,
        stack: Index,
        member: Index,
        team: int,
        step: Callable[[Channels, Carry], Carry],
        carry: Carry,
        group: Index = 0,
    ) -> Carry:
        """Folds over a member's share of a group's channels in one stack: every `team`th chunk."""
        turns = cdiv(self.chunks - member, team) if self.chunks % team else self.chunks // team

        def one_turn(turn: Index, carry: Carry) -> Carry:
            return step(self.channels(stack, turn * team + member, group), carry)

        return fold(turns, one_turn, carry)


def _divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, most + 1) if number % divisor == 0]
