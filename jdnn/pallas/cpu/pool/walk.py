"""How a pass of a pool walks from its targets to their sources, in either direction.

An array is [lines, pixels, block] or [lines, pixels · block]. Its lines are the rows of all images
and blocks of channels, so every layout is read where it lies.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jdnn.geometry.pool import PoolAxis
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.pool.reductions import COLUMNS, Place, Reduction, Term, Terms
from jdnn.pallas.cpu.tiles.bands import Bands
from jdnn.pallas.cpu.tuning import pool as tuning
from jdnn.pallas.loops import (
    Fold,
    LaneLoop,
    cdiv,
    cover,
    fold,
    fold_nested,
    quotient,
    unravel,
    unsigned,
)
from jdnn.typing import Index, Ref, Shape


class Line(NamedTuple):
    """A target's line: its number, its image and block, and its depth and row."""

    number: Index
    plane: Index
    place: Place


@dataclasses.dataclass(frozen=True)
class Walk:
    """`planes` counts the images times their blocks, each of `block` channels."""

    cpu: Cpu
    reduction: Reduction
    planes: int
    block: int

    @property
    def axes(self) -> tuple[PoolAxis, ...]:
        return self.reduction.pooling.axes

    @property
    def source(self) -> Shape:
        return tuple(a.windows if self.reduction.transposed else a.size for a in self.axes)

    @property
    def target(self) -> Shape:
        return tuple(a.size if self.reduction.transposed else a.windows for a in self.axes)

    @property
    def most_terms(self) -> Shape:
        """Along each axis, the most sources of one target."""
        is_back = self.reduction.transposed
        return tuple(a.overlap if is_back else min(a.taps, a.size) for a in self.axes)

    @property
    def lines(self) -> int:
        return self.planes * math.prod(self.target[:COLUMNS])

    @property
    def itemsize(self) -> int:
        """That of the widest vector of the state."""
        return max(blank.itemsize for blank in self.reduction.blanks)

    @property
    def lanes(self) -> int:
        return self.cpu.lanes(f"u{self.itemsize}")

    @property
    def width(self) -> int:
        """The elements whose state fills half of the registers."""
        return self.cpu.vector_block(f"u{self.itemsize}", len(self.reduction.blanks))

    def each_vector(self, size: int) -> LaneLoop:
        return cover(size, self.width, self.lanes)

    def line(self, number: Index) -> Line:
        shape = self.planes, *self.target[:COLUMNS]
        plane, *place = unravel(jnp.asarray(number, jnp.int32), shape)
        return Line(unsigned(number), plane, dict(enumerate(map(jnp.asarray, place))))

    def source_line(self, line: Line, source: Place) -> Index:
        return unsigned((line.plane * self.source[0] + source[0]) * self.source[1] + source[1])

    def load(self, sources: list[Ref], *at: object) -> list[Array]:
        """A vector from each array, in the type of the state that it goes to."""
        pairs = zip(sources, self.reduction.blanks, strict=False)
        return [source[at].astype(blank.dtype) for source, blank in pairs]

    def first_column(self, target: Index) -> Index:
        """Where the sources of a column would start, if the map had no ends."""
        across = self.axes[COLUMNS]
        if not self.reduction.transposed:
            return target * across.stride - across.low
        return quotient(target + across.low, across.stride) - cdiv(across.extent, across.stride) + 1

    def columns_under(self, targets: int) -> int:
        """Bounds the sources of so many columns, from `first_column` on."""
        across = self.axes[COLUMNS]
        if not self.reduction.transposed:
            return (targets - 1) * across.stride + across.extent
        return cdiv(targets - 1, across.stride) + cdiv(across.extent, across.stride)

    def terms(self, target: Place, lanes: int, read: Callable[[Place], list[Array]]) -> Terms:
        """The sources of a target that are inside the map, in order, along the axes it has."""
        folds = [self._sources(k, at) for k, at in target.items()]

        def over_sources(step: Callable[..., Any], carry: object) -> object:
            def visit(source: Sequence[Array], carry: object) -> object:
                place = dict(zip(target, source, strict=True))
                return step(Term(read(place), place), carry)

            return fold_nested(folds, visit, carry)

        return Terms(over_sources, lanes, math.prod(self.most_terms[k] for k in target))

    def _sources(self, k: int, target: Array) -> Fold[Array, Any]:
        axis, is_back = self.axes[k], self.reduction.transposed
        count, first = axis.windows_over(target) if is_back else axis.pixels_under(target)
        gap = 1 if is_back else axis.dilation
        return lambda step, carry: fold(
            count, lambda tap, carry: step(first + tap * gap, carry), carry, unrolling(count)
        )

    def plan(self, longest: int, multiple: int = 1) -> tuple[Bands, Bands]:
        """Bands of lines and strips of columns. Only few or long lines are cut.

        A strip has at most the `longest` number of columns, rounded up to a `multiple`.
        """
        width, larger = self.target[COLUMNS], max(map(math.prod, (self.source, self.target)))
        fewest = cdiv(tuning.FEWEST_ELEMENTS * math.prod(self.target), larger * self.block)
        limits = {"shortest": fewest, "tallest": longest, "multiple": multiple}
        strips = Bands.for_threads(self.cpu, width, among=self.lines, per_thread=4, **limits)
        shortest = cdiv(fewest, strips.height)
        bands = Bands.for_threads(
            self.cpu,
            self.lines,
            among=strips.count,
            per_thread=tuning.BANDS_PER_THREAD,
            shortest=shortest,
        )
        return bands, strips


def unrolling(taps: Index) -> int:
    """How far to unroll a loop over so many taps: whole if they are few, and else not at all."""
    return taps if isinstance(taps, int) and taps <= tuning.UNROLLED_TAPS else 1
