"""Which pixels a point of `grid_sample`'s grid reads."""

import dataclasses
import functools
import math

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim

from jdnn.geometry.cubic import cubic_far, cubic_near
from jdnn.geometry.taps import FAR_OUTSIDE, Tap, Taps, any_nan, combine, linear_taps
from jdnn.typing import Shape

_CUBIC_A = -0.75
_TAPS_PER_AXIS = {"nearest": 1, "linear": 2, "cubic": 4}


@dataclasses.dataclass(frozen=True)
class GridRule:
    """The `Rule` for a map of these `sizes`. A point's values are x first, and the sizes x last."""

    sizes: Shape
    method: str
    padding: str
    aligned: bool
    normalized: bool

    def __call__(self, values: list[Array], scale: Array, _: Array) -> Taps:
        axes = list(map(self._taps, reversed(values), self.sizes))
        return combine(axes, self.sizes, scale, any_nan(values))

    @property
    def run(self) -> int:
        return _TAPS_PER_AXIS[self.method]

    @property
    def reach(self) -> int:
        strides = (math.prod(self.sizes[axis + 1 :]) for axis in range(len(self.sizes)))
        return (self.run - 1) * sum(strides) + 1

    def _position(self, value: Array, size: int) -> Array:
        if not self.normalized:
            return value
        return (value + 1) / 2 * (size - 1) if self.aligned else ((value + 1) * size - 1) / 2

    def _taps(self, value: Array, size: int) -> list[Tap]:
        """Nearest and linear pad the position. Cubic pads each of its four pixels instead."""
        position, method, mode = self._position(value, size), self.method, self.padding
        if (method, mode) == ("linear", "zeros"):
            return linear_taps(position, size)  # Which takes NaN to be outside too.
        usable = jnp.isfinite(position) if mode == "reflection" else ~jnp.isnan(position)
        position = jnp.where(usable, position, 0)
        origin, span = (0.0, size - 1) if self.aligned else (-0.5, size)
        period = max_dim(2 * span, 1)

        def pad(p: Array) -> Array:
            if mode == "reflection":
                turn = jnp.where(p < origin, origin - p, p - origin) % period
                p = origin + jnp.where(turn < span, turn, 2 * span - turn)
            if mode != "zeros":
                p = jnp.where(p <= 0, 0, jnp.where(p >= size - 1, size - 1, p))
            return jnp.where(usable & (p > FAR_OUTSIDE) & (p < size), p, FAR_OUTSIDE)

        if method == "nearest":
            return [(jnp.round(pad(position)).astype(jnp.int32), jnp.ones_like(position))]
        if method == "linear":
            return linear_taps(pad(position), size)
        if mode == "reflection":
            position = lax.rem(position, jnp.full_like(position, period))
        else:
            position = jnp.clip(position, -3, size + 2)
        floor = jnp.floor(position)
        t = position - floor
        pieces = (cubic_far, 1 + t), (cubic_near, t), (cubic_near, 1 - t), (cubic_far, 2 - t)
        weights = [piece(distance, _CUBIC_A) for piece, distance in pieces]
        return [(pad(floor + k).astype(jnp.int32), weight) for k, weight in enumerate(weights, -1)]


class FillRule(GridRule):
    """Reads a map of one pixel, with the weight of all the taps that `GridRule` finds outside.

    That is exactly 0 if there are none, and exactly 1 if there are no others.
    """

    run = reach = 1

    def __call__(self, values: list[Array], scale: Array, _: Array) -> Taps:
        inside = functools.reduce(jnp.multiply, map(self._weight_inside, values, self.sizes[::-1]))
        return [scale * (1 - inside).astype(scale.dtype)], [jnp.zeros(scale.shape, jnp.uint32)]

    def _weight_inside(self, value: Array, size: int) -> Array:
        pixels, weights = zip(*self._taps(value, size), strict=True)
        inside = [(at >= 0) & (at < size) for at in pixels]
        total = sum(jnp.where(is_in, w, 0) for is_in, w in zip(inside, weights, strict=True))
        return jnp.where(functools.reduce(jnp.logical_and, inside), 1, total)
