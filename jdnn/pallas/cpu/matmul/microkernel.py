"""The microkernel of the direct convolutions: a block of sums that stays in registers.

Each step broadcasts one element for each row of the block, and multiplies it by one row of a panel.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, fold, lanes_at
from jdnn.typing import Index, Ref

# Two multiply-add units with a latency of four cycles need this many independent sums.
_SUMS_IN_FLIGHT = 8
# Each row needs a pointer, and x86 has about this many registers to spare.
_MOST_ROWS = 10
UNROLL = 4

# Starts some loads from memory, given the number of a turn of the microkernel's loop.
Prefetch = Callable[[Index], None]


def turns(depth: int) -> int:
    """Those of the microkernel's loop, for so many steps."""
    return max(depth // UNROLL, 1)


def are_finite(sums: Sequence[Array]) -> Array:
    """It may also be false for finite sums that are near the largest float."""
    return jnp.abs(functools.reduce(jnp.add, sums).sum()) < jnp.inf


@dataclasses.dataclass(frozen=True)
class RegisterBlock:
    """`height` rows of `width` sums."""

    cpu: Cpu
    dtype: np.dtype
    width: int
    height: int

    @staticmethod
    def widest(cpu: Cpu, dtype: np.dtype) -> int:
        return (cpu.target.registers // 8 + 1) * cpu.lanes(dtype)

    @classmethod
    def of_width(cls, cpu: Cpu, dtype: np.dtype, width: int) -> "RegisterBlock":
        """The tallest that leaves registers for a row of the panel and a broadcast element."""
        height = (cpu.target.registers - 1) // cdiv(width, cpu.lanes(dtype)) - 1
        return cls(cpu, dtype, width, min(height, _MOST_ROWS))

    @classmethod
    def for_columns(cls, cpu: Cpu, dtype: np.dtype, columns: int) -> "RegisterBlock":
        """The block of whole vectors that covers so many columns soonest."""
        widths = range(cls.widest(cpu, dtype), 0, -cpu.lanes(dtype))
        blocks = [cls.of_width(cpu, dtype, width) for width in widths]
        return min(blocks, key=lambda block: block.cycles_for(columns))

    def cycles_for(self, columns: int) -> float:
        """An estimate for one step of one row, across so many columns."""
        return cdiv(columns, self.width) * self.cycles / self.height

    def for_rows(self, rows: int) -> "RegisterBlock":
        """This block, or a shorter one that wastes less on so many rows."""
        blocks = [dataclasses.replace(self, height=h) for h in range(self.height, 0, -1)]
        return min(blocks, key=lambda block: cdiv(rows, block.height) * block.cycles)

    @property
    def vectors(self) -> int:
        return cdiv(self.width, self.cpu.lanes(self.dtype))

    @property
    def cycles(self) -> float:
        """An estimate for one step. Its loads hide behind the products, but not entirely."""
        products, loads = self.height * self.vectors, self.height + 2 * self.vectors
        return max(products, _SUMS_IN_FLIGHT) / 2 + loads / 8

    def zeros(self) -> list[Array]:
        return [jnp.zeros(self.width, self.dtype)] * self.height

    def add_products(
        self,
        sums: list[Array],
        rows: Sequence[Ref],
        panel: Callable[[Index], Array],
        prefetches: Sequence[Prefetch] = (),
    ) -> list[Array]:
        """Adds `rows[i] @ panel` to `sums[i]`. The prefetches run before every `UNROLL` steps.

        Rows of bfloat16 are taken in pairs, against a panel whose rows are interleaved in pairs.
        """
        is_paired = rows[0].dtype == jnp.bfloat16
        depth = rows[0].shape[0] // (1 + is_paired)

        def step(d: Index, sums: list[Array]) -> list[Array]:
            weights, pairs = panel(d), zip(sums, rows, strict=True)
            if not is_paired:
                return [total + row[d] * weights for total, row in pairs]
            return [
                simd.dot_add(total, jnp.tile(row[lanes_at(2 * d, 2)], self.width), weights)
                for total, row in pairs
            ]

        if not prefetches or depth % UNROLL:
            return fold(depth, step, sums, UNROLL)

        def some_steps(n: Index, sums: list[Array]) -> list[Array]:
            for prefetch in prefetches:
                prefetch(n)
            return fold(UNROLL, lambda d, sums: step(n * UNROLL + d, sums), sums, UNROLL)

        return fold(depth // UNROLL, some_steps, sums)
