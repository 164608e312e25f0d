"""The geometry of a convolution or its transpose, in polyphase form: split by stride phase.

A transposed convolution's output pixels that are a stride apart are reached by the same taps. So
each phase is a small dense convolution, and no tap ever meets an inserted zero.
"""

from typing import NamedTuple


class Axis(NamedTuple):
    """Tap k takes input pixel i to output pixel i·stride + k·dilation - low.

    That is a transposed convolution. A plain one goes from this output to this input.
    """

    input: int
    output: int
    taps: int
    stride: int
    dilation: int
    low: int

    @property
    def extent(self) -> int:
        """The output pixels from the first tap to the last."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def high(self) -> int:
        """How far the taps reach past the output. It is negative if they stop short of its end."""
        return (self.input - 1) * self.stride + self.extent - self.low - self.output


class Sweep(NamedTuple):
    """How a target reads its source along one axis. At step q, through tap k,

    target[q·target_step + phases[k]] reads source[q·source_step + shifts[k]]
    """

    source: int
    target: int
    source_step: int = 1
    target_step: int = 1
    phases: tuple[int, ...] = (0,)
    shifts: tuple[int, ...] = (0,)

    @classmethod
    def along(cls, axis: Axis, *, transposed: bool) -> "Sweep":
        offsets = tuple(k * axis.dilation - axis.low for k in range(axis.taps))
        if not transposed:
            return cls(axis.output, axis.input, axis.stride, 1, (0,) * axis.taps, offsets)
        phases = tuple(offset % axis.stride for offset in offsets)
        shifts = tuple(-(offset // axis.stride) for offset in offsets)
        return cls(axis.input, axis.output, 1, axis.stride, phases, shifts)

    @property
    def steps(self) -> int:
        return -(-self.target // self.target_step)

    @property
    def phase_count(self) -> int:
        return min(self.target_step, self.target)

    @property
    def taps_by_phase(self) -> list[list[int]]:
        """The taps that reach each phase, in the order of the source pixels that they read."""
        lists: list[list[int]] = [[] for _ in range(self.phase_count)]
        for tap in sorted(range(len(self.shifts)), key=self.shifts.__getitem__):
            if self.phases[tap] < self.phase_count:
                lists[self.phases[tap]].append(tap)
        return lists

    @property
    def is_padded(self) -> bool:
        """Whether any step reads outside the source."""
        last = (self.steps - 1) * self.source_step + max(self.shifts)
        return min(self.shifts) < 0 or last >= self.source
