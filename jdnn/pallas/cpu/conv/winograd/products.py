"""The GEMMs of the "winograd" schedule, and the transform of the filters that feeds them.

Transformed filters are up to four times as large as plain ones. They are made a row of points at a
time, just before they are used, so they never leave the cache.
"""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jdnn.pallas.cpu.conv.winograd.plan import Plan
from jdnn.pallas.cpu.conv.winograd.tiles import FLOAT, combine, each_vector
from jdnn.pallas.cpu.device import scratch
from jdnn.pallas.cpu.matmul.filter_panels import PanelCorner
from jdnn.pallas.cpu.matmul.microkernel import Prefetch
from jdnn.pallas.cpu.tiles.streams import prefetch_successor
from jdnn.pallas.loops import (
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


class FilterBuffers(NamedTuple):
    """Scratch for one stage's filters, which are [..., input, output]."""

    plain: Ref  # By tap.
    transformed: Ref  # By point of one row.

    @classmethod
    def of(cls, plan: Plan) -> "FilterBuffers":
        tiling, panel = plan.tiling, (plan.inputs.width, plan.outputs.width)
        plain = scratch(FLOAT, tiling.taps, tiling.taps, *panel)
        return cls(plain, scratch(FLOAT, tiling.points, *panel))


class SlabFilters(NamedTuple):
    """In a kernel: the filters of one slab of a group's outputs, in one row phase of the target."""

    plan: Plan
    filters: Ref
    buffers: FilterBuffers
    group: Index
    row_phase: Index
    slab: Index

    def corner(self, stage: Index, a: Index, b: Index) -> PanelCorner:
        """Where a stage's filters for one of its phase's taps lie."""
        plan = self.plan
        source_phase, column_phase, chunk = unravel(stage, plan.stages)
        tap = plan.tiling.tap((self.row_phase + source_phase, column_phase), (a, b))
        return PanelCorner(
            self.group, tap, chunk * plan.inputs.width, self.slab * plan.outputs.width
        )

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

    def prefetches(self, stage: Index, point: Index, block: Index) -> list[Prefetch]:
        """Fetches the next stage's filters while this one multiplies, a tap to some points."""
        plan, taps = self.plan, self.plan.tiling.taps
        following = jnp.minimum(stage + 1, jnp.int32(math.prod(plan.stages) - 1))
        per_tap = plan.tiling.points**2 // taps**2
        a, b, k = unravel(jnp.minimum(point, per_tap * taps**2 - 1), (taps, taps, per_tap))
        at = self.corner(following, a, b)
        return plan.panels.prefetches(
            self.filters, at, k * plan.blocks + block, per_tap * plan.blocks
        )


def multiply(filters: SlabFilters, matrix: Ref, count: Index, tiles: Ref, products: Ref) -> None:
    """For each point, `count` transformed tiles times G·filter·Gᵀ, where `matrix` is G.

    `tiles` is [stage, point, tile, input], and `products` [column phase, point, tile, output].
    """
    plan = filters.plan
    tiling, kernel, depth, width = plan.tiling, plan.kernel, plan.inputs.width, plan.outputs.width
    points, (plain, transformed) = tiling.points, filters.buffers
    panels, blocks = width // kernel.width, cdiv(count, kernel.height)

    @each(math.prod(plan.stages))
    def run_stage(stage: Index) -> None:
        row_phase, column_phase, _ = unravel(stage, plan.stages)
        filters.copy(stage)
        # A transposed convolution's phases have products of their own. Others are summed.
        phase, summed = unravel(stage, (-1, math.prod(plan.stages) // tiling.target_step))

        @each(tiling.used(points, row_phase))
        def multiply_row(row: Index) -> None:
            _transform_row(plan, matrix.at[row], plain, transformed)

            @each_index(tiling.used(points, column_phase), panels, blocks)
            def multiply_block(column: Index, panel: Index, index: Index) -> None:
                point = row * points + column
                rows = lanes_at(unsigned(index * kernel.height), kernel.height)
                lanes = lanes_at(unsigned(panel * kernel.width), kernel.width)
                left, into = tiles.at[stage, point, rows], products.at[phase, point, rows]
                # Tiles and products may be as far away as L3, but lie in the order of use.
                streams = [prefetch_successor(ref, kernel.turns(depth)) for ref in (left, into)]
                totals = kernel.add_products(
                    kernel.zeros(),
                    [left.at[i, :depth] for i in range(kernel.height)],
                    transformed.at[column, :, lanes].__getitem__,
                    [*streams, *filters.prefetches(stage, point, index)],
                )
                for i, total in enumerate(kernel.read(totals)):
                    into[i, lanes] = jnp.where(summed > 0, into[i, lanes] + total, total)


def _transform_row(plan: Plan, factors: Ref, plain: Ref, transformed: Ref) -> None:
    """One row of G·filter·Gᵀ, from that row of G."""
    taps = range(plan.tiling.taps)
    scalars = [factors[a] for a in taps]

    @each_vector(plan.outputs, plan.inputs.width)
    def transform_vector(i: Index, lanes: Lanes) -> None:
        terms = [[scalars[a] * plain[a, b, i, lanes] for a in taps] for b in taps]
        across = [sum(column[1:], column[0]) for column in terms]
        for k, vector in enumerate(combine(plan.tiling.transforms.taps, across)):
            transformed[k, i, lanes] = vector
