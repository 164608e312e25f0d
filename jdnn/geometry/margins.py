"""Padding that repeats a map's own pixels: which pixel each place in a margin stands for."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import jax.numpy as jnp
from jax import Array

PaddingMode: TypeAlias = Literal["zeros", "reflect", "replicate", "circular"]
# The widths of the low and the high margin, for each spatial axis.
Margins: TypeAlias = Sequence[tuple[int, int]]

_NUMPY_NAMES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def repeated_pixel(mode: PaddingMode, index: Array, size: int) -> Array:
    """The pixel that `pad` puts at an int32 index. With zeros, an index outside stays outside."""
    if mode == "zeros":
        return index
    if mode == "circular":
        return index % size
    if mode == "replicate" or size == 1:
        return jnp.clip(index, 0, size - 1)
    period = min(2 * (size - 1), 2**31 - 1)  # No index reaches the end of a longer one.
    return size - 1 - abs(size - 1 - abs(index) % period)


def pad(blocks: Array, mode: PaddingMode, margins: Margins) -> Array:
    """Of [N, blocks, spatial..., block]. A margin may be wider than the map."""
    return jnp.pad(blocks, [(0, 0), (0, 0), *margins, (0, 0)], _NUMPY_NAMES[mode])
