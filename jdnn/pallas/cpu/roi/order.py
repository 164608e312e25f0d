"""The order in which kernels visit boxes.

Boxes overlap, but come in any order, so in a large map each would fetch its pixels afresh from
beyond the L2 cache. Visited from left to right in strips, a box finds most of them there.
"""

import math

import jax.numpy as jnp
from jax import Array

from jdnn.geometry.roi_bins import axis_names
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.tuning import roi as tuning
from jdnn.typing import Arrays, Shaped


def visiting_order(cpu: Cpu, bins: Arrays, x: Shaped, out: Shaped) -> Array:
    """The boxes' numbers, [B, R]. The order decides sums, so it never depends on the threads."""
    key, sizes = bins["image"], x.shape[3:-1]
    fits_the_cache = math.prod(x.shape[1:]) * x.dtype.itemsize <= cpu.target.l2_bytes // 2
    if fits_the_cache or math.prod(out.shape[2:]) < tuning.FEWEST_SORTED_VALUES:
        return jnp.indices(key.shape, jnp.int32)[1]
    for axis, size in zip(axis_names(len(sizes)), sizes, strict=True):
        runs, cell = bins[f"runs_{axis}"], 1 if axis == "x" else tuning.STRIP_PIXELS
        centre = jnp.clip(runs[:, :, runs.shape[2] // 2, 0], 0, size - 1).astype(jnp.int32)
        key = key * math.ceil(size / cell) + centre // cell
    return jnp.argsort(key, stable=True).astype(jnp.int32)
