"""What the ROI operators share: their arguments, and the sum or maximum over runs of samples."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jdnn import checks
from jdnn.core.boxes import BOX_MAX, BOX_SUM, PICK
from jdnn.core.contract import contract
from jdnn.core.derivatives import with_derivatives_of
from jdnn.dtypes import sum_type
from jdnn.layouts import Layout
from jdnn.ops.axes import channels_last

# A bin's samples are counted in 32 bits, and there can be 4 to a pixel.
_PIXEL_LIMIT = 2**27


class Run(NamedTuple):
    """Along one axis, each bin samples at first + t·step for t < length. All are [R, P]."""

    first: Array
    step: Array
    length: Array


class Boxes(NamedTuple):
    """Boxes made safe: `image` is in range and `ends` finite. Only `live` boxes are sampled."""

    image: Array
    ends: Array  # [axis (y, x), end, R, 1]
    live: Array  # [R, 1]
    undefined: Array  # [R, 1]: a real box with a NaN corner


def parse(
    x: Array, rois: Array, output_size: Any, spatial_scale: Any, layout: Layout
) -> tuple[Array, Array, tuple[int, ...], Array]:
    """Checks the arguments. Returns x channels-last, and rois and scale as coordinates."""
    x, rois = channels_last("x", checks.real("x", x), layout, (2,)), checks.real("rois", rois)
    images, height, width, _ = x.shape
    checks.map_size("x", (height, width))
    checks.at_most("the number of pixels in an image of x", height * width, _PIXEL_LIMIT)
    checks.at_most("the number of pixels in x", images * height * width, checks.INDEX_LIMIT)
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ValueError(f"rois has shape {rois.shape}, but must be [R, 5]: image, x1, y1, x2, y2")
    bins = checks.integers("output_size", output_size, 2)
    checks.at_most("output_size", max(bins), 2**15)
    checks.at_most("the number of bins", rois.shape[0] * bins[0] * bins[1], checks.INDEX_LIMIT)
    scale = checks.real("spatial_scale", jnp.asarray(spatial_scale))
    if scale.ndim:
        raise ValueError(f"spatial_scale has shape {scale.shape}, but must be a scalar")
    dtype = sum_type(x, rois)
    return x, rois.astype(dtype), bins, scale.astype(dtype)


def read_boxes(rois: Array, scale: Any, images: int, *, end_marker: bool = False) -> Boxes:
    """Scales the corners. An infinite end becomes a huge one, far outside any map."""
    index, corners = rois[:, :1], rois[:, 1:]
    real = (index >= 0) & (index < jnp.asarray(images, index.dtype))
    if end_marker:
        real &= jnp.cumsum(index == -1, axis=0) == 0
    undefined = real & jnp.isnan(corners * scale).any(axis=1, keepdims=True)
    live, huge = real & ~undefined, 2.0**100
    corners = jnp.clip(jnp.where(live, corners, 0), -huge, huge)
    corners = jnp.clip(corners * jnp.where(live, scale, 0), -huge, huge)
    ends = corners.T.reshape(2, 2, -1, 1).swapaxes(0, 1)[::-1]
    return Boxes(jnp.where(live, index, 0)[:, 0].astype(jnp.int32), ends, live, undefined)


def divide(numerator: Array, denominator: Any) -> Array:
    """Correctly rounded. XLA would multiply by a reciprocal, which makes ceil(21 / 7) equal 4."""
    full = jnp.broadcast_to(jnp.asarray(denominator, numerator.dtype), numerator.shape)
    return numerator / lax.optimization_barrier(full)


def _plan(x: Array, boxes: Boxes, runs: list[Run]) -> dict[str, Array]:
    plan = {"x": x, "image": boxes.image}
    for axis, (first, step, count) in zip("yx", runs, strict=True):
        parts = first, step, jnp.where(boxes.live, count, 0).astype(first.dtype)
        plan[f"runs_{axis}"] = lax.stop_gradient(jnp.stack(jnp.broadcast_arrays(*parts), axis=-1))
    return {name: array[None] for name, array in plan.items()}


def _result_shape(x: Array, runs: list[Run]) -> tuple[int, ...]:
    return 1, *runs[0].first.shape, runs[1].first.shape[1], x.shape[-1]


def sum_samples(
    x: Array,
    boxes: Boxes,
    runs: list[Run],
    scales: list[Any],
    most: int | None,
    implementation: Any,
) -> Array:
    """Each bin's sum of bilinear samples, times a constant scale per axis and box."""
    arrays = _plan(x, boxes, runs)
    for axis, run, scale in zip("yx", runs, scales, strict=True):
        # These are 0, but they carry the derivatives with respect to the boxes.
        shift, stretch = (part - lax.stop_gradient(part) for part in (run.first, run.step))
        terms = jnp.where(boxes.undefined, jnp.nan, scale), scale * shift, scale * stretch
        stacked = jnp.stack([term.astype(sum_type(x)) for term in jnp.broadcast_arrays(*terms)], -1)
        arrays[f"terms_{axis}"] = stacked[None]
    return contract(BOX_SUM, _result_shape(x, runs), x.dtype, implementation, arrays, most=most)[0]


def largest(
    x: Array,
    boxes: Boxes,
    runs: list[Run],
    whole: Array,
    value_at: Callable[[Array, Boxes, list[Run], Array], Array],
    implementation: Any,
    **options: Any,
) -> Array:
    """Each bin's largest sample. A 0 takes part unless the bin is `whole` [R, PH, PW].

    Derivatives are those of `value_at(x, boxes, runs, winners)`: the first winner takes all.
    """

    def search(dtype: Any, x: Array, boxes: Boxes, runs: list[Run], whole: Array) -> Array:
        initial = jnp.where(whole & boxes.live[..., None], -jnp.inf, 0)
        initial = jnp.where(boxes.undefined[..., None], jnp.nan, initial).astype(sum_type(x))
        arrays = _plan(lax.stop_gradient(x), boxes, runs) | {"initial": initial[None]}
        return contract(BOX_MAX, _result_shape(x, runs), dtype, implementation, arrays, **options)[
            0
        ]

    def at_winners(x: Array, boxes: Boxes, runs: list[Run], whole: Array) -> Array:
        return value_at(x, boxes, runs, search(jnp.uint32, x, boxes, runs, whole))

    return with_derivatives_of(at_winners, functools.partial(search, x.dtype))(
        x, boxes, runs, whole
    )


def pick(x: Array, rows: Array, implementation: Any) -> Array:
    """Each channel's own pixel, by its row in x as [N·H·W, C]; 0 for a row past the last."""
    arrays = {"x": lax.collapse(x, 0, 3)[None], "rows": lax.collapse(rows, 0, -1)[None]}
    return contract(PICK, arrays["rows"].shape, x.dtype, implementation, arrays).reshape(rows.shape)
