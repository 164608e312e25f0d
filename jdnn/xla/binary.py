"""`forms.BINARIZE` and `forms.BINARY_CONV` in XLA."""

import jax.numpy as jnp
from jax import Array, lax

from jdnn.geometry.bits import pack, padding_sums, to_words
from jdnn.geometry.options import BinaryConvOptions, NoOptions
from jdnn.typing import Kernels, Result


def _binarize(options: NoOptions, result: Result, *, x: Array, threshold: Array) -> Array:
    above = x.astype(threshold.dtype) > threshold[None, None, :, None]
    return pack(above, 2)


def _binary_conv(
    options: BinaryConvOptions, result: Result, *, x: Array, filters: Array, rows: Array
) -> Array:
    bits, pad_value = options.bits, options.pad_value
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


def _binary_conv_at_once(
    options: BinaryConvOptions, result: Result, *, x: Array, filters: Array, rows: Array
) -> Array:
    """One reduction over all positions and words, into which XLA fuses the gather."""
    x, filters = to_words(x, 3), to_words(filters, 2)
    inside = (rows < x.shape[1])[None, :, :, None, None]
    words = jnp.take(x, rows, axis=1, mode="clip")[..., None] ^ filters.swapaxes(0, 1)[None, None]
    unlike = jnp.where(inside[..., None], lax.population_count(words), 0)
    padded = options.pad_value * padding_sums(filters, options.bits).swapaxes(0, 1)
    most = jnp.where(inside, options.bits, padded[None, None]).sum(2, dtype=jnp.int32)
    return most - 2 * unlike.sum((2, 4), dtype=jnp.int32)


BINARIZE_KERNELS: Kernels = {"out": _binarize}
CONV_KERNELS: Kernels = {"out": _binary_conv}
ACCELERATOR_CONV_KERNELS: Kernels = {"out": _binary_conv_at_once}
