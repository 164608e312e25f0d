"""The form that applies one `Stencil` along each spatial axis of [N, ..., C].

Its transpose applies the transposed stencils, so the gradient is a gather too. If every stencil
only copies, values of any type pass through exactly.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jdnn.core.form import Form
from jdnn.dtypes import sum_type
from jdnn.pallas.cpu import stencils as cpu_stencils
from jdnn.pallas.stencil import Stencil

# Up to this many taps are written out, for XLA to fuse; more are a loop, to compile quickly.
_UNROLLED_TAPS = 8


def _along(x: Array, axis: int, stencil: Stencil, sums: Any) -> Array:
    if stencil.copies:
        return jnp.take(x, stencil.pixels[:, 0], axis, mode="clip")
    others = [k for k in range(x.ndim) if k != axis]

    def add_tap(total: Array, tap: Any) -> tuple[Array, None]:
        pixels = jnp.take(x, tap[0], axis, mode="fill", fill_value=0)
        return total + pixels.astype(sums) * jnp.expand_dims(tap[1], others), None

    zeros = jnp.zeros_like(x, sums, shape=(*x.shape[:axis], stencil.targets, *x.shape[axis + 1 :]))
    taps = stencil.pixels.T, stencil.weights.T.astype(sums)
    return lax.scan(add_tap, zeros, taps, unroll=_UNROLLED_TAPS)[0]


def _stencils_xla(
    missing: str, result: Any, *, stencils: tuple[Stencil, ...], **given: Array
) -> Array:
    (x,) = given.values()
    by_axis = enumerate(stencils if missing == "out" else [s.transposed for s in stencils], 1)
    for axis, stencil in sorted(by_axis, key=lambda pair: pair[1].targets / pair[1].sources):
        x = _along(x, axis, stencil, sum_type(x, result))
    return x


STENCILS = Form(
    "resampling",
    factors={"x": "n", "out": "n"},
    plan={},
    xla=_stencils_xla,
    cpu=cpu_stencils.KERNELS,
)
