"""Resampling in one pass, for axes whose taps are listed.

Each line of the result is a blend of a few source lines, filtered along its length. The two steps
commute. Blending is the cheaper, since it takes whole vectors whatever the channels, so it goes on
the side that has more lines:

- Blend first: the source lines are blended into scratch, which is filtered into the result.
- Rolling: each source line is filtered once, into a window of recent lines, which are blended into
  the result.

A tile is one segment of a band of consecutive lines, and a grid point owns some consecutive tiles.
A blend keeps up to 8 vectors of sums in registers while its lines pass.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.dtypes import FLOATS
from jdnn.geometry.stencil import Stencil
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.micro.epilogue import LineWriter, Store
from jdnn.pallas.cpu.micro.streams import streamed
from jdnn.pallas.cpu.resample_filters import ChannelFilter, LineFilter, fold_taps, tap_lists
from jdnn.pallas.loops import chunk, cover, each, fold, shifted, unravel
from jdnn.typing import GridPoint, Index, Lanes, Ref

# Long runs stream best from memory, and the scratch has to fit only the second-level cache.
_SEGMENT_BYTES, _SCRATCH_BYTES = 2**16, 2**18
# A thread fills this much of the result before it moves on, so that each fresh page has one writer.
_BAND_BYTES = 2**20
# Work that neighbouring grid points both do is at most about one part in so many of their own.
_SHARED_PART = 8


@dataclasses.dataclass(frozen=True)
class Plan:
    """One schedule for one call."""

    cpu: Cpu
    stencils: Sequence[Stencil]
    channels: int
    source_type: np.dtype
    sums: np.dtype
    rolls: bool
    kind: type[LineFilter]

    @property
    def outer(self) -> Sequence[Stencil]:
        return self.stencils[:-1]

    @property
    def blends(self) -> bool:
        return not all(stencil.copies for stencil in self.outer)

    @property
    def stages(self) -> bool:
        """Whether the filter reads scratch, and not x."""
        return self.kind.needs_staging or (self.blends and not self.rolls)

    @property
    def dtype(self) -> np.dtype:
        """The type in registers. A copy keeps its own, or widens to 32 bits for a permute."""
        if self.blends or not self.stencils[-1].copies:
            return self.sums
        if self.kind is ChannelFilter or self.source_type.itemsize >= 4:
            return self.source_type
        return np.dtype(np.float32 if self.source_type in FLOATS else np.int32)

    @property
    def slots(self) -> list[int]:
        """The window's size along each outer axis. No two lines of one blend share a slot."""
        return [pl.next_power_of_2(s.band.width) if self.rolls else 1 for s in self.outer]

    @functools.cached_property
    def filter(self) -> LineFilter:
        last, lanes = self.stencils[-1], self.cpu.lanes(self.dtype)
        room = min(_SEGMENT_BYTES, _SCRATCH_BYTES / math.prod(self.slots))
        length = room / self.dtype.itemsize / self.channels
        if self.stages:
            stride = last.sources / last.targets
            length = max(length / max(stride, 1), _SHARED_PART * (last.band.width / stride - 1))
        length = pl.cdiv(last.targets, max(round(last.targets / max(length, 1)), 1))
        aligned = length + -length % (lanes // math.gcd(lanes, self.channels))
        if aligned - length <= length / _SHARED_PART:
            length = min(aligned, last.targets)
        return self.kind(self.cpu, last, self.channels, length, self.dtype, self.sums, self.stages)

    @property
    def filtered_per_line(self) -> float:
        """The lines that a rolling window takes in for each line of the result."""
        *others, nearest = self.outer
        used = np.count_nonzero(nearest.transposed.counts)
        return used / nearest.targets * math.prod(float(s.counts.mean()) for s in others)

    def tile_height(self, lines: int) -> int:
        line_bytes = self.stencils[-1].targets * self.channels * self.dtype.itemsize
        height = min(
            self.cpu.chunk_size(lines, among=len(self.filter.targets)),
            pl.cdiv(_BAND_BYTES, line_bytes),
        )
        if not self.rolls:
            return height
        nearest = self.outer[-1]
        shared = max(nearest.band.width - 1, 1) * nearest.targets / nearest.sources
        return max(height, math.ceil(_SHARED_PART / 2 * shared))

    @property
    def is_possible(self) -> bool:
        return self.filter.is_possible and (bool(self.outer) or not self.rolls)

    @property
    def cost(self) -> float:
        """Rough cycles for each pixel of the result."""
        vectors = self.channels / self.cpu.lanes(self.dtype)
        blend = 1 + math.prod(float(s.counts.mean()) for s in self.outer) / 2
        staged = self.stages * vectors * self.filter.span / self.filter.length
        if self.rolls:
            filtered = self.filtered_per_line * (1 + 2 / _SHARED_PART)
            return filtered * (1.5 * staged + self.filter.cost) + vectors * blend
        return staged * blend + self.filter.cost


def resample_lines(plan: Plan, x: Array, writer: LineWriter) -> Array:
    cpu, outer, filter_, channels, sums = (
        plan.cpu,
        plan.outer,
        plan.filter,
        plan.channels,
        plan.sums,
    )
    line_count, segments = writer.lines.shape[0], len(filter_.targets)
    most = math.prod(stencil.pixels.shape[1] for stencil in outer)
    slots = plan.slots
    size, span = filter_.length * channels, filter_.span * channels
    height = plan.tile_height(line_count)
    tiles = pl.cdiv(line_count, height) * segments
    share = cpu.chunk_size(tiles, per_thread=8)

    def over(size: int) -> Callable[[Callable[[Lanes], None]], None]:
        return cover(size, cpu.vector_block(sums), cpu.lanes(sums))

    def resample_tile(
        tile: Index,
        x: Ref,
        outer_tables: Sequence[Sequence[Ref]],
        starts: Ref,
        tables: Sequence[Ref],
        operands: Sequence[Ref],
        out: Ref,
        lines: Ref,
        line_slots: Ref,
        scales: Ref,
        staged: Ref,
        window: Ref,
        held: Ref,
    ) -> None:
        band, segment = unravel(tile, (tiles // segments, segments))
        start, first = starts[segment], filter_.first_target(segment)

        def list_lines(line: Index) -> Index:
            """Lists and counts the sources of a line of the result, with slots and scales."""
            shape = x.shape[0] // math.prod(s.sources for s in outer), *(s.targets for s in outer)
            plane, *targets = unravel(line, shape)

            def descend(axis: int, source: Array, slot: Array, scale: Array, count: Array) -> Array:
                if axis == len(outer):
                    lines[count], line_slots[count], scales[count] = source, slot, scale
                    return count + 1

                def tap(pixel: Array, weight: Array, count: Array) -> Array:
                    inner = source * outer[axis].sources + pixel
                    place = slot * slots[axis] + pixel % slots[axis]
                    return descend(axis + 1, inner, place, scale * weight, count)

                return fold_taps(outer[axis], outer_tables[axis], targets[axis], tap, count)

            zero = jnp.uint32(0)
            count = descend(0, jnp.uint32(plane), zero, jnp.ones((), sums), zero)
            return most if all(stencil.is_full for stencil in outer) else count.astype(jnp.int32)

        def blend(count: Index, lanes: Lanes) -> Array:
            def read(k: Index) -> Array:
                return (
                    window[line_slots[k], lanes] if plan.rolls else streamed(x.at[lines[k]], lanes)
                )

            def add(k: Index, total: Array) -> Array:
                return total + read(k).astype(sums) * scales[k]

            if not plan.blends:
                return read(0)
            return fold(count, add, jnp.zeros(lanes.size, sums), 2)

        def filter_staged(read: Callable[[Lanes], Array], store: Store) -> None:
            @over(span)
            def stage(lanes: Lanes) -> None:
                staged[lanes] = read(shifted(lanes, start * channels)).astype(staged.dtype)

            filter_.apply(tables, segment, staged, start, store)

        def filter_line(line: Array, store: Store) -> None:
            if plan.stages:
                return filter_staged(functools.partial(streamed, x.at[line]), store)
            return filter_.apply(tables, segment, x.at[line], 0, store)

        def roll_window(k: Index) -> None:
            line, slot = lines[k], line_slots[k]

            @pl.when(held[slot] != line)
            def take_in() -> None:
                held[slot] = line
                filter_line(line, lambda lanes, value: window.__setitem__((slot, lanes), value))

        @each(held.shape[0])
        def empty_slot(slot: Index) -> None:
            held[slot] = jnp.uint32(x.shape[0])

        @each(*chunk(band, height, line_count))
        def one_line(line: Index) -> None:
            count, store_in_line = list_lines(line), writer.store(operands, out, line)

            def store(lanes: Lanes, value: Array) -> None:
                store_in_line(shifted(lanes, first * channels), value)

            if plan.rolls:
                each(count)(roll_window)
                over(size)(lambda lanes: store(lanes, blend(count, lanes)))
            elif plan.blends:
                filter_staged(functools.partial(blend, count), store)
            else:
                filter_line(lines[0], store)

    def resample(ids: GridPoint, *refs: Any) -> None:
        each(*chunk(ids[0], share, tiles))(lambda tile: resample_tile(tile, *refs))

    return cpu.run(
        resample,
        writer.lines,
        (pl.cdiv(tiles, share),),
        (
            lax.collapse(lax.collapse(x, 0, -2), 1),
            [tap_lists(stencil, sums) for stencil in outer],
            filter_.starts.astype(np.int32),
            filter_.tables,
            writer.arrays,
        ),
        [
            *(scratch(dtype, most) for dtype in (jnp.uint32, jnp.uint32, sums)),
            scratch(plan.dtype, span + filter_.padding if plan.stages else 1),
            scratch(plan.dtype, math.prod(slots), size + -size % cpu.lanes(plan.dtype)),
            scratch(jnp.uint32, math.prod(slots)),
        ],
    )
