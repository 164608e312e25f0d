"""A convolution or its transpose in polyphase form, one tap at a time.

For one tile of pixels and one tap, a kernel lists the pairs of target and source pixels that are
both inside their maps, and multiplies those alone. Phases and taps come from tables, so the code
is the same size at any stride.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.convolution import Convolution
from jdnn.geometry.polyphase import PhaseTable, input_reads_output, output_reads_input
from jdnn.pallas.cpu.conv_output import Output
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.micro.conv_tiles import TILE, DenseGemm, gemm_for, row_reader
from jdnn.pallas.cpu.micro.gemm import SPLIT_K_PARTS, add_partial_sums
from jdnn.pallas.loops import (
    chunk,
    clear,
    each,
    each_block,
    fold,
    shifted,
    split_k_tiles,
    unravel,
    within,
)
from jdnn.typing import GridPoint, Index, Lanes, Ref, Result


class _Tile(NamedTuple):
    """Scratch: the tile's target pixels in one phase, and those that one tap pairs with a source.

    Pixels are rows of arrays flattened over the batch too, so that small maps still fill a tile.
    """

    pixels: Ref  # The target's row, the row of its source at no shift, and that one's coordinates.
    targets: Ref
    sources: Ref
    columns: Ref

    @classmethod
    def scratch(cls, table: PhaseTable, gemm: DenseGemm) -> "_Tile":
        pixels, rows = scratch(jnp.int32, TILE, 2 + len(table.target)), scratch(jnp.uint32, TILE)
        return cls(pixels, rows, rows, gemm.columns(TILE))

    def locate(
        self, table: PhaseTable, phase: Sequence[Index], length: Index, first: Index
    ) -> Array:
        """Fills `pixels`, and returns how many are inside the target."""

        def one(i: Index, count: Array) -> Array:
            image, *steps = unravel(jnp.asarray(first + i, jnp.int32), (-1, *_steps(table)))
            target, source, inside = image, image, jnp.bool_(True)
            for k, q in enumerate(steps):
                at, reads = q * table.target_step[k] + phase[k], q * table.source_step[k]
                target, source = target * table.target[k] + at, source * table.source[k] + reads
                inside &= within(at, table.target[k], 0)
                self.pixels[count, 2 + k] = reads
            self.pixels[count, 0], self.pixels[count, 1] = target, source
            return count + inside.astype(jnp.int32)

        return fold(length, one, jnp.int32(0))

    def pair(self, table: PhaseTable, shifts: Sequence[Index], pixels: Array) -> Array:
        """Fills `targets` and `sources` for a tap, and returns how many pairs there are."""
        offset = sum(shift * math.prod(table.source[k + 1 :]) for k, shift in enumerate(shifts))

        def one(i: Index, count: Array) -> Array:
            self.targets[count] = self.pixels[i, 0].astype(jnp.uint32)
            self.sources[count] = (self.pixels[i, 1] + offset).astype(jnp.uint32)
            inside = jnp.bool_(True)
            for k, shift in enumerate(shifts):
                inside &= within(self.pixels[i, 2 + k], table.source[k], -shift)
            return count + inside.astype(jnp.int32)

        return fold(pixels, one, jnp.int32(0))

    def load(self, gemm: DenseGemm, array: Ref, rows: Ref, count: Array, segment: Index) -> None:
        @each(count)
        def copy_pixel(i: Index) -> None:
            @each_block(gemm.length, gemm.cpu.vector_block(gemm.dtype))
            def copy_block(lanes: Lanes) -> None:
                pixel = array[rows[i], shifted(lanes, segment * gemm.length)]
                self.columns[i, lanes] = pixel.astype(gemm.dtype)


def _steps(table: PhaseTable) -> list[int]:
    return [pl.cdiv(size, step) for size, step in zip(table.target, table.target_step, strict=True)]


def _row(table: Ref, index: Index) -> Sequence[Index]:
    return [table[index, column] for column in range(table.shape[1])]


def _convolve(cpu: Cpu, table: PhaseTable, source: Array, filters: Array, initial: Array) -> Array:
    """A grid point owns a tile of one phase's target pixels, and adds each tap to it."""
    gemm = gemm_for(cpu, initial.dtype, filters.shape, 1)
    images, features = source.shape[0], len(initial)
    total = images * math.prod(_steps(table))

    def conv(
        ids: GridPoint,
        source: Ref,
        filters: Ref,
        initial: Ref,
        tables: Sequence[Ref],
        out: Ref,
        tile: _Tile,
    ) -> None:
        *phase, first_tap, tap_count = _row(tables[0], ids[1])
        pixels = tile.locate(table, phase, *chunk(ids[0], TILE, total))

        @each(pixels)
        def start_pixel(i: Index) -> None:
            @each_block(features, cpu.vector_block(out.dtype))
            def start_block(lanes: Lanes) -> None:
                out[tile.pixels[i, 0], lanes] = initial[lanes]

        @each(tap_count, first_tap)
        def add_tap(tap: Index) -> None:
            *shifts, k = _row(tables[1], tap)
            count = tile.pair(table, shifts, pixels)

            @each(gemm.segments)
            def add_segment(segment: Index) -> None:
                def at(i: Index, lanes: Lanes) -> tuple[object, ...]:
                    return tile.targets[i], shifted(lanes, gemm.first_output(segment))

                tile.load(gemm, source, tile.sources, count, segment)
                gemm.forward(count, tile.columns, filters, (k, segment), out, at)

    return cpu.run(
        conv,
        jax.ShapeDtypeStruct((images * math.prod(table.target), features), initial.dtype),
        (pl.cdiv(total, TILE), len(table.phases)),
        (
            lax.collapse(source, 0, -1),
            gemm.arrange(filters, transposed=False),
            initial,
            (table.phases, table.taps),
        ),
        [_Tile.scratch(table, gemm)],
    )


def convolve(cpu: Cpu, conv: Convolution, source: Array, filters: Array, output: Output) -> Array:
    table = (output_reads_input if conv.transposed else input_reads_output)(conv.axes)
    sums = _convolve(cpu, table, conv.read_source(source), conv.read_filters(filters), output.bias)
    return output.finish(sums.reshape(len(source), *conv.target, -1))


def correlate(cpu: Cpu, conv: Convolution, source: Array, cotangent: Array) -> Array:
    """A grid point owns one tap and segment, summed over its own span of the cotangent's tiles."""
    x, out = conv.read_target(cotangent), conv.read_source(source)
    out = out.astype(accumulator_type(x, out))
    result = Result((conv.taps, conv.groups, conv.outputs, conv.inputs), out.dtype)
    table, gemm = input_reads_output(conv.axes), gemm_for(cpu, out.dtype, result.shape, 1)
    x, out = lax.collapse(x, 0, -1), lax.collapse(out, 0, -1)
    tiles, blocks = pl.cdiv(len(x), TILE), (gemm.positions, gemm.segments)
    span = split_k_tiles(tiles, SPLIT_K_PARTS, math.prod(blocks), out.size // result.size)
    grid = pl.cdiv(tiles, span), *blocks

    def conv_dfilters(
        ids: GridPoint, x: Ref, out: Ref, taps: Ref, filters: Ref, tile: _Tile
    ) -> None:
        block = part, k, segment = ids
        each(filters.shape[-2])(lambda c: clear(filters, (*block, c), gemm.outputs))
        cotangent = row_reader(out, lambda i: (tile.sources[i],), gemm.first_output(segment))

        @each(*chunk(part, span, tiles))
        def add_tile(index: Index) -> None:
            pixels = tile.locate(table, [0] * len(conv.axes), *chunk(index, TILE, x.shape[0]))
            count = tile.pair(table, _row(taps, k)[:-1], pixels)
            tile.load(gemm, x, tile.targets, count, segment)
            gemm.correlate(count, tile.columns, filters, block, cotangent)

    parts = jax.ShapeDtypeStruct((*grid, *gemm.block_shape()), gemm.dtype)
    buffers = [_Tile.scratch(table, gemm)]
    sums = add_partial_sums(cpu.run(conv_dfilters, parts, grid, (x, out, table.taps), buffers))
    return conv.adjoint.write_filters(sums.reshape(result.shape))
