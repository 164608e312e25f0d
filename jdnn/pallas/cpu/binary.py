"""`forms.BINARY_CONV`: counts the bits in which patches and filters differ.

A processor with a vector popcount uses it, with lanes along the outputs. On others that costs a
dozen operations, so the counts are looked up instead (see `nibble_tables`), if there are outputs
and points enough to repay building the tables. One lookup serves 128 outputs or 128 points,
whichever wastes fewer lanes.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jdnn.geometry.bits import padding_sums, to_words, used_bits
from jdnn.geometry.options import BinaryConvOptions
from jdnn.pallas.cpu import binary_pack
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.micro import nibble_tables
from jdnn.pallas.cpu.micro.gemm import pack, unpacker
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, chunk, each, each_block, fold, lanes_at, shifted, unravel
from jdnn.typing import GridPoint, Index, Kernels, Lanes, Ref, Refs, Result

POPCOUNT, FILTER_TABLES, POINT_TABLES = (
    "binary_popcount",
    "binary_filter_tables",
    "binary_point_tables",
)

# Points to a tile. For popcounts, their patches stay in L1 beside one panel of filters.
_POPCOUNT_TILE = 32
# For tables: enough to repay building them, and few enough that the counts stay in L2.
_SHORTEST_TILE, _LONGEST_TILE = 64, 512
# Below these, popcounts are faster than tables.
_FEWEST_POINTS, _FEWEST_OUTPUTS = 8, 24
# Tables of points are used once, and need two transposes. That costs as much as so many outputs.
_POINT_TABLES_OVERHEAD = 32


def _copy_patch(cpu: Cpu, arrays: Refs, at: tuple[Index, ...], patches: Ref, i: Index) -> Array:
    """Lays the taps of an image, point and group in a row, and returns how many are padding."""
    (image, point, group), x = at, arrays["x"]
    length = x.shape[-1]

    def copy_tap(k: Index, padded: Array) -> Array:
        row = arrays["rows"][point, k]
        inside = row < x.shape[1]

        @each_block(length, cpu.vector_block(x.dtype, 4))
        def copy_block(lanes: Lanes) -> None:
            patches[i, shifted(lanes, k * length)] = lax.cond(
                inside, lambda: x[image, row, group, lanes], lambda: arrays["fill"][lanes]
            )

        return padded + (~inside).astype(jnp.int32)

    return fold(arrays["rows"].shape[1], copy_tap, jnp.int32(0))


def _skip_padding(
    arrays: Refs, sums: Ref, at: tuple[Index, Index], padded: Array, lanes: Lanes, total: Array
) -> Array:
    """Takes back what the `padded` taps of a point and group added, when they were read as -1."""
    (point, group), rows = at, arrays["rows"]

    def take_back(k: Index, total: Array) -> Array:
        outside = rows[point, k] >= arrays["x"].shape[1]
        return total + sums[group, k, lanes] * outside.astype(jnp.int32)

    return fold(jnp.where(padded > 0, rows.shape[1], 0), take_back, total)


def _by_popcount(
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
        count, first = chunk(ids[1], _POPCOUNT_TILE, points)
        weights = unpacker(panels, group)

        @each(count)
        def copy_patch(i: Index) -> None:
            padded[i] = _copy_patch(cpu, arrays, (image, first + i, group), patches, i)

        @each_block(outputs, panels.shape[-1])
        def one_panel(lanes: Lanes) -> None:
            @each(count)
            def count_point(i: Index) -> None:
                def add_word(d: Index, differ: Array) -> Array:
                    return differ + lax.population_count(patches[i, d] ^ weights(d, lanes))

                differ = fold(depth, add_word, jnp.zeros(lanes.size, jnp.uint32), unroll=2)
                total = positions * bits - 2 * differ.astype(jnp.int32)
                if pad_value == 0:
                    total = _skip_padding(arrays, sums, (first + i, group), padded[i], lanes, total)
                out[image, first + i, shifted(lanes, group * outputs)] = total

    arrays = {"x": x, "rows": rows, "fill": to_words(used_bits(bits) * (pad_value == 1), 0)}
    return cpu.run(
        binary_conv,
        result,
        (images, cdiv(points, _POPCOUNT_TILE), groups),
        (arrays, pack(cpu, filters.reshape(groups, depth, outputs)), padding_sums(filters, bits)),
        [scratch(jnp.uint32, _POPCOUNT_TILE, depth), scratch(jnp.int32, _POPCOUNT_TILE)],
    )


def _by_filter_tables(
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
            padded = _copy_patch(cpu, arrays, at, patches, i)
            compared[i] = bits * (positions - (0 if pad_value else padded))

        differ = tables.count_differences(buffers, filters, (group, block), patches, count)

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


def _by_point_tables(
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
            padded[i] = _copy_patch(cpu, arrays, at, patches, i)

        tables.arrange_rows(patches, nibbles)
        differ = tables.count_differences(buffers, nibbles, (), keys.at[group], outputs)

        @each(cdiv(count, side))
        def store_points(run: Index) -> None:
            @each(blocks)
            def turn_square(block: Index) -> None:
                lines = [differ[block * side + o, lanes_at(run * side, side)] for o in range(side)]
                for i, line in enumerate(simd.transpose([a.astype(jnp.int32) for a in lines])):
                    signs[i, lanes_at(block * side, side)] = positions * bits - 2 * line

            @each(jnp.minimum(side, count - run * side))
            def store_point(i: Index) -> None:
                image, point = unravel(first + run * side + i, (images, points))

                @each_block(outputs, cpu.vector_block(jnp.int32))
                def store_block(lanes: Lanes) -> None:
                    found = signs[i, lanes]
                    if pad_value == 0:
                        found = _skip_padding(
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


_SCHEDULES = {
    POPCOUNT: _by_popcount,
    FILTER_TABLES: _by_filter_tables,
    POINT_TABLES: _by_point_tables,
}
SCHEDULES = tuple(_SCHEDULES)


def schedule_for(cpu: Cpu, points: int, outputs: int, bits: int) -> str:
    """For a batch of so many points, and so many outputs in a group, of `bits` each."""
    if bits > nibble_tables.MOST_BITS or points >= 2**31 - nibble_tables.WIDEST:
        return POPCOUNT
    if cpu.target.counts_bits or points < _FEWEST_POINTS or outputs < _FEWEST_OUTPUTS:
        return cpu.choose(POPCOUNT, SCHEDULES)
    tables, widest = nibble_tables.Tables(outputs, bits, 1), nibble_tables.WIDEST
    register = 2 * cpu.target.vector_bytes
    by_filters = points * tables.blocks * cdiv(tables.width, register) * register
    by_points = cdiv(points, widest) * widest * (outputs + _POINT_TABLES_OVERHEAD)
    best = POINT_TABLES if by_points < by_filters else FILTER_TABLES
    return cpu.choose(best, SCHEDULES)


def _convolve(
    cpu: Cpu, options: BinaryConvOptions, result: Result, *, x: Array, filters: Array, rows: Array
) -> Array:
    points, (_, positions, _, outputs) = result.shape[0] * result.shape[1], filters.shape
    schedule = _SCHEDULES[schedule_for(cpu, points, outputs, positions * options.bits)]
    return schedule(cpu, result, x, filters, rows, options.bits, options.pad_value)


BINARIZE_KERNELS: Kernels = {"out": binary_pack.binarize}
CONV_KERNELS: Kernels = {"out": _convolve}
