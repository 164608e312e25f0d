"""A deformable convolution's way into and out of channels-first arrays.

A tap reads all of a pixel's channels, and an offset can reach any pixel. Gathering from the planes
would cost a load for every tap and channel, so x is packed pixel by pixel once, at a hundredth of
that. Offsets, masks and the result are read and written where they lie.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jdnn.dtypes import accumulator_type
from jdnn.geometry.epilogue import Epilogue
from jdnn.pallas.cpu.deform_conv_taps import Tile
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, chunk, each, each_block, lanes_at
from jdnn.typing import GridPoint, Index, Lanes, Ref, Result, Shaped

# Pixels to a grid point: a run of each plane is long enough to be prefetched.
_PIXELS = 256


def is_planar(blocks: Shaped) -> bool:
    """Whether [N, blocks, pixels, block] is channels-first."""
    return blocks.shape[1] > 1


def matrix(blocks: Array, planar: bool) -> Array:
    """[N, channels, pixels] or [N, pixels, channels], whichever it is in memory."""
    return blocks.squeeze(-1 if planar else 1)


def by_pixel(cpu: Cpu, blocks: Array, dtype: DTypeLike) -> Array:
    """[N, pixels, channels]."""
    stored = matrix(blocks, is_planar(blocks))
    return _transpose(cpu, stored, dtype, 2) if is_planar(blocks) else stored.astype(dtype)


def stored_like(cpu: Cpu, pixels: Array, blocks: Result) -> Array:
    """The reverse of `by_pixel`."""
    return _transpose(cpu, pixels, blocks.dtype, 1) if is_planar(blocks) else pixels


def _transpose(cpu: Cpu, matrices: Array, dtype: DTypeLike, pixel_axis: int) -> Array:
    """A grid point owns a run of pixels, and turns squares of it over in registers."""
    (images, rows, columns), side = matrices.shape, cpu.lanes(jnp.float32)
    pixels, channels = matrices.shape[pixel_axis], matrices.shape[3 - pixel_axis]
    wide = accumulator_type(matrices)

    def pack_planes(ids: GridPoint, source: Ref, out: Ref) -> None:
        image, (count, first) = ids[0], chunk(ids[1], _PIXELS, pixels)

        def turn(row: Index, column: Index) -> None:
            lines = [simd.load(source.at[image, row + k], column, side) for k in range(side)]
            turned = simd.transpose([line.astype(wide) for line in lines])
            # A line past the last lands on the last, which is written after it.
            for k in reversed(range(min(side, columns))):
                simd.store(out.at[image, column + k], row, turned[k].astype(out.dtype))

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
    """Runs the epilogue on a tile's sums, and stores them."""
    side, features = cpu.lanes(jnp.float32), out.shape[1 if planar else 2]

    def finish(v: Array, line: Index, read: Callable[[simd.Ref], Array]) -> Array:
        """An index along an axis of one is clamped, which broadcasts an operand."""
        lines = [operand.at[tile.image, line] for operand in operands]
        return epilogue.apply(v, [a[0] if a.shape == (1,) else read(a) for a in lines], out.dtype)

    def store_point(i: Index) -> None:
        @each_block(features, cpu.vector_block(sums.dtype, 4))
        def store_lanes(lanes: Lanes) -> None:
            done = finish(sums[i, lanes], tile.first + i, lambda line: line[lanes])
            out[tile.image, tile.first + i, lanes] = done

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
                done = finish(v, first + c, lambda line: simd.load(line, start, side))
                simd.store(out.at[tile.image, first + c], start, done)

    if not planar:
        return each(tile.points)(store_point)
    pl.run_scoped(
        lambda planes: each(cdiv(features, side))(lambda block: store_planes(block, planes)),
        scratch(sums.dtype, side, sums.shape[0]),
    )
