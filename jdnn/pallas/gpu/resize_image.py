"""`forms.RESIZE_IMAGE` and its gradient: for each axis, a table of weights and then a pass."""

import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jdnn.geometry import image_filters as filters
from jdnn.geometry.image_filters import CropAxis, Method
from jdnn.geometry.options import ResizeImageOptions
from jdnn.pallas.gpu.channels import Split
from jdnn.pallas.gpu.device import Gpu
from jdnn.pallas.image_taps import Taps, apply_taps, transpose_taps
from jdnn.pallas.llvm.intrinsics import clamped
from jdnn.pallas.loops import each, fold, unsigned
from jdnn.typing import GridPoint, Index, Kernels, Ref, Refs, Result, Shape

PassKind = Literal["copy", "filter", "transpose"]


def _list_axis(
    gpu: Gpu, method: Method, spans: Array, sources: int, targets: int, sums: np.dtype
) -> Taps[Array]:
    """A thread owns one target of one span, which is an origin and a length.

    The targets that touch the canvas are consecutive, and take equal slots of the table in turn.
    There are enough: a filter that is stretched over more pixels is one of fewer such targets.
    """
    room = math.ceil(4 * filters.RADIUS[method] + 3) * (max(sources, targets) + 2)

    def axis_of(span: Ref) -> CropAxis:
        return CropAxis(method, sources, span[0], span[1], span[1].astype(np.float64) / targets)

    def nearest_centres(ids: GridPoint, spans: Ref, centres: Ref) -> None:
        """Each follows from the last, so a thread owns a whole span."""
        axis = axis_of(spans.at[ids[0]])

        def store_centre(target: Index, centre: Array) -> Array:
            centres[ids[0], target] = centre
            return axis.next_nearest(centre)

        fold(targets, store_centre, axis.next_nearest())

    def image_taps(ids: GridPoint, spans: Ref, centres: list[Ref], results: Refs) -> None:
        (crop, target), tables = ids, Taps(**results)
        axis = axis_of(spans.at[crop])
        window = axis.window(centres[0][ids] if centres else axis.centre(target))
        count = window.stop - window.first
        reach = filters.RADIUS[method] * jnp.maximum(axis.step, 1)
        slot = jnp.minimum((2 * reach).astype(np.int32) + 2, sources)
        start = target % (room // slot) * slot

        def add_response(k: Index, total: Array) -> Array:
            return total + axis.response(window, window.low + k)

        covered = jnp.where(count > 0, window.high - window.low, 0)
        total = fold(covered, add_response, jnp.zeros((), np.float64))

        @each(count)
        def store_weight(k: Index) -> None:
            response = axis.response(window, window.first - axis.origin + k)
            tables.weights[crop, start + k] = filters.normalised(response, total, sums)

        tables.first[ids], tables.stop[ids] = window.first, window.stop
        tables.offsets[ids] = start - window.first

    grid, centres = (len(spans), targets), []
    if method == "nearest":
        centres.append(gpu.run(nearest_centres, Result(grid, np.float64), grid[:1], [spans]))
    results = dict.fromkeys(Taps._fields, Result(grid, np.int32))
    results["weights"] = Result((len(spans), room), sums)
    return Taps(**gpu.run(image_taps, results, grid, [spans, centres]))


def _list_taps(
    gpu: Gpu, method: Method, canvas: Shape, size: Shape, crop: Array | None, sums: np.dtype
) -> list[Taps[Array]]:
    """Those of the rows and of the columns."""
    crop = filters.whole(canvas) if crop is None else crop
    return [_list_axis(gpu, method, crop[:, k::2], canvas[k], size[k], sums) for k in (0, 1)]


def _one_pass(
    gpu: Gpu,
    x: Array,
    axis: int,
    taps: Taps[Array],
    chosen: Array,
    dtype: np.dtype,
    *,
    kind: PassKind,
) -> Array:
    """Along axis 0 or 1 of the `chosen` images. A thread owns one target in a few lines.

    Down an image, a whole row counts as a pixel's channels. Across it, rows count as blocks.
    """
    before, after = x.shape[1 : axis + 2], x.shape[axis + 3 :]
    images, lines, depth, targets = len(x), math.prod(before), math.prod(after), taps.first.shape[1]
    split = Split.for_loads(gpu, lines, depth, x.dtype)

    def resize_image(ids: GridPoint, x: Ref, tables: Taps[Ref], chosen: Ref, out: Ref) -> None:
        image, stack, target, chunk = ids
        channels, own = split.channels(stack, chunk), tables.of_image(image)

        def read(source: Index) -> Array:
            return channels.load(x.at[image], unsigned(source))

        @pl.when(chosen[image] != 0)
        def store_target() -> None:
            if kind == "copy":
                pixel = channels.load(x.at[image], clamped(own.first[target]))
                value = jnp.where(
                    own.first[target] < own.stop[target], pixel, jnp.zeros_like(pixel)
                )
            else:
                value = apply_taps(own, target, read, channels.size, x.dtype, kind == "transpose")
            channels.store(out.at[image], target, value=value.astype(out.dtype))

    arrays = x.reshape(images, lines, -1, depth), taps, chosen.astype(np.int32)
    grid = images, split.stacks, targets, split.chunks
    y = gpu.run(resize_image, Result((images, lines, targets, depth), dtype), grid, arrays)
    return y.reshape(images, *before, targets, *after)


def _two_passes(
    gpu: Gpu, x: Array, taps: Sequence[Taps[Array]], height_first: Array | bool, kind: PassKind
) -> Array:
    """Where the order of the passes is up to each crop, the other order's threads end at once."""
    between = x.dtype if kind == "copy" or x.dtype.kind in "iu" else filters.sum_type(x)

    def in_order(first: int, second: int, chosen: Array | bool) -> Array:
        chosen = jnp.broadcast_to(chosen, len(x))
        half = _one_pass(gpu, x, first, taps[first], chosen, between, kind=kind)
        return _one_pass(gpu, half, second, taps[second], chosen, x.dtype, kind=kind)

    if isinstance(height_first, bool):
        return in_order(0, 1, True) if height_first else in_order(1, 0, True)
    both = in_order(0, 1, height_first), in_order(1, 0, ~height_first)
    return jnp.where(jnp.expand_dims(height_first, range(1, 5)), *both)


@jax.enable_x64(True)
def _forward(
    gpu: Gpu, options: ResizeImageOptions, result: Result, *, x: Array, crop: Array | None = None
) -> Array:
    method, size = options.method, result.shape[2:4]
    sums = np.dtype(np.float32) if method == "nearest" else filters.sum_type(x)
    taps = _list_taps(gpu, method, x.shape[2:4], size, crop, sums)
    order = filters.is_height_first(method, options.width_first, x, size, crop)
    return _two_passes(gpu, x, taps, order, "copy" if method == "nearest" else "filter")


@jax.enable_x64(True)
def _backward(
    gpu: Gpu, options: ResizeImageOptions, result: Result, *, out: Array, crop: Array | None = None
) -> Array:
    method, canvas = options.method, result.shape[2:4]
    forward = _list_taps(gpu, method, canvas, out.shape[2:4], crop, filters.sum_type(out))
    order = filters.is_height_first(method, options.width_first, out, canvas, None)
    return _two_passes(gpu, out, list(map(transpose_taps, forward, canvas)), order, "transpose")


KERNELS: Kernels = {"out": _forward, "x": _backward}
