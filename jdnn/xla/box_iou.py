"""`forms.ROTATED_IOU` and its derivatives in XLA."""

import jax
import jax.numpy as jnp
from jax import Array

from jdnn.geometry.options import NoOptions
from jdnn.geometry.overlap import as_pairs, iou, pairwise_overlap
from jdnn.geometry.rotated_overlap import Pair, RotatedBox, iou_along
from jdnn.typing import Kernels, Result
from jdnn.xla.transpose import for_each


def _values(options: NoOptions, result: Result, *, a: Array, b: Array) -> Array:
    return iou(*pairwise_overlap(a, b))


def _derivative(
    name: str,
    options: NoOptions,
    result: Result,
    *,
    coordinates: Array,
    coordinate_tangents: list[Array],
    out: Array | None = None,
) -> Array:
    def pairs(boxes: Array) -> Pair:
        rows, columns = as_pairs(
            *jnp.split(boxes, [(result if out is None else out).shape[1]], axis=1)
        )
        return RotatedBox(*rows), RotatedBox(*columns)

    def forward(boxes: Array) -> Array:
        return iou_along(list(map(pairs, coordinate_tangents)), pairs(boxes))

    return forward(coordinates) if name == "out" else jax.vjp(forward, coordinates)[1](out)[0]


KERNELS: Kernels = {"out": _values}
DERIVATIVE_KERNELS = for_each(_derivative, "out", "coordinates")
