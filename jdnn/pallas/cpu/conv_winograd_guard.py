"""Which of Winograd's outputs are accurate, and the direct sums that replace the others.

An output's error may be 1e-5 times its window's peak times the sum of its filter's magnitudes. So
a window of zeros gives the bias, and one that is much quieter than its tile is summed directly.
Only those outputs pay: sparse data, whose windows are empty or as loud as any, keeps its speed.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.geometry.convolution import Convolution
from jdnn.pallas.cpu.conv_winograd_peaks import noise, window_peaks
from jdnn.pallas.cpu.conv_winograd_plan import Plan
from jdnn.pallas.cpu.conv_winograd_products import SlabFilters
from jdnn.pallas.cpu.conv_winograd_tiles import FLOAT, Tiling
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.micro.register_block import RegisterBlock
from jdnn.pallas.cpu.micro.rows import Run, each_index
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, each, fold, lanes_at, unravel, unsigned, within
from jdnn.typing import Index, Ref

# Where an output comes from, in order of cost.
TRANSFORM, BIAS, DIRECT = map(np.int32, range(3))
# How far an output's noise may exceed that of a tile that is everywhere as loud as its window, in
# units of the window's peak. `benchmarks.accuracy` measures the errors that this lets through.
SPARE_NOISE = 32


def has_zero_tap(cpu: Cpu, conv: Convolution, filters: Ref, group: Index) -> Array:
    """Whether a group's filters are masked. A tap is mostly cleared by the first look at it."""
    *outer, last = conv.order
    lanes = 1 if last in "gk" else cpu.lanes(FLOAT)
    sizes = dict(zip(conv.order, conv.filter_shape, strict=True))
    sizes[last] = cdiv(sizes[last], lanes)
    looks = {letter: size for letter, size in sizes.items() if letter not in "gk"}

    def look(at: tuple[Array, Array]) -> tuple[Array, Array]:
        tap, n = at
        index = dict(zip(looks, unravel(n, [*looks.values()]), strict=True), g=group, k=tap)
        row = filters.reshape(conv.filter_shape).at[*(index[letter] for letter in outer)]
        is_zero = (simd.load(row, index[last] * lanes, lanes).astype(FLOAT) == 0).all()
        return jnp.where(is_zero, tap, tap + 1), jnp.where(is_zero, n + 1, 0)

    count, start = math.prod(looks.values()), (jnp.int32(0), jnp.int32(0))
    tap, _ = lax.while_loop(lambda at: (at[0] < conv.taps) & (at[1] < count), look, start)
    return tap < conv.taps


def _is_stored(tiling: Tiling, run: Run, phase: Index, pixel: Index) -> Array:
    """Whether a pixel of one column phase of a target run lies in the map."""
    height, width = tiling.conv.target
    return tiling.target_step * pixel + phase < jnp.where(run.row < height, width - run.start, 0)


def judge(tiling: Tiling, strip: Index, row_phase: Index, peaks: Ref, origins: Ref) -> Array:
    """Fills a strip's `origins` [column phase, row, pixel], and returns the costliest."""
    count, step, gains = tiling.phase_pixels, tiling.source_step, tiling.transforms.leaks.sum(1)
    down, across = (simd.constant(g, FLOAT) for g in (gains, np.tile(gains, tiling.strip_tiles)))

    def judge_row(index: Index, costliest: Array) -> Array:
        phase, row = unravel(index, (tiling.target_step, tiling.size))
        columns = lanes_at(tiling.source_column(phase, 0), step * (count + tiling.taps - 1))
        windows = peaks.at[lanes_at(step * row, tiling.window), columns]
        own = window_peaks(windows, tiling.window, count, step)
        allowed = (down[unsigned(row)] * across + SPARE_NOISE) * own
        origin = jnp.where(noise(tiling, peaks.at[:, columns], row) <= allowed, TRANSFORM, DIRECT)
        run = tiling.target_run(strip, row_phase, row)
        is_stored = _is_stored(tiling, run, phase, lax.iota(jnp.int32, count))
        origin = jnp.where(is_stored, jnp.where(own == 0, BIAS, origin), TRANSFORM)
        origins[phase, row] = origin
        return jnp.maximum(costliest, origin)

    return fold(tiling.target_step * tiling.size, judge_row, jnp.full(count, TRANSFORM)).max()


class Repairs(NamedTuple):
    """Scratch for the outputs of a grid point's strips that do not come from the transforms."""

    origins: Ref  # [strip, column phase, row, pixel], from `judge`.
    costliest: Ref  # [strip], likewise.
    is_spoilt: Ref  # [strip]: whether all of this slab's outputs are summed directly.
    sums: Ref  # [strip, column phase, row and pixel, output], without the bias.

    @classmethod
    def of(cls, plan: Plan) -> "Repairs":
        tiling, outer = plan.tiling, (plan.strips, plan.tiling.target_step)
        return cls(
            scratch(np.int32, *outer, tiling.size, tiling.phase_pixels),
            scratch(np.int32, plan.strips),
            scratch(np.int32, plan.strips),
            scratch(FLOAT, *outer, tiling.size * tiling.phase_pixels, plan.outputs.width),
        )

    def origin(self, strip: Index, *output: Index) -> Array:
        """That of an output, or with none the costliest of the strip."""
        judged = self.origins[strip, *output] if output else self.costliest[strip]
        return jnp.where(self.is_spoilt[strip] > 0, DIRECT, judged)

    def apply(self, tiling: Tiling, strip: Index, bias: Ref, sums: Ref) -> None:
        """Overwrites a strip's `sums` [row, pixel, output] where they are not to be trusted."""
        width, step, count = bias.shape[0], tiling.target_step, tiling.phase_pixels

        @each_index(step, tiling.size, count)
        def repair_output(phase: Index, row: Index, pixel: Index) -> None:
            origin, into = self.origin(strip, phase, row, pixel), sums.at[row, pixel * step + phase]

            @pl.when(origin == BIAS)
            def take_bias() -> None:
                into[:width] = bias[:]

            @pl.when(origin == DIRECT)
            def take_direct_sum() -> None:
                into[:width] = bias[:] + self.sums[strip, phase, row * count + pixel]


def sum_directly(
    filters: SlabFilters, source: Ref, strips: tuple[Index, Index], repairs: Repairs, rows: Ref
) -> None:
    """Fills `repairs.sums` for one slab, and the count of strips from the first.

    The outputs are listed, and a register block takes some of the list through one tap. Products
    with padding are dropped, since a weight may not be finite.
    """
    plan, (count, first) = filters.plan, strips
    tiling, inputs, width = plan.tiling, plan.inputs, plan.outputs.width
    block = RegisterBlock.of_width(plan.block.cpu, FLOAT, plan.block.width)
    shape, (height, length) = (tiling.size, tiling.phase_pixels), tiling.conv.source

    def add_strip(stage: Index, strip: Index, listed: Ref, totals: Ref) -> None:
        source_phase, column_phase, chunk = unravel(stage, plan.stages)
        phase, summed = unravel(stage, (-1, math.prod(plan.stages) // tiling.target_step))
        sums, slab = repairs.sums.at[strip, phase], filters.group * inputs.per_group + chunk

        def list_output(output: Index, end: Array) -> Array:
            listed[end] = jnp.int32(output)
            row, pixel = unravel(output, shape)
            run = tiling.target_run(first + strip, filters.row_phase, row)
            is_direct = repairs.origin(strip, phase, row, pixel) == DIRECT
            return end + (is_direct & _is_stored(tiling, run, phase, pixel)).astype(jnp.int32)

        outputs = fold(math.prod(shape), list_output, jnp.int32(0))
        top = tiling.source_run(first + strip, filters.row_phase + source_phase, 0)

        @each(jnp.where(summed == 0, outputs, 0))
        def start_sum(k: Index) -> None:
            sums[listed[k]] = jnp.zeros(width, FLOAT)

        @each(tiling.points)
        def read_row(row: Index) -> None:
            run = top._replace(row=top.row + tiling.source_step * row)
            inputs.read(source, run, slab, rows.at[row])

        taps = (tiling.used(tiling.taps, phase) for phase in (source_phase, column_phase))

        @each_index(*taps, width // block.width, cdiv(outputs, block.height))
        def add_block(a: Index, b: Index, panel: Index, index: Index) -> None:
            start, lanes = index * block.height, lanes_at(panel * block.width, block.width)

            def under_tap(k: Index) -> tuple[Index, Index]:
                row, pixel = unravel(listed[jnp.minimum(start + k, outputs - 1)], shape)
                return row + a, tiling.source_column(column_phase, pixel + b)

            pixels = [rows.at[*under_tap(k), : inputs.width] for k in range(block.height)]

            def add_input(i: Index, sums: list[Array]) -> list[Array]:
                weights = filters.buffers.plain[a, b, i, lanes]
                return [total + row[i] * weights for total, row in zip(sums, pixels, strict=True)]

            for k, total in enumerate(fold(inputs.width, add_input, block.zeros())):
                totals[k] = total

            @each(jnp.minimum(outputs - start, block.height))
            def add_total(k: Index) -> None:
                row, column = under_tap(k)
                is_inside = within(top.row + tiling.source_step * row, height, 0)

                @pl.when(is_inside & within(top.start + column, length, 0))
                def add() -> None:
                    sums[listed[start + k], lanes] += totals[k]

    def add_stages(listed: Ref, totals: Ref) -> None:
        @each(math.prod(plan.stages))
        def add_stage(stage: Index) -> None:
            filters.copy(stage)

            @each(count)
            def visit(strip: Index) -> None:
                is_needed = repairs.origin(strip) == DIRECT
                pl.when(is_needed)(lambda: add_strip(stage, strip, listed, totals))

    buffers = scratch(np.int32, math.prod(shape)), scratch(FLOAT, block.height, block.width)
    simd.outline(lambda: pl.run_scoped(add_stages, *buffers))
