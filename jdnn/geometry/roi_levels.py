"""Which level of a feature pyramid a box is pooled from."""

import bisect
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def level_numbers(scales: Sequence[float]) -> list[int]:
    """Level k has about one pixel for every 2^k of the image."""
    return [round(-math.log2(scale)) for scale in scales]


def choose_levels(
    sides: Array, numbers: Sequence[int], canonical_size: float, canonical_level: int
) -> tuple[Array, Array]:
    """Each box's place among the levels with these `numbers`, and whether it has one. Both [R, 1].

    The level rises with the area, so it is found by comparing areas. The square root, quotient
    and logarithm of its formula are thus never left to a device's own rounding.
    """
    area = jnp.multiply(*jnp.split(lax.stop_gradient(sides), 2, axis=1))
    level = jnp.zeros_like(area, jnp.int32)
    for number in numbers[1:]:
        least = _least_area(number, canonical_size, canonical_level, area.dtype)
        level += (area >= least).astype(jnp.int32)
    return level, area >= 0


def _least_area(number: int, size: float, level: int, dtype: np.dtype) -> np.floating:
    """The first area that reaches a level, when each step is correctly rounded to `dtype`.

    Floats that are not negative are in the order of their bits, which is what is searched.
    """
    real, bits = dtype.type, np.dtype(f"i{dtype.itemsize}").type

    def reaches(pattern: int) -> bool:
        with np.errstate(all="ignore"):
            ratio = np.sqrt(bits(pattern).view(real)) / real(size)
            return bool(real(level) + real(np.log2(np.float64(ratio))) + real(1e-6) >= number)

    finite = range(int(real(np.inf).view(bits)))
    return bits(bisect.bisect_left(finite, True, key=reaches)).view(real)
