"""The loops around a bin, for the gradients of x.

A grid point owns a band of one image's rows, and adds to it each box that meets it. All take the
boxes in one order, so the bits do not depend on the bands. It lists and visits only the rows of
bins that reach the band, and a band is several bins high however many threads there are, so little
is done twice.

`roi_bands` has its lanes along the channels, and keeps a bin's cotangent in registers. A
channels-last x is summed in place if there is a band for every thread. Otherwise, as for any other
layout or a half type, a grid point owns one tile. It sums that in a channels-last slab that fits
the L2 cache, and writes the slab out at the end.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.roi_bins import rows_and_columns
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.roi.lists import Box, Lists
from jdnn.pallas.cpu.roi.order import CACHE_BYTES, visiting_order
from jdnn.pallas.cpu.roi.pooling import PER_BIN, Bin
from jdnn.pallas.cpu.roi.tiles import (
    Range,
    Tile,
    Tiling,
    by_position,
    each_position,
    stages_for,
)
from jdnn.pallas.loops import cdiv, chunk, each, fold, lanes_at, unravel, unsigned, within
from jdnn.typing import Arrays, GridPoint, Index, Lanes, Ref, Refs, Result, Shaped

BANDS = "roi_bands"
# A bin that crosses the edge of a band is visited twice, and most bins are a few pixels high.
_FEWEST_ROWS, _FEWEST_SLICES = 8, 4


def _span(runs: Array, size: int, interpolated: bool) -> tuple[Array, Array, Array]:
    """The first and last pixel that each run may read, and whether it reads any."""
    first, step, count = jnp.unstack(runs, axis=-1)
    last = first + step * (count - 1)
    if interpolated:  # A kernel may round the last position differently.
        last = jnp.maximum(last + 1 + 2.0**-21 * (abs(first) + step * count), 1)
    low, high = (jnp.clip(edge, 0, size - 1).astype(jnp.int32) for edge in (first, last))
    return low, high, count > 0


def band_plan(bins: Arrays, x: Shaped, *, interpolated: bool) -> Arrays:
    """The first and last row of x that each row of bins may read, and the same for whole boxes.

    A box's rows are counted from the top of the first image, so that they tell its image too.
    With them comes the order in which boxes are added.
    """
    height, rows = x.shape[-3], rows_and_columns(x.shape)[0]
    top, bottom, reads = _span(bins["runs_y"], height, interpolated)
    if "runs_z" in bins:
        front, back, deep = (v[..., None] for v in _span(bins["runs_z"], x.shape[3], interpolated))
        top = lax.collapse(front * height + top[:, :, None], 2)
        bottom = lax.collapse(back * height + bottom[:, :, None], 2)
        reads = lax.collapse(deep & reads[:, :, None], 2)
    top, bottom = jnp.where(reads, top, rows), jnp.where(reads, bottom, -1)
    box_top, box_bottom = (bins["image"] * rows + edge for edge in (top.min(-1), bottom.max(-1)))
    edges = {"top": top, "bottom": bottom, "box_top": box_top, "box_bottom": box_bottom}
    return edges | {"order": visiting_order(bins, x, bins["out"])}


def each_box_in_band(
    refs: Refs, image: tuple[Index, Index], height: int, band: Range
) -> Callable[[Callable[[Box, Range], None]], None]:
    """Runs the decorated function on each box that meets the band, with its rows that may."""
    (_, boxes, bins_y), (length, start) = refs["top"].shape, band
    offset = image[1] * height + start

    def one_box(body: Callable[[Box, Range], None], box: Box) -> None:
        def widen(i: Index, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            meets = (refs["top"][*box, i] < start + length) & (refs["bottom"][*box, i] >= start)
            low, high = ends
            return jnp.where(meets, jnp.minimum(low, i), low), jnp.where(meets, i + 1, high)

        @pl.when((refs["box_top"][box] < offset + length) & (refs["box_bottom"][box] >= offset))
        def in_band() -> None:
            low, high = fold(bins_y, widen, (jnp.int32(bins_y), jnp.int32(0)))
            pl.when(high > low)(lambda: body(box, (high - low, low)))

    return lambda body: each(boxes)(
        lambda turn: one_box(body, (image[0], refs["order"][image[0], turn]))
    )


class Band(NamedTuple):
    """Where one tile of some `rows` of x is summed: in these `lanes` of [pixels, channels]."""

    sums: Ref
    lanes: Lanes
    rows: Range
    width: int
    first_row: Index  # The row of x with which `sums` starts.
    spare: Sequence[Ref]  # Room for a tile of pixels and one of values.

    def pixel(self, row: Index, column: Index) -> Index:
        return (unsigned(row) - unsigned(self.first_row)) * self.width + unsigned(column)

    def add(self, row: Array, column: Array, vector: Array) -> None:
        self.sums[self.pixel(row, column), self.lanes] += vector

    def add_by_lanes(self, rows: Array, columns: Array, vector: Array) -> None:
        """Each lane has its own pixel. To save a branch, one outside the band adds 0 inside."""
        (pixels, values), lanes = self.spare, lanes_at(0, vector.size)
        inside = within(rows, *self.rows)
        pixels[lanes] = jnp.where(inside, self.pixel(rows, columns), self.pixel(self.rows[1], 0))
        values[lanes] = jnp.where(inside, vector, 0)

        @each(vector.size, unroll=4)
        def add_lane(c: Index) -> None:
            self.sums[pixels[c], unsigned(self.lanes.start + c)] += values[c]


def fewest_rows(x: Shaped) -> int:
    """The height of the lowest band that is worth a thread."""
    return _FEWEST_ROWS if len(x.shape) == 6 else max(_FEWEST_SLICES * x.shape[4], _FEWEST_ROWS)


def _band_height(cpu: Cpu, x: Result, tiling: Tiling, among: int) -> int:
    """The grid's other axes already give `among` points for each band."""
    height, width = rows_and_columns(x.shape)
    cached = max(CACHE_BYTES // (width * tiling.size * accumulator_type(x).itemsize), 1)
    rows = min(max(cpu.chunk_size(height, among=among, per_thread=2), fewest_rows(x)), cached)
    return cdiv(height, max(min(cdiv(height, rows), height // _FEWEST_ROWS), 1))


def spread_bins(
    cpu: Cpu,
    spread: Callable[..., None],
    result: Result,
    arrays: Arrays,
    *lists: Lists,
) -> Array:
    """Calls `spread(bin, band, *lists)` for every bin and tile, in each band that it reaches."""
    (sets, images, blocks, *_, block), dtype = result.shape, accumulator_type(result)
    (height, width), bins = rows_and_columns(result.shape), rows_and_columns(arrays["out"].shape)
    tiling = Tiling(blocks, block, min(cpu.vector_block(dtype), max(64, 8 * block)))
    # Threads that summed tiles of the same pixels in place would prefetch each other's lines.
    enough_bands = sets * images * max(height // fewest_rows(result), 1) >= cpu.threads
    in_place = result.dtype == dtype and blocks == 1 and block > 1 and enough_bands
    tiles = tiling.tiles if in_place else 1
    rows = _band_height(cpu, result, tiling, sets * images * tiling.tiles // tiles)
    per_bin = [name for name in PER_BIN if name in arrays]

    def kernel(
        ids: GridPoint,
        refs: Refs,
        x: Ref,
        lists: Sequence[Lists],
        stages: Refs,
        spare: Sequence[Ref],
        *slab: Ref,
    ) -> None:
        image, my_rows = (ids[0], ids[1]), chunk(ids[2], rows, height)
        walk = functools.partial(tiling.walk, chunk(ids[3], tiles, tiling.tiles))

        def band_of(tile: Tile) -> Band:
            if in_place:
                return Band(x.at[*image, 0], tile.lanes, my_rows, width, 0, spare)
            return Band(slab[0], lanes_at(0, tile.size), my_rows, width, my_rows[1], spare)

        @each(*my_rows)
        def clear_row(row: Index) -> None:
            def clear_pixels(columns: Range, tile: Tile) -> None:
                band = band_of(tile)
                line = band.sums.at[
                    lanes_at(band.pixel(row, 0), width)
                ]  # For LLVM to see a memset.

                @each(*columns)
                def clear_pixel(column: Index) -> None:
                    line[column, band.lanes] = jnp.zeros(tile.size, dtype)

            walk((width, 0), clear_pixels)

        def add_bins(box: Box, positions: Range, tile: Tile) -> None:
            def one_bin(position: Index, given: Arrays) -> None:
                i, j = unravel(unsigned(position), bins)
                spread(Bin(refs, box, i, j, tile, given), band_of(tile), *lists)

            each_position(tile, stages, box, positions, {k: refs[k] for k in per_bin}, {}, one_bin)

        def write(positions: Range, tile: Tile) -> None:
            def finished(pixel: Index, _: Arrays) -> Arrays:
                band = band_of(tile)
                return {"x": band.sums[band.pixel(0, pixel), band.lanes]}

            each_position(tile, stages, image, positions, {}, {"x": x}, finished)

        @each_box_in_band(refs, image, height, my_rows)
        def add_box(box: Box, bin_rows: Range) -> None:
            for own in lists:
                own.fill(refs, box, bin_rows)
            walk((bin_rows[0] * bins[1], bin_rows[1] * bins[1]), functools.partial(add_bins, box))

        if not in_place:
            walk((my_rows[0] * width, my_rows[1] * width), write)

    kernel.__name__ = f"{BANDS}_{spread.__name__}"
    arrays = arrays | {k: arrays[k].reshape(by_position(arrays[k].shape)) for k in per_bin}
    grid = sets, images, cdiv(height, rows), cdiv(tiling.tiles, tiles)
    stages = stages_for(tiling, cpu.lanes(dtype), {"x": result, **{k: arrays[k] for k in per_bin}})
    spare = [scratch(kind, tiling.size) for kind in (jnp.uint32, dtype)]
    slab = [] if in_place else [scratch(dtype, rows * width, tiling.size)]
    return cpu.run(
        kernel,
        Result(by_position(result.shape), result.dtype),
        grid,
        [arrays],
        [lists, stages, spare, *slab],
    )
