"""XOR and popcount on packed words (see `core.bits.BINARY_CONV`).

Lanes are output channels. Without an instruction for it, a vector's popcount costs a dozen
operations, so words first go through carry-save adders, which leave one popcount in eight.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.loops import Index, each, each_block, fold, piece, shifted
from jdnn.pallas.cpu.machine import Cpu, scratch
from jdnn.pallas.cpu.matmul import pack, unpacker
from jdnn.pallas.words import padding_sums, used_bits

# Points to a tile: their patches stay in L1 beside one panel of filters.
_TILE = 32


def _count_bits(cpu: Cpu, depth: int, word: Any, lanes: int) -> Array:
    """The number of set bits in `word(0)` to `word(depth - 1)`, lane by lane."""
    levels = 0 if cpu.target.counts_bits else 3
    run, zeros = 2**levels, jnp.zeros(lanes, jnp.uint32)

    def add_run(index: Index, state: list[Array]) -> list[Array]:
        """state[k] holds pending bits worth 2**k, and the last entry counts those worth `run`."""
        state = list(state)

        def carry(level: int, first: Index) -> Array:
            if level == 0:
                return word(first)
            a, b = carry(level - 1, first), carry(level - 1, first + 2 ** (level - 1))
            held, differ = state[level - 1], a ^ b
            state[level - 1] = held ^ differ
            return (a & b) | (held & differ)

        overflow = carry(levels, index * run)
        return [*state[:-1], state[-1] + lax.population_count(overflow)]

    *pending, total = fold(depth // run, add_run, [zeros] * (levels + 1))
    for bits in reversed(pending):
        total = 2 * total + lax.population_count(bits)
    done = depth - depth % run
    return fold(depth % run, lambda k, total: total + lax.population_count(word(done + k)), total)


def _convolve(
    cpu: Cpu, result: Any, *, x: Array, filters: Array, rows: Array, bits: int, pad_value: int
) -> Array:
    """A grid point owns a tile of points in one group. It lays their patches out in scratch.

    Padding is read as -1 or +1. To skip it, what it added as -1 is taken back.
    """
    (images, points, _), (groups, positions, words, outputs) = result.shape, filters.shape
    size, depth = x.shape[1], positions * words
    panels = pack(cpu, filters.reshape(groups, depth, outputs))

    def binary_conv(
        x: Any, panels: Any, rows: Any, fill: Any, sums: Any, out: Any, patches: Any, padded: Any
    ) -> None:
        image, group = pl.program_id(0), pl.program_id(2)
        count, first = piece(pl.program_id(1), _TILE, points)

        @each(count)
        def _(i: Index) -> None:
            def copy_tap(k: Index, outside: Array) -> Array:
                row = rows[first + i, k]

                @each_block(words, cpu.lanes(jnp.uint32))
                def _(lanes: Any) -> None:
                    tap = lax.cond(
                        row < size, lambda: x[image, row, group, lanes], lambda: fill[lanes]
                    )
                    patches[i, shifted(lanes, k * words)] = tap

                return outside + (row >= size).astype(jnp.int32)

            padded[i] = fold(positions, copy_tap, jnp.int32(0))

        @each_block(outputs, panels.shape[-1])
        def _(lanes: Any) -> None:
            weights = unpacker(panels, group)

            @each(count)
            def _(i: Index) -> None:
                differ = _count_bits(
                    cpu, depth, lambda d: patches[i, d] ^ weights(d, lanes), lanes.size
                )
                total = positions * bits - 2 * differ.astype(jnp.int32)

                def take_back(k: Index, total: Array) -> Array:
                    return total + sums[group, k, lanes] * (rows[first + i, k] >= size).astype(
                        jnp.int32
                    )

                if pad_value == 0:
                    total = lax.cond(
                        padded[i] > 0, lambda: fold(positions, take_back, total), lambda: total
                    )
                out[image, first + i, shifted(lanes, group * outputs)] = total

    return cpu.run(
        binary_conv,
        result,
        (images, pl.cdiv(points, _TILE), groups),
        (x, panels, rows, used_bits(bits) * (pad_value == 1), padding_sums(filters, bits)),
        [scratch(jnp.uint32, _TILE, depth), scratch(jnp.int32, _TILE)],
    )


KERNELS = {"out": _convolve}
