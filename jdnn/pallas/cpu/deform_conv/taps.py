"""Works out the taps of a tile of points in vectors, and reads x through them.

The lanes follow the offsets as they lie in memory, so nothing is transposed. Channels-last they
run along one point's samples, across kernel positions and offset groups. Channels-first they run
along the points.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.deformation import Deformation
from jdnn.geometry.taps import OUTSIDE, Tap
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import Carry, cdiv, fold, lanes_at, unravel, unsigned
from jdnn.typing import Index, Lanes, Ref, Refs


class PointTile(NamedTuple):
    """Some points of an image, and their samples from `first_sample` on."""

    image: Index
    points: Index
    first: Index
    first_sample: Index


class Moves(NamedTuple):
    """What places the samples. Arrays are [N, points, channels], or [N, channels, points]."""

    origins: Ref
    displacements: Ref
    offsets: Ref
    tangents: Sequence[Ref]
    mask: Ref | None


class PixelReader(NamedTuple):
    """Reads one image of x, [blocks, pixels, block]. From blocks, a load takes `size` channels."""

    image: Ref
    size: int

    def read(self, row: Index, channels: Lanes) -> Array:
        blocks, _, block = self.image.shape
        if blocks == 1:
            return self.image[0, row, channels]
        starts = (unsigned(channels.start + k) for k in range(0, channels.size, self.size))
        places = (unravel(start, (blocks, block)) for start in starts)
        return jnp.concatenate([self.image[b, row, lanes_at(c, self.size)] for b, c in places])

    def interpolate(self, taps: Sequence[Tap], channels: Lanes) -> Array:
        """Some channels of a sample. Testing a row costs nothing, since it replaces the clamp."""
        total, pixels = jnp.zeros(channels.size, taps[0][1].dtype), self.image.shape[1]

        def add(total: Array, row: Array, weight: Array) -> Array:
            return total + self.read(row, channels).astype(total.dtype) * weight

        for row, weight in taps:
            total = lax.cond(row < pixels, add, lambda total, *_: total, total, row, weight)
        return total


class TapLists(NamedTuple):
    """Scratch: [lines, taps, length of a line]. A line is a point, or channels-first a sample."""

    rows: Ref
    weights: Ref


@dataclasses.dataclass(frozen=True)
class TapPlanner:
    """Lists the taps of a tile of so many `points`, each of which has so many `samples`."""

    cpu: Cpu
    deformation: Deformation
    channels_first: bool
    points: int
    samples: int

    @property
    def taps(self) -> int:
        return 1 << self.deformation.rank

    @property
    def _lines(self) -> int:
        return self.samples if self.channels_first else self.points

    @property
    def _length(self) -> int:
        return self.points if self.channels_first else self.samples

    @property
    def _lanes(self) -> int:
        return min(self.cpu.lanes(jnp.float32), pl.next_power_of_2(self._length))

    @property
    def _vectors(self) -> int:
        return cdiv(self._length, self._lanes)

    def lists(self) -> TapLists:
        shape = self._lines, self.taps, self._vectors * self._lanes
        return TapLists(scratch(jnp.uint32, *shape), scratch(self.deformation.sums, *shape))

    def slopes(self) -> Ref:
        """Scratch for the gradient of each tap's weight, with a sample's taps side by side."""
        return scratch(self.deformation.sums, self._lines, self._vectors * self._lanes * self.taps)

    def place(self, point: Index, sample: Index) -> tuple[Index, Index]:
        """A line of the scratch, and a place in it."""
        return (sample, point) if self.channels_first else (point, sample)

    def read(self, lists: TapLists, point: Index, sample: Index) -> list[Tap]:
        line, at = self.place(point, sample)
        return [(lists.rows[line, t, at], lists.weights[line, t, at]) for t in range(self.taps)]

    def plan(self, moves: Moves, tile: PointTile, lists: TapLists, *, to_sample: bool) -> None:
        """Fills the lists. `to_sample` moves a tap of weight 0 outside x, and one of NaN inside."""

        def list_vector(line: Index, start: Index, _: None) -> None:
            taps = self.deformation.taps(*self._load(moves, tile, line, start))
            for t, (weight, row) in enumerate(zip(*taps, strict=True)):
                if to_sample:
                    row = jnp.where(jnp.isnan(weight), 0, jnp.where(weight == 0, OUTSIDE, row))
                at = line, t, lanes_at(start, self._lanes)
                lists.rows[at], lists.weights[at] = row, weight

        self._fold(self._lines, list_vector, None)

    def extent(self, moves: Moves, tile: PointTile) -> tuple[Array, Array]:
        """Bounds on the samples' positions along the first axis."""

        def widen(line: Index, start: Index, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            pixels, _, offsets, _ = self._load(moves, tile, line, start)
            at, (low, high) = self.deformation.moved(pixels[0], offsets[0]), bounds
            return jnp.where(at < low, at, low), jnp.where(at > high, at, high)

        infinite = jnp.full(self._lanes, jnp.inf, moves.offsets.dtype)
        infinite = self.deformation.moved(infinite, infinite)
        low, high = self._fold(self._lines, widen, (infinite, -infinite))
        return low.min(), high.max()

    def pull_back(self, moves: Moves, tile: PointTile, slopes: Ref, gradients: Refs) -> None:
        """From the gradients of the taps' weights to those of the offsets and the mask."""
        length = tile.points if self.channels_first else self.samples

        def store(ref: Ref, line: Index, start: Index, vectors: list[Array]) -> None:
            count, vectors = length - start, [vector.astype(ref.dtype) for vector in vectors]
            views, at = self._views(ref, tile, line, start, len(vectors))
            if not self.channels_first:
                vectors, count = [simd.interleave(vectors)], count * len(vectors)
            for view, vector in zip(views, vectors, strict=True):
                simd.store(view, at, vector, count)

        def pull_back_vector(line: Index, start: Index, _: None) -> None:
            pixels, tangents, offsets, scale = self._load(moves, tile, line, start)
            taps = jax.tree_util.Partial(self.deformation.taps, pixels, tangents)
            _, transpose, _ = jax.vjp(taps, offsets, scale, has_aux=True)
            given = slopes[line, lanes_at(start * self.taps, self._lanes * self.taps)]
            of_offsets, of_scale = transpose(simd.deinterleave(given, self.taps))
            for name, vectors in (("coordinates", of_offsets), ("scale", [of_scale])):
                if name in gradients:
                    store(gradients[name], line, start, vectors)

        self._fold(self.samples if self.channels_first else tile.points, pull_back_vector, None)

    def _fold(self, lines: Index, step: Callable[[Index, Index, Carry], Carry], c: Carry) -> Carry:
        def one_line(line: Index, carry: Carry) -> Carry:
            return fold(self._vectors, lambda k, c: step(line, k * self._lanes, c), carry)

        return fold(lines, one_line, c)

    def _views(
        self, ref: Ref, tile: PointTile, line: Index, start: Index, each: int
    ) -> tuple[list[simd.Ref], Index]:
        """Where a vector of samples is, in an array with so many numbers for `each`."""
        if self.channels_first:
            channel = (tile.first_sample + line) * each
            return [ref.at[tile.image, channel + k] for k in range(each)], tile.first + start
        return [ref.at[tile.image, tile.first + line]], (tile.first_sample + start) * each

    def _load(
        self, moves: Moves, tile: PointTile, line: Index, start: Index
    ) -> tuple[list[Array], list[list[Array]], list[Array], Array]:
        """The arguments of `Deformation.taps`, for one vector of samples."""
        rank, lanes = self.deformation.rank, self._lanes
        if not self.channels_first and not isinstance(tile.points, int):
            line = jnp.minimum(line, tile.points - 1)  # A short tile repeats its last point.

        def load(ref: Ref, each: int = rank) -> list[Array]:
            views, at = self._views(ref, tile, line, start, each)
            wide = accumulator_type(ref)
            if self.channels_first:
                return [simd.load(view, at, lanes).astype(wide) for view in views]
            return simd.deinterleave(simd.load(views[0], at, lanes * each).astype(wide), each)

        point, sample = (moves.origins, tile.first), (moves.displacements, tile.first_sample)
        (across, first_line), (along, first_lane) = (
            (sample, point) if self.channels_first else (point, sample)
        )
        pixels = [
            across[k, first_line + line] + simd.load(along.at[k], first_lane + start, lanes)
            for k in range(rank)
        ]
        ones = jnp.ones(lanes, self.deformation.sums)
        scale = ones if moves.mask is None else load(moves.mask, 1)[0]
        return pixels, list(map(load, moves.tangents)), load(moves.offsets), scale
