"""Transposed convolution and its gradients, by stride phase (see `core.deconv`).

For one tile of pixels and one tap, a kernel lists the pairs of target and source pixels that are
both inside their maps, and multiplies those alone. Phases and taps come from tables, so the code
is the same size at any stride.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.machine import Cpu, scratch
from jdnn.pallas.cpu.matmul import FILTER_PARTS, add_parts
from jdnn.pallas.cpu.products import TILE, Dense, product_for, row_reader
from jdnn.pallas.loops import (
    Index,
    clear,
    each,
    each_block,
    fold,
    piece,
    shifted,
    stretch_length,
    unravel,
    within,
)
from jdnn.pallas.machine import Kernels
from jdnn.pallas.phases import Axis, Walk, input_reads_output, output_reads_input


class _Tile(NamedTuple):
    """Scratch: the tile's target pixels in one phase, and those that one tap pairs with a source.

    Pixels are rows of arrays flattened over the batch too, so that small maps still fill a tile.
    """

    pixels: Any  # The target's row, the row of its source at no shift, and that one's coordinates.
    targets: Any
    sources: Any
    columns: Any

    @classmethod
    def scratch(cls, walk: Walk, product: Dense) -> "_Tile":
        pixels, rows = scratch(jnp.int32, TILE, 2 + len(walk.target)), scratch(jnp.uint32, TILE)
        return cls(pixels, rows, rows, product.columns(TILE))

    def locate(self, walk: Walk, phase: list[Any], length: Index, first: Index) -> Array:
        """Fills `pixels`, and returns how many are inside the target."""

        def one(i: Index, count: Array) -> Array:
            image, *steps = unravel(jnp.asarray(first + i, jnp.int32), (-1, *_steps(walk)))
            target, source, inside = image, image, jnp.bool_(True)
            for k, q in enumerate(steps):
                at, reads = q * walk.target_step[k] + phase[k], q * walk.source_step[k]
                target, source = target * walk.target[k] + at, source * walk.source[k] + reads
                inside &= within(at, walk.target[k], 0)
                self.pixels[count, 2 + k] = reads
            self.pixels[count, 0], self.pixels[count, 1] = target, source
            return count + inside.astype(jnp.int32)

        return fold(length, one, jnp.int32(0))

    def pair(self, walk: Walk, shifts: list[Any], pixels: Array) -> Array:
        """Fills `targets` and `sources` for a tap, and returns how many pairs there are."""
        offset = sum(shift * math.prod(walk.source[k + 1 :]) for k, shift in enumerate(shifts))

        def one(i: Index, count: Array) -> Array:
            self.targets[count] = self.pixels[i, 0].astype(jnp.uint32)
            self.sources[count] = (self.pixels[i, 1] + offset).astype(jnp.uint32)
            inside = jnp.bool_(True)
            for k, shift in enumerate(shifts):
                inside &= within(self.pixels[i, 2 + k], walk.source[k], -shift)
            return count + inside.astype(jnp.int32)

        return fold(pixels, one, jnp.int32(0))

    def load(self, product: Dense, array: Any, rows: Any, count: Array, segment: Index) -> None:
        @each(count)
        def _(i: Index) -> None:
            @each_block(product.length, product.cpu.width(product.dtype))
            def _(lanes: Any) -> None:
                pixel = array[rows[i], shifted(lanes, segment * product.length)]
                self.columns[i, lanes] = pixel.astype(product.dtype)


def _steps(walk: Walk) -> list[int]:
    return [pl.cdiv(size, step) for size, step in zip(walk.target, walk.target_step, strict=True)]


def _row(table: Any, index: Index) -> list[Any]:
    return [table[index, column] for column in range(table.shape[1])]


def _convolve(cpu: Cpu, walk: Walk, source: Array, filters: Array, initial: Array) -> Array:
    """A grid point owns a tile of one phase's target pixels, and adds each tap to it."""
    product = product_for(cpu, initial.dtype, filters.shape, 1)
    images, features = source.shape[0], len(initial)
    total = images * math.prod(_steps(walk))

    def deconv(
        ids: Any, source: Any, filters: Any, initial: Any, tables: Any, out: Any, tile: _Tile
    ) -> None:
        *phase, first_tap, tap_count = _row(tables[0], ids[1])
        pixels = tile.locate(walk, phase, *piece(ids[0], TILE, total))

        @each(pixels)
        def _(i: Index) -> None:
            @each_block(features, cpu.width(out.dtype))
            def _(lanes: Any) -> None:
                out[tile.pixels[i, 0], lanes] = initial[lanes]

        @each(tap_count, first_tap)
        def _(tap: Index) -> None:
            *shifts, k = _row(tables[1], tap)
            count = tile.pair(walk, shifts, pixels)

            @each(product.segments)
            def _(segment: Index) -> None:
                def at(i: Index, lanes: Any) -> tuple[Any, ...]:
                    return tile.targets[i], shifted(lanes, product.first_output(segment))

                tile.load(product, source, tile.sources, count, segment)
                product.forward(count, tile.columns, filters, (k, segment), out, at)

    return cpu.run(
        deconv,
        jax.ShapeDtypeStruct((images * math.prod(walk.target), features), initial.dtype),
        (pl.cdiv(total, TILE), len(walk.phases)),
        (
            lax.collapse(source, 0, -1),
            product.arrange(filters, transposed=False),
            initial,
            (walk.phases, walk.taps),
        ),
        [_Tile.scratch(walk, product)],
    )


def _forward(
    cpu: Cpu, result: Any, *, x: Array, filters: Array, initial: Array, axes: Sequence[Axis]
) -> Array:
    return _convolve(cpu, output_reads_input(axes), x, filters, initial)


def _input_gradient(
    cpu: Cpu, result: Any, *, out: Array, filters: Array, initial: Array, axes: Sequence[Axis]
) -> Array:
    zeros = jnp.zeros(result.shape[-1], out.dtype)
    return _convolve(cpu, input_reads_output(axes), out, filters.swapaxes(-1, -2), zeros)


def _filter_gradient(
    cpu: Cpu, result: Any, *, x: Array, out: Array, initial: Array, axes: Sequence[Axis]
) -> Array:
    """A grid point owns one tap and segment, summed over its own stretch of the tiles of x."""
    walk, product = input_reads_output(axes), product_for(cpu, out.dtype, result.shape, 1)
    x, out = lax.collapse(x, 0, -1), lax.collapse(out, 0, -1)
    tiles, blocks = pl.cdiv(len(x), TILE), (product.positions, product.segments)
    stretch = stretch_length(tiles, FILTER_PARTS, math.prod(blocks), out.size // result.size)
    grid = pl.cdiv(tiles, stretch), *blocks

    def deconv_dfilters(ids: Any, x: Any, out: Any, taps: Any, filters: Any, tile: _Tile) -> None:
        block = part, k, segment = ids
        each(filters.shape[-2])(lambda c: clear(filters, (*block, c), product.outputs))
        cotangent = row_reader(out, lambda i: (tile.sources[i],), product.first_output(segment))

        @each(*piece(part, stretch, tiles))
        def _(index: Index) -> None:
            pixels = tile.locate(walk, [0] * len(axes), *piece(index, TILE, x.shape[0]))
            count = tile.pair(walk, _row(taps, k)[:-1], pixels)
            tile.load(product, x, tile.targets, count, segment)
            product.correlate(count, tile.columns, filters, block, cotangent)

    parts = jax.ShapeDtypeStruct((*grid, *product.block_shape()), product.dtype)
    buffers = [_Tile.scratch(walk, product)]
    return add_parts(cpu.run(deconv_dfilters, parts, grid, (x, out, walk.taps), buffers))


KERNELS: Kernels = {"out": _forward, "x": _input_gradient, "filters": _filter_gradient}
