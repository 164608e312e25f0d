"""`forms.CORRELATION` in XLA: a product of shifted maps for each displacement.

A CPU loops over those, which compiles at once. The others list them all, for XLA to fuse.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.correlation import Displacements
from jdnn.typing import Result
from jdnn.xla.transpose import for_each, solve


def _looped(function: Callable[[Array], Array], rows: np.ndarray) -> Array:
    return lax.map(jax.checkpoint(function), rows)


def _unrolled(function: Callable[[np.ndarray], Array], rows: np.ndarray) -> Array:
    return jnp.stack(list(map(function, rows)))


def _correlation(
    over_steps: Callable[..., Array],
    name: str,
    options: Displacements,
    result: Result,
    **linear: Array,
) -> Array:
    shape = linear["out"].shape if "out" in linear else result.shape
    images, _, height, width, _ = shape
    listed = options.listed((height, width))
    margins = listed.max(axis=1).tolist()

    def forward(a: Array, b: Array) -> Array:
        a, b = (x.astype(accumulator_type(x)) for x in (a, b))
        padded = jnp.pad(b, [(0, 0), (0, 0), *((margin, margin) for margin in margins), (0, 0)])

        def one_plane(step: Array) -> Array:
            shifted, inside = padded, []
            for axis, (margin, size) in enumerate(zip(margins, (height, width), strict=True)):
                shifted = lax.dynamic_slice_in_dim(shifted, margin + step[axis], size, 2 + axis)
                pixel = lax.broadcasted_iota(jnp.int32, (1, height, width), 1 + axis) + step[axis]
                inside.append((pixel >= 0) & (pixel < size))
            return jnp.where(inside[0] & inside[1], (a * shifted).mean((1, 4)), 0)

        planes = over_steps(one_plane, listed.T).reshape(shape[1], shape[4], images, height, width)
        return planes.transpose(2, 0, 3, 4, 1)

    return solve(forward, name, result, **linear)


KERNELS, ACCELERATOR_KERNELS = (
    for_each(functools.partial(_correlation, way), "out", "a", "b") for way in (_looped, _unrolled)
)
