"""The sum or the maximum of the samples in each bin of each box, with its derivatives."""

import functools
import itertools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jdnn.core.boxes import BOX_MAX, BOX_SUM, PICK
from jdnn.core.contract import contract
from jdnn.core.derivatives import with_derivatives_of
from jdnn.core.form import Implementation
from jdnn.dtypes import sum_type
from jdnn.ops.rois import Boxes, Run
from jdnn.pallas.runs import neighbours
from jdnn.pallas.taps import OUTSIDE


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
    implementation: Implementation,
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
    implementation: Implementation,
    **options: Any,
) -> Array:
    """Each bin's largest pixel or sample. A 0 takes part unless the bin is `whole` [R, PH, PW].

    The derivatives are those of the first winner alone. The options are those of `BOX_MAX`.
    """

    def search(dtype: Any, x: Array, boxes: Boxes, runs: list[Run], whole: Array) -> Array:
        initial = jnp.where(whole & boxes.live[..., None], -jnp.inf, 0)
        initial = jnp.where(boxes.undefined[..., None], jnp.nan, initial).astype(sum_type(x))
        arrays = _plan(lax.stop_gradient(x), boxes, runs) | {"initial": initial[None]}
        shape = _result_shape(x, runs)
        return contract(BOX_MAX, shape, dtype, implementation, arrays, **options)[0]

    def at_winners(x: Array, boxes: Boxes, runs: list[Run], whole: Array) -> Array:
        winners = search(jnp.uint32, x, boxes, runs, whole)
        if options["interpolated"]:
            return _sample(x, boxes, runs, winners, implementation)
        return _pick(x, winners, implementation)

    maximum = with_derivatives_of(at_winners, functools.partial(search, x.dtype))
    return maximum(x, boxes, runs, whole)


def _pick(x: Array, rows: Array, implementation: Implementation) -> Array:
    """Each channel's own pixel, by its row in x as [N·H·W, C]; 0 for a row past the last."""
    arrays = {"x": lax.collapse(x, 0, 3)[None], "rows": lax.collapse(rows, 0, -1)[None]}
    return contract(PICK, arrays["rows"].shape, x.dtype, implementation, arrays).reshape(rows.shape)


def _sample(
    x: Array, boxes: Boxes, runs: list[Run], number: Array, implementation: Implementation
) -> Array:
    """The sample with this row-major number in its bin, for every bin and channel."""
    run_y = [part[:, :, None, None] for part in runs[0]]
    run_x = [part[:, None, :, None] for part in runs[1]]
    _, height, width, _ = x.shape
    t, s = jnp.divmod(number.astype(jnp.int32), jnp.maximum(run_x[2], 1).astype(jnp.int32))

    unit = jnp.ones((), sum_type(x)), 0, 0
    axes = neighbours(run_y, unit, t, height), neighbours(run_x, unit, s, width)
    taps = list(itertools.product(*axes))
    top = boxes.image[:, None, None, None] * height
    rows = jnp.stack([(top + row) * width + column for (row, _), (column, _) in taps], axis=1)
    rows = jnp.where(number[:, None] == OUTSIDE, OUTSIDE, rows.astype(jnp.uint32))
    corners = jnp.unstack(_pick(x.astype(sum_type(x)), rows, implementation), axis=1)
    parts = (
        value * (down * across)
        for value, ((_, down), (_, across)) in zip(corners, taps, strict=True)
    )
    return functools.reduce(jnp.add, parts).astype(x.dtype)
