"""Lets a route that works channels-last take the ROI forms' blocks of channels."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdnn.typing import Arrays, Kernels, Result

# The operands and results that are [B, N or R, blocks, spatial..., block].
_MAPS = "x", "levels", "out", "argmax"


def merge_blocks(blocks: Array) -> Array:
    return lax.collapse(jnp.moveaxis(blocks, 2, -2), blocks.ndim - 2)


def split_blocks(merged: Array, like: Result) -> Array:
    sets, count, blocks, *sizes, block = like.shape
    return jnp.moveaxis(merged.reshape(sets, count, *sizes, blocks, block), -2, 2)


def _call(
    name: str, kernel: Callable[..., Array | Arrays], *args: object, **arrays: Array
) -> Array | Arrays:
    *settings, wanted = args
    arrays = arrays | {
        key: jax.tree.map(merge_blocks, arrays[key]) for key in _MAPS if key in arrays
    }
    if name.startswith("terms"):
        return kernel(*args, **arrays)
    merged = jax.eval_shape(functools.partial(jax.tree.map, merge_blocks), wanted)
    return jax.tree.map(split_blocks, kernel(*settings, merged, **arrays), wanted)


def on_channels_last(kernels: Kernels) -> Kernels:
    """The same functions, with every map's blocks merged into its last axis and split again."""
    return {name: functools.partial(_call, name, kernel) for name, kernel in kernels.items()}
