"""Conversions between float32 and the bits of the half types, in integer arithmetic.

LLVM would call a support library for these on processors that lack the instructions, and a JIT
cannot count on finding one.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_REBIAS = (127 - 15) << 23


def _bits(value: Array) -> Array:
    return lax.bitcast_convert_type(value, jnp.uint32)


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _drop_rounding_to_even(bits: Array, count: int) -> Array:
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def widen_bfloat16(half: Array) -> Array:
    return _float(half.astype(jnp.uint32) << 16)


def narrow_bfloat16(value: Array) -> Array:
    rounded = _drop_rounding_to_even(_bits(value), 16)
    return jnp.where(jnp.isnan(value), 0x7FC0, rounded).astype(jnp.uint16)


def widen_float16(half: Array) -> Array:
    bits = half.astype(jnp.uint32)
    size = bits & 0x7FFF
    normal = (size << 13) + _REBIAS
    normal = jnp.where(size >= 0x7C00, normal + _REBIAS, normal)
    subnormal = _bits(size.astype(jnp.int32).astype(jnp.float32) * 2.0**-24)
    return _float(jnp.where(size < 0x400, subnormal, normal) | (bits >> 15 << 31))


def narrow_float16(value: Array) -> Array:
    size = jnp.abs(value)
    normal = jnp.minimum(_drop_rounding_to_even(_bits(size) - _REBIAS, 13), 0x7C00)
    # The last place of 0.5 is worth one float16 subnormal, so this sum does the rounding.
    subnormal = _bits(size + 0.5) & 0x7FF
    half = jnp.where(jnp.isnan(value), 0x7E00, jnp.where(size < 2.0**-14, subnormal, normal))
    return (half | (_bits(value) >> 31 << 15)).astype(jnp.uint16)


_BFLOAT16, _FLOAT16 = np.dtype(jnp.bfloat16), np.dtype(np.float16)
WIDEN = {_BFLOAT16: widen_bfloat16, _FLOAT16: widen_float16}
NARROW = {_BFLOAT16: narrow_bfloat16, _FLOAT16: narrow_float16}
