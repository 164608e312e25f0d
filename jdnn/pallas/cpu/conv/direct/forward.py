"""The direct schedule: a convolution or its transpose as an implicit GEMM, in polyphase form."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.convolution import Convolution
from jdnn.pallas.cpu.conv.direct.plan import DirectPlan, plan_for
from jdnn.pallas.cpu.conv.direct.sums import BoxSums, sums_buffer
from jdnn.pallas.cpu.conv.direct.window import PlacedWindow, WindowTables
from jdnn.pallas.cpu.conv.output import Output
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.matmul.filter_panels import PanelCorner
from jdnn.pallas.cpu.matmul.microkernel import Accumulator, Microkernel, Prefetch, had_finite_panel
from jdnn.pallas.cpu.threads import Apart
from jdnn.pallas.cpu.tiles.runs import row_shape
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, each, fold, lanes_at, unravel, unsigned
from jdnn.typing import GridPoint, Index, Ref, Result


class _Refs(NamedTuple):
    source: Ref
    filters: Ref
    bias: Ref
    tables: WindowTables
    window: Ref
    panel: Ref


class _Stage:
    """One panel's pass over a box, for one chunk of inputs and one phase."""

    def __init__(self, plan: DirectPlan, refs: _Refs, sums: BoxSums, index: Index):
        self.plan, self.refs, self.sums, window = plan, refs, sums, plan.window
        box, outer_phase, self.group, span = sums.ids
        self.part, self.chunk, self.phase, self.column = unravel(index, plan.stages)
        phase = outer_phase * plan.phases + self.phase
        self.first_tap, self.runs = refs.tables.phases[phase, 0], refs.tables.phases[phase, 1]
        self.first_output = (span * plan.span + self.column) * plan.block.width
        first_step, self.pixels = window.locate(box)
        chunk = self.group * window.chunks.per_group + self.chunk
        corner = window.corner(first_step, self.part)
        self.place = PlacedWindow(window, refs.source, refs.tables, corner, chunk, refs.window)
        self.is_packed = plan.panels.is_packed(refs.filters.dtype) and window.run == 1

    def filters_at(self, n: Index) -> PanelCorner:
        """Where the filters of this phase's n-th tap lie. A prefetch may ask for one it lacks."""
        tap = self.refs.tables.taps[simd.clamped(unsigned(self.first_tap + n)), 0]
        tap += self.part * self.plan.window.kernel.taps
        return PanelCorner(self.group, tap, self.chunk * self.plan.panels.depth, self.first_output)

    def panel_rows(self, n: Index, taps: int) -> Ref:
        rows = self.plan.panels.rows
        return self.refs.panel.at[lanes_at(unsigned(n * rows), taps * rows)]

    def run(self, following: "_Stage") -> None:
        plan, block = self.plan, self.plan.block
        pl.when((self.phase == 0) & (self.column == 0))(self.place.read)
        if not self.is_packed:

            @each(self.runs * plan.window.run)
            def copy_tap(n: Index) -> None:
                plan.panels.copy(self.refs.filters, self.filters_at(n), self.panel_rows(n, 1))

        first_step, _ = plan.window.locate(self.sums.ids[0] + 1)
        following_box = self.place._replace(corner=plan.window.corner(first_step, 0))

        @each(cdiv(self.pixels, block.height))
        def add_block(index: Index) -> None:
            top = index * block.height
            if math.prod(plan.stages) == 1:
                following_box.prefetch(index, plan.blocks)

            def add_run(run: Index, totals: Accumulator) -> Accumulator:
                n = run * plan.window.run
                ahead = following.prefetches(n, index) + self.sums.prefetches(
                    top, self.phase, self.column
                )
                return self.multiply(block, totals, top, n, plan.window.run, ahead)

            totals = block.read(fold(self.runs, add_run, block.zeros()))
            if plan.window.kernel.is_padded:
                again = functools.partial(self.add_without_padding, top)
                lax.cond(
                    had_finite_panel(totals),
                    lambda: self.store(totals, top, top),
                    lambda: each(block.height, top)(again),
                )
            else:
                self.store(totals, top, top)
            if self.sums.by_block:
                stop = jnp.minimum(top + block.height, self.pixels)
                self.sums.write_block(top, stop, self.column)

    def multiply(
        self,
        block: Microkernel,
        totals: Accumulator,
        top: Index,
        n: Index,
        taps: int,
        prefetches: Sequence[Prefetch] = (),
    ) -> Accumulator:
        """Adds the products of `taps` taps from the n-th on, for a block's pixels from `top`."""
        panels, tap = self.plan.panels, self.first_tap + n
        rows = [self.place.view(top + i, tap, taps * panels.depth) for i in range(block.height)]
        if self.is_packed:
            weights = panels.row_reader(self.refs.filters, self.filters_at(n))
        else:
            weights = self.panel_rows(n, taps).__getitem__
        return block.add_products(totals, rows, weights, prefetches)

    def add_without_padding(self, top: Index, pixel: Index) -> None:
        """Sums one pixel with no padded tap, since zero times a weight of infinity is NaN."""
        row = self.plan.block.with_height(1)

        def add_tap(n: Index, totals: Accumulator) -> Accumulator:
            inside = self.place.is_inside(pixel, self.first_tap + n)
            return lax.cond(inside, lambda: self.multiply(row, totals, pixel, n, 1), lambda: totals)

        taps = self.runs * self.plan.window.run
        self.store(row.read(fold(taps, add_tap, row.zeros())), top, pixel)

    def store(self, totals: list[Array], top: Index, pixel: Index) -> None:
        """Adds some pixels' totals to the box's sums. The first chunk starts from the bias."""
        plan, width = self.plan, self.plan.block.width
        sums = self.sums.sums_of(top, pixel, len(totals), self.phase, self.column)

        def start_from_bias() -> None:
            channel = self.group * plan.panels.conv.outputs + self.first_output
            bias = simd.load(self.refs.bias.at[:], channel, width)
            for i, total in enumerate(totals):
                sums[i * plan.phases] = total + bias

        def add() -> None:
            for i, total in enumerate(totals):
                sums[i * plan.phases] += total

        if plan.stages[:2] == (1, 1):
            return start_from_bias()
        lax.cond((self.part == 0) & (self.chunk == 0), start_from_bias, add)

    def prefetches(self, n: Index, block: Index) -> list[Prefetch]:
        """Fetches the n-th tap's filters, a share during each block of the stage before."""
        plan = self.plan
        if plan.window.run > 1:
            return []
        return plan.panels.prefetches(self.refs.filters, self.filters_at(n), block, plan.blocks)


def convolve(
    cpu: Cpu,
    conv: Convolution,
    source: Array,
    filters: Array,
    output: Output,
    *,
    widens: bool = True,
) -> Array:
    """A grid point owns a box of target pixels and some panels of outputs (see `DirectPlan`).

    For each chunk of inputs it reads the box's window. Each panel then passes over the box, a
    block of pixels at a time, whose sums stay in registers over all taps of the chunk.
    A box has some hundreds of pixels, to repay the copy of a panel, and stays in L2.
    Unless it `widens` them to the type of the sums, both sides are multiplied in their own type.
    """
    widens |= filters.dtype != source.dtype
    dtype = accumulator_type(source, filters) if widens else source.dtype
    plan, filters = plan_for(cpu, conv, source, filters, dtype)
    window, stages, order = plan.window, math.prod(plan.stages), Apart(plan.grid, cpu.threads)

    def conv_direct(
        ids: GridPoint,
        arrays: tuple[Ref, Ref, Ref, WindowTables],
        operands: Sequence[Ref],
        out: Ref,
        buffers: tuple[Ref, Ref, Ref],
    ) -> None:
        *copies, sums_ref = buffers
        refs = _Refs(*arrays, *copies)

        @order.at(ids)
        def compute_box(point: GridPoint) -> None:
            sums = BoxSums(plan, conv, output, point, sums_ref, operands, out)

            @each(stages)
            def run_stage(index: Index) -> None:
                after = jnp.minimum(index + 1, jnp.int32(stages - 1))
                _Stage(plan, refs, sums, index).run(_Stage(plan, refs, sums, after))

            if not sums.by_block:
                sums.write_box()

    sums = sums_buffer(plan, conv, output)
    arrays = window.arrange(source), filters, jnp.tile(output.bias, plan.fold), window.tables()
    return cpu.run(
        conv_direct,
        Result(row_shape(output.result.shape), output.result.dtype),
        order.grid,
        (arrays, [operand.reshape(row_shape(operand.shape)) for operand in output.operands]),
        [(window.buffer(), plan.panels.buffer(window.kernel.taps_per_phase), sums)],
    )
