"""The sizes and the estimated cost of each schedule in `resample_lines`."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
from jax.experimental import pallas as pl

from jdnn.dtypes import FLOATS
from jdnn.geometry.stencil import Stencil
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.resample.filters import ChannelFilter, LineFilter
from jdnn.pallas.loops import cdiv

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
        """Its segments do not depend on the threads, so neither do the schedule and its bits."""
        last, lanes = self.stencils[-1], self.cpu.lanes(self.dtype)
        room = min(_SEGMENT_BYTES, _SCRATCH_BYTES / math.prod(self.slots))
        length = room / self.dtype.itemsize / self.channels
        if self.stages:
            stride = last.sources / last.targets
            length = max(length / max(stride, 1), _SHARED_PART * (last.band.width / stride - 1))
        length = cdiv(last.targets, max(round(last.targets / max(length, 1)), 1))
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
        """Lines in a band. Each tile fills the window anew, so a rolling one has a minimum."""
        line_bytes = self.stencils[-1].targets * self.channels * self.dtype.itemsize
        height = min(
            self.cpu.chunk_size(lines, among=len(self.filter.targets)),
            cdiv(_BAND_BYTES, line_bytes),
        )
        if not self.rolls:
            return height
        nearest = self.outer[-1]
        shared = max(nearest.band.width - 1, 1) * nearest.targets / nearest.sources
        return max(height, math.ceil(_SHARED_PART * shared))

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
