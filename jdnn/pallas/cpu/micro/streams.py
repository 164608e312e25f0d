"""Software prefetch for arrays that a kernel passes through in order.

The processor's own prefetcher stops at every page, and does little for stores. One core then has
too few cache lines in flight to fill its share of the memory's bandwidth.
"""

from jax import Array

from jdnn.pallas.llvm import intrinsics
from jdnn.typing import Lanes, Ref

_CACHE_LINE = 64
_AHEAD_BYTES = 2048


def prefetch_ahead(row: Ref, lanes: Lanes) -> None:
    """Prefetches as many bytes as `row[lanes]` has, a little further on."""
    stop = _AHEAD_BYTES + lanes.size * row.dtype.itemsize
    intrinsics.prefetch(row, lanes.start, ahead=range(_AHEAD_BYTES, stop, _CACHE_LINE))


def streamed(row: Ref, lanes: Lanes) -> Array:
    """`row[lanes]`, with a prefetch of what follows."""
    prefetch_ahead(row, lanes)
    return row[lanes]
