"""How the XLA forms visit every sample of every bin (see `xla.roi`)."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.roi_bins import bilinear, neighbours

# Samples to a step of the ragged loop. Its square must fit in 32 bits.
_CHUNK = 16384

Carry = TypeVar("Carry")


class Samples(NamedTuple):
    """Samples (t, s) of some bins, as columns that broadcast against channels."""

    bins: Array | slice
    t: Array
    s: Array
    live: Array


class Bins:
    """The runs of one set of boxes, spread out to a row per bin.

    They read x as [pixels, C]. A box's image starts at its `origin` there, and has its `sizes`.
    """

    def __init__(
        self, origin: Array, sizes: Array, runs_y: Array, runs_x: Array, max_samples: int | None
    ):
        self.shape, self.max_samples = (*runs_y.shape[:2], runs_x.shape[1]), max_samples
        self.origin, self.height, self.width = (
            jnp.repeat(v, self.shape[1] * self.shape[2])[:, None] for v in (origin, *sizes.T)
        )
        self.runs_y, self.runs_x = self.spread(runs_y, 2), self.spread(runs_x, 1)
        self.count_y, self.count_x = (r[2].astype(jnp.int32) for r in (self.runs_y, self.runs_x))

    def spread(self, triples: Array, along: int) -> Array:
        """[R, P, 3] to [3, bins, 1]."""
        spread = jnp.broadcast_to(jnp.expand_dims(triples, along), (*self.shape, 3))
        return spread.reshape(-1, 3).T[..., None]

    def interpolate(self, x: Array, terms_y: Array, terms_x: Array, samples: Samples) -> Array:
        bins, t, s, _ = samples
        down = neighbours(self.runs_y[:, bins], terms_y, t, self.height[bins])
        across = neighbours(self.runs_x[:, bins], terms_x, s, self.width[bins])
        return bilinear(functools.partial(self.read, x, samples), down, across)

    def read(self, x: Array, samples: Samples, row: Array, column: Array) -> Array:
        index = self.origin[samples.bins] + row * self.width[samples.bins] + column
        index = jnp.where(samples.live, index, x.shape[0])
        pixels = x.at[index[:, 0]].get(mode="fill", fill_value=0)
        return pixels.astype(accumulator_type(x))

    def fold(self, step: Callable[[Carry, Samples], Carry], total: Carry) -> Carry:
        """Passes every sample to `step`, many at a time."""
        max_samples = self.max_samples
        if max_samples is None:
            return self._fold_ragged(step, total)

        def one_from_each_bin(index: Array, total: Carry) -> Carry:
            t, s = jnp.divmod(index.astype(jnp.int32), max_samples)
            return step(total, Samples(slice(None), t, s, (t < self.count_y) & (s < self.count_x)))

        return lax.fori_loop(0, max_samples**2, one_from_each_bin, total)

    def _fold_ragged(self, step: Callable[[Carry, Samples], Carry], total: Carry) -> Carry:
        """Walks the list of all bins' samples in even chunks, so a large box slows no other."""
        counts = (self.count_y * self.count_x)[:, 0]
        bin_count = counts.shape[0]
        chunk = min(max(4 * bin_count, 1024), _CHUNK) if isinstance(bin_count, int) else _CHUNK
        counts = jnp.pad(counts, (0, chunk + 1))

        def one_chunk(state: tuple[Array, Array, Carry]) -> tuple[Array, Array, Carry]:
            first, done, total = state
            # Counts are capped to keep their running sum in 32 bits.
            left = jnp.minimum(
                lax.dynamic_slice(counts, [first], [chunk]).at[0].add(-done), chunk + 1
            )
            ends = jnp.cumsum(left, dtype=jnp.int32)
            # The slot after the chunk's last is where the next chunk starts.
            slots = jnp.arange(chunk + 1, dtype=jnp.int32)
            ahead = jnp.searchsorted(ends, slots, side="right").astype(jnp.int32)
            live = ahead < chunk
            starts = (ends - left).at[0].add(-done)
            index = jnp.where(live, slots - starts.at[ahead].get(mode="clip"), 0)
            bins = jnp.minimum(first + ahead, bin_count - 1)[:-1]
            t, s = jnp.divmod(index[:-1, None], jnp.maximum(self.count_x[bins], 1))
            return first + ahead[-1], index[-1], step(total, Samples(bins, t, s, live[:-1, None]))

        zero = jnp.zeros_like(counts, shape=())
        return lax.while_loop(lambda state: state[0] < bin_count, one_chunk, (zero, zero, total))[2]
