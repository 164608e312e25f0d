"""The former names of `runs`, `read` and `write`, until their callers have moved."""

from jdnn.pallas.cpu.tiles.lanes import load_lanes, store_lanes  # noqa: F401
from jdnn.pallas.cpu.tiles.read import prefetch_run, read_run
from jdnn.pallas.cpu.tiles.runs import ChannelTiles, Run, row_shape  # noqa: F401
from jdnn.pallas.cpu.tiles.write import write_run
from jdnn.pallas.loops import (  # noqa: F401
    clear_buffer,
    each_index,
    even_chunk,
    is_finite,
    round_up,
    unsigned,
)


class Slabs(ChannelTiles):
    read, write, prefetch = read_run, write_run, staticmethod(prefetch_run)


def read_padded(padded, run, read_run, read_pixel):  # noqa: ANN001, ANN201
    own = padded.locate(run)
    read_run(padded.data, own)
    padded.each_in_margins(run, own)(
        lambda place, column: read_pixel(
            padded.data, own._replace(start=column, length=1), unsigned(place)
        )
    )
