"""`roi_windows`: max pooling of a few channels, with lanes along a row of pixels.

Grid points own what they do in `roi_direct`. A register holds as many whole pixels of a bin's row
as fit, and each lane searches the candidates that pass through it. The lanes of each channel are
compared once, at the end of the bin.
"""

import jax.numpy as jnp
from jax import Array, lax

from jdnn.geometry.roi_search import Search
from jdnn.geometry.taps import OUTSIDE
from jdnn.pallas.cpu.roi.pooling import Bin
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, fold, quotient, unsigned
from jdnn.typing import Index

WINDOWS = "roi_windows"


def search_window(search: Search, bin_: Bin, start: list[Array], lanes: int) -> list[Array]:
    """The state of a bin's search when it ends, with a lane for each channel of its tile."""
    x, tile, block = bin_.refs["x"], bin_.tile, bin_.tile.lanes.size
    x = x.reshape(*x.shape[:3], x.shape[5] * block)
    image, per_load = (bin_.box[0], bin_.refs["image"][bin_.box]), lanes // block
    (top, height), (left, width) = (map(simd.truncate_to_int32, run[::2]) for run in search.runs)
    lane = lax.iota(jnp.int32, lanes)
    pixel = quotient(lane, block)

    def search_block(k: int) -> list[Array]:
        plane = x.at[*image, unsigned(tile.first + k)]

        def one_row(t: Index, state: list[Array]) -> list[Array]:
            def one_load(number: Index, state: list[Array]) -> list[Array]:
                s = number * per_load
                first = ((top + t) * search.sizes[1] + left + s) * block
                values = simd.load(plane, first, lanes).astype(search.dtype)
                values = jnp.where(pixel < jnp.minimum(width - s, per_load), values, -jnp.inf)
                return search.advance(state, values, [t, s + pixel])

            return fold(cdiv(width, per_load), one_load, state)

        return fold(height, one_row, [jnp.full(lanes, part) for part in start])

    channels = [
        _winner(state, lane - pixel * block == c)
        for state in map(search_block, range(tile.blocks))
        for c in range(block)
    ]
    return [jnp.stack(parts) for parts in zip(*channels, strict=True)]


def _winner(state: list[Array], among: Array) -> list[Array]:
    """The state of some lanes as one. Of those that tie, the first has the lowest argmax."""
    values, *argmax = state
    best = jnp.where(among, values, -jnp.inf).max()
    ties = among & ((values == best) | jnp.isnan(values))
    return [best, *(jnp.where(ties, numbers, OUTSIDE).min() for numbers in argmax)]
