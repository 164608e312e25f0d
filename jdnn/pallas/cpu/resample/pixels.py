"""Line filters for few channels, with lanes along the pixels."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.resample.filters import LineFilter
from jdnn.pallas.cpu.tiles.write import Store
from jdnn.pallas.cpu.tuning import resample as tuning
from jdnn.pallas.llvm import intrinsics
from jdnn.pallas.loops import each, fold, lanes_at
from jdnn.typing import Index, Ref

# A permute takes an instruction or two for each register of its window, so this bounds the code.
_LARGEST_WINDOW_BYTES = 256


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
    def fits(self) -> bool:
        """The tables repeat every weight for each channel."""
        return self.channels < self.cpu.lanes(self.dtype)

    def _cost(self, tap: float) -> float:
        """The cycles for each target, from those for one `tap` of a vector."""
        return (tuning.VECTOR_CYCLES + self.stencil.band.width * tap) * self.channels / self.lanes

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
            total = (
                read(0)
                if self.stencil.copies
                else fold(band.width, add, zeros, tuning.UNROLLED_TAPS)
            )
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
    def fits(self) -> bool:
        return super().fits and self.padding * self.dtype.itemsize <= _LARGEST_WINDOW_BYTES

    @property
    def cost(self) -> float:
        return self._cost(1 + tuning.PERMUTE_CYCLES * self.padding / self.cpu.lanes(self.dtype))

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
        """A gather instruction takes half as long as a load for each lane."""
        return self._cost(self.lanes * tuning.LANE_CYCLES / (1 + self.cpu.target.gathers))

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
