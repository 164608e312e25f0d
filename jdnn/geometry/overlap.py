"""Intersection over union, rounded on every route as torchvision rounds it on a CPU."""

import functools
from collections.abc import Sequence, Sized

import jax.numpy as jnp
from jax import Array, lax

from jdnn.geometry.division import divide
from jdnn.geometry.rotated_overlap import RotatedBox, rotated_overlap

# x1, y1, x2 and y2, as four arrays. A volume has six.
Corners = Sequence[Array]


def area(box: Corners) -> Array:
    """0 for a box that is inverted along any axis.

    Clamping the product, not the height, keeps it from being fused into a later sum unrounded,
    which could move an IoU across a threshold.
    """
    *sides, last = (high - low for low, high in zip(*_ends(box), strict=True))
    return jnp.maximum(functools.reduce(jnp.multiply, (jnp.maximum(s, 0) for s in sides)) * last, 0)


def _ends(box: Corners) -> tuple[Corners, Corners]:
    return box[: len(box) // 2], box[len(box) // 2 :]


def overlap(a: Corners, b: Corners, areas: Array) -> tuple[Array, Array]:
    """The numerator and denominator of the IoU of two boxes, given the sum of their areas.

    An empty union counts as 1, so that its IoU is 0.
    """
    lows, highs = zip(_ends(a), _ends(b), strict=True)
    intersection = area([*map(jnp.maximum, *lows), *map(jnp.minimum, *highs)])
    return intersection, jnp.where(areas == 0, 1, areas - intersection)


def is_rotated(fields: Sized) -> bool:
    """Whether a box is given by the fields of a `RotatedBox`, and not by its corners."""
    return len(fields) == len(RotatedBox._fields)


def as_pairs(a: Array, b: Array) -> tuple[Corners, Corners]:
    """The fields of a as [..., A, 1], and those of b as [..., 1, B]."""
    return jnp.unstack(a[..., None, :], axis=-1), jnp.unstack(b[..., None, :, :], axis=-1)


def pairwise_overlap(a: Array, b: Array) -> tuple[Array, Array]:
    """The overlap of each of a [..., A, fields] with each of b [..., B, fields]."""
    rows, columns = as_pairs(a, b)
    if is_rotated(rows):
        return rotated_overlap(RotatedBox(*rows), RotatedBox(*columns))
    return overlap(rows, columns, area(rows) + area(columns))


def iou(intersection: Array, union: Array) -> Array:
    """The quotient in XLA. Only a CPU's own division of two arrays rounds as IEEE does."""
    return lax.platform_dependent(intersection, union, cpu=jnp.divide, default=divide)
