"""Runs: the evenly spaced samples that one bin of a box takes along one axis.

A run is (first, step, count), with step >= 0. Positions are clamped to the map: an operator
leaves out of the run any sample that its border rule rejects.

A sample is piecewise linear in its position, so three `terms` per run carry its derivatives of
every order: a scale, and the scaled displacements of `first` and of `step`, whose values are 0.

These rules take scalars or arrays, and serve the kernels and the XLA forms alike.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jdnn.pallas.taps import OUTSIDE, Tap


def neighbours(run: Any, terms: Sequence[Any], t: Any, size: int) -> tuple[Tap, Tap]:
    """The (pixel, weight) pairs on either side of sample `t`."""
    scale, shift, stretch = terms
    dtype = jnp.result_type(scale)
    position = run[0] + lax.convert_element_type(t, run[1].dtype) * run[1]
    sloped = (position >= 0) & (position < size - 1)
    position = jnp.where(sloped, position, (position > 0).astype(position.dtype) * (size - 1))
    floor = lax.floor(position)
    motion = jnp.where(sloped, shift + lax.convert_element_type(t, dtype) * stretch, 0)
    upper = scale * (position - floor).astype(dtype) + motion
    low = floor.astype(jnp.int32)
    return (low, scale - upper), (jnp.minimum(low + 1, size - 1), upper)


def bilinear(read: Callable[..., Array], down: Sequence[Tap], across: Sequence[Tap]) -> Array:
    """Blends `read(row, column)` over the taps of both axes."""
    parts = [read(y, x) * (weight_y * weight_x) for y, weight_y in down for x, weight_x in across]
    return sum(parts[1:], parts[0])


def empty_sum(scale_y: Array, scale_x: Array) -> Array:
    """What a bin's sum starts from: 0, or NaN if its scale is."""
    scale = scale_y * scale_x
    return jnp.where(jnp.isnan(scale), scale, 0)


def unit_terms(one: Array) -> list[list[Array]]:
    """Each term's gradient is the sum taken with that term at 1 and the other two at 0."""
    return [[one * float(k == term) for k in range(3)] for term in range(3)]


def has_slope(taps: Sequence[Tap]) -> Array:
    """A clamped sample has none, even on a pixel that is not finite."""
    (_, lower), (_, upper) = taps
    return (lower != 0) | (upper != 0)


class Search(NamedTuple):
    """The search for a bin's largest pixel or, if `interpolated`, its largest bilinear sample.

    Its state is the best value so far and that one's label: a pixel's row in x as [N·H·W, C], a
    sample's row-major number in its bin, or OUTSIDE.
    """

    image: Array
    runs: Sequence[Any]
    sizes: Sequence[int]
    interpolated: bool

    def _pixel(self, t: Any, s: Any) -> list[Array]:
        return [run[0].astype(jnp.int32) + k for run, k in zip(self.runs, (t, s), strict=True)]

    def value(self, read: Callable[..., Array], dtype: Any, t: Any, s: Any) -> Array:
        if not self.interpolated:
            return read(*self._pixel(t, s))
        unit = jnp.ones_like(self.runs[0][0], dtype), 0, 0
        axes = zip(self.runs, (t, s), self.sizes, strict=True)
        return bilinear(read, *(neighbours(run, unit, k, size) for run, k, size in axes))

    def label(self, t: Any, s: Any) -> Array:
        if self.interpolated:
            return (t * self.runs[1][2].astype(jnp.int32) + s).astype(jnp.uint32)
        (row, column), (height, width) = self._pixel(t, s), self.sizes
        return ((self.image * height + row) * width + column).astype(jnp.uint32)

    def start(self, initial: Array) -> tuple[Array, Array]:
        """With nothing to beat, the first sample is the winner, even at -inf."""
        return initial, jnp.where(initial == -jnp.inf, self.label(0, 0), OUTSIDE)

    def advance(self, state: Sequence[Array], value: Array, t: Any, s: Any) -> list[Array]:
        """NaN beats all, and the first wins a tie."""
        best, winner = state
        wins = ~(value <= best) & (best == best)
        return [jnp.where(wins, value, best), jnp.where(wins, self.label(t, s), winner)]
