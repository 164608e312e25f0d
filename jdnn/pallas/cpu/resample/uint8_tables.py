"""The tables by which `resample_uint8` shuffles bytes and weighs them, built while tracing."""

import functools
from fractions import Fraction
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from jdnn.geometry.stencil import Stencil
from jdnn.pallas.llvm.intrinsics import BLOCK_BYTES
from jdnn.typing import Ref

# A weight is one int16 digit if that is exact, and otherwise has a second digit of so many bits.
_LARGEST_DENOMINATOR, LOW_BITS = 2**14, 8
# So many vectors of int32 make one register of bytes: a strip.
STRIP_VECTORS = 4

Table = TypeVar("Table", np.ndarray, Ref)


class ColumnTables(NamedTuple, Generic[Table]):
    """For each vector of a line's outputs and each pair of their taps, the way to the products."""

    starts: Table  # [vectors, pairs, pieces]: where in a line to load a register's pieces.
    words: Table | None  # [vectors, pairs, lanes]: a permutation of that register's 32-bit words.
    shuffles: Table  # [vectors, pairs, bytes]: from there to zero-extended pairs of taps.
    digits: Table  # [vectors, pairs, digits, 2·lanes]: their weights, the high digit first.


class BandTables(NamedTuple, Generic[Table]):
    """For each band of output lines, the source lines that it reads."""

    lines: Table  # [bands, lines]
    slots: Table  # [output lines, taps]: a tap's place among its band's lines.
    weights: Table  # [output lines, taps]


class _Loads(NamedTuple):
    """A byte shuffle stays within blocks of 16, so loads must bring each block what it needs."""

    starts: np.ndarray
    places: np.ndarray  # Where each needed byte then is in its block.
    words: np.ndarray | None = None


def _one_load(needed: np.ndarray, length: int) -> _Loads | None:
    """For outputs that read near each other: a whole register, spread over its blocks."""
    size = needed.shape[2] * BLOCK_BYTES
    start = needed.min((2, 3), keepdims=True).clip(max=length - size)
    first_word = (needed - start).min(-1, keepdims=True).clip(max=size - BLOCK_BYTES) // 4
    places = needed - start - 4 * first_word
    if size > length or size == BLOCK_BYTES or places.max() >= BLOCK_BYTES:
        return None
    return _Loads(start, places, (first_word + np.arange(4)).astype(np.uint32))


def _pieces(needed: np.ndarray, length: int, size: int) -> _Loads | None:
    """Each block from its own pieces of `size` bytes, unless it would need more than it holds."""
    starts, places = [], np.full(needed.shape, -1)
    for piece in range(BLOCK_BYTES // size):
        start = np.where(places < 0, needed, length).min(-1, keepdims=True).clip(max=length - size)
        covered = (places < 0) & (needed < start + size)
        places = np.where(covered, piece * size + needed - start, places)
        starts.append(start)
    return (
        None if size > length or (places < 0).any() else _Loads(np.concatenate(starts, -1), places)
    )


def _denominator(weights: np.ndarray) -> int | None:
    """The least integer that makes every weight an int16, if there is one."""
    denominator = 1
    while (off := np.abs(weights * denominator - np.round(weights * denominator)) > 1e-9).any():
        scaled = Fraction(float(weights[off][0]) * denominator)
        factor = scaled.limit_denominator(_LARGEST_DENOMINATOR).denominator
        denominator *= factor
        if factor == 1 or denominator > _LARGEST_DENOMINATOR:
            return None
    return denominator


def _padded_taps(stencil: Stencil, multiple: int) -> tuple[np.ndarray, np.ndarray]:
    """Pixels and weights, with each target's last pixel repeated at weight 0 to fill the table."""
    spare = -stencil.pixels.shape[1] % multiple
    places = np.minimum(np.arange(stencil.pixels.shape[1] + spare), stencil.counts[:, None] - 1)
    pixels = np.take_along_axis(stencil.pixels, places, 1).astype(np.int64)
    return pixels, np.pad(stencil.weights, [(0, 0), (0, spare)])


@functools.lru_cache(maxsize=16)
def column_tables(
    stencil: Stencil, channels: int, lanes: int
) -> tuple[ColumnTables[np.ndarray], int] | None:
    """The tables and their weights' denominator, or None if fixed point cannot serve."""
    length, (pixels, weights) = stencil.sources * channels, _padded_taps(stencil, 2)
    if np.abs(weights).sum(1).max() > 1.99:  # An extreme cubic would overflow.
        return None

    def by_vector(table: np.ndarray) -> np.ndarray:
        """[outputs, taps] to [vectors, pairs, blocks, 8]. The last strip ends where a line does."""
        strip, last = STRIP_VECTORS * lanes, len(table) - 1
        starts = np.arange(0, len(table), strip).clip(max=max(len(table) - strip, 0))
        table = table[np.minimum(starts[:, None] + np.arange(strip), last)]
        table = table.reshape(-1, lanes, table.shape[-1] // 2, 2).swapaxes(1, 2)
        return table.reshape(*table.shape[:2], -1, BLOCK_BYTES // 2)

    def flat(table: np.ndarray) -> np.ndarray:
        return table.reshape(*table.shape[:2], -1)

    by_channel = pixels[:, None] * channels + np.arange(channels)[:, None]
    needed = by_vector(by_channel.reshape(-1, pixels.shape[1]))
    in_pieces = (_pieces(needed, length, size) for size in (16, 8, 4))
    if (loads := _one_load(needed, length) or next(filter(None, in_pieces), None)) is None:
        return None

    exact = _denominator(weights)
    denominator = exact or _LARGEST_DENOMINATOR << LOW_BITS
    whole = np.round(flat(by_vector(weights.repeat(channels, 0))) * denominator)
    tables = ColumnTables(
        flat(loads.starts).astype(np.uint32),
        None if loads.words is None else flat(loads.words),
        (flat(loads.places) | 0x8000).astype("<u2").view(np.uint8),  # Byte 0x80 selects a zero.
        np.stack([whole] if exact else np.divmod(whole, 1 << LOW_BITS), 2).astype(np.int16),
    )
    return tables, denominator


def band_tables(
    stencil: Stencil, height: int, multiple: int, denominator: int
) -> BandTables[np.ndarray]:
    """Bands of `height` lines. Each reads equally many, a `multiple`, by repeating its last."""
    pixels, weights = _padded_taps(stencil, 1)
    by_band = np.split(pixels, range(height, len(pixels), height))
    lines, slots = zip(*(np.unique(band, return_inverse=True) for band in by_band), strict=True)
    most = max(map(len, lines))
    padded = [np.pad(each, (0, most + -most % multiple - len(each)), "edge") for each in lines]
    scaled = (weights / denominator).astype(np.float32)
    return BandTables(np.array(padded, np.uint32), np.concatenate(slots).astype(np.uint32), scaled)
