"""The matrix product of the XLA forms."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jdnn.dtypes import sum_type


def product(subscripts: str, left: Array, right: Array, operands: Any, precision: Any) -> Array:
    """An einsum summed in at least float32, with factors of type `operands` for tensor cores.

    A CPU gains nothing from half types, and XLA has no batched bfloat16 product there.
    """
    sums = sum_type(left, right)

    def in_type(dtype: Any) -> Array:
        factors = left.astype(dtype), right.astype(dtype)
        return jnp.einsum(subscripts, *factors, precision=precision, preferred_element_type=sums)

    if operands == sums:
        return in_type(sums)
    return lax.platform_dependent(cpu=lambda: in_type(sums), default=lambda: in_type(operands))
