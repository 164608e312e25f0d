"""The binary convolution by `nibble_tables`, which are built from the filters or the patches."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jdnn.geometry.bits import padding_sums, used_bits
from jdnn.pallas.cpu.binary import nibble_tables
from jdnn.pallas.cpu.binary.patches import copy_taps, skip_padding
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, chunk, each, each_block, lanes_at, shifted, unravel
from jdnn.typing import GridPoint, Index, Lanes, Ref, Refs, Result

# Points to a tile: enough to repay building them, and few enough that the counts stay in L2.
_SHORTEST_TILE, _LONGEST_TILE = 64, 512


def by_filter_tables(
    cpu: Cpu, result: Result, x: Array, filters: Array, rows: Array, bits: int, pad_value: int
) -> Array:
    """A grid point owns a tile of the batch's points, in a block of one group's outputs."""
    (images, points, _), (groups, positions, _, outputs) = result.shape, filters.shape
    tables, total = nibble_tables.Tables(outputs, bits, positions), images * points
    length = cpu.chunk_size(total, among=groups * tables.blocks, per_thread=4)
    length = cdiv(total, cdiv(total, min(max(length, _SHORTEST_TILE), _LONGEST_TILE)))

    def binary_conv(
        ids: GridPoint,
        arrays: Refs,
        filters: Ref,
        out: Ref,
        patches: Ref,
        compared: Ref,
        buffers: Sequence[Ref],
    ) -> None:
        (count, first), group, block = chunk(ids[0], length, total), ids[1], ids[2]

        @each(count)
        def copy_patch(i: Index) -> None:
            at = *unravel(first + i, (images, points)), group
            padded = copy_taps(cpu, arrays, at, patches, i)
            compared[i] = bits * (positions - (0 if pad_value else padded))

        nibbles = functools.partial(tables.nibbles_of, filters.at[group, :, :, block])
        differ = tables.count_differences(buffers, nibbles, patches, count)

        def store(owned: Lanes, i: Index) -> None:
            at = unravel(first + i, (images, points))

            @each_block(owned.size, cpu.vector_block(jnp.int32))
            def store_block(lanes: Lanes) -> None:
                signs = compared[i] - 2 * differ[i, lanes].astype(jnp.int32)
                out[*at, shifted(lanes, group * outputs + owned.start)] = signs

        @each_block(outputs, tables.width)  # The last block may be short.
        def store_if_owned(owned: Lanes) -> None:
            mine = owned.start == block * tables.width
            each(jnp.where(mine, count, 0))(functools.partial(store, owned))

    arrays = {"x": tables.keys(x), "rows": rows, "fill": tables.padding_keys(pad_value)}
    return cpu.run(
        binary_conv,
        result,
        (cdiv(total, length), groups, tables.blocks),
        (arrays, tables.arrange(filters)),
        [
            scratch(jnp.uint8, length, tables.depth),
            scratch(jnp.int32, length),
            tables.scratch(length),
        ],
    )


def by_point_tables(
    cpu: Cpu, result: Result, x: Array, filters: Array, rows: Array, bits: int, pad_value: int
) -> Array:
    """A grid point owns one table entry's worth of the batch's points, in one group.

    Patches and filters trade places: the tables are built from the patches, and each output looks
    its filter up in them. So the cost follows the number of outputs exactly.
    """
    (images, points, _), (groups, positions, length, outputs) = result.shape, filters.shape
    tables = nibble_tables.Tables(nibble_tables.WIDEST, bits, positions)
    total, tile, size = images * points, tables.width, positions * length
    side = cpu.lanes(jnp.int32)
    blocks = cdiv(outputs, side)

    def binary_conv(
        ids: GridPoint,
        arrays: Refs,
        keys: Ref,
        sums: Ref,
        out: Ref,
        patches: Ref,
        padded: Ref,
        nibbles: Ref,
        buffers: Sequence[Ref],
        signs: Ref,
    ) -> None:
        (count, first), group = chunk(ids[0], tile, total), ids[1]

        @each(count)
        def copy_patch(i: Index) -> None:
            at = *unravel(first + i, (images, points)), group
            padded[i] = copy_taps(cpu, arrays, at, patches, i)

        tables.arrange_rows(patches, nibbles)
        differ = tables.count_differences(buffers, nibbles.__getitem__, keys.at[group], outputs)

        @each(cdiv(count, side))
        def store_points(run: Index) -> None:
            @each(blocks)
            def turn_square(block: Index) -> None:
                square = (simd.clamped(block * side + o) for o in range(side))
                lines = [differ[output, lanes_at(run * side, side)] for output in square]
                for i, line in enumerate(simd.transpose([a.astype(jnp.int32) for a in lines])):
                    signs[i, lanes_at(block * side, side)] = positions * bits - 2 * line

            @each(jnp.minimum(side, count - run * side))
            def store_point(i: Index) -> None:
                image, point = unravel(first + run * side + i, (images, points))

                @each_block(outputs, cpu.vector_block(jnp.int32))
                def store_block(lanes: Lanes) -> None:
                    found = signs[i, lanes]
                    if pad_value == 0:
                        found = skip_padding(
                            arrays, sums, (point, group), padded[run * side + i], lanes, found
                        )
                    out[image, point, shifted(lanes, group * outputs)] = found

    arrays = {"x": x, "rows": rows, "fill": jnp.asarray(used_bits(bits) * (pad_value == 1))}
    keys = tables.keys(filters.reshape(groups, size, outputs).swapaxes(1, 2))
    return cpu.run(
        binary_conv,
        result,
        (cdiv(total, tile), groups),
        (arrays, keys, padding_sums(filters, bits)),
        [
            scratch(jnp.uint8, tile, size),
            scratch(jnp.int32, tile),
            scratch(jnp.uint8, tables.depth, tables.entry),
            tables.scratch(outputs),
            scratch(jnp.int32, side, blocks * side),
        ],
    )
