"""How the XLA forms visit every sample of every bin (see `xla.roi`)."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.roi_bins import along_axis, bilinear, down_and_across, neighbours
from jdnn.geometry.taps import Tap

Carry = TypeVar("Carry")


class Pace(NamedTuple):
    """How much is done at once. A CPU stays in its cache, and the others pay for every step."""

    unrolled: int  # Up to so many samples to a bin need no loop.
    chunk: int  # The most samples to a step of the ragged loop. float32 must count twice as many.
    search: str  # The method of `searchsorted`.


CPU_PACE, ACCELERATOR_PACE = Pace(1, 2**14, "scan"), Pace(16, 2**22, "scan_unrolled")


class BinSamples(NamedTuple):
    """Samples of some bins, by their steps along each run. Columns broadcast to channels."""

    bins: Array | slice
    steps: Sequence[Array]
    live: Array


def _unravel(index: Array, counts: Sequence[Array | int]) -> list[Array]:
    digits = [index]
    for count in counts[:0:-1]:
        digits[:1] = jnp.divmod(digits[0], count)
    return digits


class Bins:
    """The runs of one set of boxes, spread out to a row per bin.

    They read x as [pixels, C]. A box's image starts at its `origin` there, and has its `sizes`.
    """

    def __init__(
        self,
        origin: Array,
        sizes: Array,
        runs: Sequence[Array],
        channels: int,
        max_samples: int | None,
        pace: Pace,
    ):
        self.shape, self.max_samples = (*origin.shape, *(r.shape[1] for r in runs)), max_samples
        self.origin, *self.sizes = (
            jnp.repeat(v, math.prod(self.shape[1:]))[:, None] for v in (origin, *sizes.T)
        )
        self.runs, self.channels, self.pace = self.spread(runs), channels, pace
        self.counts = [run[2].astype(jnp.int32) for run in self.runs]

    def spread(self, triples: Sequence[Array]) -> list[Array]:
        """Each axis's [R, P, 3] to [3, bins, 1]."""
        apart = (along_axis(values, k, len(triples), 1) for k, values in enumerate(triples))
        return [jnp.broadcast_to(v, (*self.shape, 3)).reshape(-1, 3).T[..., None] for v in apart]

    def interpolate(self, x: Array, terms: Sequence[Array], samples: BinSamples) -> Array:
        return bilinear(functools.partial(self.read, x, samples), *self._taps(terms, samples))

    def scatter(
        self, total: Array, terms: Sequence[Array], samples: BinSamples, out: Array
    ) -> Array:
        """Adds the transpose of `interpolate`. JAX's own would fill a new map for every tap."""
        for (row, down), (column, across) in itertools.product(*self._taps(terms, samples)):
            index = self._index(total, samples, row, column)
            total = total.at[index].add(out.astype(total.dtype) * (down * across), mode="drop")
        return total

    def read(self, x: Array, samples: BinSamples, row: Array, column: Array) -> Array:
        pixels = x.at[self._index(x, samples, row, column)].get(mode="fill", fill_value=0)
        return pixels.astype(accumulator_type(x))

    def _taps(self, terms: Sequence[Array], samples: BinSamples) -> list[Sequence[Tap]]:
        runs, terms = ([v[:, samples.bins] for v in each] for each in (self.runs, terms))
        sizes = [size[samples.bins] for size in self.sizes]
        return down_and_across(list(map(neighbours, runs, terms, samples.steps, sizes)), sizes)

    def _index(self, x: Array, samples: BinSamples, row: Array, column: Array) -> Array:
        index = self.origin[samples.bins] + row * self.sizes[-1][samples.bins] + column
        return jnp.where(samples.live, index, x.shape[0])[:, 0]

    def fold(self, step: Callable[[Carry, BinSamples], Carry], total: Carry) -> Carry:
        """Passes every sample to `step`, many at a time."""
        max_samples = self.max_samples
        if max_samples is None:
            return self._fold_ragged(step, total)

        def one_from_each_bin(index: Array, total: Carry) -> Carry:
            steps = _unravel(index.astype(jnp.int32), [max_samples] * len(self.runs))
            live = functools.reduce(jnp.logical_and, map(jnp.less, steps, self.counts))
            return step(total, BinSamples(slice(None), steps, live))

        count = max_samples ** len(self.runs)
        return lax.fori_loop(0, count, one_from_each_bin, total, unroll=count <= self.pace.unrolled)

    def _chunk(self, bins: int) -> int:
        """A sample's taps take about 16 words, and a long chunk's no more than the result."""
        affordable = max(bins * self.channels // 16, CPU_PACE.chunk)
        return min(max(4 * bins, 1024), affordable, self.pace.chunk)

    def _fold_ragged(self, step: Callable[[Carry, BinSamples], Carry], total: Carry) -> Carry:
        """Walks the list of all bins' samples in even chunks, so a large box slows no other."""
        counts = functools.reduce(jnp.multiply, self.counts)[:, 0]
        bin_count = counts.shape[0]
        chunk = self._chunk(bin_count) if isinstance(bin_count, int) else CPU_PACE.chunk
        counts = jnp.pad(counts, (0, chunk + 1))

        def one_chunk(state: tuple[Array, Array, Carry]) -> tuple[Array, Array, Carry]:
            first, done, total = state
            left = jnp.minimum(
                lax.dynamic_slice(counts, [first], [chunk]).at[0].add(-done), chunk + 1
            )
            # The running sum could overflow an int32. As a float it is exact as far as it matters.
            ends = jnp.cumsum(left.astype(jnp.float32))
            ends = jnp.minimum(ends, 2 * chunk + 2).astype(jnp.int32)
            # The slot after the chunk's last is where the next chunk starts.
            slots = jnp.arange(chunk + 1, dtype=jnp.int32)
            ahead = jnp.searchsorted(ends, slots, side="right", method=self.pace.search)
            ahead = ahead.astype(jnp.int32)
            live = ahead < chunk
            starts = (ends - left).at[0].add(-done)
            index = jnp.where(live, slots - starts.at[ahead].get(mode="clip"), 0)
            bins = jnp.minimum(first + ahead, bin_count - 1)[:-1]
            steps = _unravel(index[:-1, None], [jnp.maximum(n[bins], 1) for n in self.counts])
            return (
                first + ahead[-1],
                index[-1],
                step(total, BinSamples(bins, steps, live[:-1, None])),
            )

        zero = jnp.zeros_like(counts, shape=())
        return lax.while_loop(lambda state: state[0] < bin_count, one_chunk, (zero, zero, total))[2]
