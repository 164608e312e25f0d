"""Software prefetch for arrays that a kernel passes through in order.

The processor's own prefetcher stops at every page, and does little for stores. One core then has
too few cache lines in flight to fill its share of the memory's bandwidth.
"""

import math
from collections.abc import Callable

from jax import Array

from jdnn.pallas.cpu.tuning import tiles as tuning
from jdnn.pallas.llvm import intrinsics
from jdnn.pallas.loops import cdiv, quotient, unravel, unsigned
from jdnn.typing import Index, Lanes, Ref

CACHE_LINE = 64


def prefetch_ahead(row: Ref, lanes: Lanes) -> None:
    """Prefetches as many bytes as `row[lanes]` has, a little further on."""
    stop = tuning.AHEAD_BYTES + lanes.size * row.dtype.itemsize
    intrinsics.prefetch(row, lanes.start, ahead=range(tuning.AHEAD_BYTES, stop, CACHE_LINE))


def prefetch_successor(block: Ref, turns: int) -> Callable[[Index], None]:
    """Fetches the block that lies after this one, in an even share at each of so many turns."""
    size, itemsize = math.prod(block.shape), block.dtype.itemsize
    flat, share = block.reshape(size), size // turns
    ahead = range(size * itemsize, (size + share) * itemsize, CACHE_LINE)
    return lambda turn: intrinsics.prefetch(flat, unsigned(turn * share), ahead=ahead)


def prefetch_rows(
    matrix: Ref, corner: tuple[Index, Index], shape: tuple[int, int], turns: int
) -> Callable[[Index], None]:
    """Fetches a rectangle of a matrix, in an even share at each of so many turns."""
    step = CACHE_LINE // matrix.dtype.itemsize
    rows, lines = shape[0], cdiv(shape[1], step)
    ahead = range(0, min(cdiv(rows * lines, turns), lines) * CACHE_LINE, CACHE_LINE)

    def prefetch(turn: Index) -> None:
        shares = cdiv(lines, len(ahead))
        row, share = unravel(quotient(unsigned(turn * rows * shares), turns), (rows, shares))
        at = unsigned(corner[0]) + row, unsigned(corner[1]) + share * (len(ahead) * step)
        intrinsics.prefetch(matrix.at[:], *at, ahead=ahead)

    return prefetch


def streamed(row: Ref, lanes: Lanes) -> Array:
    """`row[lanes]`, with a prefetch of what follows."""
    prefetch_ahead(row, lanes)
    return row[lanes]
