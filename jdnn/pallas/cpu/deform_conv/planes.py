"""A deformable convolution's way into and out of channels-first and blocked arrays.

A tap reads all of a pixel's channels, and an offset can reach any pixel. Gathering from planes
would cost a load for every tap and channel, so a channels-first x is packed pixel by pixel once.
That takes less time than gathering for one position of the kernel. Blocks of channels are read
where they lie, as are offsets and masks, and the result is written in place.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jdnn.dtypes import accumulator_type
from jdnn.geometry.deformation import join_blocks, split_blocks
from jdnn.geometry.epilogue import Epilogue
from jdnn.pallas.cpu.deform_conv.taps import Tile
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.tiles.rows import each_index
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import broadcast_index, cdiv, chunk, each, each_block, lanes_at, shifted
from jdnn.typing import GridPoint, Index, Lanes, Ref, Result, Shaped

# Pixels to a grid point: a run of each plane is long enough to be prefetched.
_PIXELS = 256


def is_planar(blocks: Shaped) -> bool:
    """Whether [N, blocks, pixels, block] is channels-first."""
    return blocks.shape[1] > 1 == blocks.shape[-1]


def matrix(blocks: Array, planar: bool) -> Array:
    """[N, channels, pixels] or [N, pixels, channels], whichever it is in memory."""
    return blocks.squeeze(-1 if planar else 1)


def by_pixel(cpu: Cpu, blocks: Array, dtype: DTypeLike) -> Array:
    """[N, pixels, channels]."""
    if is_planar(blocks):
        return _transpose(cpu, blocks.squeeze(-1), dtype, 2)
    return join_blocks(blocks).astype(dtype)


def stored_like(cpu: Cpu, pixels: Array, blocks: Result) -> Array:
    """The reverse of `by_pixel`."""
    if is_planar(blocks):
        return _transpose(cpu, pixels, blocks.dtype, 1)
    return split_blocks(pixels, blocks.shape)


def _transpose(cpu: Cpu, matrices: Array, dtype: DTypeLike, pixel_axis: int) -> Array:
    """A grid point owns a run of pixels, and turns squares of it over in registers."""
    (images, rows, columns), side = matrices.shape, cpu.lanes(jnp.float32)
    pixels, channels = matrices.shape[pixel_axis], matrices.shape[3 - pixel_axis]
    wide = accumulator_type(matrices)

    def pack_planes(ids: GridPoint, source: Ref, out: Ref) -> None:
        image, (count, first) = ids[0], chunk(ids[1], _PIXELS, pixels)

        def turn(row: Index, column: Index) -> None:
            views = (source.at[image, simd.clamped(row + k)] for k in range(side))
            lines = [simd.load(view, column, side) for view in views]
            turned = simd.transpose([line.astype(wide) for line in lines])
            # A line past the last lands on the last, which is written after it.
            for k in reversed(range(min(side, columns))):
                line = out.at[image, simd.clamped(column + k)]
                simd.store(line, row, turned[k].astype(out.dtype))

        @each(cdiv(channels, side))
        def turn_channels(c: Index) -> None:
            @each(cdiv(count, side))
            def turn_pixels(p: Index) -> None:
                corner = c * side, first + p * side
                turn(*(corner if pixel_axis == 2 else corner[::-1]))

    result = Result((images, columns, rows), dtype)
    return cpu.run(pack_planes, result, (images, cdiv(pixels, _PIXELS)), [matrices])


def sums_scratch(cpu: Cpu, dtype: DTypeLike, points: int, features: int) -> Ref:
    """It has whole squares to turn over, and no two rows in one set of the cache."""
    side = cpu.lanes(jnp.float32)
    return scratch(dtype, points, (cdiv(features, side) + 1) * side)


def store_tile(
    cpu: Cpu,
    epilogue: Epilogue,
    operands: Sequence[Ref],
    out: Ref,
    tile: Tile,
    sums: Ref,
    planar: bool,
) -> None:
    """Runs the epilogue on a tile's sums, and stores them.

    Arrays are [N, blocks, pixels, block], or if `planar` [N, channels, pixels].
    """
    side, features = cpu.lanes(jnp.float32), out.shape[1]

    def finish(v: Array, line: Sequence[Index], read: Callable[[simd.Ref], Array]) -> Array:
        lines = [operand.at[broadcast_index(operand, tile.image, *line)] for operand in operands]
        return epilogue.apply(v, [a[0] if a.shape == (1,) else read(a) for a in lines], out.dtype)

    def store_point(block: Index, i: Index) -> None:
        @each_block(out.shape[-1], cpu.vector_block(sums.dtype, 4))
        def store_lanes(lanes: Lanes) -> None:
            v, at = sums[i, shifted(lanes, block * out.shape[-1])], (block, tile.first + i)
            out[tile.image, *at, lanes] = finish(v, at, lambda line: line[lanes])

    def store_planes(block: Index, planes: Ref) -> None:
        count, first = chunk(block, side, features)

        @each(sums.shape[0] // side)
        def turn_square(k: Index) -> None:
            rows = [sums[k * side + i, lanes_at(first, side)] for i in range(side)]
            for c, plane in enumerate(simd.transpose(rows)):
                planes[c, lanes_at(k * side, side)] = plane

        @each(count)
        def store_plane(c: Index) -> None:
            @each(cdiv(tile.points, side))
            def store_lanes(k: Index) -> None:
                start, v = tile.first + k * side, planes[c, lanes_at(k * side, side)]
                done = finish(v, [first + c], lambda line: simd.load(line, start, side))
                simd.store(out.at[tile.image, first + c], start, done)

    if not planar:
        return each_index(out.shape[1], tile.points)(store_point)
    pl.run_scoped(
        lambda planes: each(cdiv(features, side))(lambda block: store_planes(block, planes)),
        scratch(sums.dtype, side, sums.shape[0]),
    )
