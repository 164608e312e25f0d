"""The direct schedule: a convolution or its transpose as an implicit GEMM, in polyphase form."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.geometry.convolution import Convolution
from jdnn.pallas.cpu.conv_direct_plan import Plan, plan_for
from jdnn.pallas.cpu.conv_output import Output
from jdnn.pallas.cpu.conv_panels import Corner, fastest_axis
from jdnn.pallas.cpu.conv_window import Place, Tables
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.micro.register_block import UNROLL, are_finite
from jdnn.pallas.cpu.micro.rows import Run, Slabs, round_up, row_shape
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, each, fold, lanes_at, quotient, unravel, unsigned
from jdnn.typing import GridPoint, Index, Ref, Result, Shaped

# Filters of more bytes than this come from beyond L2, and are prefetched.
_CACHED_FILTERS = 256 << 10


class _Refs(NamedTuple):
    source: Ref
    filters: Ref
    bias: Ref
    tables: Tables
    window: Ref
    panel: Ref
    sums: Ref


class _Stage:
    """One panel's pass over a box, for one chunk of inputs and one phase."""

    def __init__(self, plan: Plan, refs: _Refs, ids: GridPoint, index: Index):
        self.plan, self.refs, window = plan, refs, plan.window
        box, outer_phase, self.group, span = ids
        self.part, self.chunk, self.phase, self.column = unravel(index, plan.stages)
        phase = outer_phase * plan.phases + self.phase
        self.first_tap, self.runs = refs.tables.phases[phase, 0], refs.tables.phases[phase, 1]
        self.first_output = (span * plan.span + self.column) * plan.block.width
        first_step, self.pixels = window.locate(box)
        chunk = self.group * window.chunks.per_group + self.chunk
        corner = window.corner(first_step, self.part)
        self.place = Place(window, refs.source, refs.tables, corner, chunk, refs.window)
        self.is_packed = plan.panels.is_packed(refs.filters.dtype) and window.run == 1

    def filters_at(self, n: Index) -> Corner:
        """Where the filters of this phase's n-th tap lie."""
        tap = self.refs.tables.taps[unsigned(self.first_tap + n), 0]
        tap += self.part * self.plan.window.kernel.taps
        return Corner(self.group, tap, self.chunk * self.plan.panels.depth, self.first_output)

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

        @each(quotient(self.pixels + block.height - 1, block.height))
        def add_block(index: Index) -> None:
            top = index * block.height

            def add_run(run: Index, totals: list[Array]) -> list[Array]:
                n = run * plan.window.run
                prefetch = following.prefetcher(n, index)
                return self.multiply(totals, top, n, plan.window.run, prefetch)

            totals = fold(self.runs, add_run, block.zeros())
            if not plan.window.kernel.is_padded:
                return self.store(totals, top)
            lax.cond(
                are_finite(totals),
                lambda: self.store(totals, top),
                lambda: each(block.height, top)(self.add_without_padding),
            )

    def multiply(
        self,
        totals: list[Array],
        top: Index,
        n: Index,
        taps: int,
        prefetch: Callable[[Index], None] | None = None,
    ) -> list[Array]:
        """Adds so many taps from the n-th, for the pixels from `top`."""
        panels, tap = self.plan.panels, self.first_tap + n
        rows = [self.place.view(top + i, tap, taps * panels.depth) for i in range(len(totals))]
        if self.is_packed:
            weights = panels.row_reader(self.refs.filters, self.filters_at(n))
        else:
            weights = self.panel_rows(n, taps).__getitem__
        return self.plan.block.add_products(totals, rows, weights, prefetch)

    def add_without_padding(self, pixel: Index) -> None:
        """The same sum, for when a weight may not be finite: zero times that is NaN."""

        def add_tap(n: Index, totals: list[Array]) -> list[Array]:
            inside = self.place.is_inside(pixel, self.first_tap + n)
            return lax.cond(inside, lambda: self.multiply(totals, pixel, n, 1), lambda: totals)

        taps = self.runs * self.plan.window.run
        self.store(fold(taps, add_tap, self.plan.block.zeros()[:1]), pixel)

    def store(self, totals: list[Array], top: Index) -> None:
        plan, width = self.plan, self.plan.block.width
        pixels = lanes_at(unsigned(top * plan.phases + self.phase), len(totals) * plan.phases)
        sums = self.refs.sums.at[pixels, lanes_at(unsigned(self.column * width), width)]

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

    def prefetcher(self, n: Index, block: Index) -> Callable[[Index], None] | None:
        """Fetches the n-th tap's filters, a few lines in each step of each block of a stage."""
        plan, panels, filters = self.plan, self.plan.panels, self.refs.filters
        is_cached = math.prod(filters.shape) * filters.dtype.itemsize <= _CACHED_FILTERS
        if is_cached or plan.window.run > 1 or fastest_axis(panels.conv) is None:
            return None
        turns, lines = max(panels.rows // UNROLL, 1), panels.lines(filters.dtype)
        blocks = cdiv(math.prod(plan.window.box), plan.block.height)
        per_turn = min(cdiv(lines, blocks * turns), UNROLL)
        first = jnp.minimum(block * turns * per_turn, max(lines - turns * per_turn, 0))
        fetch = panels.prefetcher(filters, self.filters_at(n))

        def prefetch(turn: Index) -> None:
            for k in range(per_turn):
                fetch(first + turn * per_turn + k)

        return prefetch


def fits_in_pairs(conv: Convolution, source: Shaped) -> bool:
    return source.dtype == jnp.bfloat16 and conv.inputs % 2 == 0


def convolve(
    cpu: Cpu,
    conv: Convolution,
    source: Array,
    filters: Array,
    output: Output,
    *,
    in_pairs: bool = False,
) -> Array:
    """A grid point owns a box of target pixels and some panels of outputs (see `Plan`).

    For each chunk of inputs it reads the box's window. Each panel then passes over the box, a
    register block of pixels at a time, whose sums stay in registers over all taps of the chunk.
    A box has some hundreds of pixels, to repay the copy of a panel, and stays in L2.
    `in_pairs` multiplies bfloat16 filters with the processor's dot product.
    """
    in_pairs &= filters.dtype == source.dtype
    plan, filters = plan_for(cpu, conv, source, filters, in_pairs=in_pairs)
    window, stages, lanes = plan.window, math.prod(plan.stages), cpu.lanes(plan.block.dtype)

    def conv_direct(
        ids: GridPoint,
        arrays: tuple[Ref, Ref, Ref, Tables],
        operands: Sequence[Ref],
        out: Ref,
        buffers: tuple[Ref, Ref, Ref],
    ) -> None:
        refs = _Refs(*arrays, *buffers)

        @each(stages)
        def run_stage(index: Index) -> None:
            following = _Stage(plan, refs, ids, jnp.minimum(index + 1, jnp.int32(stages - 1)))
            _Stage(plan, refs, ids, index).run(following)

        _write(plan, conv, output, ids, refs.sums, operands, out)

    pixels = round_up(math.prod(window.box), plan.block.height) + 1
    columns = plan.span * plan.block.width + (lanes if plan.fold == 1 else 0)
    sums = scratch(plan.block.dtype, pixels * plan.phases + 2 * lanes, columns)
    arrays = window.arrange(source), filters, jnp.tile(output.bias, plan.fold), window.tables()
    return cpu.run(
        conv_direct,
        Result(row_shape(output.result.shape), output.result.dtype),
        plan.grid,
        (arrays, [operand.reshape(row_shape(operand.shape)) for operand in output.operands]),
        [(window.buffer(), plan.panels.buffer(window.kernel.taps_per_phase), sums)],
    )


def _write(
    plan: Plan,
    conv: Convolution,
    output: Output,
    ids: GridPoint,
    sums: Ref,
    operands: Sequence[Ref],
    out: Ref,
) -> None:
    """Runs the epilogue on each row of a box, whose phases lie in the sums as in the result."""
    box, outer_phase, group, span = ids
    (first_step, pixels), cpu = plan.window.locate(box), plan.block.cpu
    (*outer, last), (*lines, steps) = conv.sweeps(1), plan.window.box
    phases = unravel(outer_phase, [sweep.phase_count for sweep in outer])
    length, start = steps * plan.phases * plan.fold, first_step[-1] * last.target_step
    room = round_up(length, cpu.lanes(sums.dtype))
    if plan.fold == 1:
        slabs, count = Slabs(cpu, conv.groups, conv.outputs, plan.block.width), plan.span
    else:  # Folded strides start with the kernel, so padding may cut into the first.
        slabs, count = Slabs(cpu, 1, conv.outputs, conv.outputs), 1
        sums = sums.reshape(sums.shape[0] * plan.fold, conv.outputs)
        start -= conv.axes[-1].low % plan.fold

    @each(quotient(pixels + steps - 1, steps))
    def write_row(line: Index) -> None:
        digits = zip(first_step, unravel(line, lines), outer, phases, strict=False)
        image, depth, row = ((first + k) * sweep.target_step + p for first, k, sweep, p in digits)
        run = Run(image, depth, row, start, length)

        def write_panel(k: Index) -> None:
            at = lanes_at(line * length, room), lanes_at(k * slabs.width, slabs.width)
            slab = group * slabs.per_group + span * count + k
            slabs.write(sums.at[at], out, run, slab, output.epilogue, operands)

        pl.when((depth < out.shape[2]) & (row < out.shape[3]))(lambda: each(count)(write_panel))
