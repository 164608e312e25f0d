"""Deformable convolution: sampling fused with the matrix product (see `core.taps.DEFORM`).

Every kernel works on the columns of one tile of points, one kernel position and one segment of
channels at a time, which stay in cache between the sampling and the product.
"""

import math
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.pallas.cpu import taps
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
    quotient,
    shifted,
    stretch_length,
    within,
)
from jdnn.pallas.machine import Kernels


def _sample(product: Dense, arrays: Any, tile: Any, segment: Index, k: Index, columns: Any) -> None:
    (image, count, first), rows, weight = tile, arrays["rows"], arrays["weight"]

    @each(count)
    def _(i: Index) -> None:
        place = product.sample(first + i, segment, k)

        def tap(_: Index, t: Index) -> tuple[Array, Array]:
            return rows[image, t, place], weight[image, t, place]

        @each_block(product.length, product.cpu.width(product.dtype))
        def _(lanes: Any) -> None:
            channels = shifted(lanes, segment * product.length)
            columns[i, lanes] = taps.add_up(arrays["x"], image, channels, (1, rows.shape[1]), tap)


def _forward(cpu: Cpu, result: Any, *, filters: Array, groups: int, **arrays: Array) -> Array:
    """A grid point owns a tile of the output, and adds every position and segment to it."""
    product = product_for(cpu, result.dtype, filters.shape, groups)
    images, points, features = result.shape

    def deform_conv(ids: Any, arrays: Any, filters: Any, out: Any, columns: Any) -> None:
        image, (count, first) = ids[0], piece(ids[1], TILE, points)
        each(count, first)(lambda point: clear(out, (image, point), features))

        @each(product.segments)
        def _(segment: Index) -> None:
            def at(i: Index, lanes: Any) -> tuple[Any, ...]:
                return image, first + i, shifted(lanes, product.first_output(segment))

            @each(product.positions)
            def _(k: Index) -> None:
                _sample(product, arrays, (image, count, first), segment, k, columns)
                product.forward(count, columns, filters, (k, segment), out, at)

    grid, packed = (images, pl.cdiv(points, TILE)), product.arrange(filters, transposed=False)
    return cpu.run(deform_conv, result, grid, (arrays, packed), [product.columns(TILE)])


def _backward(
    cpu: Cpu, wanted: Any, *, filters: Array, groups: int, **arrays: Array
) -> dict[str, Array]:
    """A grid point owns a band of x's rows in one group, and the taps there: it needs no atomics.

    It lists the samples that touch its band, and multiplies for those alone.
    """
    product = product_for(cpu, arrays["out"].dtype, filters.shape, groups)
    images, size, _ = (wanted | arrays)["x"].shape
    points, tile = arrays["out"].shape[1], 2 * TILE
    height = cpu.share(size, among=images * groups, per_thread=2)

    def deform_conv_back(
        ids: Any, arrays: Any, filters: Any, gradients: Any, columns: Any, listed: Any
    ) -> None:
        image, band = ids[0], piece(ids[2], height, size)
        first_segment = ids[1] * product.segments_per_group

        def add_position(segment: Index, length: Index, first: Index, k: Index) -> None:
            def consider(i: Index, count: Array) -> Array:
                listed[count] = jnp.asarray(first + i, jnp.int32)
                place = product.sample(first + i, segment, k)
                rows = (arrays["rows"][image, t, place] for t in range(arrays["rows"].shape[1]))
                hit = reduce(jnp.logical_or, (within(row, *band) for row in rows))
                return count + hit.astype(jnp.int32)

            count = fold(length, consider, jnp.int32(0))
            out = row_reader(
                arrays["out"], lambda i: (image, listed[i]), product.first_output(segment)
            )
            product.backward(count, columns, filters, (k, segment), out)
            channels = product.length, segment * product.length
            started = segment > first_segment if product.segments_per_group > 1 else None

            @each(count)
            def _(i: Index) -> None:
                sample = image, product.sample(listed[i], segment, k)

                def cotangent(lanes: Any) -> Array:
                    return columns[i, lanes]

                taps.pull_back(cpu, arrays, gradients, sample, band, channels, cotangent, started)

        @each(product.segments_per_group, first_segment)
        def _(segment: Index) -> None:
            if "x" in gradients:
                channels = product.length, segment * product.length
                each(*band)(lambda row: clear(gradients["x"], (image, row), *channels))

            @each(pl.cdiv(points, tile))
            def _(index: Index) -> None:
                each(product.positions)(
                    lambda k: add_position(segment, *piece(index, tile, points), k)
                )

    gradients = cpu.run(
        deform_conv_back,
        wanted,
        (images, groups, pl.cdiv(size, height)),
        (arrays, product.arrange(filters, transposed=True)),
        [product.columns(tile), scratch(jnp.int32, tile)],
    )
    if "weight" in gradients:  # No band owns a tap that is outside.
        gradients["weight"] = jnp.where(arrays["rows"] < size, gradients["weight"], 0)
    return gradients


def _filter_gradient(cpu: Cpu, result: Any, *, groups: int, **arrays: Array) -> Array:
    """A grid point owns one position and segment, summed over its own stretch of the tiles."""
    product = product_for(cpu, arrays["out"].dtype, result.shape, groups)
    (images, points, _), blocks = arrays["out"].shape, (product.positions, product.segments)
    tiles_per_image = pl.cdiv(points, TILE)
    tiles = images * tiles_per_image
    copies = arrays["x"].size // result.size
    stretch = stretch_length(tiles, FILTER_PARTS, math.prod(blocks), copies)
    grid = pl.cdiv(tiles, stretch), *blocks

    def deform_conv_dfilters(ids: Any, arrays: Any, filters: Any, columns: Any) -> None:
        block = part, k, segment = ids
        each(filters.shape[-2])(lambda c: clear(filters, (*block, c), product.outputs))

        @each(*piece(part, stretch, tiles))
        def _(tile: Index) -> None:
            image = quotient(tile, tiles_per_image)
            count, first = piece(tile - image * tiles_per_image, TILE, points)
            _sample(product, arrays, (image, count, first), segment, k, columns)
            out = row_reader(
                arrays["out"], lambda i: (image, first + i), product.first_output(segment)
            )
            product.correlate(count, columns, filters, block, out)

    parts = jax.ShapeDtypeStruct((*grid, *product.block_shape()), product.dtype)
    return add_parts(cpu.run(deform_conv_dfilters, parts, grid, [arrays], [product.columns(TILE)]))


KERNELS: Kernels = {"out": _forward, "filters": _filter_gradient, "shared": _backward}
