"""Packed bits: channel c is bit c % 8, from the lowest, of byte c // 8.

Operators, kernels and XLA forms share these rules.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike


def byte_count(channels: int) -> int:
    return -(-channels // 8)


def used_bits(channels: int) -> np.ndarray:
    """The bytes in which every channel's bit is set, and no other."""
    return np.packbits(np.ones(channels, bool), bitorder="little")


def _merge(digits: Array | np.ndarray, axis: int, width: int, dtype: DTypeLike) -> Array:
    """Joins runs of digits of `width` bits into integers, the first digit lowest."""
    run = jnp.iinfo(dtype).bits // width
    pads = [(0, -size % run if k == axis else 0) for k, size in enumerate(digits.shape)]
    digits = jnp.pad(digits.astype(dtype), pads)
    if digits.shape[axis] == 0:
        return digits
    parts = (lax.slice_in_dim(digits, k, None, run, axis) << k * width for k in range(run))
    return functools.reduce(jnp.bitwise_or, parts)


def pack(flags: Array, axis: int) -> Array:
    return _merge(flags, axis, 1, jnp.uint8)


def unpack(packed: Array, count: int, axis: int) -> Array:
    flags = jnp.stack([(packed >> k & 1) == 1 for k in range(8)], axis + 1)
    return lax.slice_in_dim(lax.collapse(flags, axis, axis + 2), 0, count, axis=axis)


def to_words(packed: Array | np.ndarray, axis: int) -> Array:
    return _merge(packed, axis, 8, jnp.uint32)


def padding_sums(filters: Array, count: int) -> Array:
    """[G, K, words, O] to [G, K, O]: what each tap adds when it reads +1 in every channel."""
    ones = lax.population_count(filters).astype(jnp.int32)
    return 2 * ones.sum(2, dtype=jnp.int32) - count
