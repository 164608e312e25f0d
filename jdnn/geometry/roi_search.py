"""The search for a bin's maximum, and the way back from its argmax to the pixels.

The candidates are the bin's pixels or, if `interpolated`, its bilinear samples. Candidate t along
y and s along x has the number t·stride + s, so the numbers rise in row-major order. An argmax is
such a number, or all ones if no candidate won.

Like `roi_bins`, these rules take scalars or arrays, and serve every route.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import RoiMaxOptions
from jdnn.geometry.roi_bins import Triple, bilinear, longest_run, neighbours, unit_terms
from jdnn.geometry.taps import OUTSIDE, Tap
from jdnn.typing import Arrays, Index, Kernels, Result


def _most_candidates(size: int, options: RoiMaxOptions) -> int:
    return longest_run(size, options.max_samples) if options.interpolated else size


def _stride(sizes: Sequence[int], options: RoiMaxOptions) -> int:
    """A power of two divides fastest. Under `jax.export` a size may be symbolic."""
    most = _most_candidates(sizes[1], options)
    return 1 << (most - 1).bit_length() if isinstance(most, int) else most


def argmax_type(sizes: Sequence[int], options: RoiMaxOptions) -> np.dtype:
    """The narrowest type that holds it, since a step writes and reads one for every output."""
    past_last = _most_candidates(sizes[0], options) * _stride(sizes, options)
    return np.min_scalar_type(past_last) if isinstance(past_last, int) else np.dtype(np.uint32)


class Search(NamedTuple):
    """One bin's search, on a map of these `sizes`, with values of this `dtype`."""

    runs: Sequence[Triple]
    sizes: Sequence[int]
    options: RoiMaxOptions
    dtype: np.dtype

    def taps(
        self, t: Index, s: Index, terms: Sequence[Triple] | None = None
    ) -> list[Sequence[Tap]]:
        """A candidate's pixels and weights along each axis."""
        one = jnp.ones_like(self.runs[0][0], self.dtype, shape=())
        if not self.options.interpolated:
            firsts = (run[0].astype(jnp.int32) for run in self.runs)
            return [[(first + k, one)] for first, k in zip(firsts, (t, s), strict=True)]
        axes = zip(self.runs, terms or [unit_terms(one)[0]] * 2, (t, s), self.sizes, strict=True)
        return [neighbours(*axis) for axis in axes]

    def value(self, read: Callable[..., Array], t: Index, s: Index) -> Array:
        return bilinear(read, *self.taps(t, s))

    def argmax(self, t: Index, s: Index) -> Array:
        return jnp.asarray(t * _stride(self.sizes, self.options) + s).astype(jnp.uint32)

    def locate(self, argmax: Array) -> tuple[Array, Array, Array]:
        """The reverse of `argmax`: t, s, and whether any candidate won."""
        number = argmax.astype(jnp.uint32)
        stride = jnp.asarray(_stride(self.sizes, self.options)).astype(jnp.uint32)
        t, s = (split(number, stride).astype(jnp.int32) for split in (lax.div, lax.rem))
        return t, s, t < self.runs[0][2].astype(jnp.int32)

    def start(self, initial: Array) -> list[Array]:
        """The best value and its argmax. With nothing to beat, the first wins, even at -inf."""
        return [initial, jnp.where(initial == -jnp.inf, np.uint32(0), OUTSIDE)]

    def advance(self, state: Sequence[Array], value: Array, t: Index, s: Index) -> list[Array]:
        """NaN beats all, and the first wins a tie."""
        best, argmax = state
        wins = ~(value <= best) & (best == best)
        return [jnp.where(wins, value, best), jnp.where(wins, self.argmax(t, s), argmax)]


def with_terms_gradients(
    pick: Callable[..., Array | Arrays], input_gradient: Callable[..., Array | Arrays]
) -> Kernels:
    """Completes a route of `forms.ROI_PICK`: a term's gradient is a pick with that term at 1."""

    def gradient(axis: str, *args: object, out: Array, **arrays: Array) -> Array:
        *settings, _ = args
        like = Result(out.shape, accumulator_type(out))
        shape, other = arrays[f"runs_{axis}"].shape, 4 if axis == "y" else 3

        def of_term(unit: Array) -> Array:
            terms = {f"terms_{axis}": jnp.broadcast_to(unit, shape)}
            slope = jnp.asarray(pick(*settings, like, **arrays, **terms)).reshape(out.shape)
            return jnp.where(slope == 0, 0, slope * out.astype(like.dtype)).sum((2, other, 5))

        return jnp.moveaxis(lax.map(of_term, jnp.eye(3, dtype=like.dtype)), 0, -1)

    of_terms = {f"terms_{axis}": functools.partial(gradient, axis) for axis in "yx"}
    return {"out": pick, "x": input_gradient, **of_terms}
