"""`forms.ROI_PICK`: a gather in which every channel has its own row. It is scalar work."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import NoOptions
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.loops import chunk, each, within
from jdnn.typing import GridPoint, Index, Ref, Result

# Threads that write the same rows must not share cache lines, nor the pairs that are prefetched.
_FEWEST_CHANNELS = 32


def gather(cpu: Cpu, options: NoOptions, result: Result, *, x: Array, rows: Array) -> Array:
    """A grid point owns a chunk of the output."""
    sets, points, channels = result.shape
    length = cpu.chunk_size(points, among=sets)

    def pick(ids: GridPoint, x: Ref, rows: Ref, out: Ref) -> None:
        set_ = ids[0]

        @each(*chunk(ids[1], length, points))
        def one_point(point: Index) -> None:
            @each(channels)
            def copy_channel(c: Index) -> None:
                row = rows[set_, point, c]
                out[set_, point, c] = jnp.where(row < x.shape[1], x[set_, row, c], 0)

    return cpu.run(pick, result, (sets, pl.cdiv(points, length)), (x, rows))


def scatter(cpu: Cpu, options: NoOptions, result: Result, *, out: Array, rows: Array) -> Array:
    """A grid point owns a block of channels, and a band of rows too if channels are few."""
    (sets, size, channels), dtype = result.shape, accumulator_type(result)
    width = cpu.chunk_size(channels, among=sets, per_thread=1)
    width = min(pl.cdiv(width, _FEWEST_CHANNELS) * _FEWEST_CHANNELS, channels)
    blocks = pl.cdiv(channels, width)
    height = cpu.chunk_size(size, among=sets * blocks, per_thread=1)

    def pick_dx(ids: GridPoint, out: Ref, rows: Ref, x: Ref) -> None:
        set_, block = ids[0], chunk(ids[1], width, channels)
        band = chunk(ids[2], height, size)

        @each(*band)
        def clear_row(row: Index) -> None:
            @each(*block)
            def clear_channel(c: Index) -> None:
                x[set_, row, c] = jnp.zeros((), dtype)

        @each(out.shape[1])
        def one_point(point: Index) -> None:
            @each(*block)
            def one_channel(c: Index) -> None:
                row = rows[set_, point, c]

                @pl.when(within(row, *band))
                def add() -> None:
                    x[set_, row, c] += out[set_, point, c].astype(dtype)

    sums = jax.ShapeDtypeStruct(result.shape, dtype)
    return cpu.run(pick_dx, sums, (sets, blocks, pl.cdiv(size, height)), (out, rows))
