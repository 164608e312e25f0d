"""Intersection over union, rounded on every route as torchvision rounds it on a CPU."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jdnn.geometry.division import divide

# x1, y1, x2 and y2, as four arrays.
Corners = Sequence[Array]


def area(box: Corners) -> Array:
    """0 for a box that is inverted along either axis.

    Clamping the product, not the height, keeps it from being fused into a later sum unrounded,
    which could move an IoU across a threshold.
    """
    x1, y1, x2, y2 = box
    return jnp.maximum(jnp.maximum(x2 - x1, 0) * (y2 - y1), 0)


def overlap(a: Corners, b: Corners, areas: Array) -> tuple[Array, Array]:
    """The numerator and denominator of the IoU of two boxes, given the sum of their areas.

    An empty union counts as 1, so that its IoU is 0.
    """
    intersection = area([*map(jnp.maximum, a[:2], b[:2]), *map(jnp.minimum, a[2:], b[2:])])
    return intersection, jnp.where(areas == 0, 1, areas - intersection)


def pairwise_overlap(a: Array, b: Array) -> tuple[Array, Array]:
    """`overlap` of each of a [A, 4] with each of b [B, 4]."""
    rows, columns = jnp.unstack(a[:, None], axis=2), jnp.unstack(b[None], axis=2)
    return overlap(rows, columns, area(rows) + area(columns))


def iou(intersection: Array, union: Array) -> Array:
    """The quotient in XLA. Only a CPU's own division of two arrays rounds as IEEE does."""
    return lax.platform_dependent(intersection, union, cpu=jnp.divide, default=divide)
