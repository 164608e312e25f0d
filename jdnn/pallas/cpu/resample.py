"""`forms.RESAMPLE` in one pass. A line is the last spatial axis and the channels.

Each line of the result is a blend of a few lines of the source, resampled along its length. If
most of those lines is read, they are blended first into scratch, in full vectors whatever the
number of channels. If not, each pixel reads its own taps, so the cost follows the result's size.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import ResampleOptions
from jdnn.geometry.resize import Stencil
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.loops import chunk, each, each_block, fold, unravel
from jdnn.typing import GridPoint, Index, Kernels, Lanes, Ref, Result

_UNROLL = 2


def _fold_taps(
    stencil: Stencil,
    table: Sequence[Ref],
    target: Index,
    step: Callable[[Array, Array, Array], Array],
    carry: Array,
) -> Array:
    counts, pixels, weights = table
    most = stencil.pixels.shape[1]

    def tap(t: Index, carry: Array) -> Array:
        return step(pixels[target, t], weights[target, t], carry)

    return fold(most if stencil.is_full else counts[target], tap, carry, _UNROLL)


def _blends_first(cpu: Cpu, stencils: Sequence[Stencil], channels: int, dtype: DTypeLike) -> bool:
    """Compares the vectors that each schedule moves for a line."""
    *outer, last = stencils
    lines, lanes = math.prod(s.counts.mean() for s in outer), cpu.lanes(dtype)
    along = last.counts.sum() * pl.cdiv(channels, lanes)
    return bool((lines + 1) * last.sources * channels / lanes + along < lines * along)


def _apply(cpu: Cpu, result: Result, x: Array, stencils: Sequence[Stencil]) -> Array:
    """A grid point owns some whole lines of the result, or part of one if lines are few."""
    (*outer, last), channels, sums = stencils, x.shape[-1], accumulator_type(x, result)
    line_count = math.prod(result.shape[:-2])
    most = math.prod(stencil.pixels.shape[1] for stencil in outer)
    copies = all(stencil.copies for stencil in stencils)
    blends_first = not copies and _blends_first(cpu, stencils, channels, sums)
    height = cpu.chunk_size(line_count)
    length = last.targets if blends_first else cpu.chunk_size(last.targets, among=line_count)
    width = cpu.vector_block(x.dtype if copies else sums)

    def resample(
        ids: GridPoint,
        x: Ref,
        tables: Sequence[Sequence[Ref]],
        out: Ref,
        lines: Ref,
        scales: Ref,
        blended: Ref,
    ) -> None:
        def list_lines(line: Index) -> Array:
            """Fills `lines` and `scales` with what a line of the result reads, and counts them."""
            image, *targets = unravel(line, result.shape[:-2])

            def descend(axis: int, source: Index, scale: Array, count: Array) -> Array:
                if axis == len(outer):
                    lines[count], scales[count] = jnp.asarray(source).astype(jnp.uint32), scale
                    return count + 1

                def tap(pixel: Array, weight: Array, count: Array) -> Array:
                    line = source * outer[axis].sources + pixel.astype(jnp.int32)
                    return descend(axis + 1, line, scale * weight, count)

                return _fold_taps(outer[axis], tables[axis], targets[axis], tap, count)

            return descend(0, image, jnp.ones((), sums), jnp.int32(0))

        def blend(count: Index, at: tuple[object, ...], weight: Array | int, total: Array) -> Array:
            def add(k: Index, total: Array) -> Array:
                return total + x[lines[k], *at].astype(sums) * (scales[k] * weight)

            return fold(count, add, total, _UNROLL)

        def value(count: Index, target: Index, lanes: Lanes) -> Array:
            if copies:
                return x[lines[0], tables[-1][1][target, 0], lanes]

            def add(pixel: Array, weight: Array, total: Array) -> Array:
                if not blends_first:
                    return blend(count, (pixel, lanes), weight, total)
                start = pixel * channels + jnp.asarray(lanes.start).astype(jnp.uint32)
                return total + blended[pl.ds(start, lanes.size)] * weight

            return _fold_taps(last, tables[-1], target, add, jnp.zeros(lanes.size, sums))

        @each(*chunk(ids[0], height, line_count))
        def one_line(line: Index) -> None:
            listed = list_lines(line)
            count = most if all(stencil.is_full for stencil in outer) else listed
            if blends_first:

                @each_block(x.shape[1], width)
                def blend_lines(lanes: Lanes) -> None:
                    blended[lanes] = blend(count, (lanes,), 1, jnp.zeros(lanes.size, sums))

            @each(*chunk(ids[1], length, last.targets))
            def one_pixel(target: Index) -> None:
                @each_block(channels, width)
                def store_block(lanes: Lanes) -> None:
                    out[line, target, lanes] = value(count, target, lanes).astype(out.dtype)

    by_line = lax.collapse(x, 0, -2)
    line_length = last.sources * channels if blends_first else 1
    return cpu.run(
        resample,
        jax.ShapeDtypeStruct((line_count, last.targets, channels), result.dtype),
        (pl.cdiv(line_count, height), pl.cdiv(last.targets, length)),
        (
            lax.collapse(by_line, 1) if blends_first else by_line,
            [(s.counts, s.pixels, s.weights.astype(sums)) for s in stencils],
        ),
        [scratch(jnp.uint32, most), scratch(sums, most), scratch(sums, line_length)],
    )


def _forward(cpu: Cpu, options: ResampleOptions, result: Result, *, x: Array) -> Array:
    return _apply(cpu, result, x, options.stencils)


def _backward(cpu: Cpu, options: ResampleOptions, result: Result, *, out: Array) -> Array:
    return _apply(cpu, result, out, [stencil.transposed for stencil in options.stencils])


KERNELS: Kernels = {"out": _forward, "x": _backward}
