"""Which pixels lie under each window of a pool, and what a mean divides by."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.geometry.window import extent
from jdnn.typing import Index, Shape

# The place of a maximum whose window holds no pixel. It is -1 in any signed type, and as it is
# the largest unsigned number, every pixel comes before it.
NOWHERE = np.uint32(2**32 - 1)
# A volume is pooled in two passes if that saves more loads than this for each pixel.
_COST_OF_A_PASS = 12


def lowest(dtype: np.dtype) -> np.number:
    """What a maximum starts from, and so what padding holds."""
    return dtype.type(np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf)


def _steps_to(distance: Array, step: int) -> Array:
    """How many steps it takes to cover a distance, or 0 if that is negative."""
    return lax.div(jnp.maximum(distance + (step - 1), 0), np.int32(step))


class PoolAxis(NamedTuple):
    """Tap k of window j is at pixel j·stride + k·dilation - low, of so many, `size`.

    Attributes:
      counted: The range of positions that count towards a mean's divisor. A sum has None.
    """

    size: int
    windows: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    low: int = 0
    counted: tuple[int, int] | None = None

    @property
    def extent(self) -> int:
        return extent(self.taps, self.dilation)

    @property
    def stop(self) -> int:
        """The position after the last window's last tap."""
        return (self.windows - 1) * self.stride + self.extent - self.low

    @property
    def padding(self) -> tuple[int, int]:
        return self.low, max(self.stop - self.size, 0)

    @property
    def overlap(self) -> int:
        """The most windows that span one pixel."""
        return min(-(-self.extent // self.stride), self.windows)

    def pixels_under(self, window: Array) -> tuple[Index, Array]:
        """How many of a window's taps are inside the map, and the first one's pixel."""
        start = window * self.stride - self.low
        if not any(self.padding):
            return self.taps, start
        skipped = _steps_to(-start, self.dilation)
        reached = jnp.minimum(_steps_to(self.size - start, self.dilation), self.taps)
        return jnp.maximum(reached - skipped, 0), start + skipped * self.dilation

    def windows_over(self, pixel: Array) -> tuple[Index, Array]:
        """How many windows span a pixel, and the first. If dilated, they may have no tap on it."""
        first = _steps_to(pixel + (self.low - self.extent + 1), self.stride)
        if self.extent == self.stride and self.stop >= self.size:
            return 1, first
        begun = jnp.minimum(_steps_to(pixel + (self.low + 1), self.stride), self.windows)
        return jnp.maximum(begun - first, 0), first

    def divisor(self, window: Array) -> Index:
        """A window that counts no position sums to 0, and is divided by 1."""
        if self.counted is None:
            return 1
        first, stop = self.counted
        if first <= -self.low and self.stop <= stop:
            return self.taps
        start = window * self.stride - self.low
        return jnp.maximum(jnp.minimum(start + self.taps, stop) - jnp.maximum(start, first), 1)


@dataclasses.dataclass(frozen=True)
class Pooling:
    """All that is static in a pool. A pixel's number counts through its image, row by row."""

    axes: tuple[PoolAxis, ...]

    @property
    def sizes(self) -> Shape:
        return tuple(axis.size for axis in self.axes)

    @property
    def windows(self) -> Shape:
        return tuple(axis.windows for axis in self.axes)

    @property
    def in_3d(self) -> "Pooling":
        return Pooling((*[PoolAxis(1, 1)] * (3 - len(self.axes)), *self.axes))

    @property
    def argmax_type(self) -> np.dtype:
        """A gradient keeps the places of the maxima, so they are as narrow as the map allows."""
        return np.dtype(np.int16 if math.prod(self.sizes) <= 2**15 else np.int32)

    def split(self, first: int) -> tuple["Pooling", "Pooling"]:
        """Two pools in a row that equal this: of the axes from `first` on, and then the others.

        In that order, the first of several maxima stays the first.
        """
        outer, inner = self.axes[:first], self.axes[first:]
        before = (PoolAxis(axis.size, axis.size) for axis in outer)
        after = (PoolAxis(axis.windows, axis.windows) for axis in inner)
        return Pooling((*before, *inner)), Pooling((*outer, *after))

    @property
    def passes(self) -> tuple["Pooling", ...]:
        """A kernel takes the last axis apart from the others. A deep window needs one more cut."""
        depth, rows, _ = (axis.overlap for axis in self.in_3d.axes)
        return self.split(1) if depth * rows - depth - rows > _COST_OF_A_PASS else (self,)
