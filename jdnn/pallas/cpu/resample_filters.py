"""Three ways to resample a segment of one line along its length.

A line is the last spatial axis and a block of channels, laid flat.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jdnn.geometry.stencil import Stencil
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.micro.epilogue import Store
from jdnn.pallas.cpu.micro.streams import streamed
from jdnn.pallas.llvm import intrinsics
from jdnn.pallas.loops import Carry, cover, each, fold, lanes_at, shifted
from jdnn.typing import Index, Lanes, Ref

_UNROLL = 4
_LARGEST_WINDOW_BYTES = 256


def tap_lists(stencil: Stencil, dtype: np.dtype) -> list[np.ndarray]:
    """The tables that `fold_taps` reads."""
    return [stencil.counts, stencil.pixels, stencil.weights.astype(dtype)]


def fold_taps(
    stencil: Stencil,
    tables: Sequence[Ref],
    target: Index,
    step: Callable[[Array, Array, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Folds `step(pixel, weight, carry)` over one target's taps."""
    counts, pixels, weights = tables
    count = pixels.shape[1] if stencil.is_full else counts[target]
    return fold(count, lambda t, c: step(pixels[target, t], weights[target, t], c), carry, 2)


@dataclasses.dataclass(frozen=True)
class LineFilter:
    """Cuts a line into segments of `length` targets. The last is moved back to end with the line.

    `apply(tables, segment, source, skipped, store)` reads a source line that lacks its first
    `skipped` pixels, and stores vectors of `dtype` at their lanes within the segment.
    """

    cpu: Cpu
    stencil: Stencil
    channels: int
    length: int
    dtype: np.dtype
    sums: np.dtype
    is_staged: bool  # Whether the source is scratch, and not x.

    # Whether the source must be scratch of `dtype`, with `padding` after the segment's pixels.
    needs_staging: ClassVar[bool] = False

    @functools.cached_property
    def targets(self) -> np.ndarray:
        """[segments, length]."""
        firsts = np.arange(0, self.stencil.targets, self.length)
        return np.minimum(firsts, self.stencil.targets - self.length)[:, None] + range(self.length)

    @functools.cached_property
    def span(self) -> int:
        """The source pixels that hold any segment's taps."""
        band = self.stencil.band
        return int(np.ptp(band.first[self.targets], axis=1).max()) + band.width

    @property
    def starts(self) -> np.ndarray:
        """Where each segment's span starts."""
        first = self.stencil.band.first[self.targets].min(1)
        return np.minimum(first, self.stencil.sources - self.span)

    def first_target(self, segment: Index) -> Array:
        return jnp.minimum(segment * self.length, self.stencil.targets - self.length)

    @property
    def padding(self) -> int:
        return 0

    @property
    def is_possible(self) -> bool:
        return True

    @property
    def cost(self) -> float:
        """Rough cycles for each target."""
        raise NotImplementedError

    @property
    def tables(self) -> list[np.ndarray]:
        raise NotImplementedError

    def apply(
        self, tables: Sequence[Ref], segment: Index, source: Ref, skipped: Index, store: Store
    ) -> None:
        raise NotImplementedError


class ChannelFilter(LineFilter):
    """Lanes along the channels. One pixel's sums stay in up to 8 registers while its taps pass."""

    @property
    def cost(self) -> float:
        vectors = pl.cdiv(self.channels, self.cpu.lanes(self.dtype))
        return 2 + vectors + float(self.stencil.counts.mean()) * (2 + vectors / 2)

    @property
    def tables(self) -> list[np.ndarray]:
        return tap_lists(self.stencil, self.sums)

    def apply(
        self, tables: Sequence[Ref], segment: Index, source: Ref, skipped: Index, store: Store
    ) -> None:
        first, lanes = self.first_target(segment), self.cpu.lanes(self.sums)
        before = jnp.asarray(skipped).astype(jnp.uint32)
        # A prefetch is wasted on pixels that are skipped, and repeated on ones under a vector.
        is_dense = self.stencil.counts.sum() >= self.stencil.sources
        streams = is_dense and self.channels >= lanes and not self.is_staged

        def value(target: Index, channels: Lanes) -> Array:
            def read(pixel: Array) -> Array:
                start = (pixel - before) * self.channels + jnp.uint32(channels.start)
                at = lanes_at(start, channels.size)
                return (streamed(source, at) if streams else source[at]).astype(self.dtype)

            def add(pixel: Array, weight: Array, total: Array) -> Array:
                return total + read(pixel) * weight

            if self.stencil.copies:
                return read(tables[1][target, 0])
            return fold_taps(self.stencil, tables, target, add, jnp.zeros(channels.size, self.sums))

        @each(self.length)
        def one_pixel(k: Index) -> None:
            @cover(self.channels, self.cpu.vector_block(self.sums), lanes)
            def one_block(channels: Lanes) -> None:
                store(shifted(channels, k * self.channels), value(first + k, channels))


class _PixelFilter(LineFilter):
    """Lanes along the flat line, so that a vector is full however few the channels are.

    A vector's taps are consecutive pixels, so one vector of indices serves them all, moved by a
    pixel each time. Each has a vector of weights.
    """

    @property
    def lanes(self) -> int:
        return min(self.cpu.lanes(self.dtype), self.length * self.channels)

    @functools.cached_property
    def _elements(self) -> tuple[np.ndarray, np.ndarray]:
        """Each lane's target, and the element of its first tap: [segments, vectors, lanes]."""
        size = self.length * self.channels
        starts = np.minimum(np.arange(0, size, self.lanes), size - self.lanes)
        pixel, channel = np.divmod(starts[:, None] + range(self.lanes), self.channels)
        targets = self.targets[:, pixel]
        return targets, self.stencil.band.first[targets] * self.channels + channel

    @property
    def is_possible(self) -> bool:
        """The tables repeat every weight for each channel."""
        return self.channels < self.cpu.lanes(self.dtype)

    @property
    def _weights(self) -> np.ndarray:
        return self.stencil.band.weights.astype(self.sums)[self._elements[0]].swapaxes(-1, -2)

    def _sum_taps(
        self,
        weights: Ref,
        segment: Index,
        store: Store,
        reader: Callable[[Index], Callable[[Index], Array]],
    ) -> None:
        """`reader(vector)(t)` reads tap t for each lane of one vector."""
        band, size = self.stencil.band, self.length * self.channels

        @each(weights.shape[1])
        def one_vector(vector: Index) -> None:
            read = reader(vector)

            def add(t: Index, total: Array) -> Array:
                weight = weights[segment, vector, t]
                added = total + read(t) * weight
                return added if band.weights.all() else jnp.where(weight == 0, total, added)

            zeros = jnp.zeros(self.lanes, self.sums)
            total = read(0) if self.stencil.copies else fold(band.width, add, zeros, _UNROLL)
            store(lanes_at(jnp.minimum(vector * self.lanes, size - self.lanes), self.lanes), total)


class PermuteFilter(_PixelFilter):
    """Loads the few registers that hold a tap of every lane, and permutes them."""

    needs_staging = True

    @functools.cached_property
    def padding(self) -> int:
        """The length of the window that is loaded."""
        needed = int(np.ptp(self._elements[1], axis=-1).max()) + 1
        return max(pl.next_power_of_2(needed), self.cpu.lanes(self.dtype))

    @property
    def is_possible(self) -> bool:
        return super().is_possible and self.padding * self.dtype.itemsize <= _LARGEST_WINDOW_BYTES

    @property
    def cost(self) -> float:
        registers = self.padding / self.cpu.lanes(self.dtype)
        return (3 + self.stencil.band.width * (1 + 1.5 * registers)) * self.channels / self.lanes

    @property
    def tables(self) -> list[np.ndarray]:
        elements = self._elements[1] - self.starts[:, None, None] * self.channels
        windows = elements.min(-1)
        indices = (elements - windows[..., None]).astype(np.uint32)
        return [windows.astype(np.uint32), indices, self._weights]

    def apply(
        self, tables: Sequence[Ref], segment: Index, source: Ref, skipped: Index, store: Store
    ) -> None:
        windows, indices, weights = tables

        def reader(vector: Index) -> Callable[[Index], Array]:
            start, places = windows[segment, vector], indices[segment, vector]
            return lambda t: intrinsics.permute(
                source[lanes_at(start + jnp.uint32(t * self.channels), self.padding)], places
            )

        self._sum_taps(weights, segment, store, reader)


class GatherFilter(_PixelFilter):
    """Gathers each tap, where they lie too far apart for a permute."""

    @property
    def cost(self) -> float:
        per_lane = 0.75 if self.cpu.target.gathers else 1.5
        return self.channels * (3 / self.lanes + self.stencil.band.width * per_lane)

    @property
    def tables(self) -> list[np.ndarray]:
        return [self._elements[1].astype(np.uint32), self._weights]

    def apply(
        self, tables: Sequence[Ref], segment: Index, source: Ref, skipped: Index, store: Store
    ) -> None:
        elements, weights = tables

        def reader(vector: Index) -> Callable[[Index], Array]:
            first = elements[segment, vector] - jnp.uint32(skipped * self.channels)
            return lambda t: source[first + jnp.uint32(t * self.channels)].astype(self.dtype)

        self._sum_taps(weights, segment, store, reader)
