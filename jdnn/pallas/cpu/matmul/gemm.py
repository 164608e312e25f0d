"""The GEMM microkernel, and the packing of its right-hand matrix into panels."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.loops import each, each_block, fold, quotient, shifted
from jdnn.typing import Index, Lanes, Ref

# A block of sums is this tall and takes three quarters of the registers. That leaves room for
# one row of the right matrix and one broadcast element of the left, and hides the FMA latency.
BLOCK_HEIGHT = 6
# A weight gradient has this many grid points or more, whatever the number of threads.
SPLIT_K_PARTS = 32


def add_partial_sums(parts: Array) -> Array:
    """The sum over the first axis. XLA's own reduction is fifty times slower there."""
    return reduce(jnp.add, jnp.unstack(parts))


def panel_width(cpu: Cpu, dtype: DTypeLike) -> int:
    return cpu.lanes(dtype) * cpu.target.registers // 8


def pack(cpu: Cpu, matrices: Array) -> Array:
    """[..., depth, columns] to [..., panels, depth, width], so that a panel is read in order."""
    *_, columns = matrices.shape
    width = min(panel_width(cpu, matrices.dtype), columns)
    padded = jnp.pad(matrices, [(0, 0)] * (matrices.ndim - 1) + [(0, -columns % width)])
    return padded.reshape(*matrices.shape[:-1], -1, width).swapaxes(-2, -3)


def unpacker(panels: Ref, *at: Index) -> Callable[[Index, Lanes], Array]:
    """The `right` of `gemm`, for one of the matrices given to `pack`."""
    return lambda d, lanes: panels[*at, quotient(lanes.start, panels.shape[-1]), d, : lanes.size]


def gemm(
    cpu: Cpu,
    shape: tuple[Index, Index, int],
    left: Callable[[Index], Callable[[Index], Array]],
    right: Callable[[Index, Lanes], Array],
    out: Ref,
    at: Callable[[Index, Lanes], tuple[object, ...]],
    *,
    add: bool,
    stage: int = 0,
    multiply_add: Callable[[Array, Array, Array], Array] = lambda total, a, b: total + a * b,
) -> None:
    """Stores or adds `sum_d left(i)(d) * right(d, lanes)` at `out[at(i, lanes)]`.

    `shape` is (rows, depth, columns). A panel of columns stays in L1 while the rows pass by it.
    If `right` is not packed, its rows would evict each other there: give the largest depth as
    `stage`, and each panel is copied first.
    """
    rows, depth, columns = shape
    last = jnp.asarray(rows - 1, jnp.int32)

    def one_panel(lanes: Lanes, panel_row: Callable[[Index], Array]) -> None:
        @each(quotient(rows + BLOCK_HEIGHT - 1, BLOCK_HEIGHT))
        def one_block(block: Index) -> None:
            # A short block repeats its last row, and stores the same value twice.
            indices = [jnp.minimum(block * BLOCK_HEIGHT + i, last) for i in range(BLOCK_HEIGHT)]
            readers = [left(index) for index in indices]

            def step(d: Index, sums: list[Array]) -> list[Array]:
                row = panel_row(d)
                return [
                    multiply_add(total, read(d), row)
                    for total, read in zip(sums, readers, strict=True)
                ]

            sums = fold(depth, step, [jnp.zeros(lanes.size, out.dtype)] * BLOCK_HEIGHT, unroll=4)
            places = [at(index, lanes) for index in indices]
            if add:
                sums = [out[place] + total for place, total in zip(places, sums, strict=True)]
            for place, total in zip(places, sums, strict=True):
                out[place] = total

    @each_block(columns, panel_width(cpu, out.dtype))
    def panel_of_columns(lanes: Lanes) -> None:
        if not stage:
            return one_panel(lanes, lambda d: right(d, lanes))

        def staged(panel: Ref) -> None:
            @each(depth)
            def copy_row(d: Index) -> None:
                panel[d, :] = right(d, lanes)

            one_panel(lanes, lambda d: panel[d, :])

        pl.run_scoped(staged, scratch(out.dtype, stage, lanes.size))


class Rows(NamedTuple):
    """A matrix of at most `limit` rows in a ref. Row i is at `row(i)`, from column `start` on."""

    ref: Ref
    limit: int
    row: Callable[[Index], tuple[Index, ...]] = lambda i: (i,)
    start: Index = 0

    def at(self, i: Index, lanes: Lanes) -> tuple[Any, ...]:
        return *self.row(i), shifted(lanes, self.start)


def multiply(
    cpu: Cpu,
    shape: tuple[Index, int, int],
    left: Rows,
    right: Callable[[Index, Lanes], Array],
    out: Rows,
    *,
    add: bool,
) -> None:
    """`gemm` of some rows and a packed matrix."""

    def read_row(i: Index) -> Callable[[Index], Array]:
        index = left.row(i)
        return lambda d: left.ref[*index, left.start + d]

    gemm(cpu, shape, read_row, right, out.ref, out.at, add=add)


def add_transposed_product(
    cpu: Cpu, shape: tuple[int, Index, int], left: Rows, right: Rows, out: Ref
) -> None:
    """out += left.T @ right"""
    gemm(
        cpu,
        shape,
        lambda column: lambda i: left.ref[*left.row(i), left.start + column],
        lambda i, lanes: right.ref[right.at(i, lanes)],
        out,
        lambda row, lanes: (row, lanes),
        add=True,
        stage=right.limit,
    )
