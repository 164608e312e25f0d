"""The taps of `forms.PASTE_MASKS`, from a pixel's position along one axis of its mask."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

# The position of a pixel that its box does not cover.
OUTSIDE = -1


class MaskTaps(NamedTuple):
    """Two neighbours, which are both in the mask whatever the position."""

    low: Array
    high: Array
    fraction: Array

    def blend(self, low: Array, high: Array) -> Array:
        return (1 - self.fraction) * low + self.fraction * high


def taps_at(position: Array, size: int) -> MaskTaps:
    whole = jnp.floor(position)
    low = jnp.where(whole > 0, whole, 0).astype(jnp.int32)
    return MaskTaps(low, jnp.minimum(low + 1, size - 1), position - whole)
