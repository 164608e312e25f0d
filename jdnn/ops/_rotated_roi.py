"""ROI Align of rotated boxes, from one map or from a pyramid."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jdnn import checks, forms
from jdnn.dtypes import accumulator_type, float_type
from jdnn.geometry.options import RotatedRoiOptions
from jdnn.geometry.roi_bins import Boxes, read_boxes
from jdnn.geometry.rotated_roi import AlignRule, lattices, longest_side
from jdnn.primitive.rules import contract
from jdnn.typing import Implementation, Result, Shape


def read_rotated_boxes(rois: Array, scale: Array, images: int) -> Boxes:
    """Their `ends` are a centre and a size. An angle that is not finite counts as a NaN corner."""
    upright = jnp.where(jnp.isfinite(rois[:, 5:]), rois[:, 1:5], jnp.nan)
    return read_boxes(jnp.concatenate([rois[:, :1], upright], axis=1), scale, images)


def align_rotated(
    levels: Sequence[Array],
    level: Array,
    boxes: Boxes,
    degrees: Array,
    bins: Shape,
    max_samples: int | None,
    aligned: bool,
    route: Implementation,
) -> Array:
    """Each bin's mean, with each box on its own `level`. That and `degrees` are [R, 1]."""
    shapes = tuple(x.shape[2:-1] for x in levels)
    for shape in shapes:
        most = longest_side(shape, max_samples) ** 2
        checks.count("the number of samples that the map and sampling_ratio allow a bin", most)
    sizes = [
        jnp.stack([jnp.asarray(n, degrees.dtype) for n in axis])[level]
        for axis in zip(*shapes, strict=True)
    ]
    found = lattices(boxes, degrees, bins, sizes, max_samples, aligned)

    x = jnp.concatenate([lax.collapse(x, 2, 4) for x in levels], axis=2)
    operands = found._asdict() | {"x": x, "image": boxes.image, "level": level[:, 0]}
    operands["share"] = lax.stop_gradient(found.share).astype(accumulator_type(x))
    leading = boxes.image.shape[0], x.shape[1]
    y = contract(
        forms.ROTATED_ROI_SUM,
        RotatedRoiOptions(AlignRule(shapes), max_samples and max_samples**2),
        route,
        {"out": Result((1, *leading, math.prod(bins), x.shape[-1]), float_type(x))},
        **{name: array[None] for name, array in operands.items()},
    )["out"]
    return y.reshape(*leading, *bins, x.shape[-1])
