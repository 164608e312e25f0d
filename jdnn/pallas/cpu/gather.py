"""`forms.GATHER` and its gradients.

Taps never reach memory: a kernel lists those of one tile of samples, and uses them from L1.
"""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulators
from jdnn.geometry.options import GatherOptions
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.gather_tiles import Place, Sum, TapTiler, Tile
from jdnn.pallas.cpu.micro.sampling import UNROLL, add_up
from jdnn.pallas.loops import chunk, clear, dot, each, each_block, shifted, within
from jdnn.typing import FUSED, GridPoint, Index, Kernels, Lanes, Ref, Refs, Result, Results


def _forward(
    cpu: Cpu,
    options: GatherOptions,
    result: Result,
    *,
    coordinate_tangents: list[Array],
    **arrays: Array,
) -> Array:
    """A grid point owns a span of tiles. A sum stays in registers."""
    (images, _, groups, positions), dtype = arrays["scale"].shape, arrays["scale"].dtype
    tiler = TapTiler(cpu, options.rule, arrays["coordinates"], dtype, groups)
    span, depth = cpu.chunk_size(tiler.tiles, among=images), result.shape[-1] // groups

    def gather(ids: GridPoint, arrays: Refs, tangents: list[Ref], out: Ref, tile: Tile) -> None:
        @each(*chunk(ids[1], span, tiler.tiles))
        def one_tile(number: Index) -> None:
            place = Place(ids[0], 0, number)
            tiler.fill(tile, arrays, tangents, place)

            @tiler.each_sum(place)
            def store_sum(sum_: Sum) -> None:
                def tap(k: Index, t: Index) -> tuple[Array, Array]:
                    return tile.rows[t, sum_.column + k], tile.weights[t, sum_.column + k]

                @each_block(depth, cpu.vector_block(dtype))
                def store_block(lanes: Lanes) -> None:
                    lanes = shifted(lanes, sum_.group * depth)
                    total = add_up(arrays["x"], sum_.image, lanes, (positions, tiler.taps), tap)
                    out[sum_.image, sum_.point, lanes] = total.astype(out.dtype)

    grid = images, pl.cdiv(tiler.tiles, span)
    return cpu.run(
        gather,
        result,
        grid,
        (arrays, coordinate_tangents),
        [tiler.scratch(len(coordinate_tangents))],
    )


def _backward(
    cpu: Cpu,
    options: GatherOptions,
    wanted: Results,
    *,
    coordinate_tangents: list[Array],
    **arrays: Array,
) -> dict[str, Array]:
    """A grid point owns a band of x's rows in a block of groups, so it needs no atomics.

    It also owns the coordinates and scales of a span of that block's tiles.
    """
    wanted = accumulators(wanted)
    likes = wanted | arrays
    (images, size, channels), dtype = likes["x"].shape, likes["scale"].dtype
    *_, groups, positions = likes["scale"].shape
    most = cpu.chunk_size(groups, among=images, per_thread=1)
    block = max(count for count in range(1, most + 1) if groups % count == 0)
    height = cpu.chunk_size(size, among=images * groups // block, per_thread=1)
    grid, depth = (images, groups // block, pl.cdiv(size, height)), channels // groups
    tiler = TapTiler(cpu, options.rule, arrays["coordinates"], dtype, block)
    span = pl.cdiv(tiler.tiles, grid[2])

    def gather_back(
        ids: GridPoint, arrays: Refs, tangents: list[Ref], gradients: Refs, tile: Tile
    ) -> None:
        image, first_group, band = ids[0], ids[1] * block, chunk(ids[2], height, size)

        def cotangent(sum_: Sum, lanes: Lanes) -> Array:
            return arrays["out"][image, sum_.point, lanes].astype(dtype)

        def scatter(sum_: Sum) -> None:
            @each_block(depth, cpu.vector_block(dtype))
            def scatter_block(lanes: Lanes) -> None:
                lanes = shifted(lanes, sum_.group * depth)
                values = cotangent(sum_, lanes)

                @each(positions, sum_.column)
                def one_sample(column: Index) -> None:
                    @each(tiler.taps, unroll=UNROLL)
                    def one_tap(t: Index) -> None:
                        row, weight = tile.rows[t, column], tile.weights[t, column]

                        @pl.when(within(row, *band) & (weight != 0))
                        def add() -> None:
                            gradients["x"][image, row, lanes] += weight * values

        def correlate(sum_: Sum) -> None:
            @each(positions, sum_.column)
            def one_sample(column: Index) -> None:
                @each(tiler.taps, unroll=UNROLL)
                def store_dot(t: Index) -> None:
                    def term(lanes: Lanes) -> Array:
                        lanes = shifted(lanes, sum_.group * depth)
                        pixel = arrays["x"][image, tile.rows[t, column], lanes]
                        return pixel.astype(dtype) * cotangent(sum_, lanes)

                    tile.weights[t, column] = dot(depth, cpu.vector_block(dtype, 2), term)

        if "x" in gradients:
            owned = block * depth, first_group * depth
            each(*band)(lambda row: clear(gradients["x"], (image, row), *owned))

        first = ids[2] * span
        own_tiles = jnp.minimum(jnp.maximum(tiler.tiles - first, 0), span), first

        # Any tile may have taps in the band.
        @each(*((tiler.tiles, 0) if "x" in gradients else own_tiles))
        def one_tile(number: Index) -> None:
            place = Place(image, first_group, number)
            tiler.fill(tile, arrays, tangents, place)
            if "x" in gradients:
                tiler.each_sum(place)(scatter)
            if gradients.keys() - {"x"}:

                @pl.when(within(jnp.asarray(number), *own_tiles))
                def own_gradients() -> None:
                    tiler.each_sum(place)(correlate)
                    tiler.pull_back(tile, gradients, place)

    return cpu.run(
        gather_back,
        wanted,
        grid,
        (arrays, coordinate_tangents),
        [tiler.scratch(len(coordinate_tangents))],
    )


KERNELS: Kernels = {"out": _forward, FUSED: _backward}
