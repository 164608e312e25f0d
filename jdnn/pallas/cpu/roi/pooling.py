"""The loops around a bin, for kernels that read x with their lanes along the channels.

`roi_direct`: a grid point owns some boxes that are near each other (see `roi_order`), or some rows
of one's bins if boxes are few, and reads x where it lies. A bin's result for one tile of channels
stays in registers, and fills half of them.

`roi_slab`: a grid point owns one tile of one image, and a share of the boxes. It first copies that
tile of every pixel into a channels-last slab, since planes would cost a load for every lane. The
tile has up to four registers, which share the cost of finding each pixel.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.roi_bins import axis_names, rows_and_columns
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.roi.launch import Launch
from jdnn.pallas.cpu.roi.lists import Box, Lists, triple
from jdnn.pallas.cpu.roi.order import CACHE_BYTES, visiting_order
from jdnn.pallas.cpu.roi.tiles import (
    Range,
    Tile,
    Tiling,
    by_position,
    each_position,
    stages_for,
)
from jdnn.pallas.loops import cdiv, chunk, each, lanes_at, quotient, unravel, unsigned
from jdnn.typing import Arrays, GridPoint, Index, Ref, Refs, Result, Results, Shape, Shaped

DIRECT, SLAB = "roi_direct", "roi_slab"
# The operands and results that have a value for each bin and channel.
PER_BIN = "out", "argmax"
# Every thread has a slab. Neighbouring boxes come together, so only a part need be in the cache.
_SLAB_BYTES = 8 << 20
# A share of the boxes has at least so many bins to a pixel, which keeps copying under a tenth.
_BINS_PER_COPIED_PIXEL = 4


class Bin(NamedTuple):
    """Row i and column j of a box's bins, for one tile of channels, with the operands' refs."""

    refs: Refs
    box: Box
    i: Index
    j: Index
    tile: Tile
    given: Arrays  # The tile of each operand that has out's shape.

    @property
    def numbers(self) -> dict[str, Index]:
        """The bin's number along each axis."""
        axes = axis_names(2 + ("runs_z" in self.refs))
        digits = unravel(self.i, [self.refs[f"runs_{axis}"].shape[2] for axis in axes[:-1]])
        return dict(zip(axes, [*digits, self.j], strict=True))

    def triples(self, name: str) -> list[list[Array]]:
        """Its "runs" or its "terms" along each axis."""
        return [triple(self.refs[f"{name}_{a}"], *self.box, k) for a, k in self.numbers.items()]


# From a pixel's row and column to the tile of its channels, in the accumulator type.
Read = Callable[[Array, Array], Array]
# Takes a `Bin`, its `Read`, and its box's `Lists` if the kernel has any.
Pool = Callable[..., Arrays | None]


def tiling_for(cpu: Cpu, schedule: str, x: Shaped, threads: int = 1) -> Tiling:
    """A slab passes the size of the cache only if that leaves a tile for each of the `threads`."""
    (sets, images, blocks, *sizes, block), dtype = x.shape, accumulator_type(x)
    lanes, widest = cpu.lanes(dtype), cpu.vector_block(dtype)
    if schedule != SLAB:  # Each block is a load of its own, so many would bloat the code.
        return Tiling(blocks, block, min(widest, max(lanes, 8 * block)))
    share = sets * images * blocks * block * math.prod(sizes) * dtype.itemsize // threads
    slab_bytes = min(max(share, CACHE_BYTES), _SLAB_BYTES)
    registers = max(slab_bytes // (math.prod(sizes) * cpu.target.vector_bytes), 1)
    return Tiling(blocks, block, min(widest, lanes * registers, 4 * lanes * block))


class _Pooling(NamedTuple):
    """What both schedules do with a box. The refs of maps are viewed `by_position`."""

    pool: Pool
    inputs: Refs
    outputs: Refs
    lists: Sequence[Lists]
    stages: Refs
    width: int
    bins: Shape  # Rows and columns.

    def start(self, box: Box, rows: Range) -> None:
        for lists in self.lists:
            lists.fill(self.inputs, box, rows)

    def run(self, box: Box, positions: Range, tile: Tile, read: Callable[[Index], Array]) -> None:
        """Pools some of a box's bins. `read` takes a pixel's position."""

        def read_pixel(row: Array, column: Array) -> Array:
            return read(unsigned(row) * self.width + unsigned(column))

        def one_bin(position: Index, given: Arrays) -> Arrays | None:
            (i, j), refs = unravel(unsigned(position), self.bins), self.inputs | self.outputs
            return self.pool(Bin(refs, box, i, j, tile, given), read_pixel, *self.lists)

        given, found = (
            {k: refs[k] for k in PER_BIN if k in refs} for refs in (self.inputs, self.outputs)
        )
        each_position(tile, self.stages, box, positions, given, found, one_bin)


def _direct(tiling: Tiling, boxes: int, height: int, ids: GridPoint, pooling: _Pooling) -> None:
    x, images = pooling.inputs["x"], pooling.inputs["image"]
    rows, dtype = chunk(ids[2], height, pooling.bins[0]), accumulator_type(x)

    @each(*chunk(ids[1], boxes, images.shape[1]))
    def one_box(turn: Index) -> None:
        box = ids[0], pooling.inputs["order"][ids[0], turn]
        image, (count, first) = (ids[0], images[box]), (n * pooling.bins[1] for n in rows)

        def one_tile(positions: Range, tile: Tile) -> None:
            pooling.run(box, positions, tile, lambda p: tile.load(x, image, p).astype(dtype))

        @pl.when(image[1] >= 0)
        def pool_box() -> None:
            pooling.start(box, rows)
            tiling.walk((tiling.tiles, 0), (count, first), one_tile)


def _from_slab(tiling: Tiling, shares: int, ids: GridPoint, pooling: _Pooling, slab: Ref) -> None:
    (set_, image, number, share), images = ids, pooling.inputs["image"]

    def one_tile(tile: Tile) -> None:
        lanes, x = lanes_at(0, tile.size), {"x": pooling.inputs["x"]}

        def copy(pixel: Index, given: Arrays) -> None:
            slab[unsigned(pixel), lanes] = given["x"].astype(slab.dtype)

        each_position(tile, pooling.stages, (set_, image), (slab.shape[0], 0), x, {}, copy)

        # Shares are interleaved, since an image's boxes come together. Tiles start at different
        # boxes: threads that met at a fresh page of the result would each have it cleared.
        count = quotient(images.shape[1] - share + shares - 1, shares)
        head_start = number * (images.shape[1] // (shares * tiling.tiles))

        @each(count, head_start)
        def one_box(k: Index) -> None:
            box = set_, pooling.inputs["order"][set_, share + lax.rem(k, count) * shares]

            @pl.when(images[box] == image)
            def pool_box() -> None:
                pooling.start(box, (pooling.bins[0], 0))
                pooling.run(box, (math.prod(pooling.bins), 0), tile, lambda p: slab[p, lanes])

    tiling.at(number, one_tile)


def pool_bins(
    cpu: Cpu,
    schedule: str,
    pool: Pool,
    out_shape: Shape,
    wanted: Results,
    arrays: Arrays,
    *lists: Lists,
) -> Launch:
    """A kernel that calls `pool` for every bin and tile, having filled any `lists` for its box.

    `pool` returns the tile of each result that has out's shape, and stores any other result itself.
    A box whose image is negative is skipped.
    """
    x, boxes, bins = arrays["x"], out_shape[1], rows_and_columns(out_shape)
    (sets, images), sizes, dtype = x.shape[:2], rows_and_columns(x.shape), accumulator_type(x)
    # Any other result sums over a tile's channels, so the threads may not decide its width.
    threads = cpu.threads if set(wanted) <= set(PER_BIN) else 1
    tiling, pixels = tiling_for(cpu, schedule, x, threads), math.prod(sizes)
    grid: Shape
    if schedule != SLAB:
        height = cpu.chunk_size(bins[0], among=sets * boxes, per_thread=4)
        together = cpu.chunk_size(boxes, among=sets, per_thread=8)
        grid, slab = (sets, cdiv(boxes, together), cdiv(bins[0], height)), []
        point = functools.partial(_direct, tiling, together, height)
    else:
        affordable = boxes * math.prod(bins) // (_BINS_PER_COPIED_PIXEL * images * pixels)
        shares = max(min(cdiv(2 * cpu.threads, sets * images * tiling.tiles), affordable), 1)
        grid, slab = (sets, images, tiling.tiles, shares), [scratch(dtype, pixels, tiling.size)]
        point = functools.partial(_from_slab, tiling, shares)

    def kernel(
        ids: GridPoint,
        inputs: Refs,
        outputs: Refs,
        lists: Sequence[Lists],
        stages: Refs,
        *slab: Ref,
    ) -> None:
        point(ids, _Pooling(pool, inputs, outputs, lists, stages, sizes[1], bins), *slab)

    kernel.__name__ = f"{schedule}_{pool.__name__}"
    inputs = {
        k: v.reshape(by_position(v.shape)) if k in ("x", *PER_BIN) else v for k, v in arrays.items()
    }
    inputs["order"] = visiting_order(arrays, x, Result(out_shape, dtype))
    outputs = {
        k: Result(by_position(v.shape), v.dtype) if k in PER_BIN else v for k, v in wanted.items()
    }
    operands: dict[str, Shaped] = {**arrays, **wanted}
    maps = {name: operands[name] for name in ("x", *PER_BIN) if name in operands}
    stages = stages_for(tiling, cpu.lanes(dtype), maps)
    return Launch(kernel, outputs, grid, [inputs], [lists, stages, *slab])
