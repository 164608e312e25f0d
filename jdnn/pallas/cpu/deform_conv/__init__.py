"""`forms.DEFORM_CONV`: sampling fused with the product by the filters.

Every kernel takes one tile of points at a time. It works out their taps (`deform_conv_taps`), and
samples and multiplies a block at a time (`deform_conv_products`), so neither the taps nor the
columns leave the cache.
"""

import math
from collections.abc import Sequence

from jax import Array

from jdnn.geometry.deformation import Operand
from jdnn.geometry.options import DeformConvOptions
from jdnn.pallas.cpu.deform_conv.bands import pull_back
from jdnn.pallas.cpu.deform_conv.layer import SCHEDULES, Layer
from jdnn.pallas.cpu.deform_conv.planes import is_planar, store_tile, sums_scratch
from jdnn.pallas.cpu.deform_conv.products import Task
from jdnn.pallas.cpu.deform_conv.taps import Moves, TapLists
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.matmul.gemm import SPLIT_K_PARTS, Rows, add_partial_sums
from jdnn.pallas.cpu.tiles.rows import each_index
from jdnn.pallas.loops import cdiv, chunk, clear, each, quotient, split_k_tiles, unravel
from jdnn.typing import FUSED, GridPoint, Index, Kernels, Ref, Result

__all__ = ["KERNELS", "SCHEDULES"]

# Columns to a block: enough to repay loading and storing the GEMM's sums.
_DEPTH = 320


def _forward(cpu: Cpu, options: DeformConvOptions, result: Result, **operands: Operand) -> Array:
    """A grid point owns a tile of the output, and adds every block to its sums in scratch."""
    layer, planar = Layer(cpu, options, {}, operands, _DEPTH), is_planar(result)
    products, planner = layer.products, layer.planner(layer.slab_samples)
    features = result.shape[1] * result.shape[3]

    def deform_conv(
        ids: GridPoint,
        x: Ref,
        moves: Moves,
        filters: Ref,
        post_op_operands: Sequence[Ref],
        out: Ref,
        lists: TapLists,
        columns: Ref,
        sums: Ref,
    ) -> None:
        tile = layer.tile(ids[0], ids[1], 0)
        each(layer.tile_size)(lambda i: clear(sums, (i,), features))

        @each(layer.slabs)
        def add_slab(slab: Index) -> None:
            in_slab = tile._replace(first_sample=slab * layer.slab_samples)
            planner.plan(moves, in_slab, lists, to_sample=True)

            def add_block(piece: Index, run: Index) -> None:
                block = slab * products.pieces_per_group + piece, run
                samples = layer.sampler(
                    planner, lists, x, tile.image, block, run * products.positions
                )
                task = Task(block, tile.points, Rows(sums, layer.tile_size), columns)
                products.forward(task, samples, filters)

            each_index(products.pieces_per_group, products.blocks[1])(add_block)

        store_tile(cpu, options.epilogue, post_op_operands, out, tile, sums, planar)

    more = [operand.squeeze(-1) if planar else operand for operand in layer.post_op_operands]
    packed = products.pack(layer.arrays["filters"], transposed=False)
    return cpu.run(
        deform_conv,
        Result(result.shape[:-1], result.dtype) if planar else result,
        (layer.images, layer.tiles),
        (layer.x(), layer.moves(), packed, more),
        (
            planner.lists(),
            products.columns(layer.tile_size),
            sums_scratch(cpu, products.dtype, layer.tile_size, features),
        ),
    )


def _filter_gradient(
    cpu: Cpu, options: DeformConvOptions, result: Result, **operands: Operand
) -> Array:
    """A grid point owns one block of the filters, summed over its own span of the tiles."""
    layer = Layer(cpu, options, {"filters": result}, operands, _DEPTH)
    products, tiles = layer.products, layer.images * layer.tiles
    planner = layer.planner(products.pieces * products.positions)
    copies = layer.arrays["x"].size // result.size
    span = split_k_tiles(tiles, SPLIT_K_PARTS, math.prod(products.blocks), copies)
    grid = cdiv(tiles, span), *products.blocks

    def deform_conv_dfilters(
        ids: GridPoint, x: Ref, moves: Moves, out: Ref, parts: Ref, lists: TapLists, columns: Ref
    ) -> None:
        gradient, block = parts.at[ids], (ids[1], ids[2])
        each(gradient.shape[0])(lambda row: clear(gradient, (row,), gradient.shape[1]))
        slab = quotient(block[0], products.pieces_per_group)
        first_sample = slab * layer.slab_samples + block[1] * products.positions

        @each(*chunk(ids[0], span, tiles))
        def add_tile(number: Index) -> None:
            image, index = unravel(number, (layer.images, layer.tiles))
            tile = layer.tile(image, index, first_sample)
            planner.plan(moves, tile, lists, to_sample=True)
            cotangents = Rows(out, layer.tile_size, lambda i: (image, tile.first + i))
            samples = layer.sampler(planner, lists, x, image, block, 0)
            products.correlate(Task(block, tile.points, cotangents, columns), samples, gradient)

    parts = cpu.run(
        deform_conv_dfilters,
        Result((*grid, *products.block_shape), products.dtype),
        grid,
        (layer.x(), layer.moves(), layer.cotangent()),
        (planner.lists(), products.columns(layer.tile_size)),
    )
    return products.from_blocks(add_partial_sums(parts))


KERNELS: Kernels = {"out": _forward, "filters": _filter_gradient, FUSED: pull_back}
