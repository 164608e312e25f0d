"""Cuts a convolution into pieces that fit a cache: its pixels, its channels and its kernel."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jdnn.geometry.polyphase import Sweep
from jdnn.typing import Shape


def divisors(number: int) -> list[int]:
    small = [k for k in range(1, math.isqrt(number) + 1) if number % k == 0]
    return sorted({*small, *(number // k for k in small)})


def largest_divisor(number: int, limit: float) -> int:
    """The largest that is at most `limit`, or else 1."""
    return max((k for k in divisors(number) if k <= limit), default=1)


def chunk_of(channels: int, longest: int, multiple: int = 1) -> int:
    """A divisor that is not far below `longest`, or else the first above. So no chunk is short."""
    sizes = [size for size in divisors(channels) if size % multiple == 0]
    near = [size for size in sizes if longest / 4 < size <= longest]
    return max(near, default=next((size for size in sizes if size > longest), channels))


def box_of(steps: Shape, pixels: int) -> Shape:
    """At most so many consecutive steps: whole inner axes, and an even share of the next."""
    box: list[int] = []
    for size in reversed(steps):
        box.insert(0, math.ceil(size / math.ceil(size / max(pixels, 1))))
        pixels //= size
    return tuple(box)


class KernelParts(NamedTuple):
    """A kernel in so many equal parts: the first one's `sweeps`, each time moved by `distance`."""

    sweeps: tuple[Sweep, ...]
    parts: int
    distance: Shape
    is_padded: bool

    @classmethod
    def of(cls, sweeps: Sequence[Sweep], most_taps: int) -> "KernelParts":
        """Cuts along the kernel's outer axis, unless that is its last or has phases."""
        whole = cls(tuple(sweeps), 1, (0,) * len(sweeps), any(s.is_padded for s in sweeps))
        axis = next((k for k, sweep in enumerate(sweeps[:-1]) if len(sweep.shifts) > 1), None)
        if whole.taps <= most_taps or axis is None or sweeps[axis].target_step > 1:
            return whole
        shifts = sweeps[axis].shifts
        count = next((n for n in divisors(len(shifts)) if whole.taps <= n * most_taps), len(shifts))
        kept = len(shifts) // count
        first = sweeps[axis]._replace(shifts=shifts[:kept], phases=(0,) * kept)
        distance = tuple((shifts[kept] - shifts[0]) * (k == axis) for k in range(len(sweeps)))
        return cls((*sweeps[:axis], first, *sweeps[axis + 1 :]), count, distance, whole.is_padded)

    @property
    def taps(self) -> int:
        """Those of one part."""
        return math.prod(len(sweep.shifts) for sweep in self.sweeps)

    @property
    def taps_per_phase(self) -> int:
        """The most that any phase has in one part, and at least 1."""
        return math.prod(max(1, *map(len, sweep.taps_by_phase)) for sweep in self.sweeps)

    @property
    def steps(self) -> Shape:
        return tuple(sweep.steps for sweep in self.sweeps)
