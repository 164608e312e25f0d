"""`forms.RESAMPLE` in XLA: one axis at a time, those that shrink most first."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import ResampleOptions
from jdnn.geometry.resize import Stencil
from jdnn.typing import Result
from jdnn.xla.transpose import for_each

# Up to this many taps are written out, for XLA to fuse; more are a loop, to compile quickly.
_UNROLLED_TAPS = 8


def _along(x: Array, axis: int, stencil: Stencil, sums: np.dtype) -> Array:
    if stencil.copies:
        return jnp.take(x, stencil.pixels[:, 0], axis, mode="clip")
    others = [k for k in range(x.ndim) if k != axis]

    def add_tap(total: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
        pixels = jnp.take(x, tap[0], axis, mode="fill", fill_value=0)
        return total + pixels.astype(sums) * jnp.expand_dims(tap[1], others), None

    zeros = jnp.zeros_like(x, sums, shape=(*x.shape[:axis], stencil.targets, *x.shape[axis + 1 :]))
    taps = jnp.asarray(stencil.pixels.T), jnp.asarray(stencil.weights.T, sums)
    return lax.scan(add_tap, zeros, taps, unroll=_UNROLLED_TAPS)[0]


def _resample(name: str, options: ResampleOptions, result: Result, **given: Array) -> Array:
    stencils = options.stencils
    (x,) = given.values()
    by_axis = enumerate(stencils if name == "out" else [s.transposed for s in stencils], 1)
    for axis, stencil in sorted(by_axis, key=lambda pair: pair[1].targets / pair[1].sources):
        x = _along(x, axis, stencil, accumulator_type(x, result))
    return x


KERNELS = for_each(_resample, "out", "x")
