"""Software prefetch for arrays that a kernel passes through in order.

The processor's own prefetcher stops at every page, and does little for stores. One core then has
too few cache lines in flight to fill its share of the memory's bandwidth.
"""

import math
from collections.abc import Callable

from jax import Array

from jdnn.pallas.cpu.tuning import tiles as tuning
from jdnn.pallas.llvm import intrinsics
from jdnn.pallas.llvm.rules.memory import CACHE_LINE
from jdnn.pallas.loops import cdiv, quotient, unravel, unsigned
from jdnn.typing import Index, Lanes, Ref


def prefetch(ref: Ref, at: tuple[Index, ...], count: int, skipped: int = 0) -> None:
    """Starts to load so many consecutive elements, which lie `skipped` bytes after one."""
    stop = skipped + count * ref.dtype.itemsize
    intrinsics.prefetch(ref, *at, ahead=range(skipped, stop, CACHE_LINE))


def prefetch_ahead(row: Ref, lanes: Lanes) -> None:
    """Prefetches as many bytes as `row[lanes]` has, a little further on."""
    prefetch(row, (lanes.start,), lanes.size, tuning.AHEAD_BYTES)


def prefetch_successor(block: Ref, turns: int) -> Callable[[Index], None]:
    """Fetches the block that lies after this one, in an even share at each of so many turns."""
    size = math.prod(block.shape)
    flat, share = block.reshape(size), size // turns
    return lambda turn: prefetch(flat, (unsigned(turn * share),), share, size * flat.dtype.itemsize)


def prefetch_rows(
    matrix: Ref, corner: tuple[Index, Index], shape: tuple[int, int], turns: int
) -> Callable[[Index], None]:
    """Fetches a rectangle of a matrix, in an even share at each of so many turns."""
    step = CACHE_LINE // matrix.dtype.itemsize
    rows, lines = shape[0], cdiv(shape[1], step)
    ahead = range(0, min(cdiv(rows * lines, turns), lines) * CACHE_LINE, CACHE_LINE)

    def fetch(turn: Index) -> None:
        shares = cdiv(lines, len(ahead))
        row, share = unravel(quotient(unsigned(turn * rows * shares), turns), (rows, shares))
        at = unsigned(corner[0]) + row, unsigned(corner[1]) + share * (len(ahead) * step)
        intrinsics.prefetch(matrix.at[:], *at, ahead=ahead)

    return fetch


def streamed(row: Ref, lanes: Lanes) -> Array:
    """`row[lanes]`, with a prefetch of what follows."""
    prefetch_ahead(row, lanes)
    return row[lanes]
