"""ROI Align of rotated boxes, from one map or from a pyramid."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdnn import checks, forms
from jdnn.dtypes import accumulator_type, float_type
from jdnn.geometry.options import RoiSumOptions
from jdnn.geometry.roi_bins import Boxes, read_boxes
from jdnn.geometry.rotated_roi import lattices, longest_side
from jdnn.primitive.derivatives import with_derivatives_of
from jdnn.primitive.rules import contract
from jdnn.typing import Arrays, Implementation, Result, Shape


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

    operands = found._asdict() | {"image": boxes.image}
    operands["share"] = lax.stop_gradient(found.share).astype(accumulator_type(levels[0]))
    operands, levels = jax.tree.map(lambda array: array[None], (operands, levels))
    (_, _, blocks, _, _, block), options = levels[0].shape, RoiSumOptions(max_samples)
    wanted = {"out": Result((1, level.shape[0], blocks, *bins, block), float_type(levels[0]))}

    def on_map(x: Array, operands: Arrays) -> Array:
        return contract(forms.ROTATED_ROI_SUM, options, route, wanted, x=x, **operands)["out"]

    def at_once(levels: list[Array], level: Array, operands: Arrays) -> Array:
        form = forms.ROTATED_ROI_PYRAMID
        return contract(form, options, route, wanted, levels=levels, level=level.T, **operands)[
            "out"
        ]

    def level_by_level(levels: list[Array], level: Array, operands: Arrays) -> Array:
        own = (jnp.where(level[None] == k, operands["samples"], 0) for k in range(len(levels)))
        terms = (on_map(x, operands | {"samples": n}) for x, n in zip(levels, own, strict=True))
        return functools.reduce(jnp.add, terms)

    if len(levels) == 1:
        return on_map(levels[0], operands)[0]
    return with_derivatives_of(level_by_level, at_once)(levels, level, operands)[0]
