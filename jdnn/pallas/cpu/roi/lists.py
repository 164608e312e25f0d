"""The pixels that each bin of a box reads along one axis, merged into lists.

Neighbouring samples share pixels. A bin's sum is separable, so it costs the product of two such
lists: for g x g samples a pixel apart, (g + 1)² loads in place of 4g².
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jdnn.dtypes import accumulator_type
from jdnn.geometry.roi_bins import axis_names, neighbours
from jdnn.pallas.cpu.device import scratch
from jdnn.pallas.loops import Carry, Range, each, fold, quotient, unravel
from jdnn.typing import Index, Ref, Refs, Shaped

# A box's set, and its number in that set.
Box = tuple[Index, Index]
Step = Callable[[Array, Array, Carry], Carry]


def triple(ref: Ref, *at: Index) -> list[Array]:
    """A bin's run or its terms."""
    return [ref[*at, part] for part in range(3)]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["lengths", "pixels", "weights", "pinned"],
    meta_fields=["axis", "size"],
)
@dataclasses.dataclass(frozen=True)
class AxisLists:
    """For each bin along one axis of a box, the pixels that it reads and their weights."""

    axis: str
    size: int
    lengths: Ref
    pixels: Ref
    weights: Ref
    pinned: Array | None = None  # A pixel that takes the place of every list, with weight 1.

    @classmethod
    def scratch(
        cls, axis: str, bins: int, size: int, max_samples: int | None, dtype: DTypeLike
    ) -> "AxisLists":
        longest = size + 1 if max_samples is None else min(2 * max_samples, size + 1)
        pixels, weights = (scratch(kind, bins, longest) for kind in (jnp.uint32, dtype))
        return cls(axis, size, scratch(jnp.int32, bins), pixels, weights)

    @property
    def bins(self) -> int:
        return self.lengths.shape[0]

    def fill(self, bins: Refs, box: Box, numbers: Range) -> None:
        """Lists some of a box's bins."""
        runs, terms = bins[f"runs_{self.axis}"], bins[f"terms_{self.axis}"]

        @each(*numbers)
        def list_bin(bin_: Index) -> None:
            run, scales = triple(runs, *box, bin_), triple(terms, *box, bin_)

            def merge(t: Index, last: tuple[Array, ...]) -> tuple[Array, ...]:
                slot, last_low, last_lower, last_upper = last
                (low, lower), (high, upper) = neighbours(run, scales, t, self.size)
                gap = jnp.minimum(low - last_low, 2)
                lower += jnp.where(gap == 0, last_lower, jnp.where(gap == 1, last_upper, 0))
                upper += jnp.where(gap == 0, last_upper, 0)
                slot += gap
                for at, pixel, weight in ((slot, low, lower), (slot + 1, high, upper)):
                    self.pixels[bin_, at] = pixel.astype(jnp.uint32)
                    self.weights[bin_, at] = weight
                return slot, low, lower, upper

            none, zero = jnp.int32(-2), jnp.zeros((), self.weights.dtype)
            start: tuple[Array, ...] = none, none, zero, zero
            slot, *_ = fold(run[2].astype(jnp.int32), merge, start)
            self.lengths[bin_] = slot + 2

    def fold(self, bin_: Index, step: Step[Carry], carry: Carry) -> Carry:
        """Folds `step(pixel, weight, carry)` over a bin's list."""
        if self.pinned is not None:
            return step(self.pinned.astype(jnp.uint32), jnp.ones((), self.weights.dtype), carry)

        def entry(at: Index, carry: Carry) -> Carry:
            return step(self.pixels[bin_, at], self.weights[bin_, at], carry)

        return fold(self.lengths[bin_], entry, carry)

    def scale(self, bins: Refs, box: Box, bin_: Index) -> Array:
        return bins[f"terms_{self.axis}"][*box, bin_, 0]

    def pin(self, axis: str, pixel: Array) -> "AxisLists":
        return dataclasses.replace(self, pinned=pixel) if axis == self.axis else self


class VolumeRows(NamedTuple):
    """`AxisLists` for the rows of a volume's bins. Each is a product, and is never stored."""

    deep: AxisLists
    down: AxisLists

    def fill(self, bins: Refs, box: Box, rows: Range) -> None:
        self.deep.fill(bins, box, covering(rows, self.down.bins))
        self.down.fill(bins, box, (self.down.bins, 0))

    def fold(self, row: Index, step: Step[Carry], carry: Carry) -> Carry:
        k, i = unravel(row, (self.deep.bins, self.down.bins))

        def one_slice(z: Array, weight_z: Array, carry: Carry) -> Carry:
            def one_row(y: Array, weight_y: Array, carry: Carry) -> Carry:
                return step(z * self.down.size + y, weight_z * weight_y, carry)

            return self.down.fold(i, one_row, carry)

        return self.deep.fold(k, one_slice, carry)

    def scale(self, bins: Refs, box: Box, row: Index) -> Array:
        k, i = unravel(row, (self.deep.bins, self.down.bins))
        return self.deep.scale(bins, box, k) * self.down.scale(bins, box, i)

    def pin(self, axis: str, pixel: Array) -> "VolumeRows":
        return VolumeRows(self.deep.pin(axis, pixel), self.down.pin(axis, pixel))


class Lists(NamedTuple):
    """A box's lists: of rows for each row of its bins, and of columns for each column."""

    down: AxisLists | VolumeRows
    across: AxisLists

    @classmethod
    def scratch(cls, x: Shaped, out: Shaped, max_samples: int | None) -> "Lists":
        axes = zip(axis_names(len(x.shape) - 4), out.shape[3:-1], x.shape[3:-1], strict=True)
        *outer, across = (AxisLists.scratch(*a, max_samples, accumulator_type(x)) for a in axes)
        return cls(outer[0] if len(outer) == 1 else VolumeRows(*outer), across)

    def fill(self, bins: Refs, box: Box, rows: Range, columns: Range | None = None) -> None:
        """Lists these rows and columns of a box's bins. None stands for all the columns."""
        self.down.fill(bins, box, rows)
        self.across.fill(bins, box, columns or (self.across.bins, 0))

    def pin(self, axis: str, pixel: Array) -> "Lists":
        """The same lists, but along this axis every bin reads only this pixel."""
        return Lists(self.down.pin(axis, pixel), self.across.pin(axis, pixel))


def each_entry(
    lists: AxisLists | VolumeRows, bin_: Index
) -> Callable[[Callable[[Array, Array], None]], None]:
    """Runs the decorated function on each pixel and weight in a bin's list."""
    return lambda body: lists.fold(bin_, lambda pixel, weight, _: body(pixel, weight), None)


def covering(parts: Range, per_whole: int) -> Range:
    """The wholes in which these parts lie."""
    first = quotient(parts[1], per_whole)
    return quotient(parts[1] + parts[0] - 1, per_whole) + 1 - first, first
