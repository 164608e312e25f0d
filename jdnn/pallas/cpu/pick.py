"""A gather in which every channel has its own row (see `core.boxes.PICK`). It is scalar work."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.dtypes import sum_type
from jdnn.pallas.cpu.machine import Cpu
from jdnn.pallas.loops import Index, each, piece, within
from jdnn.pallas.machine import Kernels

# Threads that write the same rows must not share cache lines, nor the pairs that are prefetched.
_FEWEST_CHANNELS = 32


def _gather(cpu: Cpu, result: Any, *, x: Array, rows: Array) -> Array:
    """A grid point owns a stretch of the output."""
    sets, points, channels = result.shape
    length = cpu.share(points, among=sets)

    def pick(ids: Any, x: Any, rows: Any, out: Any) -> None:
        set_ = ids[0]

        @each(*piece(ids[1], length, points))
        def _(point: Index) -> None:
            @each(channels)
            def _(c: Index) -> None:
                row = rows[set_, point, c]
                out[set_, point, c] = jnp.where(row < x.shape[1], x[set_, row, c], 0)

    return cpu.run(pick, result, (sets, pl.cdiv(points, length)), (x, rows))


def _scatter(cpu: Cpu, result: Any, *, out: Array, rows: Array) -> Array:
    """A grid point owns a block of channels, and a band of rows too if channels are few."""
    (sets, size, channels), dtype = result.shape, sum_type(result)
    width = cpu.share(channels, among=sets, per_thread=1)
    width = min(pl.cdiv(width, _FEWEST_CHANNELS) * _FEWEST_CHANNELS, channels)
    blocks = pl.cdiv(channels, width)
    height = cpu.share(size, among=sets * blocks, per_thread=1)

    def pick_dx(ids: Any, out: Any, rows: Any, x: Any) -> None:
        set_, block = ids[0], piece(ids[1], width, channels)
        band = piece(ids[2], height, size)

        @each(*band)
        def _(row: Index) -> None:
            @each(*block)
            def _(c: Index) -> None:
                x[set_, row, c] = jnp.zeros((), dtype)

        @each(out.shape[1])
        def _(point: Index) -> None:
            @each(*block)
            def _(c: Index) -> None:
                row = rows[set_, point, c]

                @pl.when(within(row, *band))
                def _() -> None:
                    x[set_, row, c] += out[set_, point, c].astype(dtype)

    sums = jax.ShapeDtypeStruct(result.shape, dtype)
    return cpu.run(pick_dx, sums, (sets, blocks, pl.cdiv(size, height)), (out, rows))


KERNELS: Kernels = {"out": _gather, "x": _scatter}
