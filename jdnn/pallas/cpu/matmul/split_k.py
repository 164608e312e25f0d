"""Split-K: a filters' gradient is a product so deep that grid points share its depth.

Each writes a partial sum. How the depth is cut never depends on the number of threads, so neither
does the result.
"""

import functools

import jax.numpy as jnp
from jax import Array

from jdnn.pallas.cpu.tuning import matmul as tuning
from jdnn.pallas.loops import cdiv


def tiles_per_part(tiles: int, blocks: int, copies: int) -> int:
    """How many of the depth's `tiles` go into one partial sum.

    The gradient is already cut into so many `blocks`, and at most `copies` of it are worth making.
    """
    return max(tiles // cdiv(tuning.SPLIT_K_PARTS, blocks), cdiv(tiles, max(copies, 1)))


def add_partial_sums(parts: Array) -> Array:
    """The sum over the first axis. XLA's own reduction is fifty times slower there."""
    return functools.reduce(jnp.add, jnp.unstack(parts))
