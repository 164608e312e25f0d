"""The pixels that each bin of a box reads along one axis, merged into lists.

Neighbouring samples share pixels. A bin's sum is separable, so it costs the product of two such
lists: for g x g samples a pixel apart, (g + 1)² loads in place of 4g².
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jdnn.dtypes import accumulator_type
from jdnn.geometry.roi_bins import neighbours
from jdnn.pallas.cpu.device import scratch
from jdnn.pallas.cpu.roi_tiles import Range
from jdnn.pallas.loops import Carry, each, fold
from jdnn.typing import Index, Ref, Refs, Shape, Shaped

# A box's set, and its number in that set.
Box = tuple[Index, Index]


def triple(ref: Ref, *at: Index) -> list[Array]:
    """A bin's run or its terms."""
    return [ref[*at, part] for part in range(3)]


def runs_of(bins: Refs, box: Box, i: Index, j: Index) -> list[list[Array]]:
    return [triple(bins["runs_y"], *box, i), triple(bins["runs_x"], *box, j)]


class Lists(NamedTuple):
    """For each bin along one axis of a box, the pixels that it reads and their weights."""

    lengths: Ref
    pixels: Ref
    weights: Ref

    @classmethod
    def scratch(cls, bins: int, size: int, max_samples: int | None, dtype: DTypeLike) -> "Lists":
        longest = size + 1 if max_samples is None else min(2 * max_samples, size + 1)
        entries = (scratch(kind, bins, longest) for kind in (jnp.uint32, dtype))
        return cls(scratch(jnp.int32, bins), *entries)

    def fill(self, bins: Refs, axis: str, box: Box, size: int, numbers: Range) -> None:
        """Lists some of a box's bins along "y" or "x"."""
        runs, terms = bins[f"runs_{axis}"], bins[f"terms_{axis}"]

        @each(*numbers)
        def list_bin(bin_: Index) -> None:
            run, scales = triple(runs, *box, bin_), triple(terms, *box, bin_)

            def merge(t: Index, last: tuple[Array, ...]) -> tuple[Array, ...]:
                slot, last_low, last_lower, last_upper = last
                (low, lower), (high, upper) = neighbours(run, scales, t, size)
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

    def fold(
        self, bin_: Index, step: Callable[[Array, Array, Carry], Carry], carry: Carry
    ) -> Carry:
        """Folds `step(pixel, weight, carry)` over a bin's list."""

        def entry(at: Index, carry: Carry) -> Carry:
            return step(self.pixels[bin_, at], self.weights[bin_, at], carry)

        return fold(self.lengths[bin_], entry, carry)

    def each(self, bin_: Index) -> Callable[[Callable[[Array, Array], None]], None]:
        return lambda body: self.fold(bin_, lambda pixel, weight, _: body(pixel, weight), None)


def lists_scratch(x: Shaped, out: Shaped, max_samples: int | None) -> list[Lists]:
    """Room for a box's lists down and across."""
    axes = zip(out.shape[3:5], x.shape[3:5], strict=True)
    return [Lists.scratch(*axis, max_samples, accumulator_type(x)) for axis in axes]


def fill_lists(lists: Sequence[Lists], bins: Refs, box: Box, sizes: Shape, rows: Range) -> None:
    """Lists these rows of a box's bins and all of its columns, for a kernel that has lists."""
    if lists:
        lists[0].fill(bins, "y", box, sizes[0], rows)
        lists[1].fill(bins, "x", box, sizes[1], (lists[1].lengths.shape[0], 0))
