"""Forms on packed bits. Channel c is bit c % 8, from the lowest, of byte c // 8."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jdnn.core.form import Form
from jdnn.pallas.cpu import binary_conv as cpu_binary_conv
from jdnn.pallas.cpu import pack as cpu_pack
from jdnn.pallas.words import padding_sums, used_bits


def _merge(digits: Array, axis: int, width: int, dtype: Any) -> Array:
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


def to_words(packed: Array, count: int, axis: int) -> Array:
    """Bytes to uint32 words, with every bit past `count` cleared."""
    words = _merge(packed, axis, 8, jnp.uint32)
    return words & lax.broadcast_in_dim(used_bits(count), words.shape, [axis])


def _pack_xla(missing: str, result: Any, *, x: Array, threshold: Array) -> Array:
    above = x.astype(threshold.dtype) > threshold[None, None, :, None]
    return pack(above, 2)


def _binary_conv_xla(
    missing: str, result: Any, *, x: Array, filters: Array, rows: Array, bits: int, pad_value: int
) -> Array:
    def add_position(total: Array, position: tuple[Array, ...]) -> tuple[Array, None]:
        rows, filters, padded = position
        words = jnp.take(x, rows, axis=1, mode="clip")[..., None] ^ filters[None, None]
        signs = bits - 2 * lax.population_count(words).sum(3, dtype=jnp.int32)
        inside = (rows < x.shape[1])[None, :, None, None]
        return total + jnp.where(inside, signs, padded[None, None]), None

    groups, _, _, outputs = filters.shape
    zeros = jnp.zeros_like(x, jnp.int32, shape=(*result.shape[:2], groups, outputs))
    padded = pad_value * padding_sums(filters, bits)
    return lax.scan(add_position, zeros, (rows.T, filters.swapaxes(0, 1), padded.swapaxes(0, 1)))[0]


# Packs x [N, A, C, B] > threshold [C] along C.
PACK = Form(
    "binarization",
    factors={"out": "n"},
    plan={"x": "n", "threshold": ""},
    xla=_pack_xla,
    cpu=cpu_pack.KERNELS,
)

# out[n, p, (g, o)] = sum_k dot(x[n, rows[p, k], g], filters[g, k, :, o]), where both are words
# that hold `bits` signs in all. A row past the last is padding, and holds `pad_value`.
BINARY_CONV = Form(
    "binary convolution",
    factors={"out": "n"},
    plan={"x": "n", "filters": "", "rows": ""},
    xla=_binary_conv_xla,
    cpu=cpu_binary_conv.KERNELS,
)
