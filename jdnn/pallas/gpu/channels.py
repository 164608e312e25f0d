"""How threads share out the channels of an array [blocks, pixel..., block], in any layout."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jdnn.pallas import llvm
from jdnn.pallas.llvm.intrinsics import atomic_add
from jdnn.pallas.loops import Carry, cdiv, fold, lanes_at
from jdnn.typing import Index, Lanes, Ref

# Each block is a load of its own. With more, a kernel grows long, and saves little work on taps.
_MOST_BLOCKS = 4


@dataclasses.dataclass(frozen=True)
class Channels:
    """What a thread holds as one vector: the same lanes of a few blocks."""

    blocks: list[Index]
    lanes: Lanes

    @property
    def size(self) -> int:
        return len(self.blocks) * self.lanes.size

    def load(self, ref: Ref, *pixel: Index) -> Array:
        """An axis of length 1 is broadcast, since every index is clamped."""
        lanes = self.lanes if ref.shape[-1] > 1 else lanes_at(0, 1)
        parts = [ref[block, *pixel, lanes] for block in self.blocks]
        return jnp.concatenate([jnp.broadcast_to(part, self.lanes.size) for part in parts])

    def store(self, ref: Ref, *pixel: Index, value: Array) -> None:
        for block, part in zip(self.blocks, jnp.split(value, len(self.blocks)), strict=True):
            ref[block, *pixel, self.lanes] = part

    def add(self, ref: Ref, *pixel: Index, value: Array) -> None:
        """Atomically."""
        for block, part in zip(self.blocks, jnp.split(value, len(self.blocks)), strict=True):
            atomic_add(ref, (block, *pixel, self.lanes), part)


@dataclasses.dataclass(frozen=True)
class Split:
    """Cuts blocks into stacks of `height`, and a group's `depth` channels into chunks of `width`.

    Both divide evenly, so no thread has a tail. Put `stacks` before the pixels in a grid and
    `chunks` after them: a warp then reads consecutive addresses in every layout.

    The default of one channel at a time is for atomics. An atomic adds one number, so only then
    does a warp's instruction reach consecutive addresses.
    """

    blocks: int
    depth: int
    height: int = 1
    width: int = 1

    @classmethod
    def for_loads(cls, blocks: int, depth: int, dtype: np.dtype) -> "Split":
        """Up to 16 bytes: of one block if it is deep enough, and else of several."""
        lanes = llvm.CUDA.vector_bytes // dtype.itemsize
        # A chunk is loaded in pieces of its largest power of two, so 4 is better than 6.
        width = max(_divisors(depth, lanes), key=lambda width: width * (width & -width))
        return cls(blocks, depth, max(_divisors(blocks, min(lanes // width, _MOST_BLOCKS))), width)

    @property
    def stacks(self) -> int:
        return self.blocks // self.height

    @property
    def chunks(self) -> int:
        return self.depth // self.width

    def channels(self, stack: Index, chunk: Index, group: Index = 0) -> Channels:
        blocks = [stack * self.height + k for k in range(self.height)]
        return Channels(blocks, lanes_at((group * self.chunks + chunk) * self.width, self.width))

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
