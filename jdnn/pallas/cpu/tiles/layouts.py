"""Copies a whole array to another layout, which XLA's transposition is slow at."""

import jax.numpy as jnp
from jax import Array

from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.tiles.bands import Bands
from jdnn.pallas.cpu.tiles.read import read_run
from jdnn.pallas.cpu.tiles.runs import ChannelTiles, Run, row_shape
from jdnn.pallas.cpu.tiles.write import write_run
from jdnn.pallas.cpu.tuning import tiles as tuning
from jdnn.pallas.loops import cdiv, each
from jdnn.typing import GridPoint, Index, Ref, Result


def with_block(cpu: Cpu, array: Array, block: int) -> Array:
    """[N, blocks, pixels, block] with another block. A grid point owns a run of pixels."""
    images, blocks, pixels, own = array.shape
    if own == block:
        return array
    dtype = array.dtype if array.dtype.itemsize >= 4 else jnp.float32  # It holds them exactly.
    shape, side = (images, blocks * own // block, pixels, block), cpu.lanes(dtype)
    limits = {"tallest": tuning.COPIED_RUN, "multiple": side if 1 in (own, block) else 1}
    length = Bands.for_threads(cpu, pixels, among=images, per_thread=2, **limits).height
    tiles = ChannelTiles(cpu, 1, blocks * own, min(cpu.vector_block(dtype), blocks * own))

    def change_layout(ids: GridPoint, source: Ref, out: Ref, buffer: Ref) -> None:
        run = Run(ids[0], 0, 0, ids[1] * length, length)

        @each(tiles.per_group)
        def move_tile(tile: Index) -> None:
            read_run(tiles, source, run, tile, buffer)
            write_run(tiles, buffer, out, run, tile)

    result, grid = Result(row_shape(shape), array.dtype), (images, cdiv(pixels, length))
    source, buffer = array.reshape(row_shape(array.shape)), tiles.buffer(dtype, pixels=length)
    return cpu.run(change_layout, result, grid, [source], [buffer]).reshape(shape)
