"""The matrix product that the XLA forms and the GPU route share."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jdnn.dtypes import accumulator_type


def gemm(
    subscripts: str, left: Array, right: Array, operands: np.dtype, precision: lax.PrecisionLike
) -> Array:
    """An einsum summed in at least float32, whose inputs have the type `operands`.

    On a CPU they are widened first. XLA's half-type products can be faster there, but it lacks
    some batched ones, and fails on those only when the program runs.
    """
    sums = accumulator_type(left, right)

    def in_type(dtype: DTypeLike) -> Array:
        inputs = left.astype(dtype), right.astype(dtype)
        return jnp.einsum(subscripts, *inputs, precision=precision, preferred_element_type=sums)

    if operands == sums:
        return in_type(sums)
    return lax.platform_dependent(cpu=lambda: in_type(sums), default=lambda: in_type(operands))
