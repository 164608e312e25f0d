"""The weighted gather and its gradients (see `core.taps.GATHER`).

Taps never reach memory: a kernel plans one tile of samples, and uses its taps while they are in L1.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.machine import Cpu
from jdnn.pallas.cpu.planner import Place, Planner, Sum, Tile
from jdnn.pallas.cpu.taps import UNROLL, add_up
from jdnn.pallas.loops import Index, clear, dot, each, each_block, piece, shifted, within
from jdnn.pallas.machine import Kernels
from jdnn.pallas.taps import Rule


def _forward(cpu: Cpu, result: Any, *, rule: Rule, motions: Any, **arrays: Array) -> Array:
    """A grid point owns a stretch of tiles. A sum stays in registers."""
    (images, _, groups, positions), dtype = arrays["scale"].shape, arrays["scale"].dtype
    planner = Planner(cpu, rule, arrays["coordinates"], dtype, groups)
    stretch, depth = cpu.share(planner.tiles, among=images), result.shape[-1] // groups

    def gather(ids: Any, arrays: Any, motions: Any, out: Any, tile: Tile) -> None:
        @each(*piece(ids[1], stretch, planner.tiles))
        def _(number: Index) -> None:
            place = Place(ids[0], 0, number)
            planner.fill(tile, arrays, motions, place)

            @planner.each_sum(place)
            def _(sum_: Sum) -> None:
                def tap(k: Index, t: Index) -> tuple[Array, Array]:
                    return tile.rows[t, sum_.column + k], tile.weights[t, sum_.column + k]

                @each_block(depth, cpu.width(dtype))
                def _(lanes: Any) -> None:
                    lanes = shifted(lanes, sum_.group * depth)
                    total = add_up(arrays["x"], sum_.image, lanes, (positions, planner.taps), tap)
                    out[sum_.image, sum_.point, lanes] = total.astype(out.dtype)

    grid = images, pl.cdiv(planner.tiles, stretch)
    return cpu.run(gather, result, grid, (arrays, motions), [planner.scratch(len(motions))])


def _backward(
    cpu: Cpu, wanted: Any, *, rule: Rule, motions: Any, **arrays: Array
) -> dict[str, Array]:
    """A grid point owns a band of x's rows in a block of groups, so it needs no atomics.

    It also owns the coordinates and scales of a stretch of that block's tiles.
    """
    likes = wanted | arrays
    (images, size, channels), dtype = likes["x"].shape, likes["scale"].dtype
    *_, groups, positions = likes["scale"].shape
    most = cpu.share(groups, among=images, per_thread=1)
    block = max(count for count in range(1, most + 1) if groups % count == 0)
    height = cpu.share(size, among=images * groups // block, per_thread=1)
    grid, depth = (images, groups // block, pl.cdiv(size, height)), channels // groups
    planner = Planner(cpu, rule, arrays["coordinates"], dtype, block)
    stretch = pl.cdiv(planner.tiles, grid[2])

    def gather_back(ids: Any, arrays: Any, motions: Any, gradients: Any, tile: Tile) -> None:
        image, first_group, band = ids[0], ids[1] * block, piece(ids[2], height, size)

        def cotangent(sum_: Sum, lanes: Any) -> Array:
            return arrays["out"][image, sum_.point, lanes].astype(dtype)

        def scatter(sum_: Sum) -> None:
            @each_block(depth, cpu.width(dtype))
            def _(lanes: Any) -> None:
                lanes = shifted(lanes, sum_.group * depth)
                values = cotangent(sum_, lanes)

                @each(positions, sum_.column)
                def _(column: Index) -> None:
                    @each(planner.taps, unroll=UNROLL)
                    def _(t: Index) -> None:
                        row, weight = tile.rows[t, column], tile.weights[t, column]

                        @pl.when(within(row, *band) & (weight != 0))
                        def _() -> None:
                            gradients["x"][image, row, lanes] += weight * values

        def correlate(sum_: Sum) -> None:
            @each(positions, sum_.column)
            def _(column: Index) -> None:
                @each(planner.taps, unroll=UNROLL)
                def _(t: Index) -> None:
                    def product(lanes: Any) -> Array:
                        lanes = shifted(lanes, sum_.group * depth)
                        pixel = arrays["x"][image, tile.rows[t, column], lanes]
                        return pixel.astype(dtype) * cotangent(sum_, lanes)

                    tile.weights[t, column] = dot(depth, cpu.width(dtype, 2), product)

        if "x" in gradients:
            owned = block * depth, first_group * depth
            each(*band)(lambda row: clear(gradients["x"], (image, row), *owned))

        first = ids[2] * stretch
        own_tiles = jnp.minimum(jnp.maximum(planner.tiles - first, 0), stretch), first

        # Any tile may have taps in the band.
        @each(*((planner.tiles, 0) if "x" in gradients else own_tiles))
        def _(number: Index) -> None:
            place = Place(image, first_group, number)
            planner.fill(tile, arrays, motions, place)
            if "x" in gradients:
                planner.each_sum(place)(scatter)
            if gradients.keys() - {"x"}:

                @pl.when(within(jnp.asarray(number), *own_tiles))
                def _() -> None:
                    planner.each_sum(place)(correlate)
                    planner.pull_back(tile, gradients, place)

    return cpu.run(gather_back, wanted, grid, (arrays, motions), [planner.scratch(len(motions))])


KERNELS: Kernels = {"out": _forward, "shared": _backward}
