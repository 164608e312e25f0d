"""Products of whole matrices in a kernel: the loops around a microkernel.

A panel stays in L1 while the left matrix's rows pass by it. The matrices have the type of the
sums, and are rounded here if the microkernel multiplies a narrower one.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.device import scratch
from jdnn.pallas.cpu.matmul.microkernel import Accumulator, Microkernel, Prefetch
from jdnn.pallas.cpu.tiles.streams import CACHE_LINE
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import (
    cdiv,
    each,
    each_block,
    lanes_at,
    quotient,
    round_up,
    shifted,
    unravel,
    unsigned,
)
from jdnn.typing import Index, Lanes, Ref


class Rows(NamedTuple):
    """A matrix of at most `limit` rows in a ref. Row i is at `row(i)`, from column `start` on."""

    ref: Ref
    limit: int
    row: Callable[[Index], tuple[Index, ...]] = lambda i: (i,)
    start: Index = 0

    def at(self, i: Index, lanes: Lanes) -> tuple[Any, ...]:
        return *self.row(i), shifted(lanes, self.start)


def multiply(
    kernel: Microkernel,
    shape: tuple[Index, int, int],
    left: Rows,
    right: Rows | Ref,
    out: Rows,
    *,
    add: bool,
) -> None:
    """Stores or adds `left @ right`. `shape` is (rows, depth, columns) of that product.

    `right` is either what `pack` gives, or a matrix whose panels are to be copied here.
    """
    count, depth, columns = shape
    whole = lanes_at(0, round_up(depth, kernel.steps))

    def multiply_rows(left: Rows) -> None:
        @_each_panel(kernel, right, depth, columns)
        def multiply_panel(block: Microkernel, lanes: Lanes, panel: Ref) -> None:
            @each(cdiv(count, block.height))
            def multiply_block(index: Index) -> None:
                # A short block repeats its last row, and stores the same value twice.
                top, last = index * block.height, jnp.asarray(count - 1, jnp.int32)
                rows = [jnp.minimum(top + i, last) for i in range(block.height)]
                views = [left.ref.at[left.at(i, whole)] for i in rows]
                fetches = _next_panel(kernel, right, columns, lanes, index * block.turns(depth))
                sums = block.add_products(block.zeros(), views, panel.__getitem__, fetches)
                _store(block, sums, [out.ref.at[out.at(i, lanes)] for i in rows], add=add)

    def round_and_multiply(rounded: Ref) -> None:
        @each(count)
        def round_row(i: Index) -> None:
            if whole.size > depth:
                rounded[i, depth : whole.size] = jnp.zeros(whole.size - depth, kernel.left)

            @each_block(depth, kernel.width)
            def round_lanes(lanes: Lanes) -> None:
                rounded[i, lanes] = left.ref[left.at(i, lanes)].astype(kernel.left)

        multiply_rows(Rows(rounded, left.limit))

    if left.ref.dtype == kernel.left and whole.size == depth:
        return multiply_rows(left)
    pl.run_scoped(round_and_multiply, _spread_rows(kernel, left.limit, whole.size))


def add_transposed_product(
    kernel: Microkernel, shape: tuple[int, Index, int], left: Rows, right: Rows, out: Ref
) -> None:
    """`out += left.T @ right`. `shape` is (rows, depth, columns) of that product."""
    height, count, columns = shape
    steps, depth = kernel.steps, cdiv(count, kernel.steps)

    def multiply_panels(left: Rows) -> None:
        @_each_panel(kernel, right, count, columns)
        def multiply_panel(narrowed: Microkernel, lanes: Lanes, panel: Ref) -> None:
            @each_block(height, kernel.height)
            def multiply_block(rows: Lanes) -> None:
                block = narrowed.with_height(rows.size)
                own = lanes_at(rows.start * steps, rows.size * steps)
                sums = block.add_transposed_products(
                    block.zeros(), depth, lambda d: left.ref.at[left.at(d, own)], panel.__getitem__
                )
                places = [out.at[rows.start + i, lanes] for i in range(rows.size)]
                _store(block, sums, places, add=True)

    def pack_and_multiply(packed: Ref) -> None:
        @each(depth)
        def pack_row(d: Index) -> None:
            @each_block(height, kernel.width)
            def pack_lanes(lanes: Lanes) -> None:
                into = lanes_at(lanes.start * steps, lanes.size * steps)
                packed[d, into] = _packed_row(kernel, left, count, d, lanes).astype(kernel.left)

        multiply_panels(Rows(packed, packed.shape[0]))

    if left.ref.dtype == kernel.left and steps == 1:
        return multiply_panels(left)
    pl.run_scoped(pack_and_multiply, _spread_rows(kernel, cdiv(left.limit, steps), height * steps))


def _packed_row(kernel: Microkernel, matrix: Rows, count: Index, d: Index, lanes: Lanes) -> Array:
    """Row d of a panel of a matrix of `count` rows. The last of those may lack its partners."""
    rows = [matrix.ref[matrix.at(d * kernel.steps, lanes)]]
    for k in range(1, kernel.steps):
        *row, channels = matrix.at(d * kernel.steps + k, lanes)
        partner = matrix.ref[*map(simd.clamped, row), channels]
        rows.append(jnp.where(d * kernel.steps + k < count, partner, 0))
    return kernel.packer(rows)


def _each_panel(
    kernel: Microkernel, right: Rows | Ref, count: Index, columns: int
) -> Callable[[Callable[[Microkernel, Lanes, Ref], None]], None]:
    """Runs the decorated function on each panel, with a kernel of its width and its columns.

    One that is not packed is copied first, since its `count` rows would evict each other from L1.
    """

    def visit(body: Callable[[Microkernel, Lanes, Ref], None], lanes: Lanes) -> None:
        block, size = kernel.narrowed(lanes.size), lanes.size * kernel.steps
        if not isinstance(right, Rows):
            return body(block, lanes, right.at[quotient(lanes.start, kernel.width), :, :size])

        def copy_and_visit(panel: Ref) -> None:
            @each(cdiv(count, kernel.steps))
            def copy_row(d: Index) -> None:
                panel[d] = _packed_row(kernel, right, count, d, lanes).astype(kernel.right)

            body(block, lanes, panel)

        pl.run_scoped(copy_and_visit, scratch(kernel.right, cdiv(right.limit, kernel.steps), size))

    return lambda body: each_block(columns, kernel.width)(lambda lanes: visit(body, lanes))


def _next_panel(
    kernel: Microkernel, right: Rows | Ref, columns: int, lanes: Lanes, skipped: Index
) -> list[Prefetch]:
    """Fetches a line in each turn, of a matrix that is too large for L2 and is not packed.

    After its last panel come the rows that `right.row` gives from its `limit` on.
    """
    if not isinstance(right, Rows):
        return []
    itemsize, stop = right.ref.dtype.itemsize, lanes.start + lanes.size
    if math.prod(right.ref.shape) * itemsize <= kernel.cpu.target.l2_bytes:
        return []
    top, start = jnp.where(stop == columns, right.limit, 0), jnp.where(stop == columns, 0, stop)
    step = CACHE_LINE // itemsize

    def fetch(turn: Index) -> None:
        d, line = unravel(unsigned(skipped + turn), (-1, cdiv(kernel.width, step)))
        column = unsigned(right.start + start) + line * step
        simd.prefetch(right.ref.at[:], *right.row(unsigned(top) + d), column)

    return [fetch]


def _store(kernel: Microkernel, sums: Accumulator, places: list[Ref], *, add: bool) -> None:
    """All places are read before any is written, so one may be listed twice."""
    totals = kernel.read(sums)
    if add:
        totals = [place[:] + total for place, total in zip(places, totals, strict=True)]
    for place, total in zip(places, totals, strict=True):
        place[:] = total


def _spread_rows(kernel: Microkernel, rows: int, length: int) -> Ref:
    """The extra vector keeps rows of a power-of-two length out of each other's cache sets."""
    return scratch(kernel.left, rows, length + kernel.cpu.lanes(kernel.left))
