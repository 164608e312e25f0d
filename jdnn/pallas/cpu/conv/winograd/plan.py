"""How the "winograd" schedule cuts a convolution into grid points, chunks and register blocks."""

import dataclasses
import math

from jdnn.geometry.boxes import chunk_of
from jdnn.geometry.convolution import Convolution
from jdnn.pallas.cpu.conv.winograd.tiles import (
    FLOAT,
    TILE_COST,
    Tiling,
    beats_direct,
    output_slabs,
    tile_buffer,
)
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.matmul.filter_panels import FilterPanels
from jdnn.pallas.cpu.matmul.microkernel import Microkernel, microkernel
from jdnn.pallas.cpu.threads import soonest
from jdnn.pallas.cpu.tiles.runs import ChannelTiles
from jdnn.pallas.loops import cdiv, even_chunk, round_up
from jdnn.typing import Ref, Shape

# Inputs to a chunk. Products leave the registers once for so many steps, and the transformed
# filters of one point stay in L1.
_DEPTH = 64
# What it takes to make one number of the transformed filters, in multiply-adds of a GEMM.
_FILTER_COST = 16
# To a grid point: enough to repay that.
_MOST_TILES = 100
# The most that a grid point's transformed tiles take, unless one strip needs more.
_TILE_BYTES = 8 << 20
# The modelled gain over float32 sums at which these tiles tie with the bfloat16 dot product.
_GAIN_OF_PAIRS = 1.3


@dataclasses.dataclass(frozen=True)
class Plan:
    """A grid point owns so many `strips` of one row phase, and `slabs` of one group's outputs."""

    tiling: Tiling
    inputs: ChannelTiles
    outputs: ChannelTiles
    kernel: Microkernel
    strips: int
    slabs: int

    @property
    def panels(self) -> FilterPanels:
        """The filters from one chunk of inputs to one slab of outputs."""
        return FilterPanels(self.kernel, self.tiling.conv, self.inputs.width, self.outputs.width)

    @property
    def grid(self) -> Shape:
        """Groups, row phases, and shares of the slabs and of the strips."""
        shares = cdiv(self.outputs.per_group, self.slabs), cdiv(self.tiling.strips, self.strips)
        return self.outputs.groups, self.tiling.target_step, *shares

    @property
    def stages(self) -> Shape:
        """What a slab's GEMMs take in turn: the source's row phases, column phases and chunks."""
        return self.tiling.source_step, self.tiling.stride, self.inputs.per_group

    @property
    def tiles(self) -> int:
        return self.strips * self.tiling.strip_tiles

    @property
    def blocks(self) -> int:
        return cdiv(self.tiles, self.kernel.height)

    @property
    def cycles(self) -> float:
        """A grid point's time in multiply-adds, with its own transforms of tiles and filters."""
        tiling, inputs, outputs = self.tiling, self.inputs.channels, self.slabs * self.outputs.width
        per_gemm = inputs * outputs * (self.blocks * self.kernel.height + _FILTER_COST)
        channels = tiling.source_step * tiling.stride * inputs + tiling.target_step * outputs
        transforms = TILE_COST * self.tiles * tiling.points**2 * channels
        return tiling.gemms / tiling.target_step * per_gemm + transforms

    def tile_buffer(self, *outer: int, width: int) -> Ref:
        """[outer..., point, tile, channel]"""
        width, rows = round_up(width, self.kernel.lanes), self.blocks * self.kernel.height
        return tile_buffer(*outer, self.tiling.points**2, tiles=rows, width=width)


def pays(cpu: Cpu, conv: Convolution, images: int, *, against_pairs: bool) -> bool:
    """Judged by the plan for two threads, so that their number decides no result."""
    plan = plan_for(dataclasses.replace(cpu, threads=2), conv, images)
    pairs = conv.groups * conv.inputs * round_up(conv.outputs, cpu.lanes(FLOAT))
    cost = math.prod(plan.grid) * plan.cycles / pairs
    return beats_direct(conv, images, cost * _GAIN_OF_PAIRS if against_pairs else cost)


def plan_for(cpu: Cpu, conv: Convolution, images: int) -> Plan:
    """Threads change the size of a grid point, but no sum's order."""
    tiling = Tiling.cheapest(conv, images, _FILTER_COST)
    across = tiling.strip_tiles
    inputs = ChannelTiles(cpu, conv.groups, conv.inputs, chunk_of(conv.inputs, _DEPTH))
    outputs, panel = output_slabs(cpu, conv)
    kernel = microkernel(cpu, FLOAT).with_width(panel)
    tile_bytes = (
        tiling.source_step * tiling.stride * tiling.points**2 * conv.inputs * FLOAT.itemsize
    )
    most = max(min(_MOST_TILES, _TILE_BYTES // tile_bytes) // across, 1)

    def shares(count: int, longest: int) -> list[int]:
        return sorted({even_chunk(count, k + 1) for k in range(longest)})

    plans = [
        Plan(tiling, inputs, outputs, kernel.for_rows(strips * across), strips, slabs)
        for strips in shares(tiling.strips, most)
        for slabs in shares(outputs.per_group, outputs.per_group)
    ]
    return soonest(plans, cpu.threads)
