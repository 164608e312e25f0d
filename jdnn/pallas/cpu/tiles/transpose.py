"""Transposes squares in registers. A square's side is the number of lanes in a register."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jdnn.pallas.cpu.tiles.lanes import load_lanes, store_lanes
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import lanes_at
from jdnn.typing import Index, Ref

# From a square's rows to its columns. It is jitted so that its shuffles are traced only once.
columns_of = jax.jit(simd.transpose)


@jax.jit
def transposed(square: Array) -> Array:
    """The transpose of a square, which has two axes or its rows end to end."""
    rows = jnp.split(square.ravel(), math.isqrt(square.size))
    return jnp.concatenate(columns_of(rows)).reshape(square.shape)


def copy_transposed(
    source: Ref, corner: tuple[Index, Index], target: Ref, place: tuple[Index, Index], side: int
) -> None:
    """Transposes the square at a `corner` of one matrix into the one at a `place` of another.

    A square may reach past a matrix's last column, but not past its last row.
    """
    rows, overhangs = source.at[lanes_at(corner[0], side)], source.shape[-1] % side > 0
    square = [load_lanes(rows.at[k], corner[1], side, may_overhang=overhangs) for k in range(side)]
    rows, count = target.at[lanes_at(place[0], side)], side if target.shape[-1] % side else None
    for k, column in enumerate(columns_of(square)):
        store_lanes(rows.at[k], place[1], column, count)
