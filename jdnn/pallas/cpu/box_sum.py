"""Sums of bilinear samples over the bins of boxes (see `core.boxes.BOX_SUM`)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.bin_lists import Lists, triple
from jdnn.pallas.cpu.bin_rows import Buffers, schedule_for
from jdnn.pallas.cpu.machine import Cpu
from jdnn.pallas.loops import Index, each, fold, fold_blocks, piece
from jdnn.pallas.machine import Kernels
from jdnn.pallas.runs import empty_sum, has_slope, neighbours, unit_terms


def _forward(cpu: Cpu, result: Any, *, x: Array, most: int | None, **plan: Array) -> Array:
    """A grid point owns a box, or some rows of its bins if boxes are few."""
    (sets, boxes, bins_y, *_), schedule = result.shape, schedule_for(cpu, x, result, most)
    height = cpu.share(bins_y, among=sets * boxes)

    def box_sum(ids: Any, x: Any, plan: Any, out: Any, buffers: Buffers) -> None:
        box = ids[:2]
        image = box[0], plan["image"][box]
        schedule.start(buffers, plan, box)

        @each(*piece(ids[2], height, bins_y))
        def _(i: Index) -> None:
            def blank(j: Index) -> Array:
                return empty_sum(plan["terms_y"][*box, i, 0], plan["terms_x"][*box, j, 0])

            def store(j: Index, lanes: Any, total: Array) -> None:
                out[*box, i, j, lanes] = total.astype(out.dtype)

            schedule.add_up(buffers, x, image, i, blank, store)

    grid = sets, boxes, pl.cdiv(bins_y, height)
    return cpu.run(box_sum, result, grid, (x.reshape(schedule.view), plan), [schedule.scratch()])


def _input_gradient(cpu: Cpu, result: Any, *, out: Array, most: int | None, **plan: Array) -> Array:
    """A grid point owns a band of one image's rows, and adds each box that meets it, in order."""
    (sets, images, size_y, *_), schedule = result.shape, schedule_for(cpu, result, out, most)
    height = cpu.share(size_y, among=sets * images, per_thread=4)
    first, step, count = jnp.unstack(plan["runs_y"], axis=-1)
    plan["top"] = jnp.where(count > 0, jnp.minimum(first, size_y - 1), size_y + 1).min(-1) - 1
    plan["bottom"] = jnp.maximum(first + step * count, 0).max(-1) + 2

    def box_sum_dx(ids: Any, out: Any, plan: Any, x: Any, buffers: Buffers) -> None:
        image = ids[:2]
        band = length, start = piece(ids[2], height, size_y)
        each(*band)(functools.partial(schedule.clear, x, image))

        @each(out.shape[1])
        def _(number: Index) -> None:
            box = image[0], number
            top, bottom = (plan[edge][box].astype(jnp.int32) for edge in ("top", "bottom"))

            @pl.when((plan["image"][box] == image[1]) & (top < start + length) & (bottom >= start))
            def _() -> None:
                schedule.start(buffers, plan, box)

                @each(out.shape[2])
                def _(i: Index) -> None:
                    def cotangent(j: Index, lanes: Any) -> Array:
                        return out[*box, i, j, lanes].astype(x.dtype)

                    schedule.spread(buffers, x, image, i, band, cotangent)

    sums = jax.ShapeDtypeStruct(schedule.view, schedule.dtype)
    grid = sets, images, pl.cdiv(size_y, height)
    return cpu.run(box_sum_dx, sums, grid, (out, plan), [schedule.scratch()])


def _terms_gradient(
    axis: int, cpu: Cpu, result: Any, *, x: Array, out: Array, most: int | None, **plan: Array
) -> Array:
    """A grid point owns a box. It walks this axis by samples, and the other by its lists."""
    mine, other = ("y", "x") if axis == 0 else ("x", "y")
    dtype, size, channels = result.dtype, x.shape[2 + axis], x.shape[-1]

    def ordered(this: Index, that: Index) -> tuple[Index, Index]:
        return (this, that) if axis == 0 else (that, this)

    def box_sum_dterms(ids: Any, x: Any, out: Any, plan: Any, terms: Any, lists: Lists) -> None:
        box = ids[:2]
        image = box[0], plan["image"][box]
        lists.fill(plan[f"runs_{other}"], plan[f"terms_{other}"], box, x.shape[3 - axis])

        def dot(i: Index, line: Array) -> Array:
            """The cotangent of the bins at `i`, times what they read from one line of pixels."""

            def block(lanes: Any, total: Array) -> Array:
                def add_bin(j: Index, vector: Array) -> Array:
                    cotangent = out[*box, *ordered(i, j), lanes].astype(dtype)

                    def add(pixel: Array, weight: Array, vector: Array) -> Array:
                        value = x[*image, *ordered(line, pixel), lanes].astype(dtype)
                        return vector + value * weight * cotangent

                    return lists.fold(j, add, vector)

                zeros = jnp.zeros(lanes.size, dtype)
                return total + fold(out.shape[3 - axis], add_bin, zeros).sum()

            return fold_blocks(channels, cpu.width(dtype, 2), block, jnp.zeros((), dtype))

        @each(terms.shape[2])
        def _(i: Index) -> None:
            run = triple(plan[f"runs_{mine}"], *box, i)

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

    lists = Lists.scratch(out.shape[3 - axis], x.shape[3 - axis], most, dtype)
    return cpu.run(box_sum_dterms, result, result.shape[:2], (x, out, plan), [lists])


KERNELS: Kernels = {
    "out": _forward,
    "x": _input_gradient,
    "terms_y": functools.partial(_terms_gradient, 0),
    "terms_x": functools.partial(_terms_gradient, 1),
}
