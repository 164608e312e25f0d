"""The sizes and the estimated cost of each schedule that `lines.resample_lines` runs."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
from jax.experimental import pallas as pl

from jdnn.dtypes import FLOATS, accumulator_type
from jdnn.geometry.resize import Scaling
from jdnn.geometry.stencil import Stencil
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.resample.filters import ChannelFilter, LineFilter
from jdnn.pallas.cpu.resample.pixels import GatherFilter, PermuteFilter
from jdnn.pallas.cpu.tiles.bands import Bands
from jdnn.pallas.cpu.tuning import resample as tuning
from jdnn.pallas.loops import cdiv
from jdnn.typing import Shaped

# Whether each schedule keeps a rolling window of filtered lines, and how it filters one.
BY_LINES = {
    f"resample_{order}_{name}": (order == "rolling", kind)
    for order in ("blend", "rolling")
    for name, kind in dict(
        channels=ChannelFilter, permute=PermuteFilter, gather=GatherFilter
    ).items()
}


@dataclasses.dataclass(frozen=True)
class ResampleCase:
    """One pass from `x` to `result`. It is the gradient if the `axes` are `transposed`."""

    cpu: Cpu
    axes: Sequence[Scaling]
    x: Shaped
    result: Shaped
    transposed: bool

    @property
    def sums(self) -> np.dtype:
        return accumulator_type(self.x, self.result)

    @functools.cached_property
    def stencils(self) -> list[Stencil]:
        """Each axis's taps. There are none if some axis has too many to list."""
        if any(axis.is_long for axis in self.axes):
            return []
        return [axis.stencil.transposed if self.transposed else axis.stencil for axis in self.axes]

    @functools.cached_property
    def plans(self) -> dict[str, "LinesPlan"]:
        """For each schedule of `BY_LINES` that fits."""
        given = self.cpu, self.stencils, self.x.shape[-1], self.x.dtype, self.sums
        plans = {name: LinesPlan(*given, *how) for name, how in BY_LINES.items() if self.stencils}
        return {name: plan for name, plan in plans.items() if plan.fits}

    def is_uint8_picture(self, most_channels: int) -> bool:
        is_picture = len(self.stencils) == 2 and self.x.shape[-1] <= most_channels
        return is_picture and self.x.dtype == np.uint8 and self.sums == np.float32


@dataclasses.dataclass(frozen=True)
class LinesPlan:
    """One schedule for one case. `outer` axes are blended, and the last is filtered."""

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
        window = tuning.WINDOW_CACHE * self.cpu.target.l2_bytes
        room = min(tuning.SEGMENT_BYTES, window / math.prod(self.slots))
        length = room / self.dtype.itemsize / self.channels
        if self.stages:
            stride = last.sources / last.targets
            length = max(
                length / max(stride, 1), tuning.SHARED_PART * (last.band.width / stride - 1)
            )
        length = cdiv(last.targets, max(round(last.targets / max(length, 1)), 1))
        aligned = length + -length % (lanes // math.gcd(lanes, self.channels))
        if aligned - length <= length / tuning.SHARED_PART:
            length = min(aligned, last.targets)
        return self.kind(self.cpu, last, self.channels, length, self.dtype, self.sums, self.stages)

    @property
    def filtered_per_line(self) -> float:
        """The lines that a rolling window takes in for each line of the result."""
        *others, nearest = self.outer
        used = np.count_nonzero(nearest.transposed.counts)
        return used / nearest.targets * math.prod(float(s.counts.mean()) for s in others)

    def bands(self, lines: int) -> Bands:
        """Each band fills a rolling window anew, so that sets its least height."""
        line_bytes = self.stencils[-1].targets * self.channels * self.dtype.itemsize
        height = self.cpu.chunk_size(lines, among=len(self.filter.targets))
        height = min(height, cdiv(tuning.BAND_BYTES, line_bytes))
        if self.rolls:
            nearest = self.outer[-1]
            shared = max(nearest.band.width - 1, 1) * nearest.targets / nearest.sources
            height = max(height, math.ceil(tuning.SHARED_PART * shared))
        return Bands(lines, height)

    @property
    def fits(self) -> bool:
        return self.filter.fits and (bool(self.outer) or not self.rolls)

    @property
    def cost(self) -> float:
        """Rough cycles for each pixel of the result. Loads from beyond L1 cost twice as much."""
        vectors = self.channels / self.cpu.lanes(self.dtype)
        lines = math.prod(float(s.counts.mean()) for s in self.outer)
        staged = self.stages * vectors * self.filter.span / self.filter.length
        if self.rolls:
            filtered = self.filtered_per_line * (1 + 2 / tuning.SHARED_PART)
            window = math.prod(self.slots) * self.filter.length * self.channels
            is_far = window * self.dtype.itemsize > self.cpu.target.l1_bytes
            blend = vectors * (1 + lines * tuning.LOAD_CYCLES * (1 + is_far))
            return filtered * (staged * (1 + tuning.LOAD_CYCLES) + self.filter.cost) + blend
        return staged * (1 + lines * tuning.LOAD_CYCLES) + self.filter.cost
