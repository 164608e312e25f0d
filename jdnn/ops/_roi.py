"""What the ROI operators share: their arguments, and the two ways to reduce a bin's samples."""

import functools
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn import checks, forms
from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import NoOptions, RoiMaxOptions, RoiSumOptions
from jdnn.geometry.roi_bins import Boxes, Run, neighbours
from jdnn.geometry.taps import OUTSIDE
from jdnn.geometry.window import PerAxis
from jdnn.layouts import Tensor
from jdnn.layouts.axes import channels_last
from jdnn.ops._jit import Role
from jdnn.primitive.derivatives import unless_differentiated, with_tangent_of
from jdnn.primitive.rules import contract
from jdnn.typing import Arrays, Implementation, Layout, Result, Shape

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
) -> tuple[Array, Array, Shape, Array]:
    """Checks the arguments. Returns x channels-last, and rois and scale as coordinates."""
    x = channels_last("x", checks.real("x", x), layout, (2,))
    images, height, width, _ = x.shape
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
    return x, rois.astype(dtype), bins, scale.astype(dtype)


def _check_corners(corners: Array, x: Array) -> None:
    longest = max(x.shape[1:3])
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
    """What both ROI forms take, as one set of images and boxes."""
    operands = {"x": x, "image": boxes.image}
    for axis, (first, step, count) in zip("yx", runs, strict=True):
        parts = jnp.broadcast_arrays(
            first, step, jnp.where(boxes.live, count, 0).astype(first.dtype)
        )
        operands[f"runs_{axis}"] = lax.stop_gradient(jnp.stack(parts, axis=-1))
    return {name: array[None] for name, array in operands.items()}


def _result_shape(x: Array, runs: list[Run]) -> Shape:
    return 1, *runs[0].first.shape, runs[1].first.shape[1], x.shape[-1]


def sum_samples(
    x: Array,
    boxes: Boxes,
    runs: list[Run],
    scales: Sequence[Array | int],
    max_samples: int | None,
    route: Implementation,
) -> Array:
    """Each bin's sum of bilinear samples, times a constant scale per axis and box."""
    operands = _operands(x, boxes, runs)
    for axis, run, scale in zip("yx", runs, scales, strict=True):
        # These are 0, but they carry the derivatives with respect to the boxes.
        tangents = (scale * (part - lax.stop_gradient(part)) for part in (run.first, run.step))
        terms = jnp.broadcast_arrays(jnp.where(boxes.undefined, jnp.nan, scale), *tangents)
        terms = [term.astype(accumulator_type(x)) for term in terms]
        operands[f"terms_{axis}"] = jnp.stack(terms, axis=-1)[None]
    wanted = {"out": Result(_result_shape(x, runs), x.dtype)}
    return contract(forms.ROI_SUM, RoiSumOptions(max_samples), route, wanted, **operands)["out"][0]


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
    shape = _result_shape(x, runs)
    results = {"out": Result(shape, x.dtype), "argmax": Result(shape, jnp.uint32)}

    def search(names: list[str], x: Array, boxes: Boxes, runs: list[Run], whole: Array) -> Arrays:
        initial = jnp.where(whole & boxes.live[..., None], -jnp.inf, 0)
        initial = jnp.where(boxes.undefined[..., None], jnp.nan, initial)
        operands = _operands(lax.stop_gradient(x), boxes, runs)
        operands["initial"] = initial.astype(accumulator_type(x))[None]
        wanted = {name: results[name] for name in names}
        found = contract(forms.ROI_MAX, options, route, wanted, **operands)
        return {name: array[0] for name, array in found.items()}

    def with_argmax(x: Array, boxes: Boxes, runs: list[Run], whole: Array) -> Array:
        found = search(["out", "argmax"], x, boxes, runs, whole)
        if options.interpolated:
            return with_tangent_of(found["out"], _sample(x, boxes, runs, found["argmax"], route))
        return with_tangent_of(found["out"], _pick(x, found["argmax"], route))

    maximum = unless_differentiated(lambda *args: search(["out"], *args)["out"], with_argmax)
    return maximum(x, boxes, runs, whole)


def _pick(x: Array, rows: Array, route: Implementation) -> Array:
    """Each channel's own pixel, by its row in x as [N·H·W, C]; 0 for a row past the last."""
    operands = {"x": lax.collapse(x, 0, 3)[None], "rows": lax.collapse(rows, 0, -1)[None]}
    wanted = {"out": Result(operands["rows"].shape, x.dtype)}
    picked = contract(forms.ROI_PICK, NoOptions(), route, wanted, **operands)["out"]
    return picked.reshape(rows.shape)


def _sample(x: Array, boxes: Boxes, runs: list[Run], number: Array, route: Implementation) -> Array:
    """The sample with this row-major number in its bin, for every bin and channel."""
    run_y = [part[:, :, None, None] for part in runs[0]]
    run_x = [part[:, None, :, None] for part in runs[1]]
    _, height, width, _ = x.shape
    t, s = jnp.divmod(number.astype(jnp.int32), jnp.maximum(run_x[2], 1).astype(jnp.int32))

    unit = jnp.ones((), accumulator_type(x)), 0, 0
    axes = neighbours(run_y, unit, t, height), neighbours(run_x, unit, s, width)
    taps = list(itertools.product(*axes))
    top = boxes.image[:, None, None, None] * height
    rows = jnp.stack([(top + row) * width + column for (row, _), (column, _) in taps], axis=1)
    rows = jnp.where(number[:, None] == OUTSIDE, OUTSIDE, rows.astype(jnp.uint32))
    corners = jnp.unstack(_pick(x.astype(accumulator_type(x)), rows, route), axis=1)
    parts = (
        value * (down * across)
        for value, ((_, down), (_, across)) in zip(corners, taps, strict=True)
    )
    return functools.reduce(jnp.add, parts).astype(x.dtype)
