"""`forms.PASTE_MASKS` on the CPU. A *line* is a row of a mask, stretched to the image's width."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.geometry.options import NoOptions
from jdnn.geometry.paste_masks import OUTSIDE, taps_at
from jdnn.pallas.cpu.device import Cpu, Varying, scratch
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, chunk, clear, each, each_block, fold
from jdnn.typing import GridPoint, Index, Kernels, Lanes, Ref, Result


def _forward(
    cpu: Cpu, options: NoOptions, result: Result, *, masks: Array, rows: Array, columns: Array
) -> Array:
    """A grid point owns a band of one image, and writes it once, from top to bottom.

    Each row is zeros or a blend of two lines. Positions never fall, so only the last two lines
    are kept, and they stay in the nearest cache. The time is that of writing to new memory.
    """
    (count, height, width), size, dtype = result.shape, masks.shape[1], masks.dtype
    band = cpu.chunk_size(height, among=count)

    def paste_band(
        ids: GridPoint, band: Ref, masks: Ref, rows: Ref, columns: Ref, out: Ref, lines: Ref
    ) -> None:
        r, (length, top) = ids[0], chunk(ids[1], band[0], height)

        def stretch(line: Index) -> None:
            @each_block(width, cpu.lanes(dtype))
            def stretch_block(lanes: Lanes) -> None:
                position = columns[r, lanes]
                inside, zeros = position != OUTSIDE, jnp.zeros(lanes.size, dtype)

                def interpolate() -> Array:
                    taps, source = taps_at(position, size), masks.at[r, line]
                    ends = simd.gather(source, taps.low), simd.gather(source, taps.high)
                    return jnp.where(inside, taps.blend(*ends), zeros)

                lines[line & 1, lanes] = lax.cond(inside.any(), interpolate, lambda: zeros)

        def write_row(step: Index, stretched: Array) -> Array:
            """`stretched` is the first line that has not been made yet."""
            y = top + step

            def write_zeros() -> Array:
                clear(out, (r, y), width)
                return stretched

            def write_blend() -> Array:
                taps = taps_at(rows[r, y], size)
                first = jnp.maximum(stretched, taps.low)
                each(taps.high + 1 - first, first)(stretch)

                @each_block(width, cpu.vector_block(dtype, accumulators=4))
                def blend_block(lanes: Lanes) -> None:
                    blend = taps.blend(lines[taps.low & 1, lanes], lines[taps.high & 1, lanes])
                    out[r, y, lanes] = blend.astype(out.dtype)

                return taps.high + 1

            return lax.cond(rows[r, y] == OUTSIDE, write_zeros, write_blend)

        fold(length, write_row, jnp.int32(0))

    *arrays, images = (Varying(x, 0) for x in (masks, rows, columns, result))
    grid, lines = (count, cdiv(height, band)), scratch(dtype, 2, width)
    return cpu.run(paste_band, images, grid, [np.array([band], np.int32), *arrays], [lines])


def _gradient(
    cpu: Cpu, options: NoOptions, result: Result, *, out: Array, rows: Array, columns: Array
) -> Array:
    """A grid point owns a mask. It sums the rows of its box into lines, and then shrinks those."""
    (count, height, width), size, dtype = out.shape, result.shape[1], result.dtype

    def sum_into_mask(
        ids: GridPoint, out: Ref, rows: Ref, columns: Ref, masks: Ref, lines: Ref
    ) -> None:
        (r,) = ids

        @each(size)
        def clear_sums(line: Index) -> None:
            clear(lines, (line,), width)
            clear(masks, (r, line), size)

        @each(height)
        def add_row(y: Index) -> None:
            @pl.when(rows[r, y] != OUTSIDE)
            def add_to_lines() -> None:
                low, high, fraction = taps_at(rows[r, y], size)

                @each_block(width, cpu.vector_block(dtype, accumulators=4))
                def add_block(lanes: Lanes) -> None:
                    cotangent = out[r, y, lanes].astype(dtype)
                    lines[low, lanes] += (1 - fraction) * cotangent
                    lines[high, lanes] += fraction * cotangent

        @each(width)
        def add_column(x: Index) -> None:
            @pl.when(columns[r, x] != OUTSIDE)
            def add_to_mask() -> None:
                low, high, fraction = taps_at(columns[r, x], size)

                @each(size)
                def add_pixel(line: Index) -> None:
                    masks[r, line, low] += (1 - fraction) * lines[line, x]
                    masks[r, line, high] += fraction * lines[line, x]

    *arrays, masks = (Varying(x, 0) for x in (out, rows, columns, result))
    return cpu.run(sum_into_mask, masks, (count,), arrays, [scratch(dtype, size, width)])


KERNELS: Kernels = {"out": _forward, "masks": _gradient}
