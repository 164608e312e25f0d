"""Division whose last bit is the same on every platform."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@jax.custom_jvp
def divide(numerator: Array, denominator: Array | int) -> Array:
    """The quotient as IEEE rounds it, for a whole denominator up to 2^15; else within a bit.

    XLA multiplies by a reciprocal, on a GPU always and elsewhere by a constant, which makes
    ceil(21 / 7) equal 4. So its quotient is only an estimate, which the exact remainder corrects.
    """
    divisor = jnp.asarray(denominator, numerator.dtype)
    rough = numerator / divisor
    # Cutting bits fixes the estimate's value: a product could be fused into a sum unrounded.
    estimate, remainder = _cut(rough, 2), numerator
    for left in halves(estimate):
        for right in halves(divisor):
            remainder -= left * right
    corrected = estimate + remainder / divisor
    return jnp.where(jnp.isfinite(corrected), corrected, rough)


@divide.defjvp
def _divide_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The denominator counts as a constant."""
    return divide(*primals), tangents[0] / jnp.asarray(primals[1], primals[0].dtype)


def _cut(x: Array, bits: int) -> Array:
    """x with its lowest bits cleared."""
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    mask = ~unsigned.type((1 << bits) - 1)
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, unsigned) & mask, x.dtype)


def halves(x: Array) -> tuple[Array, Array]:
    """Dekker's split: two parts so short that the product of any two such parts is exact."""
    high = _cut(x, (jnp.finfo(x.dtype).nmant + 2) // 2)
    return high, x - high
