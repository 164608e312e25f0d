"""The area of a parallelogram that lies within the square [-1, 1]², and its derivatives.

Clamping every point of the outline to the square gives a closed curve around just that area. So
by Green's theorem it is the integral of clamp(x) d clamp(y) along the four sides. No corner is
classed as inside or outside, and no points are sorted: the result is continuous in the corners,
and sides that coincide are no special case.

These rules are elementwise, and serve the kernels and the XLA forms alike.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

# x and y.
Point = tuple[Array, Array]
# The least and the greatest of one coordinate.
Interval = tuple[Array, Array]

# The slant that is lent to a side that has none. One that lies on the square's own is then half
# inside, and so a box that matches its target has no gradient.
_SLIGHT = 2.0**-60


def cross(a: Point, b: Point) -> Array:
    return a[0] * b[1] - a[1] * b[0]


def _in_turn(a: Point, b: Point) -> Iterator[tuple[Point, Point]]:
    """Each of a, b, -a and -b, with the next."""
    points = [a, b, (-a[0], -a[1]), (-b[0], -b[1])]
    return zip(points, points[1:] + points[:1], strict=True)


def _square_from(centre: Point) -> list[Interval]:
    """Measured from the parallelogram's centre, so that a small one keeps its digits."""
    return [(-1 - each, 1 - each) for each in centre]


def _share(part: Array, whole: Array) -> Array:
    return jnp.clip(part / jnp.where(whole == 0, 1, whole), 0, 1)


def _mean_clamped(start: Array, end: Array, bounds: Interval) -> Array:
    """The mean of clamp(x), as x goes evenly from start to end."""
    first, last = jnp.clip(start, *bounds), jnp.clip(end, *bounds)
    cut_off = (start - first) + (end - last)
    return (first + last + _share(last - first, end - start) * cut_off) / 2


@jax.custom_jvp
def clipped_area(centre: Point, p: Point, q: Point) -> Array:
    """The corners are centre ± p ± q, and `cross(p, q)` is not negative."""
    (columns, rows), terms = _square_from(centre), []
    for (x0, y0), (x1, y1) in _in_turn((p[0] + q[0], p[1] + q[1]), (q[0] - p[0], q[1] - p[1])):
        top, bottom = jnp.clip(y0, *rows), jnp.clip(y1, *rows)
        start = x0 + (x1 - x0) * _share(top - y0, y1 - y0)
        end = x1 - (x1 - x0) * _share(y1 - bottom, y1 - y0)
        terms.append((bottom - top) * _mean_clamped(start, end, columns))
    return jnp.clip(sum(terms[1:], terms[0]), 0, 4 * jnp.minimum(cross(p, q), 1))


def _part_inside(middle: Point, reach: Point, square: list[Interval]) -> Interval:
    """The t in [-1, 1] for which middle + t·reach is in the square, as Liang and Barsky find it."""
    first, last = jnp.full_like(middle[0], -1), jnp.full_like(middle[0], 1)
    for origin, slant, bounds in zip(middle, reach, square, strict=True):
        slant = jnp.where(abs(slant) < _SLIGHT, _SLIGHT, slant)
        low, high = (jnp.clip((bound - origin) / slant, first, last) for bound in bounds)
        first, last = jnp.minimum(low, high), jnp.maximum(low, high)
    return first, last


@clipped_area.defjvp
def _swept_area(
    primals: tuple[Point, Point, Point], tangents: tuple[Point, Point, Point]
) -> tuple[Array, Array]:
    """The area grows by what the part of each side that is inside the square sweeps outwards."""
    (centre, p, q), (drift, dp, dq) = primals, tangents
    square, terms = _square_from(centre), []
    sides = _in_turn(p, q)  # A side's middle, and the way from there to its end.
    for (middle, reach), (shift, turn) in zip(sides, _in_turn(dp, dq), strict=True):
        first, last = _part_inside(middle, reach, square)
        vx, vy = (drift[k] + shift[k] + turn[k] * ((first + last) / 2) for k in range(2))
        terms.append((last - first) * cross((vx, vy), reach))
    return clipped_area(*primals), sum(terms[1:], terms[0])
