"""Sums of bilinear samples over the bins of boxes (see `core.boxes.BOX_SUM`).

The sum is separable, and neighbouring samples share pixels. So each axis of a box is first
merged into a list of distinct pixels per bin, and a bin costs the product of two such lists:
for g x g samples a pixel apart, (g + 1)² loads in place of 4g².
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.dtypes import sum_type
from jdnn.pallas.cpu.machine import Cpu, scratch
from jdnn.pallas.loops import Index, clear, each, each_block, fold, fold_blocks, piece, within
from jdnn.pallas.machine import Kernels
from jdnn.pallas.runs import neighbours


def triple(ref: Any, *at: Index) -> list[Array]:
    """A bin's run or its terms."""
    return [ref[*at, part] for part in range(3)]


class _Lists(NamedTuple):
    """For each bin along one axis of a box, the pixels that it reads and their weights."""

    lengths: Any
    pixels: Any
    weights: Any

    @classmethod
    def scratch(cls, bins: int, size: int, most: int | None, dtype: Any) -> "_Lists":
        longest = size + 1 if most is None else min(2 * most, size + 1)
        entries = (scratch(kind, bins, longest) for kind in (jnp.uint32, dtype))
        return cls(scratch(jnp.int32, bins), *entries)

    def fill(self, runs: Any, terms: Any, box: tuple[Index, Index], size: int) -> None:
        @each(self.lengths.shape[0])
        def _(bin_: Index) -> None:
            run, scales = triple(runs, *box, bin_), triple(terms, *box, bin_)

            def merge(t: Index, last: Any) -> Any:
                slot, last_low, last_lower, last_upper = last
                (low, lower), (high, upper) = neighbours(run, scales, t, size)
                gap = jnp.minimum(low - last_low, 2)
                lower += jnp.where(gap == 0, last_lower, jnp.where(gap == 1, last_upper, 0))
                upper += jnp.where(gap == 0, last_upper, 0)
                slot += gap
                for at, pixel, weight in ((slot, low, lower), (slot + 1, high, upper)):
                    self.pixels[bin_, at] = pixel.astype(jnp.uint32)
                    self.weights[bin_, at] = weight
                return slot, low, lower, upper

            none, zero = jnp.int32(-2), jnp.zeros((), self.weights.dtype)
            slot, *_ = fold(run[2].astype(jnp.int32), merge, (none, none, zero, zero))
            self.lengths[bin_] = slot + 2

    def fold(self, bin_: Index, step: Callable[[Array, Array, Any], Any], carry: Any) -> Any:
        """Folds `step(pixel, weight, carry)` over a bin's list."""

        def entry(at: Index, carry: Any) -> Any:
            return step(self.pixels[bin_, at], self.weights[bin_, at], carry)

        return fold(self.lengths[bin_], entry, carry)

    def each(self, bin_: Index) -> Callable[[Callable[[Array, Array], None]], None]:
        return lambda body: self.fold(bin_, lambda pixel, weight, _: body(pixel, weight), None)


def _both_lists(x: Any, out: Any, most: int | None) -> list[_Lists]:
    return [_Lists.scratch(out.shape[k], x.shape[k], most, sum_type(x)) for k in (2, 3)]


def _forward(cpu: Cpu, result: Any, *, x: Array, most: int | None, **plan: Array) -> Array:
    """A grid point owns a box, or some rows of its bins if boxes are few."""
    (sets, boxes, bins_y, bins_x, channels), dtype = result.shape, sum_type(x)
    height = cpu.share(bins_y, among=sets * boxes)

    def box_sum(ids: Any, x: Any, plan: Any, out: Any, down: _Lists, across: _Lists) -> None:
        box = ids[:2]
        image = box[0], plan["image"][box]
        down.fill(plan["runs_y"], plan["terms_y"], box, x.shape[2])
        across.fill(plan["runs_x"], plan["terms_x"], box, x.shape[3])

        def one_bin(i: Index, j: Index) -> None:
            scale = plan["terms_y"][*box, i, 0] * plan["terms_x"][*box, j, 0]
            blank = jnp.where(scale != scale, scale, 0)

            @each_block(channels, cpu.width(dtype))
            def _(lanes: Any) -> None:
                def add_row(row: Array, weight_y: Array, total: Array) -> Array:
                    def along(scale: Any, start: Array) -> Array:
                        def add(column: Array, weight_x: Array, total: Array) -> Array:
                            pixel = x[*image, row, column, lanes].astype(dtype)
                            return total + pixel * (scale * weight_x)

                        return across.fold(j, add, start)

                    # With few registers in use, each row has its own sum so that rows overlap.
                    if lanes.size <= cpu.width(dtype, 4):
                        return total + weight_y * along(1, jnp.zeros_like(total))
                    return along(weight_y, total)

                total = down.fold(i, add_row, jnp.full(lanes.size, blank))
                out[*box, i, j, lanes] = total.astype(out.dtype)

        @each(*piece(ids[2], height, bins_y))
        def _(i: Index) -> None:
            each(bins_x)(functools.partial(one_bin, i))

    grid = sets, boxes, pl.cdiv(bins_y, height)
    return cpu.run(box_sum, result, grid, (x, plan), _both_lists(x, result, most))


def _input_gradient(cpu: Cpu, result: Any, *, out: Array, most: int | None, **plan: Array) -> Array:
    """A grid point owns a band of one image's rows, and adds each box that meets it, in order."""
    (sets, images, size_y, size_x, channels), dtype = result.shape, sum_type(result)
    _, boxes, bins_y, bins_x, _ = out.shape
    height = cpu.share(size_y, among=sets * images, per_thread=4)
    first, step, count = jnp.unstack(plan["runs_y"], axis=-1)
    plan["top"] = jnp.where(count > 0, jnp.minimum(first, size_y - 1), size_y + 1).min(-1) - 1
    plan["bottom"] = jnp.maximum(first + step * count, 0).max(-1) + 2

    def box_sum_dx(ids: Any, out: Any, plan: Any, x: Any, down: _Lists, across: _Lists) -> None:
        image = ids[:2]
        band = length, start = piece(ids[2], height, size_y)
        each(*band)(lambda row: each(size_x)(lambda at: clear(x, (*image, row, at), channels)))

        def add_row(box: Any, i: Index, row: Array, weight_y: Array) -> None:
            @each(bins_x)
            def _(j: Index) -> None:
                @each_block(channels, cpu.width(dtype))
                def _(lanes: Any) -> None:
                    cotangent = out[*box, i, j, lanes].astype(dtype)

                    @across.each(j)
                    def _(column: Array, weight_x: Array) -> None:
                        x[*image, row, column, lanes] += cotangent * (weight_y * weight_x)

        @each(boxes)
        def _(number: Index) -> None:
            box = image[0], number
            top, bottom = (plan[edge][box].astype(jnp.int32) for edge in ("top", "bottom"))

            @pl.when((plan["image"][box] == image[1]) & (top < start + length) & (bottom >= start))
            def _() -> None:
                down.fill(plan["runs_y"], plan["terms_y"], box, size_y)
                across.fill(plan["runs_x"], plan["terms_x"], box, size_x)

                @each(bins_y)
                def _(i: Index) -> None:
                    @down.each(i)
                    def _(row: Array, weight_y: Array) -> None:
                        pl.when(within(row, *band))(lambda: add_row(box, i, row, weight_y))

    sums, grid = jax.ShapeDtypeStruct(result.shape, dtype), (sets, images, pl.cdiv(size_y, height))
    return cpu.run(box_sum_dx, sums, grid, (out, plan), _both_lists(result, out, most))


def _terms_gradient(
    axis: int, cpu: Cpu, result: Any, *, x: Array, out: Array, most: int | None, **plan: Array
) -> Array:
    """A grid point owns a box. It walks this axis by samples, and the other by its lists."""
    mine, other = ("y", "x") if axis == 0 else ("x", "y")
    dtype, size, channels = result.dtype, x.shape[2 + axis], x.shape[-1]

    def ordered(this: Index, that: Index) -> tuple[Index, Index]:
        return (this, that) if axis == 0 else (that, this)

    def box_sum_dterms(ids: Any, x: Any, out: Any, plan: Any, terms: Any, lists: _Lists) -> None:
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

                return (
                    total + fold(out.shape[3 - axis], add_bin, jnp.zeros(lanes.size, dtype)).sum()
                )

            return fold_blocks(channels, cpu.width(dtype, 2), block, jnp.zeros((), dtype))

        @each(terms.shape[2])
        def _(i: Index) -> None:
            run = triple(plan[f"runs_{mine}"], *box, i)
            units = [[jnp.asarray(k == part, dtype) for k in range(3)] for part in range(3)]

            def add_sample(t: Index, sums: list[Array]) -> list[Array]:
                taps = [neighbours(run, unit, t, size) for unit in units]
                # A clamped sample has no slope, even on a pixel that is not finite.
                below, above = (dot(i, line) for line, _ in taps[0])
                return [
                    total + jnp.where((lower != 0) | (upper != 0), lower * below + upper * above, 0)
                    for total, ((_, lower), (_, upper)) in zip(sums, taps, strict=True)
                ]

            sums = fold(run[2].astype(jnp.int32), add_sample, [jnp.zeros((), dtype)] * 3)
            for part, total in enumerate(sums):
                terms[*box, i, part] = total

    lists = _both_lists(x, out, most)[1 - axis]
    return cpu.run(box_sum_dterms, result, result.shape[:2], (x, out, plan), [lists])


KERNELS: Kernels = {
    "out": _forward,
    "x": _input_gradient,
    "terms_y": functools.partial(_terms_gradient, 0),
    "terms_x": functools.partial(_terms_gradient, 1),
}
