"""Sorts samples by the band of x's rows that they touch, so that a band visits only its own.

The sort is stable, so a pixel's terms are added in the same order however many bands there are.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.device import scratch
from jdnn.pallas.cpu.gather.taps import Gather, Samples, Vector, numbers, window
from jdnn.pallas.loops import cdiv, chunk, each, fold, lanes_at, quotient, unsigned
from jdnn.typing import Arrays, GridPoint, Index, Ref, Refs, Result

# Vectors of samples that are sorted together. That leaves several for each of 128 bands, and
# numbers within them fit in 16 bits.
_CHUNK = 512


@dataclasses.dataclass(frozen=True)
class Bands:
    """Cuts x's rows into `count` bands of one height. The last takes the remainder too."""

    call: Gather
    count: int

    @property
    def height(self) -> int:
        return self.call.pixels // self.count

    @property
    def tallest(self) -> int:
        return self.height + self.call.pixels % self.count

    def rows(self, band: Index) -> tuple[Array, Index]:
        """Their count and the first."""
        count = jnp.where(band == self.count - 1, self.tallest, self.height)
        return count.astype(jnp.int32), band * self.height

    def sort(self) -> Arrays:
        """The lists that `each_vector` reads. One band needs none."""
        return _sort(self.call, self.count, self.height) if self.count > 1 else {}

    def each_vector(
        self, lists: Refs, image: Index, group: Index, band: Index
    ) -> Callable[[Callable[[Vector], None]], None]:
        """Runs the decorated function on a band's samples, in order."""
        call = self.call
        lanes, size = call.lanes, call.points * call.positions
        if not lists:
            return lambda body: each(cdiv(size, lanes))(
                lambda k: body(call.vector_in_group(group, k))
            )

        def run(body: Callable[[Vector], None]) -> None:
            @each(lists["order"].shape[2])
            def one_chunk(number: Index) -> None:
                first, end = (lists["offsets"][image, group, number, band + k] for k in range(2))

                @each(quotient(end - first + lanes - 1, lanes))
                def one_vector(k: Index) -> None:
                    start = first + k * lanes
                    entries = lists["order"][image, group, number, lanes_at(start, lanes)]
                    counted = unsigned(entries) + unsigned(number * _CHUNK * lanes)
                    body(
                        Vector(call.in_group(group, counted), (jnp.minimum(end - start, lanes), 0))
                    )

        return run


def _sort(call: Gather, bands: int, height: int) -> Arrays:
    """A grid point owns a chunk of one group's samples. It appends each to its band's list.

    Bands are no lower than a sample's reach, so it is in two lists at most. For each image, group
    and chunk, "order" has the lists end to end, and "offsets" says where each starts.
    """
    lanes, size = call.lanes, call.points * call.positions
    vectors = cdiv(size, lanes)
    capacity = min(_CHUNK, vectors) * lanes

    def band_of(row: Array) -> Array:
        return jnp.minimum(lax.div(row, jnp.uint32(height)), bands - 1)

    def sort_samples(
        ids: GridPoint, samples: Samples, results: Refs, lists: Ref, counts: Ref, ends: Ref
    ) -> None:
        image, number, group = ids
        counts[...] = jnp.zeros(counts.shape, jnp.uint32)

        def append(band: Array, entries: Array) -> None:
            count = counts[band]
            lists[band, lanes_at(count, entries.size)] = entries.astype(jnp.uint16).ravel()
            counts[band] = count + entries.size

        @each(*chunk(number, _CHUNK, vectors))
        def sort_vector(index: Index) -> None:
            vector = call.vector_in_group(group, index)
            _, rows = call.taps_of(samples, image, vector.which)
            top = functools.reduce(jnp.minimum, rows)
            bottom = functools.reduce(jnp.maximum, (jnp.where(r < call.pixels, r, 0) for r in rows))
            # Samples outside the map go to one more list, which nobody reads.
            first = jnp.where(top < call.pixels, band_of(top), bands)
            last = jnp.maximum(band_of(bottom), first)
            entries = numbers(window(index, lanes, size)) - unsigned(number * capacity)

            def append_each() -> None:
                ends[0], ends[1], ends[2] = first, last, entries

                @each(*vector.live)
                def append_one(i: Index) -> None:
                    band, other, entry = ends[0, i], ends[1, i], ends[2, i]
                    append(band, entry)
                    pl.when(other != band)(lambda: append(other, entry))

            # A sample outside the map does no harm in any list.
            band = first.min()
            together = ((last == band) | (first == bands)).all() & (vector.live[0] == lanes)
            lax.cond(together, lambda: append(band, entries), append_each)

        def copy_list(band: Index, offset: Array) -> Array:
            @each(quotient(counts[band].astype(jnp.int32) + lanes - 1, lanes))
            def copy_vector(k: Index) -> None:
                target = lanes_at(offset + k * lanes, lanes)
                results["order"][image, group, number, target] = lists[
                    band, lanes_at(k * lanes, lanes)
                ]

            results["offsets"][image, group, number, band] = offset
            return offset + counts[band].astype(jnp.int32)

        results["offsets"][image, group, number, bands] = fold(bands, copy_list, jnp.int32(0))

    chunks = call.images, call.groups, cdiv(vectors, _CHUNK)
    results = {
        "order": Result((*chunks, 2 * capacity + lanes), jnp.uint16),
        "offsets": Result((*chunks, bands + 1), jnp.int32),
    }
    buffers = [
        scratch(
            jnp.uint16, bands + 1, capacity + 32
        ),  # The lists' ends fall in different cache sets.
        scratch(jnp.uint32, bands + 1),
        scratch(jnp.uint32, 3, lanes),
    ]
    grid = call.images, chunks[2], call.groups
    return call.cpu.run(sort_samples, results, grid, [call.samples], buffers)
