"""ROI Align on a feature pyramid."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jdnn import checks
from jdnn.dtypes import common_type
from jdnn.geometry.options import RoiSumOptions
from jdnn.geometry.roi_align import aligned_runs
from jdnn.geometry.roi_bins import read_boxes
from jdnn.geometry.roi_levels import choose_levels, level_numbers
from jdnn.geometry.window import PerAxis
from jdnn.layouts import Blocked, Tensor, from_blocked, to_blocked
from jdnn.layouts.storage import Storage
from jdnn.ops._corners import ROTATED, read_format
from jdnn.ops._jit import Role, operator
from jdnn.ops._roi import (
    BOXES,
    read_bins,
    read_map,
    read_rois,
    read_sampling,
    sum_on_levels,
    warn_of_coarse_corners,
)
from jdnn.ops._rotated_roi import align_rotated, read_rotated_boxes
from jdnn.typing import BoxFormat, Implementation, Layout


def _list_of_maps(name: str, value: object) -> object:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a list of maps")
    return tuple(checks.traceable(f"{name}[{k}]", level) for k, level in enumerate(value))


@operator(levels=Role(_list_of_maps, stays_blocked=True), rois=BOXES, batch_like="rois")
def multiscale_roi_align(
    levels: Sequence[Tensor],
    rois: Tensor | Sequence[Tensor],
    output_size: PerAxis,
    *,
    spatial_scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    canonical_size: float = 224,
    canonical_level: int = 4,
    fmt: BoxFormat = "xyxy",
    layout: Layout = "channels_last",
    implementation: Implementation = None,
) -> Array | Blocked:
    """Pools each box from the one level that suits its size, as torchvision's `MultiScaleRoIAlign`.

    A level's number is -log2 of its scale, rounded. A box is pooled by `roi_align` from level

        floor(canonical_level + log2(sqrt(area) / canonical_size) + 1e-6)

    or else from the nearest that there is. Every route rounds each step of this correctly.
    PyTorch's square root errs in its last bit on some processors, so torchvision may pick the
    other level for an area within a part in 10⁶ of a boundary. As in torchvision, a box whose area
    is negative or NaN has no level, and gives 0, unless there is only one. Gradients reach every
    level and the corners.

    Args:
      levels: A list of `[N, H, W, C]`, finest first, with the same N and C.
      rois: `[R, 5]`: image index, x1, y1, x2, y2, in the image's pixels. A box whose index is
        outside [0, N) is padding, with zero output and gradient. Any other box with a NaN corner
        gives NaN. Or, as in torchvision, a list with a `[K, 4]` array of corners for each image.
        Rotated boxes are `[R, 6]`: image index, cx, cy, w, h, degrees.
      output_size: The number of bins: one integer, or (PH, PW).
      spatial_scales: The size of each level relative to the image. They are static, and each is
        about half of the last, as in (1/4, 1/8, 1/16, 1/32).
      sampling_ratio: The samples to a bin along each axis, as in `roi_align`.
      aligned: Whether pixel centres are at half-integers, as in Detectron2.
      canonical_size: The side of the smallest square that goes to `canonical_level`.
      canonical_level: That level's number.
      fmt: "xyxy", "xywh", "cxcywh", or "cxcywhr" for rotated boxes, as in `roi_align`.
      layout: "channels_last", or "channels_first" for PyTorch's tensors.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[R, PH, PW, C]`, of the levels' type. Integers and mixed types become at least float32.

    Example:
      >>> levels = [jnp.full((1, 256 // s, 256 // s, 1), float(s)) for s in (8, 16)]
      >>> rois = jnp.array([[0, 0, 0, 223, 223], [0, 0, 0, 224, 224]])
      >>> y = jdnn.multiscale_roi_align(levels, rois, 1, spatial_scales=(1 / 8, 1 / 16))
      >>> y.round().ravel().tolist()
      [8.0, 16.0]
    """
    max_samples, fmt = read_sampling(sampling_ratio, aligned), read_format(fmt)
    _check_positive("canonical_size", canonical_size)
    checks.integer("canonical_level", canonical_level)
    maps, storage = _read_levels(levels, layout)
    numbers = _read_scales(spatial_scales, len(maps))
    warn_of_coarse_corners(levels[0], rois, spatial_scales[0], layout)
    rois = read_rois(rois, maps[0], "levels[0]", fmt)
    bins = read_bins(output_size, rois)

    sides = rois[:, 3:5] if fmt == ROTATED else rois[:, 3:] - rois[:, 1:3]
    level, has_level = choose_levels(sides, numbers, canonical_size, canonical_level)

    def of_level(values: Sequence[float]) -> Array:
        return jnp.stack([jnp.asarray(value, rois.dtype) for value in values])[level]

    read = read_rotated_boxes if fmt == ROTATED else read_boxes
    boxes = read(rois, of_level(spatial_scales), maps[0].shape[0])
    if len(maps) > 1:
        boxes = boxes._replace(live=boxes.live & has_level)
    if fmt == ROTATED:
        degrees = rois[:, 5:]
        y = align_rotated(maps, level, boxes, degrees, bins, max_samples, aligned, implementation)
        return storage.restore(y)
    sizes = [of_level([x.shape[axis] for x in maps]) for axis in (2, 3)]
    runs, per_bin = aligned_runs(boxes, bins, sizes, max_samples, aligned)
    scales, options = [1 / g for g in per_bin], RoiSumOptions(max_samples)
    return storage.restore(sum_on_levels(maps, level, boxes, runs, scales, options, implementation))


def _check_positive(name: str, value: float) -> None:
    checks.number(name, value)
    if value <= 0:
        raise ValueError(f"{name} has the value {value}, but must be positive")


def _blocked_as(tag: str, level: Tensor) -> Blocked:
    if not isinstance(level, Blocked):
        return to_blocked(level, tag, layout="channels_first")
    return level if level.tag == tag else to_blocked(from_blocked(level), tag)


def _read_levels(levels: Sequence[Tensor], layout: Layout) -> tuple[list[Array], Storage]:
    """Each as [N, blocks, H, W, block], with one type and one block."""
    if not levels:
        raise ValueError("levels is empty, but must have at least one map")
    if tag := next((level.tag for level in levels if isinstance(level, Blocked)), None):
        levels = [_blocked_as(tag, level) for level in levels]
    read = [read_map(f"levels[{k}]", level, layout, (2,)) for k, level in enumerate(levels)]
    maps, (finest, storage) = [x for x, _ in read], read[0]
    for k, (x, other) in enumerate(read):
        fits = (x.shape[0], other.channels) == (finest.shape[0], storage.channels)
        needs = f"have the {finest.shape[0]} images and {storage.channels} channels of levels[0]"
        checks.shape(f"levels[{k}]", levels[k], fits, needs)
    pixels = sum(x.shape[0] * x.shape[2] * x.shape[3] for x in maps)
    checks.count("the number of pixels in levels", pixels)
    return [x.astype(common_type(*maps)) for x in maps], storage


def _read_scales(scales: Sequence[float], count: int) -> list[int]:
    """The levels' numbers."""
    if not isinstance(scales, tuple) or len(scales) != count:
        raise ValueError(
            f"spatial_scales is {scales}, but must list one for each of {count} levels"
        )
    for scale in scales:
        _check_positive("spatial_scales", scale)
    numbers = level_numbers(scales)
    if numbers != list(range(numbers[0], numbers[0] + count)):
        raise ValueError(
            f"spatial_scales is {scales}, but each must be about half of the last: "
            "levels go finest first, and a stride of 4 is a scale of 1/4"
        )
    return numbers
