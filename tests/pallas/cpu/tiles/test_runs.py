"""The reader and the writer of runs, in every layout and between guard pages."""

import jax.numpy as jnp
import numpy as np
import pytest

from jdnn.geometry.epilogue import Epilogue
from jdnn.pallas.cpu.device import scratch
from jdnn.pallas.cpu.tiles.padded import Padded
from jdnn.pallas.cpu.tiles.read import read_run
from jdnn.pallas.cpu.tiles.runs import ChannelTiles, Run, row_shape
from jdnn.pallas.cpu.tiles.write import write_run
from jdnn.pallas.loops import each, lanes_at, round_up
from jdnn.typing import Result
from tests.support import HOST, GuardedCpu, cpu_only, normal

pytestmark = cpu_only

CPU = GuardedCpu(HOST, threads=2)
HEIGHT, WIDTH, LENGTH = 3, 21, 19
# A layout's block, the channels, and a tile's width.
LAYOUTS = {
    "channels_last": (30, 30, 20),
    "channels_first": (1, 30, 20),
    "blocked": (8, 40, 24),
    "flat": (3, 3, 3),
}


def stored(pixels, block):
    """[H, W, channels] in its `row_shape`."""
    blocks = np.moveaxis(pixels.reshape(1, *pixels.shape[:2], -1, block), 3, 1)
    return blocks.reshape(row_shape(blocks.shape))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("mode", "fill"), [(None, -np.inf), ("reflect", 7.0)])
def test_reading_runs_that_cross_every_edge(layout, mode, fill):
    """Without margins the fill is a constant, and with them it is traced."""
    (block, channels, width), margins = LAYOUTS[layout], ((1, 2), (3, 2))
    x, tiles = normal(HEIGHT, WIDTH, channels), ChannelTiles(CPU, 1, channels, width)
    array = x.reshape(1, 1, HEIGHT, -1) if layout == "flat" else stored(x, block)
    buffer = tiles.buffer(x.dtype, pixels=LENGTH)
    if layout == "flat":
        buffer = scratch(x.dtype, round_up(LENGTH, CPU.lanes(x.dtype)), channels)
    if mode:
        array = Padded(array, mode, (1, HEIGHT, WIDTH), ((0, 0), *margins))
        x = np.pad(x, (*margins, (0, 0)), mode)
    rows, starts, reach = len(x) + 2, np.int32([-30, -4, 1, 12, 30]), 50

    def read(ids, array, starts, given, out, buffer):
        row, k, tile = ids
        run = Run(0, 0, row - 1, starts[k], LENGTH)
        read_run(tiles, array, run, tile, buffer, given[0] if mode else fill)

        @each(LENGTH)
        def copy(i):
            out[row, k, i, lanes_at(tile * width, width)] = buffer[i, :width]

    result = Result((rows, len(starts), LENGTH, tiles.per_group * width), x.dtype)
    grid, arrays = (rows, len(starts), tiles.per_group), (array, starts, np.float32([fill]))
    got = CPU.run(read, result, grid, arrays, [buffer])
    filled = np.pad(x, ((1, 1), (reach, reach), (0, 0)), constant_values=fill)
    expected = filled[:, reach + starts[:, None] + np.arange(LENGTH)]
    np.testing.assert_array_equal(got[..., :channels], expected)


@pytest.mark.parametrize("layout", ["channels_last", "channels_first", "blocked"])
def test_writing_runs_through_an_epilogue(layout):
    """The first run starts before the row, and the second ends after it."""
    block, channels, width = LAYOUTS[layout]
    sums, tiles = normal(HEIGHT, WIDTH, channels), ChannelTiles(CPU, 1, channels, width)
    whole, by_channel, by_pixel = sums[::-1], normal(1, 1, channels), normal(HEIGHT, WIDTH, 1)
    operands = [stored(whole, block), stored(by_channel, block), stored(by_pixel, 1)]
    epilogue = Epilogue(lambda v, more: jnp.maximum(jnp.minimum(v + more[0], more[1]), more[2]))

    def write(ids, sums, operands, out, buffer):
        row, k, tile = ids
        run = Run(0, 0, row, k * LENGTH - 2, LENGTH)
        read_run(tiles, sums, run, tile, buffer)
        write_run(tiles, buffer, out, run, tile, epilogue, operands)

    expected = stored(np.maximum(np.minimum(sums + whole, by_channel), by_pixel), block)
    got = CPU.run(
        write,
        Result(expected.shape, np.float16),
        (HEIGHT, 2, tiles.per_group),
        (stored(sums, channels), operands),
        [tiles.buffer(sums.dtype, pixels=LENGTH)],
    )
    np.testing.assert_array_equal(got, expected.astype(np.float16))
