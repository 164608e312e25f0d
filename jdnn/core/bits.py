"""Forms on packed bits (see `pallas.packing`)."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jdnn.core.form import Form
from jdnn.pallas.cpu import binary_conv as cpu_binary_conv
from jdnn.pallas.cpu import pack as cpu_pack
from jdnn.pallas.packing import pack, padding_sums, to_words


def _pack_xla(missing: str, result: Any, *, x: Array, threshold: Array) -> Array:
    above = x.astype(threshold.dtype) > threshold[None, None, :, None]
    return pack(above, 2)


def _binary_conv_xla(
    missing: str, result: Any, *, x: Array, filters: Array, rows: Array, bits: int, pad_value: int
) -> Array:
    x, filters = to_words(x, 3), to_words(filters, 2)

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

# out[n, p, (g, o)] = sum_k dot(x[n, rows[p, k], g], filters[g, k, :, o]), where both are bytes
# that hold `bits` signs and then zeros. A row past the last is padding, and holds `pad_value`.
BINARY_CONV = Form(
    "binary convolution",
    factors={"out": "n"},
    plan={"x": "n", "filters": "", "rows": ""},
    xla=_binary_conv_xla,
    cpu=cpu_binary_conv.KERNELS,
)
