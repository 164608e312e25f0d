"""Where resampling reads along one axis, and with what weights.

The formulas take NumPy or JAX arrays. A short axis evaluates them once, into a `Stencil`. On a long
one that table would outweigh the data, so the compiled program evaluates them as it goes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Generic, Literal, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from jdnn.geometry.cubic import cubic_far, cubic_near
from jdnn.geometry.stencil import Stencil

Coordinates = Literal[
    "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"
]
Rounding = Literal["half_up", "half_down", "floor", "ceil"]
Numbers = TypeVar("Numbers", Array, np.ndarray)
Size = TypeVar("Size", int, Array)
Constant = Callable[[np.ndarray, type], Numbers]

# The conventions that put an axis's only target on its first pixel.
LONE_TARGET_AT_0 = "align_corners", "pytorch_half_pixel"
# A table of so many taps is built and compiled in a few hundredths of a second.
MOST_LISTED_TAPS = 2**17


class Filter(NamedTuple):
    """The options of `resample` that decide a pixel's weight, given its distance."""

    method: str
    rounding: Rounding
    antialias: bool
    cubic_a: float
    exclude_outside: bool

    @property
    def radius(self) -> int:
        return 2 if self.method == "cubic" else 1


class Position(NamedTuple, Generic[Numbers]):
    """floor + rest / denominator, in source pixels. For "nearest", floor is the chosen pixel."""

    floor: Numbers
    rest: Numbers


class Mass(NamedTuple, Generic[Numbers]):
    """A filter's weight before, inside and after the source."""

    before: Numbers
    inside: Numbers
    after: Numbers


@dataclasses.dataclass(frozen=True)
class Scaling:
    """One axis. Target j reads around the position (slope·j + offset) / denominator.

    Its taps are the pixels floor + step, for each of `steps`. To find one, `locate` the target,
    sum its `mass` over all the steps, and pass both to `tap`.
    """

    sources: int
    targets: int
    slope: int
    offset: int
    denominator: int
    squeeze: Fraction  # The filter is stretched by 1 / squeeze.
    filter: Filter

    @property
    def copies(self) -> bool:
        """Whether every target is one source pixel, unchanged."""
        return self.filter.method == "nearest" or (not self.is_long and self.stencil.copies)

    @property
    def is_identity(self) -> bool:
        in_step = self.targets == 1 or (self.slope, self.offset) == (self.denominator, 0)
        return self.sources == self.targets and self.filter.method == "nearest" and in_step

    @property
    def steps(self) -> range:
        if self.filter.method == "nearest":
            return range(1)
        if self.filter.method == "area":
            return range(math.ceil(Fraction(self.denominator - 1 + self.slope, self.denominator)))
        reach = math.ceil(self.filter.radius / self.squeeze)
        return range(1 - reach, reach + 1)

    @functools.cached_property
    def most_readers(self) -> int:
        """At least as many targets as read any one source pixel."""
        first, stop = self.readers(np.array([0, self.sources - 1]), 1)
        between_edges = len(self.steps) * self.denominator // max(self.slope, 1) + 1
        return max(int((stop - first).max()), min(between_edges, self.targets))

    @property
    def is_long(self) -> bool:
        """Whether the stencil or its transpose would be too large to list."""
        listed = max(self.targets * len(self.steps), self.sources * max(self.most_readers // 2, 1))
        return listed > MOST_LISTED_TAPS

    @property
    def stencil(self) -> Stencil:
        return _stencil(self)

    def locate(self, first: Numbers, count: int, constant: Constant[Numbers]) -> Position[Numbers]:
        """So many consecutive targets, exactly. `constant(array, dtype)` takes in a NumPy array.

        A position far outside moves to where one tap is on the edge.
        """
        xp, steps, denominator = first.__array_namespace__(), self.steps, self.denominator

        def widen(a: np.ndarray) -> Numbers:
            """In halves, since JAX may cut a constant to 32 bits."""
            high, low = constant(a >> 32, np.int32), constant(a % 2**32, np.uint32)
            return high.astype(np.int64) << 32 | low.astype(np.int64)

        # Only the first needs a division, and an unsigned one is the cheaper.
        known = np.divmod(np.arange(count) * self.slope + self.offset, denominator)
        with jax.enable_x64(True):
            moved = divmod(first.astype(np.uint64) * self.slope, denominator)
            floor, rest = (widen(a) + b.astype(np.int64) for a, b in zip(known, moved, strict=True))
            carries = rest >= denominator
            floor, rest = (
                floor + carries.astype(np.int64),
                xp.where(carries, rest - denominator, rest),
            )
            if self.filter.method == "nearest":
                floor += (rest >= self.rounds_up_from).astype(np.int64)
            floor = xp.clip(floor, -steps[-1], self.sources - 1 - steps[0]).astype(np.int32)
            is_narrow = denominator * 2 * len(steps) < 2**31
            return Position(floor, rest.astype(np.int32) if is_narrow else rest)

    def mass(self, at: Position[Numbers], step: Numbers, dtype: np.dtype) -> Mass[Numbers]:
        """What one step adds to a target's mass."""
        xp, pixel = at.floor.__array_namespace__(), at.floor + step
        weight, before, after = self._filter(at, step, dtype), pixel < 0, pixel >= self.sources
        return Mass(*(xp.where(part, weight, 0) for part in (before, ~(before | after), after)))

    def tap(
        self, at: Position[Numbers], step: Numbers, mass: Mass[Numbers]
    ) -> tuple[Numbers, Numbers]:
        """A pixel inside the source, and its weight, which is 0 if the step is outside.

        A target's weights sum to 1. The mass outside is dropped, or goes to the pixel on the edge.
        """
        xp, pixel, last = at.floor.__array_namespace__(), at.floor + step, self.sources - 1
        before, inside, after = mass
        if self.filter.exclude_outside:
            # A position far enough out to have no tap inside still takes the edge.
            before, after = (xp.where(inside == 0, side, 0) for side in (before, after))
        weight = self.mass(at, step, inside.dtype).inside
        weight += xp.where(pixel == 0, before, 0) + xp.where(pixel == last, after, 0)
        return xp.clip(pixel, 0, last), weight / (inside + before + after)

    def readers(self, start: Numbers, count: int) -> tuple[Numbers, Numbers]:
        """The first and the stop of a range that holds every target that reads these pixels."""
        xp, slope = start.__array_namespace__(), max(self.slope, 1)

        def first_from(pixel: Numbers) -> Numbers:
            target = -((self.offset - pixel * self.denominator) // slope)
            return xp.clip(target, 0, self.targets).astype(np.int32)

        with jax.enable_x64(True):
            start = start.astype(np.int64)
            first = first_from(start - max(self.steps[-1], 1))
            stop = first_from(start + count - self.steps[0])
            at_start, at_end = start == 0, start + count >= self.sources
            return xp.where(at_start, 0, first), xp.where(at_end, self.targets, stop)

    @property
    def rounds_up_from(self) -> int:
        """The least rest at which "nearest" takes the next pixel."""
        d = self.denominator
        least = {"half_up": (d + 1) // 2, "half_down": d // 2 + 1, "floor": d, "ceil": 1}
        return least[self.filter.rounding]

    def _filter(self, at: Position[Numbers], step: Numbers, dtype: np.dtype) -> Numbers:
        xp, a = at.floor.__array_namespace__(), self.filter.cubic_a
        with jax.enable_x64(True):
            ahead = step.astype(at.rest.dtype) * self.denominator - at.rest
            if self.filter.method == "nearest":
                return xp.ones_like(ahead, dtype)
            if self.filter.method == "area":  # Every pixel that starts before the next position.
                return (ahead < self.slope).astype(dtype)
            u = self._squeezed(xp.abs(ahead), dtype)
        if self.filter.method == "linear":
            return xp.where(u < 1, 1 - u, 0)
        return xp.where(u < 1, cubic_near(u, a), xp.where(u < 2, cubic_far(u, a), 0))

    def _squeezed(self, distance: Numbers, dtype: np.dtype) -> Numbers:
        """A distance in the filter's units. It is 0 at whole ones, which rounding must not miss."""
        xp, unit = distance.__array_namespace__(), self.denominator / self.squeeze
        u = distance.astype(dtype) * float(1 / unit)
        for whole in range(1, self.filter.radius + 1):
            if (whole * unit).denominator == 1:
                u = xp.where(distance == int(whole * unit), whole, u)
        return u


def line_for(
    size: Size, output: Size, up: Size, down: Size, coordinates: Coordinates
) -> tuple[Size, Size | int, Size]:
    """The slope, offset and denominator of the positions, for the ratio up / down."""
    match coordinates:
        case "align_corners":
            return size - 1, 0, output - 1
        case "asymmetric":
            return down, 0, up
        case "half_pixel_symmetric":
            return 2 * down, (1 - output) * down + (size - 1) * up, 2 * up
        case _:
            return 2 * down, down - up, 2 * up


def scaling_for(
    size: int, output: int, ratio: Fraction | None, coordinates: Coordinates, filter_: Filter
) -> Scaling:
    """The ratio is that of the sizes, unless one is given."""
    ratio = ratio or Fraction(output, size)
    is_at_0 = output == 1 and coordinates in LONE_TARGET_AT_0
    line = (1, 0, 1) if is_at_0 else line_for(size, output, *ratio.as_integer_ratio(), coordinates)
    slope, offset, denominator = (term // math.gcd(*line) for term in line)
    squeeze = ratio if filter_.antialias and ratio < 1 else Fraction(1)
    is_narrow = slope == 1 if filter_.method == "area" else squeeze == 1
    if size == 1 or (denominator == 1 and is_narrow):  # Then the filter has one tap.
        filter_ = filter_._replace(method="nearest")
    return Scaling(size, output, slope, offset, denominator, squeeze, filter_)


def shrinking_first(axes: Sequence[Scaling], transposed: bool) -> list[tuple[int, Scaling]]:
    """The axes that change anything, numbered, in the order that keeps what is between smallest."""
    passes = [(k, axis) for k, axis in enumerate(axes) if not axis.is_identity]
    return sorted(passes, key=lambda p: p[1].targets / p[1].sources, reverse=transposed)


@functools.lru_cache(maxsize=256)
def _stencil(axis: Scaling) -> Stencil:
    targets, steps = np.arange(axis.targets), np.array(axis.steps)[:, None]
    at = axis.locate(targets[:1], axis.targets, np.asarray)
    mass = Mass(*(part.sum(0) for part in axis.mass(at, steps, np.dtype(float))))
    taps = np.broadcast_arrays(targets, *axis.tap(at, steps, mass))
    return Stencil.from_taps(axis.targets, axis.sources, *taps)
