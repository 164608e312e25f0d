"""The search for a bin's maximum, and the way back from its argmax to the pixels.

The candidates are the bin's pixels or, if `interpolated`, its bilinear samples. A candidate is a
step along each axis's run. Those steps are the digits of its number, so the numbers rise in
row-major order. An argmax is such a number, or all ones if no candidate won.

Like `roi_bins`, these rules take scalars or arrays, and serve every route.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import RoiMaxOptions
from jdnn.geometry.roi_bins import (
    Triple,
    axis_names,
    bilinear,
    down_and_across,
    longest_run,
    neighbours,
    unit_terms,
)
from jdnn.geometry.taps import OUTSIDE, Tap
from jdnn.typing import Arrays, Index, Kernels, Result

Steps = Sequence[Index]


def _most_candidates(size: int, options: RoiMaxOptions) -> int:
    return longest_run(size, options.max_samples) if options.interpolated else size


def _radices(sizes: Sequence[int], options: RoiMaxOptions) -> list[int]:
    """Bounds on a candidate's step along each axis.

    A power of two divides fastest, but a volume's numbers could then pass 32 bits. Under
    `jax.export` a size may be symbolic.
    """
    *outer, last = (_most_candidates(size, options) for size in sizes)
    rounds_up = len(sizes) == 2 and isinstance(last, int)
    return [*outer, 1 << (last - 1).bit_length() if rounds_up else last]


def argmax_type(sizes: Sequence[int], options: RoiMaxOptions) -> np.dtype:
    """The narrowest type that holds it, since a step writes and reads one for every output."""
    past_last = math.prod(_radices(sizes, options))
    return np.min_scalar_type(past_last) if isinstance(past_last, int) else np.dtype(np.uint32)


class Search(NamedTuple):
    """One bin's search, on a map of these `sizes`, with values of this `dtype`."""

    runs: Sequence[Triple]
    sizes: Sequence[int]
    options: RoiMaxOptions
    dtype: np.dtype

    def taps(self, steps: Steps, terms: Sequence[Triple] | None = None) -> list[Sequence[Tap]]:
        """A candidate's rows and its columns, with their weights."""
        one = jnp.ones_like(self.runs[0][0], self.dtype, shape=())
        if self.options.interpolated:
            terms = terms or [unit_terms(one)[0]] * len(steps)
            axes: list[Sequence[Tap]] = list(map(neighbours, self.runs, terms, steps, self.sizes))
        else:
            firsts = (run[0].astype(jnp.int32) for run in self.runs)
            axes = [[(first + t, one)] for first, t in zip(firsts, steps, strict=True)]
        return down_and_across(axes, self.sizes)

    def value(self, read: Callable[..., Array], steps: Steps) -> Array:
        return bilinear(read, *self.taps(steps))

    def argmax(self, steps: Steps) -> Array:
        number = steps[0]
        for t, radix in zip(steps[1:], _radices(self.sizes, self.options)[1:], strict=True):
            number = number * radix + t
        return jnp.asarray(number).astype(jnp.uint32)

    def locate(self, argmax: Array) -> tuple[Steps, Array]:
        """The reverse of `argmax`, and whether any candidate won."""
        digits = [argmax.astype(jnp.uint32)]
        for radix in _radices(self.sizes, self.options)[:0:-1]:
            divisor = jnp.asarray(radix).astype(jnp.uint32)
            digits[:1] = lax.div(digits[0], divisor), lax.rem(digits[0], divisor)
        steps = [digit.astype(jnp.int32) for digit in digits]
        return steps, steps[0] < self.runs[0][2].astype(jnp.int32)

    def start(self, initial: Array) -> list[Array]:
        """The best value and its argmax. With nothing to beat, the first wins, even at -inf."""
        return [initial, jnp.where(initial == -jnp.inf, np.uint32(0), OUTSIDE)]

    def advance(self, state: Sequence[Array], value: Array, steps: Steps) -> list[Array]:
        """NaN beats all, and the first wins a tie. A state may leave the argmax out."""
        if len(state) == 1:
            return [jnp.maximum(state[0], value)]
        best, argmax = state
        wins = ~(value <= best) & (best == best)
        return [jnp.where(wins, value, best), jnp.where(wins, self.argmax(steps), argmax)]


def with_terms_gradients(
    pick: Callable[..., Array | Arrays], input_gradient: Callable[..., Array | Arrays]
) -> Kernels:
    """Completes a route of `forms.ROI_PICK`: a term's gradient is a pick with that term at 1."""

    def gradient(axis: str, *args: object, out: Array, **arrays: Array) -> Array:
        *settings, _ = args
        like = Result(out.shape, accumulator_type(out))
        shape, own = arrays[f"runs_{axis}"].shape, 3 + axis_names(out.ndim - 4).index(axis)
        others = [k for k in range(2, out.ndim) if k != own]

        def of_term(unit: Array) -> Array:
            terms = {f"terms_{axis}": jnp.broadcast_to(unit, shape)}
            slope = jnp.asarray(pick(*settings, like, **arrays, **terms)).reshape(out.shape)
            return jnp.where(slope == 0, 0, slope * out.astype(like.dtype)).sum(others)

        return jnp.moveaxis(lax.map(of_term, jnp.eye(3, dtype=like.dtype)), 0, -1)

    of_terms = {f"terms_{axis}": functools.partial(gradient, axis) for axis in "zyx"}
    return {"out": pick, "x": input_gradient, **of_terms}
