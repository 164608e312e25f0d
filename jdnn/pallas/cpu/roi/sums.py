"""`forms.ROI_SUM` and its gradients for one bin, with lanes along the channels."""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import RoiSumOptions
from jdnn.geometry.roi_bins import axis_names, empty_sum, has_slope, neighbours, unit_terms
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.roi.bands import BandSums, reaches, spread_bins
from jdnn.pallas.cpu.roi.launch import Launch
from jdnn.pallas.cpu.roi.lists import Lists, each_entry, triple
from jdnn.pallas.cpu.roi.pooling import Bin, Read, pool_bins, tiles_for
from jdnn.pallas.loops import fold, within
from jdnn.typing import Arrays, Index, Result


def _weighted_sum(lists: Lists, bin_: Bin, read: Read, start: Array) -> Array:
    def add_row(row: Array, weight_y: Array, total: Array) -> Array:
        def add_pixel(column: Array, weight_x: Array, total: Array) -> Array:
            return total + read(row, column) * (weight_y * weight_x)

        return lists.across.fold(bin_.j, add_pixel, total)

    return lists.down.fold(bin_.i, add_row, start)


def forward(schedule: str, cpu: Cpu, options: RoiSumOptions, out: Result, arrays: Arrays) -> Launch:
    def add_up(bin_: Bin, read: Read, lists: Lists) -> Arrays:
        refs, box, i, j, tile, _ = bin_
        blank = empty_sum(lists.down.scale(refs, box, i), lists.across.scale(refs, box, j))
        return {"out": _weighted_sum(lists, bin_, read, jnp.full(tile.size, blank))}

    lists = Lists.scratch(arrays["x"], out, options.max_samples)
    return pool_bins(cpu, schedule, add_up, out.shape, {"out": out}, arrays, lists)


def input_gradient(cpu: Cpu, options: RoiSumOptions, x: Result, arrays: Arrays) -> Array:
    def spread(bin_: Bin, band: BandSums, lists: Lists) -> None:
        cotangent = bin_.given["out"].astype(band.sums.dtype)

        @each_entry(lists.down, bin_.i)
        def one_row(row: Array, weight_y: Array) -> None:
            def add_pixel(column: Array, weight_x: Array) -> None:
                band.add(row, column, cotangent * (weight_y * weight_x))

            pl.when(within(row, *band.rows))(lambda: each_entry(lists.across, bin_.j)(add_pixel))

    lists = Lists.scratch(x, arrays["out"], options.max_samples)
    return spread_bins(cpu, spread, x, arrays | reaches(arrays, x, interpolated=True), lists)


def terms_gradient(
    schedule: str, cpu: Cpu, options: RoiSumOptions, axis: str, arrays: Arrays
) -> Array:
    """Visits this axis by samples and the others by their lists. XLA adds up the bins and tiles."""
    x, out = arrays["x"], arrays["out"]
    dtype, own = accumulator_type(x), 3 + axis_names(x.ndim - 4).index(axis)

    def slopes(bin_: Bin, read: Read, lists: Lists) -> None:
        run = triple(bin_.refs[f"runs_{axis}"], *bin_.box, bin_.numbers[axis])
        cotangent, units = bin_.given["out"].astype(dtype), unit_terms(jnp.ones((), dtype))

        def dot(pixel: Array) -> Array:
            """The cotangent, times what the bin reads at one pixel along this axis."""
            values = _weighted_sum(lists.pin(axis, pixel), bin_, read, jnp.zeros_like(cotangent))
            return (values * cotangent).sum()

        def add_sample(t: Index, sums: list[Array]) -> list[Array]:
            by_term = [neighbours(run, unit, t, x.shape[own]) for unit in units]
            below, above = (dot(pixel) for pixel, _ in by_term[0])
            return [
                total + jnp.where(has_slope(taps), taps[0][1] * below + taps[1][1] * above, 0)
                for total, taps in zip(sums, by_term, strict=True)
            ]

        sums = fold(run[2].astype(jnp.int32), add_sample, [jnp.zeros((), dtype)] * 3)
        for term, total in enumerate(sums):
            bin_.refs["parts"][*bin_.box, bin_.tile.number, *bin_.numbers.values(), term] = total

    tiles = tiles_for(cpu, schedule, x).count
    wanted = {"parts": Result((*out.shape[:2], tiles, *out.shape[3:-1], 3), dtype)}
    # The lists of this axis go unread, so any terms will do for them.
    arrays = arrays | {f"terms_{axis}": arrays[f"runs_{axis}"].astype(dtype)}
    lists = Lists.scratch(x, out, options.max_samples)
    parts = cpu.run(*pool_bins(cpu, schedule, slopes, out.shape, wanted, arrays, lists))["parts"]
    return parts.sum([k for k in range(2, parts.ndim - 1) if k != own])
