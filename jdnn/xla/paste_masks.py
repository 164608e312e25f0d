"""`forms.PASTE_MASKS` in XLA."""

import jax
import jax.numpy as jnp
from jax import Array

from jdnn.geometry.options import NoOptions
from jdnn.geometry.paste_masks import OUTSIDE, taps_at
from jdnn.typing import Kernels, Result
from jdnn.xla.transpose import for_each, solve


def _interpolate_rows(x: Array, positions: Array) -> Array:
    taps = taps_at(positions[:, None], x.shape[0])
    low, high = (x.at[row[:, 0]].get(mode="promise_in_bounds") for row in (taps.low, taps.high))
    return jnp.where(positions[:, None] == OUTSIDE, 0, taps.blend(low, high))


@jax.vmap
def _paste(mask: Array, rows: Array, columns: Array) -> Array:
    return _interpolate_rows(_interpolate_rows(mask.T, columns).T, rows)


def _paste_masks(
    name: str, options: NoOptions, result: Result, *, rows: Array, columns: Array, **linear: Array
) -> Array:
    return solve(lambda masks: _paste(masks, rows, columns), name, result, **linear)


KERNELS: Kernels = for_each(_paste_masks, "out", "masks")
