"""The loops around a bin, for kernels that read x with their lanes along the channels.

`roi_direct`: a grid point owns some boxes that are near each other (see `order`), or some rows
of one's bins if boxes are few, and reads x where it lies. A bin's result for one tile of channels
stays in registers, and fills half of them.

`roi_packed`: a grid point owns one tile of one image, and a share of the boxes. It first packs that
tile of every pixel into channels-last scratch, since planes would cost a load for every lane. The
tile has several registers, which share the cost of finding each pixel.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.roi_bins import axis_names, rows_and_columns
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.roi.launch import Launch, per_box
from jdnn.pallas.cpu.roi.lists import Box, Lists, triple
from jdnn.pallas.cpu.roi.order import visiting_order
from jdnn.pallas.cpu.roi.tiles import MOST_BLOCKS, RoiTile, RoiTiles, by_position
from jdnn.pallas.cpu.tiles.bands import Bands
from jdnn.pallas.cpu.tiles.read import read_run
from jdnn.pallas.cpu.tiles.runs import Run
from jdnn.pallas.cpu.tuning import roi as tuning
from jdnn.pallas.loops import (
    Range,
    cdiv,
    chunk,
    each,
    lanes_at,
    quotient,
    round_up,
    unravel,
    unsigned,
)
from jdnn.typing import Arrays, GridPoint, Index, Ref, Refs, Result, Results, Shape, Shaped

DIRECT, PACKED = "roi_direct", "roi_packed"
# The operands and results that have a value for each bin and channel.
PER_BIN = "out", "argmax"


class Bin(NamedTuple):
    """Row i and column j of a box's bins, for one tile of channels, with the operands' refs."""

    refs: Refs
    box: Box
    i: Index
    j: Index
    tile: RoiTile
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


def tiles_for(cpu: Cpu, schedule: str, x: Shaped, threads: int = 1) -> RoiTiles:
    """A packed tile outgrows the L2 cache only if that leaves a tile for each thread."""
    dtype, block, cache = accumulator_type(x), x.shape[-1], cpu.target.l2_bytes
    lanes, widest = cpu.lanes(dtype), cpu.vector_block(dtype)
    if schedule != PACKED:
        return RoiTiles.of(cpu, x, min(widest, max(lanes, MOST_BLOCKS * block)))
    share = math.prod(x.shape) * dtype.itemsize // threads
    room = min(max(share, cache), tuning.PACKED_CACHES * cache)
    registers = max(room // (math.prod(x.shape[3:-1]) * cpu.target.vector_bytes), 1)
    return RoiTiles.of(cpu, x, min(widest, lanes * min(registers, tuning.PACKED_REGISTERS * block)))


class _Pooling(NamedTuple):
    """What both ways to read x do with a box. The refs of maps are viewed `by_position`."""

    pool: Pool
    tiles: RoiTiles
    width: int
    bins: Shape  # Rows and columns.
    inputs: Refs
    outputs: Refs
    lists: Sequence[Lists]
    stages: Refs

    def start(self, box: Box, rows: Range) -> None:
        for lists in self.lists:
            lists.fill(self.inputs, box, rows)

    def run(
        self, box: Box, positions: Range, tile: RoiTile, read: Callable[[Index], Array]
    ) -> None:
        """Pools some of a box's bins. `read` takes a pixel's position."""

        def read_pixel(row: Array, column: Array) -> Array:
            return read(unsigned(row) * self.width + unsigned(column))

        def one_bin(position: Index, given: Arrays) -> Arrays | None:
            (i, j), refs = unravel(unsigned(position), self.bins), self.inputs | self.outputs
            return self.pool(Bin(refs, box, i, j, tile, given), read_pixel, *self.lists)

        given, found = (
            {k: refs[k] for k in PER_BIN if k in refs} for refs in (self.inputs, self.outputs)
        )
        tile.each_position(self.stages, box, positions, given, found, one_bin)


def _direct(ids: GridPoint, pooling: _Pooling) -> None:
    x, images, tiles = pooling.inputs["x"], pooling.inputs["image"], pooling.tiles
    boxes, together, height = (pooling.inputs[name][0] for name in ("boxes", "together", "height"))
    rows, dtype = chunk(ids[2], height, pooling.bins[0]), accumulator_type(x)

    @each(*chunk(ids[1], together, boxes))
    def one_box(turn: Index) -> None:
        box = ids[0], pooling.inputs["order"][ids[0], turn]
        image, (count, first) = (ids[0], images[box]), (n * pooling.bins[1] for n in rows)

        def one_tile(positions: Range, tile: RoiTile) -> None:
            pooling.run(box, positions, tile, lambda p: tile.load(x, image, p).astype(dtype))

        @pl.when(image[1] >= 0)
        def pool_box() -> None:
            pooling.start(box, rows)
            tiles.walk((tiles.count, 0), (count, first), one_tile)


def _packed(ids: GridPoint, pooling: _Pooling, packed: Ref) -> None:
    (set_, image, number, share), inputs, tiles = ids, pooling.inputs, pooling.tiles
    x, boxes, shares = inputs["x"].at[set_], inputs["boxes"][0], inputs["shares"][0]
    read_run(tiles, x, Run(image, 0, 0, 0, x.shape[4]), number, packed)
    # Shares are interleaved, since an image's boxes come together. Tiles start at different boxes:
    # threads that met at a fresh page of the result would each have it cleared.
    count, head_start = cdiv(boxes - share, shares), number * quotient(boxes, shares * tiles.count)

    def one_tile(tile: RoiTile) -> None:
        bins, lanes = (math.prod(pooling.bins), 0), lanes_at(0, tile.size)

        @each(count, head_start)
        def one_box(k: Index) -> None:
            box = set_, inputs["order"][set_, share + lax.rem(k, count) * shares]

            @pl.when(inputs["image"][box] == image)
            def pool_box() -> None:
                pooling.start(box, (pooling.bins[0], 0))
                pooling.run(box, bins, tile, lambda pixel: packed[pixel, lanes])

    tiles.at(number, one_tile)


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
    tiles, pixels = tiles_for(cpu, schedule, x, threads), math.prod(sizes)
    grid: Shape
    point: Callable[..., None]
    if schedule != PACKED:
        rows = Bands.for_threads(
            cpu, bins[0], among=sets * boxes, per_thread=tuning.POINTS_PER_THREAD
        )
        together = cpu.chunk_size(boxes, among=sets, per_thread=tuning.BOX_POINTS_PER_THREAD)
        grid, packed = (sets, cdiv(boxes, together), rows.count), []
        point, plan = _direct, {"together": together, "height": rows.height}
    else:
        affordable = int(boxes * math.prod(bins) / (tuning.BINS_PER_PACKED_PIXEL * images * pixels))
        # Each share packs the tile again. Shares are interleaved, so one to a thread is even.
        enough = cdiv(cpu.threads, sets * images * tiles.count)
        shares = max(min(enough, affordable), 1)
        grid, point, plan = (sets, images, tiles.count, shares), _packed, {"shares": shares}
        packed = [scratch(dtype, round_up(pixels, tiles.side), tiles.width)]

    def kernel(
        ids: GridPoint, inputs: Refs, outputs: Refs, own: tuple[Sequence[Lists], Refs], *packed: Ref
    ) -> None:
        point(ids, _Pooling(pool, tiles, sizes[1], bins, inputs, outputs, *own), *packed)

    kernel.__name__ = f"{schedule}_{pool.__name__}"
    inputs = {
        k: v.reshape(by_position(v.shape)) if k in ("x", *PER_BIN) else v for k, v in arrays.items()
    }
    inputs["order"] = visiting_order(cpu, arrays, x, Result(out_shape, dtype))
    outputs = {
        k: Result(by_position(v.shape), v.dtype) if k in PER_BIN else v for k, v in wanted.items()
    }
    operands: dict[str, Shaped] = {**arrays, **wanted}
    stages = tiles.stages({name: operands[name] for name in PER_BIN if name in operands})
    given = per_box(inputs, boxes=boxes, **plan)
    return Launch(kernel, per_box(outputs), grid, [given], [(lists, stages), *packed])
