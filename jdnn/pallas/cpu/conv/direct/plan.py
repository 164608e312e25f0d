"""How the direct schedule cuts a convolution into grid points, chunks and register blocks."""

import dataclasses
import math

from jax import Array

from jdnn.dtypes import accumulator_type
from jdnn.geometry.boxes import KernelParts, box_of, chunk_of, divisors
from jdnn.geometry.convolution import Convolution
from jdnn.pallas.cpu.conv.direct.window import SHORT_RUN, Window
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.matmul.microkernel import RegisterBlock
from jdnn.pallas.cpu.matmul.panels import Panels, in_cheapest_order
from jdnn.pallas.cpu.threads import soonest
from jdnn.pallas.cpu.tiles.padded import Padded
from jdnn.pallas.cpu.tiles.rows import Slabs
from jdnn.pallas.loops import cdiv
from jdnn.typing import Shape

# Rows of a panel. Sums leave the registers once for so many steps.
_DEPTH = 576
# With few pixels the filters' fetching counts, and a grid point's first panel is not prefetched.
_FEW_PIXELS, _SHALLOW_DEPTH = 128, 128
# The most that the window and the sums may each take, so that both stay in L2 beside a panel.
_BUFFER_BYTES = 256 << 10
_BOX_PIXELS = sorted({round(2 ** (k / 3)) for k in range(31)}, reverse=True)
# Estimates in cycles: to copy a vector into scratch, and to start a grid point.
_COPY, _START = 6, 1000


@dataclasses.dataclass(frozen=True)
class Plan:
    """A grid point owns one box of `window`, in every phase of its last axis, and `span` panels.

    Attributes:
      fold: The phases of the last axis that are columns of one panel, or 1.
    """

    window: Window
    panels: Panels
    block: RegisterBlock
    span: int
    fold: int

    @property
    def phases(self) -> int:
        """The phases that a grid point computes one after another."""
        return self.window.kernel.sweeps[-1].phase_count

    @property
    def stages(self) -> Shape:
        """What a grid point does in turn: parts of the kernel, chunks, phases and panels."""
        return self.window.kernel.parts, self.window.chunks.per_group, self.phases, self.span

    @property
    def grid(self) -> Shape:
        """Boxes, the phases of the outer axes, groups and spans."""
        conv, outer = self.panels.conv, self.window.kernel.sweeps[:-1]
        spans = cdiv(conv.outputs, self.block.width) // self.span
        phases = math.prod(sweep.phase_count for sweep in outer)
        return math.prod(self.window.counts), phases, conv.groups, spans

    @property
    def fits_cache(self) -> bool:
        window, pixels = self.window, math.prod(self.window.box)
        sources = window.size * window.chunks.width
        sums = pixels * self.phases * self.span * self.block.width
        return max(sources, sums) * self.block.dtype.itemsize <= _BUFFER_BYTES

    @property
    def cycles(self) -> float:
        """An estimate for one grid point."""
        conv, window, block = self.panels.conv, self.window, self.block
        pixels, lanes = math.prod(window.box), block.cpu.lanes(block.dtype)
        steps = conv.taps / self.grid[1] * conv.inputs * self.span
        per_step = cdiv(pixels, block.height) * block.cycles + block.vectors * _COPY
        sources = window.size * window.kernel.parts * conv.inputs / lanes
        return steps * per_step + sources * _COPY + _START


def plan_for(
    cpu: Cpu, conv: Convolution, source: Array, filters: Array, *, in_pairs: bool
) -> tuple[Plan, Array]:
    """The plan, and the filters as it reads them. Threads change its tiles, but no sum's order."""
    images, sums = len(source), accumulator_type(source, filters)
    dtype, fold = filters.dtype if in_pairs else sums, 1
    block = RegisterBlock.for_columns(cpu, sums, conv.outputs)
    pixels = math.prod(sweep.steps for sweep in conv.sweeps(images))
    if folded := _folded_block(conv, block):
        fold, block = conv.axes[-1].stride, folded
        conv, filters = _fold(conv, filters)
    else:
        conv, filters = in_cheapest_order(conv, filters, images)

    least = min(conv.inputs, SHORT_RUN)
    kernel = KernelParts.of(conv.sweeps(images), 2 * _DEPTH // least)
    rows = _SHALLOW_DEPTH if pixels <= _FEW_PIXELS else _DEPTH
    depth = chunk_of(conv.inputs, max(rows // kernel.taps_per_phase, least), 1 + in_pairs)
    chunks = Slabs(cpu, conv.groups, conv.inputs, depth)
    panels = Panels(cpu, conv, depth, block.width, dtype)
    is_plain = source.shape[1] == 1 and source.dtype == dtype and not isinstance(source, Padded)
    in_place = is_plain and depth >= SHORT_RUN and not kernel.is_padded

    count = cdiv(conv.outputs, block.width)
    boxes = dict.fromkeys(box_of(kernel.steps, size) for size in _BOX_PIXELS)
    plans = [
        Plan(window, panels, block.for_rows(math.prod(window.box)), span, fold)
        for window in (Window(kernel, box, chunks, dtype, in_place) for box in boxes)
        for span in (divisors(count) if fold == 1 else [count])
    ]
    smallest = min(plans, key=lambda p: math.prod(p.window.box) * p.span)
    best = soonest([p for p in plans if p.fits_cache] or [smallest], cpu.threads)
    return best, panels.arrange(filters)


def _folded_block(conv: Convolution, block: RegisterBlock) -> RegisterBlock | None:
    """A block for the outputs of a whole stride, if those of one pixel leave many lanes idle."""
    axis, cpu = conv.axes[-1], block.cpu
    if not conv.transposed or conv.groups > 1 or axis.dilation > 1 or axis.taps % axis.stride:
        return None
    columns = axis.stride * conv.outputs
    widths = [w for w in divisors(columns) if w <= RegisterBlock.widest(cpu, block.dtype)]
    blocks = [RegisterBlock.of_width(cpu, block.dtype, width) for width in widths]
    folded = min(blocks, key=lambda b: b.cycles_for(columns))
    pays = folded.cycles_for(columns) < 0.85 * axis.stride * block.cycles_for(conv.outputs)
    return folded if pays else None


def _fold(conv: Convolution, filters: Array) -> tuple[Convolution, Array]:
    """Takes each stride of target pixels along the last axis as one pixel with more channels."""
    *outer, axis = conv.axes
    low, skipped = divmod(axis.low, axis.stride)
    steps, outputs = cdiv(axis.output + skipped, axis.stride), axis.stride * conv.outputs
    axes = *outer, axis._replace(output=steps, taps=axis.taps // axis.stride, stride=1, low=low)
    by_phase = conv.read_filters(filters).reshape(-1, axis.stride, conv.inputs, conv.outputs)
    folded = dataclasses.replace(conv, axes=axes, outputs=outputs, order="kgio", block=1)
    return folded, by_phase.swapaxes(1, 2)
