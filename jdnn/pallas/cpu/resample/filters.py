"""Resamples a segment of one line along its length. `pixels` has two more ways to.

A line is the last spatial axis and a block of channels, laid flat.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jdnn.geometry.stencil import Stencil
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.tiles.streams import streamed
from jdnn.pallas.cpu.tiles.write import Store
from jdnn.pallas.cpu.tuning import resample as tuning
from jdnn.pallas.loops import Carry, cdiv, cover, each, fold, lanes_at, shifted
from jdnn.typing import Index, Lanes, Ref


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
    def fits(self) -> bool:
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
        vectors = cdiv(self.channels, self.cpu.lanes(self.dtype))
        tap = tuning.PIXEL_CYCLES + vectors * tuning.LOAD_CYCLES
        return tuning.PIXEL_CYCLES + vectors + float(self.stencil.counts.mean()) * tap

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
