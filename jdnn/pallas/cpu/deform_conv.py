"""`forms.DEFORM_CONV`: sampling fused with the GEMM.

Every kernel works on the columns of one tile of points, one kernel position and one segment of
channels at a time, which stay in cache between the sampling and the GEMM.
"""

import math
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulators
from jdnn.geometry.options import DeformConvOptions
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.micro import sampling
from jdnn.pallas.cpu.micro.conv_tiles import TILE, DenseGemm, gemm_for, row_reader
from jdnn.pallas.cpu.micro.gemm import SPLIT_K_PARTS, add_partial_sums
from jdnn.pallas.loops import (
    chunk,
    clear,
    each,
    each_block,
    fold,
    quotient,
    shifted,
    split_k_tiles,
    within,
)
from jdnn.typing import FUSED, GridPoint, Index, Kernels, Lanes, Ref, Refs, Result, Results


def _sample(
    gemm: DenseGemm, arrays: Refs, tile: tuple[Index, ...], segment: Index, k: Index, columns: Ref
) -> None:
    (image, count, first), rows, weight = tile, arrays["rows"], arrays["weight"]

    @each(count)
    def sample_point(i: Index) -> None:
        place = gemm.sample(first + i, segment, k)

        def tap(_: Index, t: Index) -> tuple[Array, Array]:
            return rows[image, t, place], weight[image, t, place]

        @each_block(gemm.length, gemm.cpu.vector_block(gemm.dtype))
        def store_block(lanes: Lanes) -> None:
            channels = shifted(lanes, segment * gemm.length)
            x, zeros = arrays["x"], jnp.zeros(lanes.size, gemm.dtype)
            columns[i, lanes] = sampling.add_up(
                lambda row: x[image, row, channels], x.shape[1], zeros, (1, rows.shape[1]), tap
            )


def _forward(
    cpu: Cpu, options: DeformConvOptions, result: Result, *, filters: Array, **arrays: Array
) -> Array:
    """A grid point owns a tile of the output, and adds every position and segment to it."""
    gemm = gemm_for(cpu, result.dtype, filters.shape, options.offset_groups)
    images, points, features = result.shape

    def deform_conv(ids: GridPoint, arrays: Refs, filters: Ref, out: Ref, columns: Ref) -> None:
        image, (count, first) = ids[0], chunk(ids[1], TILE, points)
        each(count, first)(lambda point: clear(out, (image, point), features))

        @each(gemm.segments)
        def add_segment(segment: Index) -> None:
            def at(i: Index, lanes: Lanes) -> tuple[object, ...]:
                return image, first + i, shifted(lanes, gemm.first_output(segment))

            @each(gemm.positions)
            def add_position(k: Index) -> None:
                _sample(gemm, arrays, (image, count, first), segment, k, columns)
                gemm.forward(count, columns, filters, (k, segment), out, at)

    grid, packed = (images, pl.cdiv(points, TILE)), gemm.arrange(filters, transposed=False)
    return cpu.run(deform_conv, result, grid, (arrays, packed), [gemm.columns(TILE)])


def _backward(
    cpu: Cpu, options: DeformConvOptions, wanted: Results, *, filters: Array, **arrays: Array
) -> dict[str, Array]:
    """A grid point owns a band of x's rows in one group, and the taps there: it needs no atomics.

    It lists the samples that touch its band, and multiplies for those alone.
    """
    gemm = gemm_for(cpu, arrays["out"].dtype, filters.shape, options.offset_groups)
    wanted, groups = accumulators(wanted), options.offset_groups
    images, size, _ = (wanted | arrays)["x"].shape
    points, tile = arrays["out"].shape[1], 2 * TILE
    height = cpu.chunk_size(size, among=images * groups, per_thread=2)

    def deform_conv_back(
        ids: GridPoint, arrays: Refs, filters: Ref, gradients: Refs, columns: Ref, listed: Ref
    ) -> None:
        image, band = ids[0], chunk(ids[2], height, size)
        first_segment = ids[1] * gemm.segments_per_group

        def add_position(segment: Index, length: Index, first: Index, k: Index) -> None:
            def consider(i: Index, count: Array) -> Array:
                listed[count] = jnp.asarray(first + i, jnp.int32)
                place = gemm.sample(first + i, segment, k)
                rows = (arrays["rows"][image, t, place] for t in range(arrays["rows"].shape[1]))
                hit = reduce(jnp.logical_or, (within(row, *band) for row in rows))
                return count + hit.astype(jnp.int32)

            count = fold(length, consider, jnp.int32(0))
            out = row_reader(
                arrays["out"], lambda i: (image, listed[i]), gemm.first_output(segment)
            )
            gemm.backward(count, columns, filters, (k, segment), out)
            channels = gemm.length, segment * gemm.length
            started = segment > first_segment if gemm.segments_per_group > 1 else None

            @each(count)
            def pull_back_sample(i: Index) -> None:
                sample = image, gemm.sample(listed[i], segment, k)

                def cotangent(lanes: Lanes) -> Array:
                    return columns[i, lanes]

                sampling.pull_back(
                    cpu, arrays, gradients, sample, band, channels, cotangent, started
                )

        @each(gemm.segments_per_group, first_segment)
        def one_segment(segment: Index) -> None:
            if "x" in gradients:
                channels = gemm.length, segment * gemm.length
                each(*band)(lambda row: clear(gradients["x"], (image, row), *channels))

            @each(pl.cdiv(points, tile))
            def add_tile(index: Index) -> None:
                each(gemm.positions)(
                    lambda k: add_position(segment, *chunk(index, tile, points), k)
                )

    gradients = cpu.run(
        deform_conv_back,
        wanted,
        (images, groups, pl.cdiv(size, height)),
        (arrays, gemm.arrange(filters, transposed=True)),
        [gemm.columns(tile), scratch(jnp.int32, tile)],
    )
    if "weight" in gradients:  # No band owns a tap that is outside.
        gradients["weight"] = jnp.where(arrays["rows"] < size, gradients["weight"], 0)
    return gradients


def _filter_gradient(
    cpu: Cpu, options: DeformConvOptions, result: Result, **arrays: Array
) -> Array:
    """A grid point owns one position and segment, summed over its own span of the tiles."""
    gemm = gemm_for(cpu, arrays["out"].dtype, result.shape, options.offset_groups)
    (images, points, _), blocks = arrays["out"].shape, (gemm.positions, gemm.segments)
    tiles_per_image = pl.cdiv(points, TILE)
    tiles = images * tiles_per_image
    copies = arrays["x"].size // result.size
    span = split_k_tiles(tiles, SPLIT_K_PARTS, math.prod(blocks), copies)
    grid = pl.cdiv(tiles, span), *blocks

    def deform_conv_dfilters(ids: GridPoint, arrays: Refs, filters: Ref, columns: Ref) -> None:
        block = part, k, segment = ids
        each(filters.shape[-2])(lambda c: clear(filters, (*block, c), gemm.outputs))

        @each(*chunk(part, span, tiles))
        def add_tile(tile: Index) -> None:
            image = quotient(tile, tiles_per_image)
            count, first = chunk(tile - image * tiles_per_image, TILE, points)
            _sample(gemm, arrays, (image, count, first), segment, k, columns)
            out = row_reader(
                arrays["out"], lambda i: (image, first + i), gemm.first_output(segment)
            )
            gemm.correlate(count, columns, filters, block, out)

    parts = jax.ShapeDtypeStruct((*grid, *gemm.block_shape()), gemm.dtype)
    return add_partial_sums(
        cpu.run(deform_conv_dfilters, parts, grid, [arrays], [gemm.columns(TILE)])
    )


KERNELS: Kernels = {"out": _forward, "filters": _filter_gradient, FUSED: _backward}
