"""How Winograd's forward pass is cut into grid points, channel tiles and register blocks."""

import dataclasses
import math
from typing import NamedTuple

from jdnn.geometry.boxes import chunk_of
from jdnn.geometry.convolution import Convolution
from jdnn.pallas.cpu.conv.winograd.tiling import FLOAT, WinogradTiling, cut_outputs, tiles_shape
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.matmul.filter_panels import FilterPanels
from jdnn.pallas.cpu.matmul.microkernel import Microkernel
from jdnn.pallas.cpu.threads import soonest
from jdnn.pallas.cpu.tiles.runs import ChannelTiles
from jdnn.pallas.cpu.tuning import winograd as tuning
from jdnn.pallas.loops import cdiv, even_chunk, lanes_at, round_up
from jdnn.typing import Index, Ref, Shape


@dataclasses.dataclass(frozen=True)
class WinogradPlan:
    """A grid point owns so many `strips` of one row phase, and `channel_tiles` of outputs.

    It multiplies so many `rows` of each transformed tile, which are all unless the plan is split.
    """

    tiling: WinogradTiling
    inputs: ChannelTiles
    outputs: ChannelTiles
    kernel: Microkernel
    strips: int
    channel_tiles: int
    rows: int

    @property
    def panels(self) -> FilterPanels:
        """The filters from one channel tile of inputs to one of outputs."""
        return FilterPanels(self.kernel, self.tiling.conv, self.inputs.width, self.outputs.width)

    @property
    def grid(self) -> Shape:
        """Groups, row phases, and shares of the outputs and of the strips."""
        outputs = cdiv(self.outputs.per_group, self.channel_tiles)
        return self.outputs.groups, self.tiling.target_step, outputs, self.shares

    @property
    def shares(self) -> int:
        return cdiv(self.tiling.strips, self.strips)

    @property
    def stages(self) -> Shape:
        """What the GEMMs take in turn: the source's row phases, column phases and channel tiles."""
        return self.tiling.source_step, self.tiling.stride, self.inputs.per_group

    @property
    def summed_stages(self) -> int:
        """How many stages add to a product. A transposed convolution's phases have their own."""
        return math.prod(self.stages) // self.tiling.target_step

    @property
    def tiles(self) -> int:
        return self.strips * self.tiling.strip_tiles

    @property
    def blocks(self) -> int:
        return cdiv(self.tiles, self.kernel.height)

    @property
    def cycles(self) -> float:
        """A grid point's time in multiply-adds, with its own transforms of tiles and filters."""
        return self._cost(self.channel_tiles * self.outputs.width, tuning.FILTER_COST)

    @property
    def work(self) -> float:
        return math.prod(self.grid) * self.cycles

    def _cost(self, outputs: int, filter_cost: float) -> float:
        """The multiply-adds for one share of the strips in one row phase, and so many outputs."""
        tiling, inputs = self.tiling, self.inputs.channels
        per_gemm = inputs * outputs * (self.blocks * self.kernel.height + filter_cost)
        channels = tiling.source_step * tiling.stride * inputs + tiling.target_step * outputs
        transforms = tiling.tile_cost * self.tiles * tiling.points**2 * channels
        return tiling.gemms / tiling.target_step * per_gemm + transforms

    @property
    def tiles_shape(self) -> Shape:
        """[stage, point, tile, input]"""
        return math.prod(self.stages), *self._by_point(self.inputs)

    @property
    def products_shape(self) -> Shape:
        """[column phase, point, tile, output]"""
        return self.tiling.target_step, *self._by_point(self.outputs)

    def _by_point(self, channels: ChannelTiles) -> Shape:
        width = round_up(channels.width, self.kernel.lanes)
        return tiles_shape(self.tiling, self.blocks * self.kernel.height, width)

    def of_strip(self, buffer: Ref, strip: Index) -> Ref:
        """One strip's part of the tiles or the products."""
        return buffer.at[:, :, lanes_at(strip * self.tiling.strip_tiles, self.tiling.strip_tiles)]


class SplitPlan(WinogradPlan):
    """The GEMMs have a kernel of their own, whose grid also cuts the points of a tile.

    Smaller shares of the strips would repeat the filters' transform, and of the outputs the
    tiles'. Rows of points repeat neither, but each copies the plain filters again.
    """

    @property
    def grid(self) -> Shape:
        """Groups, row phases, shares of the strips, channel tiles, column phases and rows."""
        phases, rows = self.tiling.target_step, cdiv(self.tiling.points, self.rows)
        return self.outputs.groups, phases, self.shares, self.outputs.per_group, phases, rows

    @property
    def cycles(self) -> float:
        """A grid point's time in multiply-adds, with its share of the other two kernels."""
        tiling, grid = self.tiling, self.grid
        copies = (grid[-1] - 1) * (tiling.taps / tiling.points) ** 2
        outputs = self.outputs.per_group * self.outputs.width
        share = self._cost(outputs, tuning.FILTER_COST * (1 + copies))
        memory = tuning.MEMORY_COST * self.numbers
        return (math.prod(grid[:3]) * share + memory + tuning.LAUNCH_COST) / math.prod(grid)

    @property
    def numbers(self) -> int:
        """How many numbers pass from one kernel to the next."""
        products = self.outputs.per_group * math.prod(self.products_shape)
        return math.prod(self.grid[:3]) * (math.prod(self.tiles_shape) + products)


class WinogradBuffers(NamedTuple):
    """Scratch for one strip, and for one stage's filters."""

    rows: Ref  # [row, pixel, input] of the source, in one row phase.
    peaks: Ref  # [row, pixel] of the source, in all.
    plain: Ref  # [row, column, input, output] of the filters.
    transformed: Ref  # [column, input, output], for one row of points.
    half: Ref  # [row, column, output]: a tile of products between its two passes.
    sums: Ref  # [row, pixel, output] of the target.

    @classmethod
    def of(cls, plan: WinogradPlan) -> "WinogradBuffers":
        tiling, panel = plan.tiling, (plan.inputs.width, plan.outputs.width)
        return cls(
            tiling.source_buffer(plan.inputs),
            scratch(FLOAT, tiling.source_step * tiling.points, tiling.source_pixels),
            scratch(FLOAT, tiling.taps, tiling.taps, *panel),
            scratch(FLOAT, tiling.points, *panel),
            scratch(FLOAT, tiling.size, tiling.points, plan.outputs.width),
            plan.outputs.buffer(FLOAT, tiling.size, pixels=tiling.target_pixels),
        )


def pays(cpu: Cpu, conv: Convolution, images: int, *, against_pairs: bool) -> bool:
    """Whether Winograd is faster. The threads must decide no result, so two are assumed."""
    plan = soonest(_plans(cpu, conv, images), 2)
    cost = plan.work / (conv.groups * conv.inputs * round_up(conv.outputs, cpu.lanes(FLOAT)))
    return plan.tiling.beats_direct(cost * tuning.GAIN_OF_PAIRS if against_pairs else cost)


def plan_for(cpu: Cpu, conv: Convolution, images: int) -> WinogradPlan:
    """Threads change the size of a grid point, but no sum's order and no choice of the guard."""
    plans = _plans(cpu, conv, images)
    if math.prod((best := soonest(plans, cpu.threads)).grid) >= cpu.threads:
        return best
    most_work = tuning.MOST_WORK * soonest(plans, 2).work
    split = [
        dataclasses.replace(SplitPlan(**vars(plan)), rows=rows)
        for plan in plans
        if plan.channel_tiles == 1
        for rows in _lengths(plan.rows, plan.rows)
    ]
    plans += [plan for plan in split if plan.numbers * FLOAT.itemsize <= tuning.SPLIT_BYTES]
    thrifty = [plan for plan in plans if plan.work <= most_work]
    return min(thrifty, key=lambda p: cdiv(math.prod(p.grid), cpu.threads) * p.cycles)


def _plans(cpu: Cpu, conv: Convolution, images: int) -> list[WinogradPlan]:
    """Every even cut of the strips and the outputs, for one kernel."""
    tiling = WinogradTiling.cheapest(cpu, conv, images, tuning.FILTER_COST)
    across, points = tiling.strip_tiles, tiling.points
    inputs = ChannelTiles(cpu, conv.groups, conv.inputs, chunk_of(conv.inputs, tuning.CHANNEL_TILE))
    outputs, kernel = cut_outputs(cpu, conv)
    tile_bytes = tiling.source_step * tiling.stride * points**2 * conv.inputs * FLOAT.itemsize
    most = max(min(tuning.MOST_TILES, tuning.TILE_BYTES // tile_bytes) // across, 1)
    return [
        WinogradPlan(tiling, inputs, outputs, kernel.for_rows(strips * across), strips, own, points)
        for strips in _lengths(tiling.strips, most)
        for own in _lengths(outputs.per_group, outputs.per_group)
    ]


def _lengths(size: int, longest: int) -> list[int]:
    """The lengths of chunks that cut `size` evenly, up to `longest`."""
    return sorted({even_chunk(size, k + 1) for k in range(longest)})
