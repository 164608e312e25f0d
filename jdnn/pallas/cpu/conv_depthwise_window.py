"""How the "depthwise" schedule lays channels in vectors, and slides a window over the pixels."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jdnn.geometry.convolution import Convolution
from jdnn.geometry.polyphase import Axis
from jdnn.geometry.window import extent
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.micro.rows import Run, Slabs, even_chunk
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, each, fold, lanes_at, unravel, within
from jdnn.typing import Index, Lanes, Ref, Shaped

# A slab this wide is read in runs long enough for the processor to fetch ahead.
_SLAB_CHANNELS = 256
# A slab's weights are few enough to stay in L2, and to leave several slabs for the threads.
_SLAB_WEIGHTS = 2**15
# Source rows are kept in this much of L2.
_RING_BYTES = 256 << 10
# The products of one block are unrolled.
_MOST_PRODUCTS = 128
# Bounds on the scratch: a group's channels, and the pixels under one window.
_WIDEST_GROUP, _LARGEST_WINDOW = 64, 2**13
# Wider groups fill a GEMM's registers.
_NARROW_GROUP = 32
_ONE_PIXEL = Axis(input=1, output=1, taps=1, stride=1, dilation=1, low=0)


def fits(conv: Convolution, source: Shaped) -> bool:
    *outer, across = conv.axes
    spans = [min(extent(a.taps, a.dilation), a.output) for a in outer[-1:]]
    window = math.prod(
        [*spans, *(a.taps for a in outer[:-1]), extent(across.taps, across.dilation)]
    )
    is_small = max(across.taps, across.stride) <= _MOST_PRODUCTS and window <= _LARGEST_WINDOW
    is_narrow = max(conv.inputs, conv.outputs) <= _WIDEST_GROUP
    return is_small and is_narrow and math.prod(conv.filter_shape) < 2**31


def pays(conv: Convolution) -> bool:
    return conv.groups > 1 and max(conv.inputs, conv.outputs) <= _NARROW_GROUP


class Link(NamedTuple):
    """In a block of pixels, `target` reads `source` through `tap`."""

    source: int
    target: int
    tap: int


class Ring(NamedTuple):
    """Scratch: source rows, the row that each slot holds, and one target row's (slot, tap)s."""

    rows: Ref
    held: Ref
    taps: Ref


@dataclasses.dataclass(frozen=True)
class Window:
    """Every convolution is taken as 3-D. A strip is some blocks of pixels of one row.

    A vector of target channels is either some whole groups, or a part of one. A bundle is the
    groups that share a vector, and a slab is some bundles.
    """

    cpu: Cpu
    conv: Convolution
    dtype: np.dtype

    @property
    def lanes(self) -> int:
        return self.cpu.lanes(self.dtype)

    @property
    def bundle_groups(self) -> int:
        fit = self.lanes // max(self.conv.inputs, self.conv.outputs)
        return min(max(fit, 1), self.conv.groups)

    @property
    def bundle_vectors(self) -> int:
        return cdiv(self.conv.outputs, self.lanes)

    @functools.cached_property
    def slab_bundles(self) -> int:
        widest = self.bundle_groups * max(self.conv.inputs, self.conv.outputs)
        channels = min(_SLAB_CHANNELS, _SLAB_WEIGHTS // (self.conv.taps * self.conv.inputs))
        return even_chunk(cdiv(self.conv.groups, self.bundle_groups), channels // widest)

    @property
    def vectors(self) -> int:
        return self.slab_bundles * self.bundle_vectors

    def _slabs(self, per_group: int) -> Slabs:
        width = self.slab_bundles * self.bundle_groups * per_group
        return Slabs(self.cpu, 1, self.conv.groups * per_group, width)

    @property
    def inputs(self) -> Slabs:
        return self._slabs(self.conv.inputs)

    @property
    def outputs(self) -> Slabs:
        return self._slabs(self.conv.outputs)

    def target_lanes(self, vector: Index) -> Lanes:
        """In a slab. Spare lanes overlap the next vector, so store vectors in rising order."""
        bundle, part = unravel(vector, (-1, self.bundle_vectors))
        start = bundle * self.bundle_groups * self.conv.outputs + part * self.lanes
        return lanes_at(start, self.lanes)

    def source_reader(self, pixels: Ref, vector: Index, source: Index) -> Callable[[int], Array]:
        """Gives each lane of a target vector its own group's input number `source`, by pixel."""
        inputs, outputs = self.conv.inputs, self.conv.outputs
        start = unravel(vector, (-1, self.bundle_vectors))[0] * self.bundle_groups * inputs
        if self.bundle_groups == 1:
            channel = pixels.at[:, start + source]
            return lambda pixel: channel[pixel]
        bundle = pixels.at[:, lanes_at(start, self.lanes)]
        if inputs == outputs == 1:
            return lambda pixel: bundle[pixel]
        places = simd.constant(np.arange(self.lanes) // outputs * inputs, np.int32) + source
        return lambda pixel: simd.permute(bundle[pixel], places)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return *[_ONE_PIXEL] * (3 - len(self.conv.axes)), *self.conv.axes

    @property
    def source(self) -> list[int]:
        return [axis.input if self.conv.transposed else axis.output for axis in self.axes]

    @property
    def target(self) -> list[int]:
        return [axis.output if self.conv.transposed else axis.input for axis in self.axes]

    @property
    def row_taps(self) -> int:
        return self.axes[0].taps * self.axes[1].taps

    @property
    def source_step(self) -> int:
        return 1 if self.conv.transposed else self.axes[2].stride

    @property
    def target_step(self) -> int:
        """The taps repeat after this many target pixels, which are a period."""
        return self.axes[2].stride if self.conv.transposed else 1

    @functools.cached_property
    def block_periods(self) -> int:
        """The registers hold a sum for each pixel of a block, the taps and two source pixels."""
        taps, registers = self.axes[2].taps, self.cpu.target.registers
        sums = min(registers - 2 - min(taps, registers // 2), 16)
        periods = min(sums // self.target_step, _MOST_PRODUCTS // taps)
        return even_chunk(cdiv(self.target[2], self.target_step), periods)

    @property
    def block(self) -> int:
        return self.block_periods * self.target_step

    def links(self, periods: int) -> list[Link]:
        """By source pixel, counted from the first that is read."""
        return [link._replace(source=link.source - self._shift) for link in self._links(periods)]

    def _links(self, periods: int) -> list[Link]:
        def links() -> Iterator[Link]:
            for target, tap in np.ndindex(periods * self.target_step, self.axes[2].taps):
                source, is_link = self._reads(self.axes[2], target, tap)
                if is_link:
                    yield Link(int(source), target, tap)

        return sorted(links())

    def _reads(self, axis: Axis, target: Index, tap: Index) -> tuple[Index, Array | bool]:
        """The source pixel under a tap, and whether there is one between the strides."""
        reach = tap * axis.dilation - axis.low
        if not self.conv.transposed or axis.stride == 1:
            return (target - reach if self.conv.transposed else target * axis.stride + reach), True
        return (target - reach) // axis.stride, (target - reach) % axis.stride == 0

    @functools.cached_property
    def _shift(self) -> int:
        return self._links(1)[0].source

    def span(self, periods: int) -> int:
        """The source pixels from the first to the last that so many periods read."""
        return self.links(1)[-1].source + 1 + (periods - 1) * self.source_step

    @property
    def _ring_rows(self) -> int:
        """For each tap in depth."""
        rows = self.axes[1]
        return min(extent(rows.taps, rows.dilation), self.source[1])

    @functools.cached_property
    def strip_blocks(self) -> int:
        column_bytes = self.axes[0].taps * self._ring_rows * self.inputs.width * self.dtype.itemsize
        pixels = min(_RING_BYTES // column_bytes, 256)
        longest = max(pixels, self.span(1)) // (self.block_periods * self.source_step)
        return even_chunk(cdiv(self.target[2], self.block), longest)

    @property
    def strip(self) -> int:
        return self.strip_blocks * self.block

    @property
    def strips(self) -> int:
        return cdiv(self.target[2], self.strip)

    def source_start(self, strip: Index) -> Index:
        return strip * self.strip_blocks * self.block_periods * self.source_step + self._shift

    def source_run(self, image: Index, depth: Index, row: Index, strip: Index) -> Run:
        length = self.span(self.strip_blocks * self.block_periods)
        return Run(image, depth, row, self.source_start(strip), length)

    def target_run(self, images: int, row: Index, strip: Index) -> Run:
        """Rows are numbered through the batch."""
        image, depth, row = unravel(row, (images, *self.target[:2]))
        return Run(image, depth, row, strip * self.strip, self.strip)

    def ring(self) -> Ring:
        slots, pixels = self.axes[0].taps * self._ring_rows, self.source_run(0, 0, 0, 0).length
        rows = self.inputs.buffer(self.dtype, slots, pixels=pixels)
        return Ring(rows, scratch(jnp.int32, slots), scratch(jnp.uint32, self.row_taps, 2))

    def forget_rows(self, ring: Ring) -> None:
        @each(ring.held.shape[0])
        def forget_row(slot: Index) -> None:
            ring.held[slot] = jnp.int32(-1)

    def read_rows(self, source: Ref, ring: Ring, target: Run, strip: Index, slab: Index) -> Array:
        """Brings in the source rows under a target row, lists their taps, and returns how many."""
        depths, rows, _ = self.axes

        def one_tap(tap: Index, count: Array) -> Array:
            a, b = unravel(jnp.asarray(tap, jnp.int32), (depths.taps, rows.taps))
            depth, has_depth = self._reads(depths, target.depth, a)
            row, has_row = self._reads(rows, target.row, b)
            is_read = within(depth, self.source[0], 0) & within(row, self.source[1], 0)
            is_read &= has_depth & has_row
            slot = a * self._ring_rows + row % self._ring_rows
            number = (target.image * self.source[0] + depth) * self.source[1] + row

            @pl.when(is_read & (ring.held[slot] != number))
            def read_row() -> None:
                run = self.source_run(target.image, depth, row, strip)
                self.inputs.read(source, run, slab, ring.rows.at[slot])
                ring.held[slot] = number

            for column, entry in enumerate((slot, tap)):
                ring.taps[count, column] = jnp.asarray(entry).astype(jnp.uint32)
            return count + is_read.astype(jnp.int32)

        return fold(self.row_taps, one_tap, jnp.int32(0))

    def prefetch(self, source: Ref, maps: Ref, target: Run, at: tuple[Index, ...]) -> None:
        """Fetches one block and vector of a target row, and of what the next row adds to the ring.

        Rows are read and written in loops of their own, which would otherwise only wait for memory.
        """
        (strip, slab, vector, block), (depths, rows, _) = at, self.axes
        own = target._replace(start=target.start + block * self.block, length=self.block)
        channel = self.outputs.span(slab)[0] + self.target_lanes(vector).start
        self.outputs.prefetch(maps, own, channel)
        last = 0 if self.conv.transposed else -1
        depth, _ = self._reads(depths, target.depth, range(depths.taps)[last])
        row, _ = self._reads(rows, target.row + 1, range(rows.taps)[last])
        length = self.block_periods * self.source_step
        run = Run(target.image, depth, row, self.source_start(strip) + block * length, length)
        self.inputs.prefetch(source, run, channel * self.conv.inputs // self.conv.outputs)

    def pixels_under(self, ring: Ring, slot: Index, block: Index, periods: int) -> Ref:
        return ring.rows.at[slot, lanes_at(block * periods * self.source_step, self.span(periods))]

    def is_pair(self, strip: Index, period: Index, link: Link) -> Array:
        """Whether both ends of a link in one period are inside their maps."""
        source = self.source_start(strip) + period * self.source_step + link.source
        target = strip * self.strip + period * self.target_step + link.target
        return within(source, self.source[2], 0) & within(target, self.target[2], 0)
