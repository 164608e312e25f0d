"""What the ROI operators share: their arguments, and the two ways to reduce a bin's samples."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn import checks, forms
from jdnn.dtypes import FLOATS, accumulator_type
from jdnn.geometry.options import RoiMaxOptions, RoiSumOptions
from jdnn.geometry.roi_bins import Boxes, Run
from jdnn.geometry.roi_search import argmax_type
from jdnn.geometry.window import PerAxis
from jdnn.layouts import Tensor
from jdnn.layouts.storage import Storage, as_blocks
from jdnn.ops._jit import Role
from jdnn.primitive.derivatives import unless_differentiated, with_derivatives_of
from jdnn.primitive.rules import contract
from jdnn.typing import Arrays, Implementation, Layout, Result, Results, Shape

# A bin's samples are counted in 32 bits, and there can be 4 to a pixel.
_PIXEL_LIMIT = 2**27


def _read_rois(name: str, value: object) -> object:
    """One array, or a tuple with an array for each image."""
    if isinstance(value, list | tuple) and any(np.ndim(entry) == 2 for entry in value):
        return tuple(checks.array(name, entry) for entry in value)
    return checks.traceable(name, value)


BOXES = Role(_read_rois)


def read_arguments(
    x: Tensor,
    rois: Tensor | Sequence[Tensor],
    output_size: PerAxis,
    spatial_scale: float | Array,
    layout: Layout,
) -> tuple[Array, Storage, Array, Shape, Array]:
    """Checks the arguments. Returns x as [N, blocks, H, W, block], and the rest as coordinates."""
    x, storage = as_blocks("x", x, layout, (2,))
    x = x if x.dtype.kind in "iu" else checks.real("x", x)  # Kernels convert as they read.
    images, _, height, width, _ = x.shape
    checks.map_size("x", (height, width))
    checks.at_most("the number of pixels in an image of x", height * width, _PIXEL_LIMIT)
    checks.count("the number of pixels in x", images * height * width)
    if isinstance(rois, tuple):
        rois = _with_image_index([checks.real("rois", each) for each in rois], x)
    rois = checks.real("rois", rois)
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ValueError(f"rois has shape {rois.shape}, but must be [R, 5]: image, x1, y1, x2, y2")
    checks.resolution("rois", rois, images, f"the {images} images of x")
    _check_corners(rois, x)
    bins = checks.integers("output_size", output_size, 2)
    checks.at_most("output_size", max(bins), 2**15)
    checks.count("the number of bins", rois.shape[0] * bins[0] * bins[1])
    scale = checks.real("spatial_scale", spatial_scale)
    if scale.ndim:
        raise ValueError(f"spatial_scale has shape {scale.shape}, but must be a scalar")
    dtype = accumulator_type(x, rois)
    return x, storage, rois.astype(dtype), bins, scale.astype(dtype)


def _check_corners(corners: Array, x: Array) -> None:
    longest = max(x.shape[2:4])
    checks.resolution("rois", corners, longest, f"the {longest} pixels of an axis of x")


def _with_image_index(per_image: list[Array], x: Array) -> Array:
    """[R, 5], from a list of each image's [K, 4]."""
    if isinstance(images := x.shape[0], int) and len(per_image) > images:
        raise ValueError(f"rois lists the boxes of {len(per_image)} images, but x has {images}")
    dtype, rows = accumulator_type(*per_image), []
    for image, corners in enumerate(per_image):
        if corners.shape != (0,) and corners.shape[1:] != (4,):
            raise ValueError(
                f"rois[{image}] has shape {corners.shape}, but must be [K, 4]: x1, y1, x2, y2"
            )
        _check_corners(corners, x)
        corners = corners.reshape(corners.shape[0], 4).astype(dtype)
        rows.append(jnp.pad(corners, [(0, 0), (1, 0)], constant_values=image))
    return jnp.concatenate(rows)


def _operands(x: Array, boxes: Boxes, runs: list[Run]) -> Arrays:
    """What all ROI forms take, as one set of images and boxes."""
    operands = {"x": x, "image": boxes.image}
    for axis, (first, step, count) in zip("yx", runs, strict=True):
        parts = jnp.broadcast_arrays(
            first, step, jnp.where(boxes.live, count, 0).astype(first.dtype)
        )
        operands[f"runs_{axis}"] = lax.stop_gradient(jnp.stack(parts, axis=-1))
    return {name: array[None] for name, array in operands.items()}


def _terms(x: Array, runs: list[Run], scales: Sequence[Array | int]) -> Arrays:
    """Each run's three terms: its scale, and two zeros that carry the derivatives of the boxes."""
    operands = {}
    for axis, run, scale in zip("yx", runs, scales, strict=True):
        zeros = (scale * (part - lax.stop_gradient(part)) for part in (run.first, run.step))
        terms = [term.astype(accumulator_type(x)) for term in jnp.broadcast_arrays(scale, *zeros)]
        operands[f"terms_{axis}"] = jnp.stack(terms, axis=-1)[None]
    return operands


def _result(x: Array, runs: list[Run]) -> Result:
    (boxes, bins_y), (_, bins_x) = (run.first.shape for run in runs)
    dtype = x.dtype if x.dtype in FLOATS else jnp.float32
    return Result((1, boxes, x.shape[1], bins_y, bins_x, x.shape[-1]), dtype)


def sum_samples(
    x: Array,
    boxes: Boxes,
    runs: list[Run],
    scales: Sequence[Array | int],
    options: RoiSumOptions,
    route: Implementation,
) -> Array:
    """Each bin's sum of bilinear samples, times a constant scale per axis and box."""
    scales = [jnp.where(boxes.undefined, jnp.nan, scale) for scale in scales]
    operands = _operands(x, boxes, runs) | _terms(x, runs, scales)
    return contract(forms.ROI_SUM, options, route, {"out": _result(x, runs)}, **operands)["out"][0]


def largest(
    x: Array,
    boxes: Boxes,
    runs: list[Run],
    whole: Array,
    options: RoiMaxOptions,
    route: Implementation,
) -> Array:
    """Each bin's largest pixel or sample. A 0 takes part unless the bin is `whole` [R, PH, PW].

    The derivatives are those of the first maximum alone.
    """
    out = _result(x, runs)
    results = {"out": out, "argmax": Result(out.shape, argmax_type(x.shape[2:4], options))}

    def search(wanted: Results, x: Array, boxes: Boxes, runs: list[Run], whole: Array) -> Arrays:
        initial = jnp.where(whole & boxes.live[..., None], -jnp.inf, 0)
        initial = jnp.where(boxes.undefined[..., None], jnp.nan, initial)
        operands = _operands(lax.stop_gradient(x), boxes, runs)
        operands["initial"] = initial.astype(accumulator_type(x))[None]
        return contract(forms.ROI_MAX, options, route, wanted, **operands)

    def pick(found: Arrays, x: Array, boxes: Boxes, runs: list[Run]) -> Array:
        operands = _operands(x, boxes, runs) | {"argmax": found["argmax"]}
        if options.interpolated:
            operands |= _terms(x, runs, [1, 1])
        return contract(forms.ROI_PICK, options, route, {"out": out}, **operands)["out"]

    def with_argmax(x: Array, boxes: Boxes, runs: list[Run], whole: Array) -> Array:
        found = search(results, x, boxes, runs, whole)
        return with_derivatives_of(pick, lambda found, *_: found["out"])(found, x, boxes, runs)

    maximum = unless_differentiated(lambda *args: search({"out": out}, *args)["out"], with_argmax)
    return maximum(x, boxes, runs, whole)[0]
