"""`forms.ROI_SUM` and its gradients for one bin, with lanes along the channels."""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import RoiSumOptions
from jdnn.geometry.roi_bins import empty_sum, has_slope, neighbours, unit_terms
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.roi_bands import Band, reaches, spread_bins
from jdnn.pallas.cpu.roi_launch import Launch
from jdnn.pallas.cpu.roi_lists import lists_scratch, triple
from jdnn.pallas.cpu.roi_pooling import Bin, Read, pool_bins, tiling_for
from jdnn.pallas.loops import fold, within
from jdnn.typing import Arrays, Index, Result


def forward(cpu: Cpu, schedule: str, options: RoiSumOptions, out: Result, arrays: Arrays) -> Launch:
    def add_up(bin_: Bin, read: Read) -> Arrays:
        refs, (down, across), box, i, j, tile, _ = bin_

        def add_row(row: Array, weight_y: Array, total: Array) -> Array:
            def add_pixel(column: Array, weight_x: Array, total: Array) -> Array:
                return total + read(row, column) * (weight_y * weight_x)

            return across.fold(j, add_pixel, total)

        blank = empty_sum(refs["terms_y"][*box, i, 0], refs["terms_x"][*box, j, 0])
        return {"out": down.fold(i, add_row, jnp.full(tile.size, blank))}

    lists = lists_scratch(arrays["x"], out, options.max_samples)
    return pool_bins(cpu, schedule, add_up, out.shape, {"out": out}, arrays, lists)


def input_gradient(cpu: Cpu, options: RoiSumOptions, x: Result, arrays: Arrays) -> Array:
    def spread(bin_: Bin, band: Band) -> None:
        down, across = bin_.lists
        cotangent = bin_.given["out"].astype(band.sums.dtype)

        @down.each(bin_.i)
        def one_row(row: Array, weight_y: Array) -> None:
            def add_pixel(column: Array, weight_x: Array) -> None:
                band.add(row, column, cotangent * (weight_y * weight_x))

            pl.when(within(row, *band.rows))(lambda: across.each(bin_.j)(add_pixel))

    lists = lists_scratch(x, arrays["out"], options.max_samples)
    return spread_bins(
        cpu, spread, x, arrays | reaches(arrays, x.shape[3], interpolated=True), lists
    )


def terms_gradient(
    cpu: Cpu, schedule: str, options: RoiSumOptions, axis: str, arrays: Arrays
) -> Array:
    """Visits this axis by samples and the other by its lists. XLA adds up the bins and tiles."""
    x, out, mine = arrays["x"], arrays["out"], "yx".index(axis)
    dtype, size = accumulator_type(x), x.shape[3 + mine]

    def slopes(bin_: Bin, read: Read) -> None:
        refs, lists, box, i, j, tile, given = bin_
        this, other = (i, j) if axis == "y" else (j, i)
        run, cotangent = triple(refs[f"runs_{axis}"], *box, this), given["out"].astype(dtype)

        def dot(line: Array) -> Array:
            """The cotangent, times what the bin reads from one row or column of pixels."""

            def add(pixel: Array, weight: Array, total: Array) -> Array:
                return total + (read(line, pixel) if axis == "y" else read(pixel, line)) * weight

            return (lists[1 - mine].fold(other, add, jnp.zeros_like(cotangent)) * cotangent).sum()

        def add_sample(t: Index, sums: list[Array]) -> list[Array]:
            by_term = [neighbours(run, unit, t, size) for unit in unit_terms(jnp.ones((), dtype))]
            below, above = (dot(line) for line, _ in by_term[0])
            return [
                total + jnp.where(has_slope(taps), taps[0][1] * below + taps[1][1] * above, 0)
                for total, taps in zip(sums, by_term, strict=True)
            ]

        sums = fold(run[2].astype(jnp.int32), add_sample, [jnp.zeros((), dtype)] * 3)
        for term, total in enumerate(sums):
            refs["parts"][*box, tile.number, i, j, term] = total

    tiles = tiling_for(cpu, schedule, x).tiles
    wanted = {"parts": Result((*out.shape[:2], tiles, *out.shape[3:5], 3), dtype)}
    # The lists of this axis go unread, so any terms will do for them.
    arrays = arrays | {f"terms_{axis}": arrays[f"runs_{axis}"].astype(dtype)}
    lists = lists_scratch(x, out, options.max_samples)
    parts = cpu.run(*pool_bins(cpu, schedule, slopes, out.shape, wanted, arrays, lists))["parts"]
    return parts.sum((2, 4 - mine))
