"""What the ROI operators share: their arguments, and the two ways to reduce a bin's samples."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn import checks, forms
from jdnn.dtypes import accumulator_type, float_type
from jdnn.geometry.options import RoiMaxOptions, RoiSumOptions
from jdnn.geometry.roi_bins import Boxes, SampleRun, along_axis, axis_names
from jdnn.geometry.roi_search import argmax_type
from jdnn.geometry.window import PerAxis
from jdnn.layouts import Blocked, Tensor
from jdnn.layouts.storage import Storage, as_blocks
from jdnn.ops._corners import COLUMNS, ROTATED, ROTATED_HINT, VOLUME_COLUMNS, as_corners
from jdnn.ops._jit import Role
from jdnn.primitive.derivatives import unless_differentiated, with_derivatives_of
from jdnn.primitive.rules import contract
from jdnn.typing import Arrays, BoxFormat, Implementation, Layout, Result, Results, Shape

# A bin's samples are counted in 32 bits, and in an image there can be 4 to a pixel.
_PIXEL_LIMIT = 2**27


def _array_or_list(name: str, value: object) -> object:
    """One array, or a tuple with an array for each image."""
    if isinstance(value, list | tuple) and any(np.ndim(entry) == 2 for entry in value):
        return tuple(checks.array(name, entry) for entry in value)
    return checks.traceable(name, value)


BOXES = Role(_array_or_list)


def read_map(name: str, x: Tensor, layout: Layout, ranks: Shape) -> tuple[Array, Storage]:
    """As [N, blocks, spatial..., block]."""
    x, storage = as_blocks(name, x, layout, ranks)
    x = x if x.dtype.kind in "iu" else checks.real(name, x)  # Kernels convert as they read.
    sizes = x.shape[2:-1]
    checks.map_size(name, sizes)
    checks.at_most(f"the number of pixels in an image of {name}", math.prod(sizes), _PIXEL_LIMIT)
    checks.count(f"the number of pixels in {name}", x.shape[0] * math.prod(sizes))
    return x, storage


def read_rois(rois: Tensor | Sequence[Tensor], x: Array, name: str, fmt: BoxFormat) -> Array:
    """Boxes on the map that has this name, in the type of coordinates: corners, unless rotated."""
    names = _column_names(x, fmt)
    if isinstance(rois, tuple):
        rois = _with_image_index([checks.real("rois", each) for each in rois], x, name, names)
    rois = checks.real("rois", rois)
    columns = ["image", *names]
    if rois.shape[1:] != (len(columns),):
        raise checks.ShapeError(
            f"rois has shape {rois.shape}, but must be [R, {len(columns)}]: {', '.join(columns)}"
            + ROTATED_HINT * (rois.shape[1:] == (6,) and len(names) == 4)
        )
    checks.resolution("rois", rois, x.shape[0], f"the {x.shape[0]} images of {name}")
    rois = rois.astype(accumulator_type(x, rois))
    if fmt in ("xyxy", ROTATED):
        return rois
    return jnp.concatenate([rois[:, :1], as_corners(rois[:, 1:], fmt)], axis=1)


def read_bins(output_size: PerAxis, rois: Array) -> Shape:
    bins = checks.integers("output_size", output_size, (rois.shape[1] - 1) // 2)
    checks.at_most("output_size", max(bins), 2**15)
    checks.count("the number of bins", rois.shape[0] * math.prod(bins))
    return bins


def read_sampling(sampling_ratio: int, aligned: bool) -> int | None:
    """The samples to a bin along each axis, or None if they adapt to the box."""
    checks.flag("aligned", aligned)
    checks.at_most("sampling_ratio", checks.integer("sampling_ratio", sampling_ratio), 2**15)
    return sampling_ratio if sampling_ratio > 0 else None


def read_arguments(
    x: Tensor,
    rois: Tensor | Sequence[Tensor],
    output_size: PerAxis,
    spatial_scale: float | Array,
    layout: Layout,
    ranks: Shape,
    fmt: BoxFormat = "xyxy",
) -> tuple[Array, Storage, Array, Shape, Array]:
    """Checks the arguments of an operator with one map."""
    x, storage = read_map("x", x, layout, ranks)
    rois = read_rois(rois, x, "x", fmt)
    bins = read_bins(output_size, rois)
    scale = checks.real("spatial_scale", spatial_scale)
    if scale.ndim:
        raise ValueError(f"spatial_scale has shape {scale.shape}, but must be a scalar")
    return x, storage, rois, bins, scale.astype(rois.dtype)


def _column_names(x: Array, fmt: BoxFormat) -> Sequence[str]:
    is_volume = x.ndim == 6
    if is_volume and fmt != "xyxy":
        raise ValueError(f'fmt is "{fmt}", but must be "xyxy" when x is a volume')
    return VOLUME_COLUMNS if is_volume else COLUMNS[fmt]


def warn_of_coarse_corners(
    x: Any, rois: Any, spatial_scale: Any = 1.0, layout: object = "channels_last", **_: object
) -> None:
    """Corners count the image's pixels, which are more than the map's by the scale.

    The arguments are not yet checked. A scale that is traced has no value, and counts as 1.
    """
    halves = [each for each in jax.tree.leaves(rois) if jnp.result_type(each).itemsize == 2]
    if not halves:
        return
    is_last = layout == "channels_last" and not isinstance(x, Blocked)
    sizes = np.shape(x)[1:-1] if is_last else np.shape(x)[2:]
    longest = max((size for size in sizes if isinstance(size, int)), default=0)
    is_known = not isinstance(spatial_scale, jax.core.Tracer) and np.shape(spatial_scale) == ()
    if is_known and 0 < (scale := np.asarray(spatial_scale).item()) < 1:
        longest = round(longest / scale)
    for corners in halves:
        checks.resolution("rois", corners, longest, f"the {longest} pixels of an axis of the image")


def _with_image_index(per_image: list[Array], x: Array, name: str, names: Sequence[str]) -> Array:
    """One array of boxes, from a list of each image's corners."""
    if isinstance(images := x.shape[0], int) and len(per_image) > images:
        raise ValueError(
            f"rois lists the boxes of {len(per_image)} images, but {name} has {images}"
        )
    dtype, rows = accumulator_type(*per_image), []
    for image, corners in enumerate(per_image):
        if corners.shape != (0,) and corners.shape[1:] != (len(names),):
            raise ValueError(
                f"rois[{image}] has shape {corners.shape}, "
                f"but must be [K, {len(names)}]: {', '.join(names)}"
            )
        corners = corners.reshape(corners.shape[0], len(names)).astype(dtype)
        rows.append(jnp.pad(corners, [(0, 0), (1, 0)], constant_values=image))
    return jnp.concatenate(rows)


def _operands(boxes: Boxes, runs: list[SampleRun]) -> Arrays:
    """What all ROI forms take, as one set of boxes."""
    operands = {"image": boxes.image}
    for axis, (first, step, count) in zip(axis_names(len(runs)), runs, strict=True):
        parts = jnp.broadcast_arrays(
            first, step, jnp.where(boxes.live, count, 0).astype(first.dtype)
        )
        operands[f"runs_{axis}"] = lax.stop_gradient(jnp.stack(parts, axis=-1))
    return {name: array[None] for name, array in operands.items()}


def _terms(x: Array, runs: list[SampleRun], scales: Sequence[Array | int]) -> Arrays:
    """Each run's three terms: its scale, and two zeros that carry the derivatives of the boxes."""
    operands = {}
    for axis, run, scale in zip(axis_names(len(runs)), runs, scales, strict=True):
        zeros = (scale * (part - lax.stop_gradient(part)) for part in (run.first, run.step))
        terms = [term.astype(accumulator_type(x)) for term in jnp.broadcast_arrays(scale, *zeros)]
        operands[f"terms_{axis}"] = jnp.stack(terms, axis=-1)[None]
    return operands


def _sum_operands(
    x: Array, boxes: Boxes, runs: list[SampleRun], scales: Sequence[Array | int]
) -> Arrays:
    scales = [jnp.where(boxes.undefined, jnp.nan, scale) for scale in scales]
    return _operands(boxes, runs) | _terms(x, runs, scales)


def _result(x: Array, runs: list[SampleRun]) -> Result:
    boxes, bins = runs[0].first.shape[0], [run.first.shape[1] for run in runs]
    return Result((1, boxes, x.shape[1], *bins, x.shape[-1]), float_type(x))


def sum_samples(
    x: Array,
    boxes: Boxes,
    runs: list[SampleRun],
    scales: Sequence[Array | int],
    options: RoiSumOptions,
    route: Implementation,
) -> Array:
    """Each bin's sum of bilinear samples, times a constant scale per axis and box."""
    operands = {"x": x[None]} | _sum_operands(x, boxes, runs, scales)
    return contract(forms.ROI_SUM, options, route, {"out": _result(x, runs)}, **operands)["out"][0]


def sum_on_levels(
    levels: list[Array],
    level: Array,
    boxes: Boxes,
    runs: list[SampleRun],
    scales: Sequence[Array],
    options: RoiSumOptions,
    route: Implementation,
) -> Array:
    """`sum_samples`, with each box on its own `level` [R, 1]."""

    def at_once(
        levels: list[Array], level: Array, boxes: Boxes, runs: list[SampleRun], scales: list[Array]
    ) -> Array:
        operands = _sum_operands(levels[0], boxes, runs, scales)
        maps, wanted = [x[None] for x in levels], {"out": _result(levels[0], runs)}
        results = contract(
            forms.ROI_PYRAMID, options, route, wanted, levels=maps, level=level.T, **operands
        )
        return results["out"][0]

    def level_by_level(
        levels: list[Array], level: Array, boxes: Boxes, runs: list[SampleRun], scales: list[Array]
    ) -> Array:
        """A gradient never forms these terms: each takes the same cotangent, for its own boxes."""
        own = (boxes._replace(live=boxes.live & (level == k)) for k in range(len(levels)))
        pairs = zip(levels, own, strict=True)
        terms = (sum_samples(x, some, runs, scales, options, route) for x, some in pairs)
        return functools.reduce(jnp.add, terms)

    return with_derivatives_of(level_by_level, at_once)(levels, level, boxes, runs, scales)


def _floor(boxes: Boxes, whole: Array) -> Array:
    """What a maximum starts from: -inf for a `whole` run, NaN for an undefined box, or else 0.

    It is a quotient because XLA stores one. It would redo a `where`, and all that leads up to it,
    for every bin of the other axes.
    """
    whole &= boxes.live
    return jnp.where(boxes.undefined, jnp.nan, jnp.where(whole, -1, 0)) / jnp.where(whole, 0, 1)


def largest(
    x: Array,
    boxes: Boxes,
    runs: list[SampleRun],
    whole: list[Array],
    options: RoiMaxOptions,
    route: Implementation,
) -> Array:
    """Each bin's largest pixel or sample. A 0 takes part unless all its runs are `whole` [R, P].

    The derivatives are those of the first maximum alone.
    """
    out = _result(x, runs)
    results = {"out": out, "argmax": Result(out.shape, argmax_type(x.shape[2:-1], options))}

    floors = [along_axis(_floor(boxes, each), k, len(runs), 1) for k, each in enumerate(whole)]
    initial = functools.reduce(jnp.maximum, floors)

    def search(
        wanted: Results, x: Array, boxes: Boxes, runs: list[SampleRun], initial: Array
    ) -> Arrays:
        operands = {"x": lax.stop_gradient(x)[None]} | _operands(boxes, runs)
        operands["initial"] = initial.astype(accumulator_type(x))[None]
        return contract(forms.ROI_MAX, options, route, wanted, **operands)

    def pick(found: Arrays, x: Array, boxes: Boxes, runs: list[SampleRun]) -> Array:
        operands = {"x": x[None], "argmax": found["argmax"]} | _operands(boxes, runs)
        if options.interpolated:
            operands |= _terms(x, runs, [1] * len(runs))
        return contract(forms.ROI_PICK, options, route, {"out": out}, **operands)["out"]

    def with_argmax(x: Array, boxes: Boxes, runs: list[SampleRun], initial: Array) -> Array:
        found = search(results, x, boxes, runs, initial)
        return with_derivatives_of(pick, lambda found, *_: found["out"])(found, x, boxes, runs)

    maximum = unless_differentiated(lambda *args: search({"out": out}, *args)["out"], with_argmax)
    return maximum(x, boxes, runs, initial)[0]
