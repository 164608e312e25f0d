"""Loads and stores that take a mask only where it is needed, since one is slow before AVX-512."""

from jax import Array

from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import lanes_at
from jdnn.typing import Index, Ref


def load_lanes(ref: Ref, start: Index, lanes: int, *, may_overhang: bool) -> Array:
    return simd.load(ref, start, lanes) if may_overhang else ref[lanes_at(start, lanes)]


def store_lanes(ref: Ref, start: Index, vector: Array, count: Index | None) -> None:
    """Stores the first `count` lanes. None stands for all, and needs no mask."""
    if count is None:
        ref[lanes_at(start, len(vector))] = vector
    else:
        simd.store(ref, start, vector, count)
