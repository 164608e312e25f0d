"""Direct sums for the outputs that `guard` does not trust to the transforms.

They may be few and scattered, so they are listed, and a register block takes some of the list
through one tap. A stage's filters are copied once for all of a grid point's strips.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.conv.winograd.guard import DIRECT, Repairs
from jdnn.pallas.cpu.conv.winograd.products import StagedFilters
from jdnn.pallas.cpu.conv.winograd.tiling import FLOAT, WinogradTiling
from jdnn.pallas.cpu.device import scratch
from jdnn.pallas.cpu.tiles.read import read_run
from jdnn.pallas.cpu.tuning import winograd as tuning
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import (
    Range,
    cdiv,
    clear_buffer,
    each,
    each_index,
    fold,
    lanes_at,
    round_up,
    unravel,
    within,
)
from jdnn.typing import Index, Ref


def sum_directly(filters: StagedFilters, source: Ref, strips: Range, repairs: Repairs) -> None:
    """Fills `repairs.sums` for a grid point's strips, in one channel tile of outputs."""
    plan, (count, first) = filters.plan, strips
    rows, plain = filters.buffers.rows, filters.buffers.plain
    tiling, inputs, width = plan.tiling, plan.inputs, plan.outputs.width
    kernel = plan.kernel.with_width(plan.kernel.width)
    kernel = kernel.for_rows(cdiv(tuning.DIRECT_SUMS, kernel.vectors))
    height, length = tiling.conv.source

    def add_strip(stage: Index, strip: Index, listed: Ref, totals: Ref) -> None:
        source_phase, column_phase, channel_tile = unravel(stage, plan.stages)
        phase, summed = unravel(stage, (-1, plan.summed_stages))
        outputs = _list(tiling, repairs, (first, strip, filters.row_phase, phase), listed)
        top = tiling.source_run(first + strip, filters.row_phase + source_phase, 0)
        sums = repairs.sums.at[strip, phase]

        @each(jnp.where(summed == 0, outputs, 0))
        def start_sum(k: Index) -> None:
            sums[listed[k, 0], listed[k, 1]] = jnp.zeros(width, FLOAT)

        @each(tiling.points)
        def read_row(row: Index) -> None:
            run = top._replace(row=top.row + tiling.source_step * row)
            index = filters.group * inputs.per_group + channel_tile
            read_run(inputs, source, run, index, rows.at[row])

        taps = (tiling.used(tiling.taps, phase) for phase in (source_phase, column_phase))

        @each_index(*taps, width // kernel.width, cdiv(outputs, kernel.height))
        def add_block(a: Index, b: Index, panel: Index, index: Index) -> None:
            own = listed.at[lanes_at(index * kernel.height, kernel.height)]
            lanes = lanes_at(panel * kernel.width, kernel.width)
            left = tiling.source_column(column_phase, b)

            def under_tap(k: Index) -> tuple[Index, Index]:
                return own[k, 0] + a, tiling.source_step * own[k, 1] + left

            pixels = [rows.at[*under_tap(k), : inputs.width] for k in range(kernel.height)]
            weights = plain.at[a, b, :, lanes].__getitem__
            block = kernel.add_products(kernel.zeros(), pixels, weights, is_cold=True)
            for k, total in enumerate(kernel.read(block)):
                totals[k] = total

            @each(jnp.minimum(outputs - index * kernel.height, kernel.height))
            def add_total(k: Index) -> None:
                row, column = under_tap(k)
                is_inside = within(top.row + tiling.source_step * row, height, 0)

                # Padding is in no sum: zero times a weight that is not finite would be NaN.
                @pl.when(is_inside & within(top.start + column, length, 0))
                def add() -> None:
                    sums[own[k, 0], own[k, 1], lanes] += totals[k]

    def add_stages(listed: Ref, totals: Ref) -> None:
        clear_buffer(listed)  # A block may reach past the list's end.

        @each(math.prod(plan.stages))
        def add_stage(stage: Index) -> None:
            filters.copy(stage)

            @each(count)
            def visit(strip: Index) -> None:
                is_needed = repairs.origin(strip) == DIRECT
                pl.when(is_needed)(lambda: add_strip(stage, strip, listed, totals))

    listed = scratch(np.int32, round_up(tiling.size * tiling.phase_pixels, kernel.height), 2)
    totals = scratch(FLOAT, kernel.height, kernel.width)
    simd.outline(lambda: pl.run_scoped(add_stages, listed, totals))


def _list(
    tiling: WinogradTiling, repairs: Repairs, at: tuple[Index, Index, Index, Index], listed: Ref
) -> Array:
    """Lists the row and pixel of each output that needs a direct sum, and counts them.

    `at` is the grid point's first strip, a strip from there, and the row and column phases.
    """
    first, strip, *phases = at

    def list_row(row: Index, end: Array) -> Array:
        def list_pixel(pixel: Index, end: Array) -> Array:
            listed[end, 0], listed[end, 1] = row, pixel
            return end + (repairs.origin(strip, phases[1], row, pixel) == DIRECT).astype(jnp.int32)

        return fold(tiling.stored(first + strip, phases, row), list_pixel, end)

    return fold(tiling.size, list_row, jnp.int32(0))
