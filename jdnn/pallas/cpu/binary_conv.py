"""XOR and popcount on packed words (see `core.bits.BINARY_CONV`).

Lanes are output channels. Without an instruction for it, a vector's popcount costs a dozen
operations, so words first go through carry-save adders, which leave one popcount in eight. The
adders take two words a and b as (a, a ^ b), which saves a gate in each. XOR is linear, so patches
and filters are put in that form beforehand, once.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.machine import Cpu, scratch
from jdnn.pallas.cpu.matmul import pack, unpacker
from jdnn.pallas.loops import Index, each, each_block, fold, fold_blocks, piece, shifted
from jdnn.pallas.machine import Kernels
from jdnn.pallas.words import padding_sums, used_bits

# Points to a tile: their patches stay in L1 beside one panel of filters.
_TILE = 32
_RUN = 8
_RUNS_PER_BYTE = 255 // 8
Pair = tuple[Array, Array]


def _add_pair(held: Array, pair: Pair) -> tuple[Array, Array]:
    """Adds two bits to a held one. Returns the new held bit, and the carry XOR that."""
    first, differ = pair
    return held ^ differ, differ | (first ^ held)


def _add_pairs(held: Array, one: Pair, other: Pair) -> tuple[Array, Pair]:
    """Adds four bits to a held one. Returns the new held bit, and the two carries as a pair."""
    held, first = _add_pair(held, one)
    second = ~other[1] & (other[0] ^ held)
    return held ^ other[1], (first ^ held, first ^ second)


def _count_per_byte(words: Array) -> Array:
    """Half the work of a whole word's popcount, which goes on to add its four bytes."""
    counts = lax.population_count(lax.bitcast_convert_type(words, jnp.uint8))
    return lax.bitcast_convert_type(counts, jnp.uint32)


def _add_bytes(words: Array) -> Array:
    halves = (words & 0x00FF00FF) + (words >> 8 & 0x00FF00FF)
    return (halves & 0xFFFF) + (halves >> 16)


def _count_bits(depth: int, paired: int, word: Callable[[Index], Array], lanes: int) -> Array:
    """The set bits in `depth` words, lane by lane. The first `paired` words come as pairs."""
    zeros = jnp.zeros(lanes, jnp.uint32)

    def add_run(index: Index, state: Any) -> Any:
        ones, twos, fours, eights = state
        pairs = [(word(index * _RUN + k), word(index * _RUN + k + 1)) for k in range(0, _RUN, 2)]
        ones, early = _add_pairs(ones, *pairs[:2])
        ones, late = _add_pairs(ones, *pairs[2:])
        twos, carries = _add_pairs(twos, early, late)
        fours, carry = _add_pair(fours, carries)
        return ones, twos, fours, eights + _count_per_byte(carry ^ fours)

    def add_runs(runs: Any, state: Any) -> Any:
        *held, eights = fold(
            runs.size, lambda k, s: add_run(runs.start + k, s), (*state[:3], zeros)
        )
        return *held, state[3] + _add_bytes(eights)

    *held, eights = fold_blocks(paired // _RUN, _RUNS_PER_BYTE, add_runs, (zeros,) * 4)
    ones, twos, fours = map(_count_per_byte, held)
    total = 8 * eights + _add_bytes(ones + 2 * twos + 4 * fours)
    return fold(depth - paired, lambda k, t: t + lax.population_count(word(paired + k)), total)


def _convolve(
    cpu: Cpu, result: Any, *, x: Array, filters: Array, rows: Array, bits: int, pad_value: int
) -> Array:
    """A grid point owns a tile of points in one group. It lays their patches out in scratch.

    Padding is read as -1 or +1. To skip it, what it added as -1 is taken back.
    """
    (images, points, _), (groups, positions, words, outputs) = result.shape, filters.shape
    size, depth = x.shape[1], positions * words
    paired = 0 if cpu.target.counts_bits else depth - depth % _RUN
    columns, seconds = filters.reshape(groups, depth, outputs), np.arange(depth)[None, :, None]
    seconds = (seconds % 2 == 1) & (seconds < paired)
    panels = pack(cpu, jnp.where(seconds, columns ^ jnp.roll(columns, 1, axis=1), columns))

    def binary_conv(
        ids: Any,
        x: Any,
        panels: Any,
        rows: Any,
        fill: Any,
        sums: Any,
        out: Any,
        patches: Any,
        padded: Any,
    ) -> None:
        image, group = ids[0], ids[2]
        count, first = piece(ids[1], _TILE, points)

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

            @each(paired // 2)
            def _(k: Index) -> None:
                patches[i, 2 * k + 1] ^= patches[i, 2 * k]

        @each_block(outputs, panels.shape[-1])
        def _(lanes: Any) -> None:
            weights = unpacker(panels, group)

            @each(count)
            def _(i: Index) -> None:
                differ = _count_bits(
                    depth, paired, lambda d: patches[i, d] ^ weights(d, lanes), lanes.size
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


KERNELS: Kernels = {"out": _convolve}
