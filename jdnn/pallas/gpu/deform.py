"""Deformable convolution: sampling fused with a tensor-core product (see `core.taps.DEFORM`).

Columns exist only as a tile in registers. A segment is a stretch of channels that shares its taps
and its filters. With one filter per channel, the products are elementwise instead.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.dtypes import sum_type
from jdnn.pallas.gpu.machine import Gpu, Span, Tiling, tile
from jdnn.pallas.gpu.taps import Taps, places
from jdnn.pallas.loops import fold, piece, quotient, stretch_length
from jdnn.pallas.machine import Kernels

_SHORTEST_SIDE = 16  # Of a tensor-core product.
# The filters' gradient is cut into about this many programs, several for each multiprocessor.
_FILTER_PROGRAMS = 1024


class _Layer:
    """The tiles of one convolution. Its filters are viewed as [K, C, OC/G], or [K, 1, C]."""

    def __init__(self, gpu: Gpu, filters: Any, points: int, groups: int, precision: Any):
        self.gpu, self.groups, self.precision = gpu, groups, precision
        self.positions, self.filter_groups, inputs, outputs = filters.shape
        self.operands, self.sums = filters.dtype, sum_type(filters)
        self.depthwise = inputs == outputs == 1
        channels = self.filter_groups * inputs
        self.filter_shape = (
            self.positions,
            *((1, channels) if self.depthwise else (channels, outputs)),
        )
        if self.depthwise:
            self.filter_groups, inputs = groups, channels // groups
        length = math.gcd(inputs, channels // groups)
        self.segments = channels // length
        # float64 takes twice the registers and shared memory.
        widest = gpu.features * 4 // self.sums.itemsize
        self.points = Tiling.of(points, gpu.points, _SHORTEST_SIDE)
        self.channels = Tiling.of(length, gpu.depth, _SHORTEST_SIDE)
        self.features = (
            self.channels if self.depthwise else Tiling.of(outputs, widest, _SHORTEST_SIDE)
        )

    def taps(self, arrays: Any, image: Any, points: Span, segment: Any, k: Any) -> Taps:
        group = quotient(segment, self.segments // self.groups)
        return Taps(self.gpu, arrays, image, places(points, self.groups, group, self.positions, k))

    def inputs(self, segment: Any, block: Any) -> Span:
        return self.channels.span(block).shifted(segment * self.channels.size)

    def outputs(self, segment: Any, block: Any) -> Span:
        group = quotient(segment, self.segments // self.filter_groups)
        return self.features.span(block).shifted(group * self.features.size)

    def filter_tile(self, leading: list[Any], inputs: Span, block: Any) -> tuple[Any, Array]:
        if self.depthwise:
            return tile(leading, Tiling(1, 1).span(0), inputs)
        return tile(leading, inputs, self.features.span(block))

    def product(self, left: Array, right: Array, contracted: tuple[int, int]) -> Array:
        axes = ((contracted[0],), (contracted[1],)), ((), ())
        factors = left.astype(self.operands), right.astype(self.operands)
        return lax.dot_general(*factors, axes, self.precision, self.sums)

    def zeros(self, rows: Tiling, columns: Tiling) -> Array:
        return jnp.zeros((rows.length, columns.length), self.sums)


def _forward(gpu: Gpu, result: Any, *, groups: int, precision: Any, **arrays: Array) -> Array:
    """A program owns a tile of points x features, and samples every channel that feeds it."""
    layer = _Layer(gpu, arrays["filters"], result.shape[1], groups, precision)
    arrays["filters"] = arrays["filters"].reshape(layer.filter_shape)
    sharers = layer.segments // layer.filter_groups

    def deform_conv(
        arrays: Any, results: Any, image: Any, row: Any, group: Any, column: Any
    ) -> None:
        points = layer.points.span(row)

        def add_segment(index: Any, total: Array) -> Array:
            k = quotient(index, sharers)
            segment = group * sharers + index - k * sharers
            taps = layer.taps(arrays, image, points, segment, k)

            def add_block(block: Any, total: Array) -> Array:
                inputs = layer.inputs(segment, block)
                columns = taps.interpolate(inputs)
                filters = gpu.load(arrays["filters"], *layer.filter_tile([k], inputs, column))
                if layer.depthwise:
                    return total + columns * filters.astype(layer.sums)
                return total + layer.product(columns, filters, (1, 0))

            if layer.depthwise:
                return add_block(column, total)
            return fold(layer.channels.count, add_block, total)

        total = fold(
            layer.positions * sharers, add_segment, layer.zeros(layer.points, layer.features)
        )
        gpu.store(
            results["out"], *tile([image], points, layer.outputs(group * sharers, column)), total
        )

    grid = result.shape[0], layer.points.count, layer.filter_groups, layer.features.count
    return gpu.run(deform_conv, {"out": result}, grid, arrays)["out"]


def _backward(
    gpu: Gpu, wanted: Any, *, groups: int, precision: Any, **arrays: Array
) -> dict[str, Array]:
    """A program owns one sample's taps for a tile of points, and adds to x atomically."""
    layer = _Layer(gpu, arrays["filters"], arrays["out"].shape[1], groups, precision)
    arrays["filters"] = arrays["filters"].reshape(layer.filter_shape)
    sharers = layer.segments // groups

    def deform_conv_back(
        arrays: Any, gradients: Any, image: Any, row: Any, group: Any, k: Any
    ) -> None:
        points = layer.points.span(row)

        def cotangent(index: Any) -> tuple[Span, Array]:
            ahead = quotient(index, layer.channels.count)
            segment, block = group * sharers + ahead, index - ahead * layer.channels.count
            inputs = layer.inputs(segment, block)

            def part(column: Any) -> Array:
                out = gpu.load(
                    arrays["out"], *tile([image], points, layer.outputs(segment, column))
                )
                filters = gpu.load(arrays["filters"], *layer.filter_tile([k], inputs, column))
                if layer.depthwise:
                    return out * filters.astype(layer.sums)
                return layer.product(out, filters, (1, 1))

            if layer.depthwise:
                return inputs, part(block)
            zeros = layer.zeros(layer.points, layer.channels)
            return inputs, fold(
                layer.features.count, lambda column, sum_: sum_ + part(column), zeros
            )

        taps = layer.taps(arrays, image, points, group * sharers, k)
        taps.pull_back(gradients, sharers * layer.channels.count, cotangent)

    grid = len(arrays["out"]), layer.points.count, groups, layer.positions
    return gpu.run(deform_conv_back, wanted, grid, arrays, zeroed=["x"])


def _filter_gradient(
    gpu: Gpu, result: Any, *, groups: int, precision: Any, **arrays: Array
) -> Array:
    """A program owns a tile of the filters, summed over its own stretch of the tiles of points."""
    images, points, _ = arrays["out"].shape
    layer = _Layer(gpu, result, points, groups, precision)
    columns = 1 if layer.depthwise else layer.features.count
    blocks = layer.positions, layer.segments, layer.channels.count, columns
    tiles, copies = images * layer.points.count, arrays["x"].size // result.size
    stretch = stretch_length(tiles, _FILTER_PROGRAMS, math.prod(blocks), copies)

    def deform_conv_dfilters(
        arrays: Any, results: Any, part: Any, k: Any, segment: Any, block: Any, column: Any
    ) -> None:
        inputs, (count, first) = layer.inputs(segment, block), piece(part, stretch, tiles)
        outputs = layer.outputs(segment, block if layer.depthwise else column)

        def add_tile(index: Any, total: Array) -> Array:
            image = quotient(first + index, layer.points.count)
            points = layer.points.span(first + index - image * layer.points.count)
            samples = layer.taps(arrays, image, points, segment, k).interpolate(inputs)
            out = gpu.load(arrays["out"], *tile([image], points, outputs))
            if layer.depthwise:
                return total + (samples * out).sum(0)[None, :]
            return total + layer.product(samples, out, (0, 0))

        zeros = layer.zeros(Tiling(1, 1) if layer.depthwise else layer.channels, layer.features)
        at = layer.filter_tile([part, k], inputs, column)
        gpu.store(results["parts"], *at, fold(count, add_tile, zeros))

    parts = jax.ShapeDtypeStruct((pl.cdiv(tiles, stretch), *layer.filter_shape), layer.sums)
    grid = parts.shape[0], *blocks
    return gpu.run(deform_conv_dfilters, {"parts": parts}, grid, arrays)["parts"].sum(0)


KERNELS: Kernels = {"out": _forward, "filters": _filter_gradient, "shared": _backward}
