"""The order in which kernels visit boxes.

Boxes overlap, but come in any order, so in a large map each would fetch its pixels afresh from
beyond the L2 cache. Visited from left to right in strips, a box finds most of them there.
"""

import math

import jax.numpy as jnp
from jax import Array

from jdnn.geometry.roi_bins import axis_names
from jdnn.typing import Arrays, Shaped

CACHE_BYTES = 1 << 20
# The pixels across a strip, which is about the side of a box.
_STRIP = 16
# Sorting a box costs about a tenth of pooling so many values.
_FEWEST_VALUES = 2048


def visiting_order(bins: Arrays, x: Shaped, out: Shaped) -> Array:
    """The boxes' numbers, [B, R]. The order decides sums, so it never depends on the threads."""
    key, sizes = bins["image"], x.shape[3:-1]
    fits_the_cache = math.prod(x.shape[1:]) * x.dtype.itemsize <= CACHE_BYTES // 2
    if fits_the_cache or math.prod(out.shape[2:]) < _FEWEST_VALUES:
        return jnp.indices(key.shape, jnp.int32)[1]
    for axis, size in zip(axis_names(len(sizes)), sizes, strict=True):
        runs, cell = bins[f"runs_{axis}"], 1 if axis == "x" else _STRIP
        centre = jnp.clip(runs[:, :, runs.shape[2] // 2, 0], 0, size - 1).astype(jnp.int32)
        key = key * math.ceil(size / cell) + centre // cell
    return jnp.argsort(key, stable=True).astype(jnp.int32)
