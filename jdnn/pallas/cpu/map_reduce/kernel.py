"""One pass over a domain of [outer..., rows, lanes], which stores some values and adds up others.

A grid point owns a tile of rows and lanes at one outer index, and walks it in the order of memory.
A sum along the lanes stays in registers for a row. A sum along the rows grows in its result, which
stays in L1. Each tile gives partial sums of its own, and tiles do not depend on the number of
threads, so neither do the results.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.formula import Formula
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.threads import Apart
from jdnn.pallas.cpu.tuning import map_reduce as tuning
from jdnn.pallas.loops import (
    broadcast_index,
    cdiv,
    chunk,
    each,
    even_chunk,
    fold,
    lanes_at,
    unravel,
    unsigned,
)
from jdnn.typing import GridPoint, Index, Lanes, Ref, Result, Shape

# The axis of a tile along which a result is a sum.
Summed = Literal["rows", "lanes"] | None
# Works on some lanes of a row, and adds to the vectors that it is given.
RowStep = Callable[[Lanes, list[Array]], list[Array]]

# No sum takes more terms than this one after another, which bounds its rounding error.
_MOST_TERMS = 256


class _RowCuts(NamedTuple):
    """A row of `length` lanes in steps of `width`, so many to a tile. The last has the tail too."""

    length: int
    width: int
    steps: int

    @property
    def tiles(self) -> int:
        return cdiv(self.length // self.width, self.steps)

    def add_up(self, tile: Index, step: RowStep, dtypes: Sequence[np.dtype] = ()) -> list[Array]:
        """Runs `step` along a tile's part of a row, and gives the totals of its vectors."""
        whole, tail = divmod(self.length, self.width)
        count, first = chunk(tile, self.steps, whole)

        def at(k: Index, vectors: list[Array]) -> list[Array]:
            return step(lanes_at(unsigned((first + k) * self.width), self.width), vectors)

        def with_tail() -> list[Array]:
            spare = step(lanes_at(self.length - tail, tail), [jnp.zeros(tail, t) for t in dtypes])
            return [total + vector.sum() for total, vector in zip(totals, spare, strict=True)]

        totals = [v.sum() for v in fold(count, at, [jnp.zeros(self.width, t) for t in dtypes])]
        if tail and self.tiles > 1:
            return lax.cond(tile == self.tiles - 1, with_tail, lambda: totals)
        return with_tail() if tail else totals


def run(
    cpu: Cpu, formula: Formula, domain: Shape, arrays: Sequence[Array], results: Sequence[Result]
) -> list[Array]:
    """Every outer axis stays in the results, and a summed one of a tile counts the tiles."""
    *outer, rows, length = domain
    summed = [_summed(domain, result.shape) for result in results]
    height, cuts = _tile(domain, cpu.lanes(accumulator_type(*arrays, *results)), "rows" in summed)
    grid = math.prod(outer), cdiv(rows, height), cuts.tiles
    sizes = {None: (rows, length), "rows": (grid[1], length), "lanes": (rows, grid[2])}
    parts = [Result((*outer, *sizes[s]), r.dtype) for s, r in zip(summed, results, strict=True)]
    maps, row_sums, lane_sums = ([k for k, own in enumerate(summed) if own == s] for s in sizes)

    def walk_tile(operands: Sequence[Ref], outs: Sequence[Ref], ids: GridPoint) -> None:
        index, row_tile, lane_tile = (
            unsigned(i) if n > 1 else 0 for i, n in zip(ids, grid, strict=True)
        )
        at = unravel(index, outer) if outer else []

        def clear(lanes: Lanes, _: list[Array]) -> list[Array]:
            for k in row_sums:
                outs[k][*at, row_tile, lanes] = jnp.zeros(lanes.size, outs[k].dtype)
            return []

        if row_sums:
            cuts.add_up(ids[2], clear)

        @each(*chunk(ids[1], height, rows))
        def walk_row(signed_row: Index) -> None:
            row = unsigned(signed_row)

            def compute(lanes: Lanes, totals: list[Array]) -> list[Array]:
                given = [
                    ref[*broadcast_index(ref, *at, row), lanes if ref.shape[-1] > 1 else 0]
                    for ref in operands
                ]
                values = formula.evaluate(given, (lanes.size,))
                for k in maps:
                    outs[k][*at, row, lanes] = values[k].astype(outs[k].dtype)
                for k in row_sums:
                    outs[k][*at, row_tile, lanes] += values[k]
                return [total + values[k] for total, k in zip(totals, lane_sums, strict=True)]

            totals = cuts.add_up(ids[2], compute, [outs[k].dtype for k in lane_sums])
            for k, total in zip(lane_sums, totals, strict=True):
                outs[k][*at, row, lane_tile] = total

    def map_reduce(ids: GridPoint, operands: Sequence[Ref], outs: Sequence[Ref]) -> None:
        order.at(ids)(functools.partial(walk_tile, operands, outs))

    order = Apart(grid, cpu.threads)
    return list(cpu.run(map_reduce, parts, order.grid, [list(arrays)]))


def _summed(domain: Shape, shape: Shape) -> Summed:
    """A sum over the whole tile runs along the lanes, unless they are few."""
    over_rows, over_lanes = (own < size for own, size in zip(shape[-2:], domain[-2:], strict=True))
    if over_lanes and not (over_rows and domain[-1] < tuning.SHORT_LANES):
        return "lanes"
    return "rows" if over_rows else None


def _tile(domain: Shape, lanes: int, sums_rows: bool) -> tuple[int, _RowCuts]:
    """A step is a few registers wide, to hide latency, and if possible leaves no tail."""
    rows, length = domain[-2:]
    width = next(
        (n * lanes for n in (2, 3, 1) if length % (n * lanes) == 0), min(2 * lanes, length)
    )
    longest = min(tuning.TILE, _MOST_TERMS * width)
    if sums_rows:  # A tall tile leaves few partial sums.
        height = even_chunk(rows, _MOST_TERMS)
        longest = max(tuning.SUMMED_TILE // height, tuning.SHORT_LANES)
    steps = even_chunk(length // width, min(longest, tuning.TILE) // width)
    if not sums_rows:
        height = even_chunk(rows, tuning.TILE // (steps * width))
    return height, _RowCuts(length, width, steps)
