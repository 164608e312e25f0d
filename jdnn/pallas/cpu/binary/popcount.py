"""The binary convolution by XOR and popcount, with lanes along the outputs."""

import jax.numpy as jnp
from jax import Array, lax

from jdnn.geometry.bits import padding_sums, to_words, used_bits
from jdnn.pallas.cpu.binary.patches import copy_taps, skip_padding
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.matmul.gemm import pack, unpacker
from jdnn.pallas.loops import cdiv, chunk, each, each_block, fold, shifted
from jdnn.typing import GridPoint, Index, Lanes, Ref, Refs, Result

# Points to a tile. Their patches stay in L1 beside one panel of filters.
_TILE = 32


def by_popcount(
    cpu: Cpu, result: Result, x: Array, filters: Array, rows: Array, bits: int, pad_value: int
) -> Array:
    """A grid point owns a tile of points in one group."""
    x, filters = to_words(x, 3), to_words(filters, 2)
    (images, points, _), (groups, positions, words, outputs) = result.shape, filters.shape
    depth = positions * words

    def binary_conv(
        ids: GridPoint, arrays: Refs, panels: Ref, sums: Ref, out: Ref, patches: Ref, padded: Ref
    ) -> None:
        image, group = ids[0], ids[2]
        count, first = chunk(ids[1], _TILE, points)
        weights = unpacker(panels, group)

        @each(count)
        def copy_patch(i: Index) -> None:
            padded[i] = copy_taps(cpu, arrays, (image, first + i, group), patches, i)

        @each_block(outputs, panels.shape[-1])
        def one_panel(lanes: Lanes) -> None:
            @each(count)
            def count_point(i: Index) -> None:
                def add_word(d: Index, differ: Array) -> Array:
                    return differ + lax.population_count(patches[i, d] ^ weights(d, lanes))

                differ = fold(depth, add_word, jnp.zeros(lanes.size, jnp.uint32), unroll=2)
                total = positions * bits - 2 * differ.astype(jnp.int32)
                if pad_value == 0:
                    total = skip_padding(arrays, sums, (first + i, group), padded[i], lanes, total)
                out[image, first + i, shifted(lanes, group * outputs)] = total

    arrays = {"x": x, "rows": rows, "fill": to_words(used_bits(bits) * (pad_value == 1), 0)}
    return cpu.run(
        binary_conv,
        result,
        (images, cdiv(points, _TILE), groups),
        (arrays, pack(cpu, filters.reshape(groups, depth, outputs)), padding_sums(filters, bits)),
        [scratch(jnp.uint32, _TILE, depth), scratch(jnp.int32, _TILE)],
    )
