"""The types that results and sums take."""

from typing import Any

import jax.numpy as jnp
import numpy as np

FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))


def sum_type(*arrays: Any) -> np.dtype:
    """The type of sums and coordinates: float32, or float64 if any of the arrays has it."""
    return np.dtype(np.float64 if any(a.dtype == np.float64 for a in arrays) else np.float32)


def common_type(*arrays: Any) -> np.dtype:
    """The float type that the arrays share, or else the narrowest that holds them all."""
    dtypes = {array.dtype for array in arrays}
    return dtypes.pop() if len(dtypes) == 1 else sum_type(*arrays)
