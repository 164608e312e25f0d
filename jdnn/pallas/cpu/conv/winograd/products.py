"""The GEMMs of Winograd's forward pass, and the transform of the filters that feeds them.

Transformed filters are up to four times as large as plain ones. They are made a row of points at a
time, just before they are used, so they never leave the cache.
"""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jdnn.pallas.cpu.conv.winograd.plan import WinogradBuffers, WinogradPlan
from jdnn.pallas.cpu.conv.winograd.tiling import combine, each_vector
from jdnn.pallas.cpu.matmul.filter_panels import PanelCorner
from jdnn.pallas.cpu.matmul.microkernel import Prefetch
from jdnn.pallas.cpu.tiles.streams import prefetch_successor
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import (
    Range,
    cdiv,
    clear_buffer,
    each,
    each_index,
    lanes_at,
    unravel,
    unsigned,
    within,
)
from jdnn.typing import Index, Lanes, Ref


class StagedFilters(NamedTuple):
    """In a kernel: the filters for one channel tile of outputs, in one row phase of the target."""

    plan: WinogradPlan
    filters: Ref
    buffers: WinogradBuffers
    group: Index
    row_phase: Index
    channel_tile: Index

    @property
    def outputs(self) -> Lanes:
        return lanes_at(self.channel_tile * self.plan.outputs.width, self.plan.outputs.width)

    def corner(self, stage: Index, a: Index, b: Index) -> PanelCorner:
        """Where a stage's filters for one of its phase's taps lie."""
        source_phase, column_phase, inputs = unravel(stage, self.plan.stages)
        tap = self.plan.tiling.tap((self.row_phase + source_phase, column_phase), (a, b))
        return PanelCorner(self.group, tap, inputs * self.plan.inputs.width, self.outputs.start)

    def has_tap(self, stage: Index, a: Index, b: Index) -> Array:
        tiling, (row_phase, column_phase, _) = self.plan.tiling, unravel(stage, self.plan.stages)
        rows, columns = (tiling.used(tiling.taps, phase) for phase in (row_phase, column_phase))
        return within(a, rows, 0) & within(b, columns, 0)

    def copy(self, stage: Index) -> None:
        """Fills `buffers.plain`, with zeros for the taps that a short phase lacks."""
        tiling = self.plan.tiling

        @each_index(tiling.taps, tiling.taps)
        def copy_tap(a: Index, b: Index) -> None:
            into = self.buffers.plain.at[a, b]
            copy = partial(self.plan.panels.copy, self.filters, self.corner(stage, a, b), into)
            if not tiling.has_short_phase:
                return copy()
            lax.cond(self.has_tap(stage, a, b), copy, partial(clear_buffer, into))

    def prefetches(self, stage: Index, block: Index) -> list[Prefetch]:
        """Fetches the next stage's filters, a little in each register block of this one."""
        plan, taps = self.plan, self.plan.tiling.taps
        following = jnp.minimum(stage + 1, jnp.int32(math.prod(plan.stages) - 1))
        per_tap = max(plan.rows * plan.tiling.points * plan.blocks // taps**2, 1)
        a, b, k = unravel(jnp.minimum(block, per_tap * taps**2 - 1), (taps, taps, per_tap))
        return plan.panels.prefetches(self.filters, self.corner(following, a, b), k, per_tap)


def multiply(
    filters: StagedFilters, matrix: Ref, own: tuple[Index, Range, Index], tiles: Ref, products: Ref
) -> None:
    """For each point, the transformed tiles times G·filter·Gᵀ, where `matrix` is G.

    `own` is the grid point's count of strips, its stages, and its first row of points.
    """
    plan, (strips, stages, top) = filters.plan, own
    tiling, kernel, depth, width = plan.tiling, plan.kernel, plan.inputs.width, plan.outputs.width
    points, blocks = tiling.points, cdiv(strips * tiling.strip_tiles, kernel.height)
    plain, transformed = filters.buffers.plain, filters.buffers.transformed

    def run_stage(stage: Index) -> None:
        row_phase, column_phase, _ = unravel(stage, plan.stages)
        phase, summed = unravel(stage, (-1, plan.summed_stages))
        filters.copy(stage)

        @each(jnp.minimum(tiling.used(points, row_phase) - top, jnp.int32(plan.rows)), top)
        def multiply_row(row: Index) -> None:
            _transform_row(plan, matrix.at[row], plain, transformed)

            @each_index(tiling.used(points, column_phase), width // kernel.width, blocks)
            def multiply_block(column: Index, panel: Index, index: Index) -> None:
                point = row * points + column
                rows = lanes_at(unsigned(index * kernel.height), kernel.height)
                lanes = lanes_at(unsigned(panel * kernel.width), kernel.width)
                left, into = tiles.at[stage, point, rows], products.at[phase, point, rows]
                # Tiles and products may be as far away as L3, but lie in the order of use.
                streams = [prefetch_successor(ref, kernel.turns(depth)) for ref in (left, into)]
                ahead = filters.prefetches(stage, (point - top * points) * plan.blocks + index)
                totals = kernel.add_products(
                    kernel.zeros(),
                    [left.at[i, :depth] for i in range(kernel.height)],
                    transformed.at[column, :, lanes].__getitem__,
                    [*streams, *ahead],
                )
                for i, total in enumerate(kernel.read(totals)):
                    into[i, lanes] = jnp.where(summed > 0, into[i, lanes] + total, total)

    simd.outline(lambda: each(*stages)(run_stage))


def _transform_row(plan: WinogradPlan, factors: Ref, plain: Ref, transformed: Ref) -> None:
    """One row of G·filter·Gᵀ, from that row of G."""
    taps = range(plan.tiling.taps)
    scalars = [factors[a] for a in taps]

    @each_vector(plan.outputs, plan.inputs.width)
    def transform_vector(i: Index, lanes: Lanes) -> None:
        terms = [[scalars[a] * plain[a, b, i, lanes] for a in taps] for b in taps]
        across = [sum(column[1:], column[0]) for column in terms]
        for k, vector in enumerate(combine(plan.tiling.transforms.taps, across)):
            transformed[k, i, lanes] = vector
