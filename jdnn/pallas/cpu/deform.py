"""Deformable convolution: sampling fused with the matrix product (see `core.taps.DEFORM`).

All four kernels work on the columns of one tile of points, one kernel position and one segment
of channels at a time, which stay in cache between the sampling and the product.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.dtypes import sum_type
from jdnn.pallas.cpu import taps
from jdnn.pallas.cpu.loops import (
    Index,
    clear,
    each,
    each_block,
    fold,
    piece,
    quotient,
    shifted,
    within,
)
from jdnn.pallas.cpu.machine import Cpu, scratch
from jdnn.pallas.cpu.matmul import BLOCK_HEIGHT, multiply, pack, unpacker

# Points to a tile: enough to repay fetching a panel of filters, few enough to stay in L2.
_TILE = 16 * BLOCK_HEIGHT
# The filters' gradient is summed in this many parts at least, whatever the number of threads.
_FILTER_PARTS = 32


@dataclasses.dataclass(frozen=True)
class _Dense:
    """A segment is the longest stretch of channels that shares its taps and its filters."""

    cpu: Cpu
    dtype: Any
    filter_shape: tuple[int, ...]
    channels_per_taps: int

    @property
    def length(self) -> int:
        return math.gcd(self.filter_shape[2], self.channels_per_taps)

    @property
    def segments(self) -> int:
        return self.filter_shape[1] * self.filter_shape[2] // self.length

    @property
    def outputs(self) -> int:
        """The number of output channels that a segment feeds."""
        return self.filter_shape[3]

    def first_output(self, segment: Index) -> Index:
        return quotient(segment, self.filter_shape[2] // self.length) * self.outputs

    def tap_group(self, segment: Index) -> Index:
        return quotient(segment, self.channels_per_taps // self.length)

    def channels(self, segment: Index) -> tuple[int, Index]:
        return self.length, segment * self.length

    def block_shape(self) -> tuple[int, ...]:
        """The filters of one position and one segment."""
        return self.length, self.outputs

    def arrange(self, filters: Array, *, transposed: bool) -> Array:
        blocks = filters.astype(self.dtype).reshape(len(filters), -1, *self.block_shape())
        return pack(self.cpu, blocks.swapaxes(-1, -2) if transposed else blocks)

    def forward(
        self, count: Index, columns: Any, filters: Any, block: Any, out: Any, at: Any
    ) -> None:
        """out[at(i, lanes)] += columns[i] @ filters[block]"""
        shape, right = (count, self.length, self.outputs), unpacker(filters, *block)
        multiply(self.cpu, shape, lambda i: lambda d: columns[i, d], right, out, at, add=True)

    def backward(self, count: Index, columns: Any, filters: Any, block: Any, out: Any) -> None:
        """columns[i] = out(i) @ filters[block].T"""
        shape, right = (count, self.outputs, self.length), unpacker(filters, *block)
        multiply(self.cpu, shape, out, right, columns, lambda i, lanes: (i, lanes), add=False)

    def correlate(self, count: Index, columns: Any, filters: Any, block: Any, out: Any) -> None:
        """filters[block] += columns.T @ out"""
        multiply(
            self.cpu,
            (self.length, count, self.outputs),
            lambda c: lambda i: columns[i, c],
            lambda i, lanes: out(i)(lanes),
            filters,
            lambda c, lanes: (*block, c, lanes),
            add=True,
        )


class _Depthwise(_Dense):
    """One filter per channel: the products are elementwise, so a segment spans many filters."""

    @property
    def length(self) -> int:
        return self.channels_per_taps

    @property
    def outputs(self) -> int:
        return self.length

    def first_output(self, segment: Index) -> Index:
        return segment * self.length

    def block_shape(self) -> tuple[int, ...]:
        return 1, self.length

    def arrange(self, filters: Array, *, transposed: bool) -> Array:
        return filters.astype(self.dtype).reshape(len(filters), -1, self.length)

    def _elementwise(self, count: Index) -> Callable[[Callable[[Index, Any], None]], None]:
        def run(body: Callable[[Index, Any], None]) -> None:
            blocks = each_block(self.length, self.cpu.width(self.dtype))
            each(count)(lambda i: blocks(lambda lanes: body(i, lanes)))

        return run

    def forward(
        self, count: Index, columns: Any, filters: Any, block: Any, out: Any, at: Any
    ) -> None:
        @self._elementwise(count)
        def _(i: Index, lanes: Any) -> None:
            out[at(i, lanes)] += columns[i, lanes] * filters[*block, lanes]

    def backward(self, count: Index, columns: Any, filters: Any, block: Any, out: Any) -> None:
        @self._elementwise(count)
        def _(i: Index, lanes: Any) -> None:
            columns[i, lanes] = out(i)(lanes) * filters[*block, lanes]

    def correlate(self, count: Index, columns: Any, filters: Any, block: Any, out: Any) -> None:
        @each_block(self.length, self.cpu.width(self.dtype))
        def _(lanes: Any) -> None:
            zeros = jnp.zeros(lanes.size, self.dtype)
            total = fold(count, lambda i, total: total + columns[i, lanes] * out(i)(lanes), zeros)
            filters[*block, 0, lanes] += total


def _product(cpu: Cpu, x: Any, rows: Any, filters: Any) -> _Dense:
    kind = _Depthwise if filters.shape[2:] == (1, 1) else _Dense
    return kind(cpu, sum_type(x), filters.shape, x.shape[-1] // rows.shape[3])


def _cotangent(out: Any, image: Index, point: Callable[[Index], Index], start: Index) -> Any:
    """For the i-th point, the function that reads one output channel or a slice of them."""

    def row(i: Index) -> Callable[[Any], Array]:
        at = image, point(i)
        return lambda o: out[*at, shifted(o, start) if isinstance(o, pl.Slice) else o + start]

    return row


def _sample(product: _Dense, refs: Any, tile: Any, segment: Index, k: Index, columns: Any) -> None:
    image, count, first = tile

    @each(count)
    def _(i: Index) -> None:
        interpolate = taps.interpolator(*refs, (image, first + i, product.tap_group(segment), k))

        @each_block(product.length, product.cpu.width(product.dtype))
        def _(lanes: Any) -> None:
            columns[i, lanes] = interpolate(shifted(lanes, segment * product.length))


def _forward(
    cpu: Cpu, result: Any, *, x: Array, rows: Array, weight: Array, filters: Array, precision: Any
) -> Array:
    """A grid point owns a tile of the output, and adds every position and segment to it."""
    product, (images, points, features) = _product(cpu, x, rows, filters), result.shape

    def deform_conv(x: Any, rows: Any, weight: Any, filters: Any, out: Any, columns: Any) -> None:
        image, (count, first) = pl.program_id(0), piece(pl.program_id(1), _TILE, points)
        each(count, first)(lambda point: clear(out, (image, point), features))

        @each(product.segments)
        def _(segment: Index) -> None:
            def at(i: Index, lanes: Any) -> tuple[Any, ...]:
                return image, first + i, shifted(lanes, product.first_output(segment))

            @each(rows.shape[-1])
            def _(k: Index) -> None:
                _sample(product, (x, rows, weight), (image, count, first), segment, k, columns)
                product.forward(count, columns, filters, (k, segment), out, at)

    arrays = x, rows, weight, product.arrange(filters, transposed=False)
    columns = scratch(product.dtype, _TILE, product.length)
    return cpu.run(deform_conv, result, (images, pl.cdiv(points, _TILE)), arrays, [columns])


def _input_gradient(
    cpu: Cpu, result: Any, *, out: Array, rows: Array, weight: Array, filters: Array, precision: Any
) -> Array:
    """A grid point owns a band of rows in one segment, so it needs no atomics.

    It lists the samples that touch its band, and multiplies for those alone.
    """
    product, (images, size, _) = _product(cpu, result, rows, filters), result.shape
    points, tile = out.shape[1], 2 * _TILE
    height = cpu.share(size, among=images * product.segments, per_thread=2)

    def deform_conv_dx(
        out: Any, rows: Any, weight: Any, filters: Any, x: Any, columns: Any, listed: Any
    ) -> None:
        image, segment = pl.program_id(0), pl.program_id(1)
        band, group = piece(pl.program_id(2), height, size), product.tap_group(segment)
        channels = product.channels(segment)
        cotangent = _cotangent(out, image, lambda i: listed[i], product.first_output(segment))
        each(*band)(lambda row: clear(x, (image, row), *channels))

        def add_position(length: Index, first: Index, k: Index) -> None:
            def consider(i: Index, count: Array) -> Array:
                listed[count] = jnp.asarray(first + i, jnp.uint32)
                hits = [
                    within(r, *band) for r in taps.of_sample(rows, (image, first + i, group, k))
                ]
                return count + (hits[0] | hits[1] | hits[2] | hits[3]).astype(jnp.int32)

            count = fold(length, consider, jnp.int32(0))
            product.backward(count, columns, filters, (k, segment), cotangent)

            @each(count)
            def _(i: Index) -> None:
                sample = image, listed[i], group, k
                taps.scatter(cpu, x, rows, weight, sample, band, channels, lambda c: columns[i, c])

        @each(pl.cdiv(points, tile))
        def _(index: Index) -> None:
            each(rows.shape[-1])(lambda k: add_position(*piece(index, tile, points), k))

    return cpu.run(
        deform_conv_dx,
        jax.ShapeDtypeStruct(result.shape, product.dtype),
        (images, product.segments, pl.cdiv(size, height)),
        (out, rows, weight, product.arrange(filters, transposed=True)),
        [scratch(product.dtype, tile, product.length), scratch(jnp.uint32, tile)],
    )


def _tap_gradient(
    cpu: Cpu, result: Any, *, out: Array, x: Array, rows: Array, filters: Array, precision: Any
) -> Array:
    """A grid point owns the taps of a tile of points."""
    product, (images, points, _) = _product(cpu, x, rows, filters), out.shape
    segments_per_group = product.channels_per_taps // product.length

    def deform_conv_dtaps(
        out: Any, x: Any, rows: Any, filters: Any, weight: Any, columns: Any
    ) -> None:
        image, (count, first) = pl.program_id(0), piece(pl.program_id(1), _TILE, points)

        @each(product.segments)
        def _(segment: Index) -> None:
            group, channels = product.tap_group(segment), product.channels(segment)
            cotangent = _cotangent(out, image, lambda i: first + i, product.first_output(segment))
            started = segment > group * segments_per_group

            @each(rows.shape[-1])
            def _(k: Index) -> None:
                product.backward(count, columns, filters, (k, segment), cotangent)

                @each(count)
                def _(i: Index) -> None:
                    sample = image, first + i, group, k
                    sums = taps.dots(
                        cpu, x, rows, sample, channels, lambda c: columns[i, c], product.dtype
                    )
                    for tap, total in enumerate(sums):
                        at = image, tap, *sample[1:]
                        weight[at] = total + jnp.where(started, weight[at], 0)

    arrays = out, x, rows, product.arrange(filters, transposed=True)
    columns = scratch(product.dtype, _TILE, product.length)
    return cpu.run(deform_conv_dtaps, result, (images, pl.cdiv(points, _TILE)), arrays, [columns])


def _filter_gradient(
    cpu: Cpu, result: Any, *, out: Array, x: Array, rows: Array, weight: Array, precision: Any
) -> Array:
    """A grid point owns one position and segment, summed over its own stretch of the tiles."""
    product, (images, points, _) = _product(cpu, x, rows, result), out.shape
    positions, tiles_per_image = rows.shape[-1], pl.cdiv(points, _TILE)
    tiles = images * tiles_per_image
    # Each stretch has a copy of the result; together they stay no larger than x.
    stretches = min(pl.cdiv(_FILTER_PARTS, positions * product.segments), x.size // result.size)
    stretch = pl.cdiv(tiles, max(stretches, 1))
    grid = pl.cdiv(tiles, stretch), positions, product.segments

    def deform_conv_dfilters(
        out: Any, x: Any, rows: Any, weight: Any, filters: Any, columns: Any
    ) -> None:
        block = part, k, segment = tuple(pl.program_id(axis) for axis in range(3))
        each(filters.shape[-2])(lambda c: clear(filters, (*block, c), product.outputs))

        @each(*piece(part, stretch, tiles))
        def _(tile: Index) -> None:
            image = quotient(tile, tiles_per_image)
            count, first = piece(tile - image * tiles_per_image, _TILE, points)
            _sample(product, (x, rows, weight), (image, count, first), segment, k, columns)
            cotangent = _cotangent(out, image, lambda i: first + i, product.first_output(segment))
            product.correlate(count, columns, filters, block, cotangent)

    parts = jax.ShapeDtypeStruct((*grid, *product.block_shape()), product.dtype)
    columns = scratch(product.dtype, _TILE, product.length)
    return cpu.run(deform_conv_dfilters, parts, grid, (out, x, rows, weight), [columns]).sum(0)


KERNELS = {
    "out": _forward,
    "x": _input_gradient,
    "weight": _tap_gradient,
    "filters": _filter_gradient,
}
