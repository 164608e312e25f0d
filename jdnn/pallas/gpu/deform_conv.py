"""`forms.DEFORM_CONV`: sampling fused with a tensor-core GEMM.

Columns exist only as a tile in registers. A segment is a block of channels that shares its taps
and its filters. With one filter per channel, the GEMMs are elementwise instead.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.deformation import Operand, with_listed_taps
from jdnn.geometry.options import DeformConvOptions
from jdnn.pallas.gpu.device import Gpu, Span, TileIndex, Tiling, tile
from jdnn.pallas.gpu.gather import Taps, places
from jdnn.pallas.loops import chunk, fold, quotient, split_k_tiles
from jdnn.typing import FUSED, Arrays, Index, Kernels, Refs, Result, Results, Shaped

_SHORTEST_SIDE = 16  # Of a tensor-core GEMM.
# The filters' gradient is cut into about this many programs, several for each multiprocessor.
_FILTER_PROGRAMS = 1024


class _Layer:
    """The tiles of one convolution. Its filters are viewed as [K, C, OC/G], or [K, 1, C]."""

    def __init__(self, gpu: Gpu, options: DeformConvOptions, filters: Shaped, points: int):
        self.gpu, self.precision = gpu, options.precision
        self.groups = groups = options.deformation.offset_groups
        self.positions, self.filter_groups, inputs, outputs = filters.shape
        self.operands, self.sums = filters.dtype, accumulator_type(filters)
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

    def taps(self, arrays: Refs, image: Index, points: Span, segment: Index, k: Index) -> Taps:
        group = quotient(segment, self.segments // self.groups)
        return Taps(self.gpu, arrays, image, places(points, self.groups, group, self.positions, k))

    def inputs(self, segment: Index, block: Index) -> Span:
        return self.channels.span(block).shifted(segment * self.channels.size)

    def outputs(self, segment: Index, block: Index) -> Span:
        group = quotient(segment, self.segments // self.filter_groups)
        return self.features.span(block).shifted(group * self.features.size)

    def filter_tile(
        self, leading: list[Index], inputs: Span, block: Index
    ) -> tuple[TileIndex, Array]:
        if self.depthwise:
            return tile(leading, Tiling(1, 1).span(0), inputs)
        return tile(leading, inputs, self.features.span(block))

    def gemm(self, left: Array, right: Array, contracted: tuple[int, int]) -> Array:
        axes = ((contracted[0],), (contracted[1],)), ((), ())
        inputs = left.astype(self.operands), right.astype(self.operands)
        return lax.dot_general(*inputs, axes, self.precision, self.sums)

    def zeros(self, rows: Tiling, columns: Tiling) -> Array:
        return jnp.zeros((rows.length, columns.length), self.sums)


def _forward(gpu: Gpu, options: DeformConvOptions, result: Result, **arrays: Array) -> Array:
    """A program owns a tile of points x features, and samples every channel that feeds it."""
    layer = _Layer(gpu, options, arrays["filters"], result.shape[1])
    arrays["filters"] = arrays["filters"].reshape(layer.filter_shape)
    sharers = layer.segments // layer.filter_groups

    def deform_conv(
        arrays: Refs, results: Refs, image: Index, row: Index, group: Index, column: Index
    ) -> None:
        points = layer.points.span(row)

        def add_segment(index: Index, total: Array) -> Array:
            k = quotient(index, sharers)
            segment = group * sharers + index - k * sharers
            taps = layer.taps(arrays, image, points, segment, k)

            def add_block(block: Index, total: Array) -> Array:
                inputs = layer.inputs(segment, block)
                columns = taps.interpolate(inputs)
                filters = gpu.load(arrays["filters"], *layer.filter_tile([k], inputs, column))
                if layer.depthwise:
                    return total + columns * filters.astype(layer.sums)
                return total + layer.gemm(columns, filters, (1, 0))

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
    gpu: Gpu, options: DeformConvOptions, wanted: Results, **arrays: Array
) -> dict[str, Array]:
    """A program owns one sample's taps for a tile of points, and adds to x atomically."""
    layer = _Layer(gpu, options, arrays["filters"], arrays["out"].shape[1])
    arrays["filters"] = arrays["filters"].reshape(layer.filter_shape)
    sharers = layer.segments // layer.groups

    def deform_conv_back(
        arrays: Refs, gradients: Refs, image: Index, row: Index, group: Index, k: Index
    ) -> None:
        points = layer.points.span(row)

        def cotangent(index: Index) -> tuple[Span, Array]:
            ahead = quotient(index, layer.channels.count)
            segment, block = group * sharers + ahead, index - ahead * layer.channels.count
            inputs = layer.inputs(segment, block)

            def part(column: Index) -> Array:
                out = gpu.load(
                    arrays["out"], *tile([image], points, layer.outputs(segment, column))
                )
                filters = gpu.load(arrays["filters"], *layer.filter_tile([k], inputs, column))
                if layer.depthwise:
                    return out * filters.astype(layer.sums)
                return layer.gemm(out, filters, (1, 1))

            if layer.depthwise:
                return inputs, part(block)
            zeros = layer.zeros(layer.points, layer.channels)
            return inputs, fold(
                layer.features.count, lambda column, sum_: sum_ + part(column), zeros
            )

        taps = layer.taps(arrays, image, points, group * sharers, k)
        taps.pull_back(gradients, sharers * layer.channels.count, cotangent)

    grid = len(arrays["out"]), layer.points.count, layer.groups, layer.positions
    return gpu.run(deform_conv_back, wanted, grid, arrays, zeroed=["x"])


def _filter_gradient(
    gpu: Gpu, options: DeformConvOptions, result: Result, **arrays: Array
) -> Array:
    """A program owns a tile of the filters, summed over its own span of the tiles of points."""
    images, points, _ = arrays["out"].shape
    layer = _Layer(gpu, options, Result(result.shape, arrays["x"].dtype), points)
    columns = 1 if layer.depthwise else layer.features.count
    blocks = layer.positions, layer.segments, layer.channels.count, columns
    tiles, copies = images * layer.points.count, arrays["x"].size // result.size
    span = split_k_tiles(tiles, _FILTER_PROGRAMS, math.prod(blocks), copies)

    def deform_conv_dfilters(
        arrays: Refs,
        results: Refs,
        part: Index,
        k: Index,
        segment: Index,
        block: Index,
        column: Index,
    ) -> None:
        inputs, (count, first) = layer.inputs(segment, block), chunk(part, span, tiles)
        outputs = layer.outputs(segment, block if layer.depthwise else column)

        def add_tile(index: Index, total: Array) -> Array:
            image = quotient(first + index, layer.points.count)
            points = layer.points.span(first + index - image * layer.points.count)
            samples = layer.taps(arrays, image, points, segment, k).interpolate(inputs)
            out = gpu.load(arrays["out"], *tile([image], points, outputs))
            if layer.depthwise:
                return total + (samples * out).sum(0)[None, :]
            return total + layer.gemm(samples, out, (0, 0))

        zeros = layer.zeros(Tiling(1, 1) if layer.depthwise else layer.channels, layer.features)
        at = layer.filter_tile([part, k], inputs, column)
        gpu.store(results["parts"], *at, fold(count, add_tile, zeros))

    parts = jax.ShapeDtypeStruct((pl.cdiv(tiles, span), *layer.filter_shape), layer.sums)
    grid = parts.shape[0], *blocks
    return gpu.run(deform_conv_dfilters, {"parts": parts}, grid, arrays)["parts"].sum(0)


def _from_taps(gpu: Gpu, options: DeformConvOptions, wanted: Results, **arrays: Array) -> Arrays:
    for name, kernel in (("out", _forward), ("filters", _filter_gradient)):
        if name in wanted:
            return {name: kernel(gpu, options, wanted[name], **arrays)}
    return _backward(gpu, options, wanted, **arrays)


def _several(gpu: Gpu, options: DeformConvOptions, wanted: Results, **operands: Operand) -> Arrays:
    compute = functools.partial(_from_taps, gpu, options)
    return with_listed_taps(compute, options.deformation, options.epilogue, wanted, operands)


def _one(
    name: str, gpu: Gpu, options: DeformConvOptions, result: Result, **operands: Operand
) -> Array:
    return _several(gpu, options, {name: result}, **operands)[name]


KERNELS: Kernels = {
    "out": functools.partial(_one, "out"),
    "filters": functools.partial(_one, "filters"),
    FUSED: _several,
}
