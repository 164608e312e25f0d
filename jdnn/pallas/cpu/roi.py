"""`forms.ROI_SUM` and its gradients, and the tables of all the ROI forms' kernels."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.geometry.options import RoiSumOptions
from jdnn.geometry.roi_bins import empty_sum, has_slope, neighbours, unit_terms
from jdnn.pallas.cpu import roi_max, roi_pick
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.roi_lists import Lists, triple
from jdnn.pallas.cpu.roi_rows import Buffers, schedule_for
from jdnn.pallas.loops import chunk, each, fold, fold_blocks
from jdnn.typing import FUSED, GridPoint, Index, Kernels, Lanes, Ref, Refs, Result


def _forward(cpu: Cpu, options: RoiSumOptions, result: Result, *, x: Array, **bins: Array) -> Array:
    """A grid point owns a box, or some rows of its bins if boxes are few."""
    (sets, boxes, bins_y, *_), schedule = (
        result.shape,
        schedule_for(cpu, x, result, options.max_samples),
    )
    height = cpu.chunk_size(bins_y, among=sets * boxes)

    def roi_sum(ids: GridPoint, x: Ref, bins: Refs, out: Ref, buffers: Buffers) -> None:
        box = ids[:2]
        image = box[0], bins["image"][box]
        schedule.start(buffers, bins, box)

        @each(*chunk(ids[2], height, bins_y))
        def sum_row(i: Index) -> None:
            def blank(j: Index) -> Array:
                return empty_sum(bins["terms_y"][*box, i, 0], bins["terms_x"][*box, j, 0])

            def store(j: Index, lanes: Lanes, total: Array) -> None:
                out[*box, i, j, lanes] = total.astype(out.dtype)

            schedule.add_up(buffers, x, image, i, blank, store)

    grid = sets, boxes, pl.cdiv(bins_y, height)
    return cpu.run(roi_sum, result, grid, (x.reshape(schedule.view), bins), [schedule.scratch()])


def _input_gradient(
    cpu: Cpu, options: RoiSumOptions, result: Result, *, out: Array, **bins: Array
) -> Array:
    """A grid point owns a band of one image's rows, and adds each box that meets it, in order."""
    (sets, images, size_y, *_), schedule = (
        result.shape,
        schedule_for(cpu, result, out, options.max_samples),
    )
    height = cpu.chunk_size(size_y, among=sets * images, per_thread=4)
    first, step, count = jnp.unstack(bins["runs_y"], axis=-1)
    bins["top"] = jnp.where(count > 0, jnp.minimum(first, size_y - 1), size_y + 1).min(-1) - 1
    bins["bottom"] = jnp.maximum(first + step * count, 0).max(-1) + 2

    def roi_sum_dx(ids: GridPoint, out: Ref, bins: Refs, x: Ref, buffers: Buffers) -> None:
        image = ids[:2]
        band = length, start = chunk(ids[2], height, size_y)
        each(*band)(functools.partial(schedule.clear, x, image))

        @each(out.shape[1])
        def one_box(number: Index) -> None:
            box = image[0], number
            top, bottom = (bins[edge][box].astype(jnp.int32) for edge in ("top", "bottom"))

            @pl.when((bins["image"][box] == image[1]) & (top < start + length) & (bottom >= start))
            def add_box() -> None:
                schedule.start(buffers, bins, box)

                @each(out.shape[2])
                def spread_row(i: Index) -> None:
                    def cotangent(j: Index, lanes: Lanes) -> Array:
                        return out[*box, i, j, lanes].astype(x.dtype)

                    schedule.spread(buffers, x, image, i, band, cotangent)

    sums = jax.ShapeDtypeStruct(schedule.view, schedule.dtype)
    grid = sets, images, pl.cdiv(size_y, height)
    return cpu.run(roi_sum_dx, sums, grid, (out, bins), [schedule.scratch()])


def _terms_gradient(
    axis: int,
    cpu: Cpu,
    options: RoiSumOptions,
    result: Result,
    *,
    x: Array,
    out: Array,
    **bins: Array,
) -> Array:
    """A grid point owns a box. It visits this axis by samples, and the other by its lists."""
    mine, other = ("y", "x") if axis == 0 else ("x", "y")
    dtype, size, channels = result.dtype, x.shape[2 + axis], x.shape[-1]

    def ordered(this: Index, that: Index) -> tuple[Index, Index]:
        return (this, that) if axis == 0 else (that, this)

    def roi_sum_dterms(
        ids: GridPoint, x: Ref, out: Ref, bins: Refs, terms: Ref, lists: Lists
    ) -> None:
        box = ids[:2]
        image = box[0], bins["image"][box]
        lists.fill(bins[f"runs_{other}"], bins[f"terms_{other}"], box, x.shape[3 - axis])

        def dot(i: Index, line: Array) -> Array:
            """The cotangent of the bins at `i`, times what they read from one line of pixels."""

            def block(lanes: Lanes, total: Array) -> Array:
                def add_bin(j: Index, vector: Array) -> Array:
                    cotangent = out[*box, *ordered(i, j), lanes].astype(dtype)

                    def add(pixel: Array, weight: Array, vector: Array) -> Array:
                        value = x[*image, *ordered(line, pixel), lanes].astype(dtype)
                        return vector + value * weight * cotangent

                    return lists.fold(j, add, vector)

                zeros = jnp.zeros(lanes.size, dtype)
                return total + fold(out.shape[3 - axis], add_bin, zeros).sum()

            return fold_blocks(channels, cpu.vector_block(dtype, 2), block, jnp.zeros((), dtype))

        @each(terms.shape[2])
        def one_bin(i: Index) -> None:
            run = triple(bins[f"runs_{mine}"], *box, i)

            def add_sample(t: Index, sums: list[Array]) -> list[Array]:
                by_term = [
                    neighbours(run, unit, t, size) for unit in unit_terms(jnp.ones((), dtype))
                ]
                below, above = (dot(i, line) for line, _ in by_term[0])
                return [
                    total + jnp.where(has_slope(taps), taps[0][1] * below + taps[1][1] * above, 0)
                    for total, taps in zip(sums, by_term, strict=True)
                ]

            sums = fold(run[2].astype(jnp.int32), add_sample, [jnp.zeros((), dtype)] * 3)
            for part, total in enumerate(sums):
                terms[*box, i, part] = total

    lists = Lists.scratch(out.shape[3 - axis], x.shape[3 - axis], options.max_samples, dtype)
    return cpu.run(roi_sum_dterms, result, result.shape[:2], (x, out, bins), [lists])


SUM_KERNELS: Kernels = {
    "out": _forward,
    "x": _input_gradient,
    "terms_y": functools.partial(_terms_gradient, 0),
    "terms_x": functools.partial(_terms_gradient, 1),
}
MAX_KERNELS: Kernels = {FUSED: roi_max.search}
PICK_KERNELS: Kernels = {"out": roi_pick.gather, "x": roi_pick.scatter}
