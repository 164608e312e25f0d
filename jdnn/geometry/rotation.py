"""Directions from angles in degrees, and offsets across them, with more digits than a float has.

A box may be 100,000 times as long as it is wide. How far a point is from its axis is then a small
difference of large products, of which plain float32 would keep no digit.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.geometry.division import halves

# Directions are tabled at so many steps to a degree. What is left of an angle moves one by under
# 2^-10, so float32 rounds that move at 2^-34.
_STEPS = 16
_QUARTER_TURN = 90 * _STEPS
# The high part of a cosine is a multiple of this, so its product with half of a float is exact.
_GRAIN = 2.0**-11


class Split(NamedTuple):
    """The number high + low. `high` has at most half of a float's digits, and no derivative."""

    high: Array
    low: Array

    @classmethod
    def difference(cls, a: Array, b: Array) -> "Split":
        """a - b, with the error of its rounding, which Knuth's two-sum finds."""
        rounded = a - b
        less_a = rounded - a
        error = lax.stop_gradient((a - (rounded - less_a)) - (b + less_a))
        high, low = halves(rounded)
        return cls(high, low + error)

    @property
    def value(self) -> Array:
        return self.high + self.low

    def minus(self, other: "Split") -> "Split":
        return Split(self.high - other.high, self.low - other.low)


# x and y.
Vector = tuple[Split, Split]


def direction(degrees: Array, quarter_turns: Array | int = 0) -> Vector:
    """The x axis, turned anticlockwise in an image whose y points down: (cos, -sin).

    Angles that differ by whole quarter turns give the same digits, and those turns are exact.
    """
    degrees = lax.rem(degrees, jnp.asarray(360, degrees.dtype))
    step = jnp.round(lax.stop_gradient(degrees) * _STEPS)
    rest = jnp.radians(degrees - step / _STEPS)
    index = step.astype(jnp.int32) + _QUARTER_TURN * quarter_turns
    x, y = (_tabled_cosine(index + k * _QUARTER_TURN, degrees.dtype) for k in range(2))
    sine, versine = jnp.sin(rest), 2 * jnp.sin(rest / 2) ** 2
    return (
        Split(x.high, x.low + (y.value * sine - x.value * versine)),
        Split(y.high, y.low - (x.value * sine + y.value * versine)),
    )


def _tabled_cosine(steps: Array, dtype: np.dtype) -> Split:
    """The table has the sines of one quadrant, and a cosine is the sine of the complement."""
    sines = np.sin(np.radians(np.arange(_QUARTER_TURN + 1) / _STEPS))
    high = np.round(sines / _GRAIN) * _GRAIN
    complement = abs(steps % (4 * _QUARTER_TURN) - 2 * _QUARTER_TURN) - _QUARTER_TURN
    index, sign = abs(complement), jnp.sign(complement).astype(dtype)
    return Split(*(sign * jnp.asarray(part, dtype)[index] for part in (high, sines - high)))


def along(axis: Vector, offset: Vector) -> Array:
    """The dot product, rounded at the size of its terms."""
    return axis[0].value * offset[0].value + axis[1].value * offset[1].value


def across(axis: Vector, offset: Vector) -> Array:
    """The cross product, rounded at its own size, or at 2^-10 of its terms' if that is more."""

    def small_terms(a: Split, b: Split) -> Array:
        return a.high * b.low + a.low * b.value

    (ax, ay), (x, y) = axis, offset
    return (ax.high * y.high - ay.high * x.high) + (small_terms(ax, y) - small_terms(ay, x))
