"""The cubic interpolation kernel, as a function of distance, for NumPy or JAX arrays."""

from typing import TypeVar

import numpy as np
from jax import Array

Distance = TypeVar("Distance", Array, np.ndarray)


def cubic_near(u: Distance, a: float) -> Distance:
    """Keys's cubic, for distances up to 1. The factors make it exactly 0 at whole distances."""
    return (u - 1) * ((a + 2) * u * u - u - 1)


def cubic_far(u: Distance, a: float) -> Distance:
    """Keys's cubic, for distances from 1 to 2."""
    return a * (u - 1) * (u - 2) * (u - 2)
